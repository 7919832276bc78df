"""Says, from logs alone, whether each policy is better than the controller that wrote them.

The default method, `model`, fits four dynamics models, each without a quarter of the episodes, and replays the logged
episodes through them under each policy. The interval on the gain spans the sampling error and the models' disagreement.
Where a policy leaves the data, the prior pulls the interval's lower end towards a low mean mu.

The other methods fit a critic, and give no verdict: Bellman error is a poor guide to accuracy (Fujimoto et al.).
    fqe   fitted Q evaluation
    pvp   fqe with the pessimistic value prior
    brm   Bellman residual minimisation
    mc    regression on the logged returns: the value of the logged controller, which takes no policy
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Annotated, Any, Literal

import jax
import numpy as np
import tyro
from tqdm import tqdm

from algorithms.ope import critics, dynamics, report
from algorithms.ope.episodes import compute_behaviour_value, is_unordered, split_episodes
from algorithms.ope.evaluator import Evaluator, PolicyReplay
from algorithms.ope.figure import save_figure
from algorithms.ope.intervals import DEFAULT_ALPHA, estimate_gain
from algorithms.ope.statistics import choose_discount, compute_least_return
from algorithms.ope.training import FitSettings, Method, train_networks
from envs import datasets, runs
from envs.datasets import Dataset
from envs.policy import Policy
from envs.rollout import Episode
from envs.user_policy import UserPolicy

ALGORITHM = "policy_evaluation"
GRID_FLAGS = ("policy", "seed", "alpha")
BEHAVIOUR_NAME = "logged behaviour"  # The only "policy" of --method mc.

Policies = dict[str, Policy | UserPolicy]
# Files, MODULE:FUNCTION or MODULE:CLASS. From Python, also functions, classes and Policy objects.
PolicySources = Annotated[Any, tyro.conf.arg(constructor=tuple[str, ...])]


# ---- Flags ----


@dataclass(frozen=True)
class Args:
    dataset: str = "toy-maze"  # toy-maze, a file of logs, a Minari id or directory, or a D4RL name
    env: str | None = None  # Gymnasium id to evaluate in, for data that names none
    policy: PolicySources = ()  # Policy files, MODULE:FUNCTION, or MODULE:CLASS for a controller with state
    method: Method = "model"  # How to estimate values
    seed: tuple[int, ...] = (0,)  # Several values run a grid
    steps: int | None = None  # Updates of each network; by default 5,000 for a model and 20,000 for a critic
    eval_every: int = 5000  # Steps between estimates and checkpoints
    eval_episodes: int = 50  # Rollouts for the true value, where there is an env
    out: str | None = None  # The run directory; by default a new one under runs/
    resume: bool = False  # Continue the run in --out
    init: str | None = None  # Start from the critic in this run directory
    track: bool = False  # Log to Weights & Biases
    gamma: float | None = None  # Discount; by default the one that training chooses for this data
    alpha: tuple[float, ...] = (DEFAULT_ALPHA,)  # The prior's strength far from the data; several values run a grid
    prior_mean: float | None = None  # mu, in the data's reward units; by default the least return they allow
    batch_size: int = FitSettings.batch_size  # Transitions in each update
    hidden: int = FitSettings.hidden  # Width of the hidden layers
    depth: int = FitSettings.depth  # Number of hidden layers
    precision: Literal["bfloat16", "float32"] = FitSettings.precision  # Of a critic's hidden matrix products
    critic_lr: float = FitSettings.critic_lr  # Adam's learning rate for a critic; a model's peaks at eight times this
    pseudo_noise: float = FitSettings.pseudo_noise  # Std of the noise on pseudo-actions, for actions in [-1, 1]
    tau: float = FitSettings.tau  # Polyak rate of the target critic
    average_rate: float = FitSettings.average_rate  # Polyak rate of the reported network

    def __post_init__(self) -> None:
        runs.validate_flags(self, FLAG_RANGES)
        is_sequence = isinstance(self.policy, list | tuple)
        object.__setattr__(self, "policy", tuple(self.policy) if is_sequence else (self.policy,))


FLAG_RANGES = {  # Any other number must be positive.
    "seed": (0, 2**31 - 1),
    "gamma": (0, 0.999999),
    "alpha": (0, np.inf),
    "prior_mean": (-np.inf, np.inf),
    "pseudo_noise": (0, np.inf),
    "tau": (0, 1),
    "average_rate": (0, 1),
}


def get_fit_settings(args: Args) -> FitSettings:
    return FitSettings(**{field.name: getattr(args, field.name) for field in fields(FitSettings)})


def load_policies(args: Args, dataset: Dataset) -> Policies:
    """By name: the text that was given, or a callable's own name, which is numbered if it is taken."""
    if args.method == "mc":
        return {}
    if not args.policy:
        raise ValueError("--policy must have at least one value")
    policies: Policies = {}
    for index, source in enumerate(args.policy):
        name = str(source)
        if callable(source):
            name = getattr(source, "__name__", type(source).__name__)
            name = f"{name}-{index}" if name in policies else name
        policies[name] = dataset.load_policy(source, name)
    return policies


def resolve_defaults(args: Args, dataset: Dataset, policies: Policies) -> Args:
    """Fills in the flags whose defaults depend on the data, and replaces each policy with its name."""
    if dataset.row_count < 2:
        raise ValueError("one transition is too few to hold any out")
    if args.method == "mc" and is_unordered(dataset):
        raise ValueError("--method mc needs whole episodes, and these transitions are unordered")
    gamma = choose_discount(dataset) if args.gamma is None else args.gamma
    default_steps = dynamics.MODEL_STEP_COUNT if args.method == "model" else critics.CRITIC_STEP_COUNT
    return replace(
        args,
        dataset=dataset.name,
        policy=tuple(policies) or BEHAVIOUR_NAME,
        gamma=gamma,
        prior_mean=compute_least_return(dataset, gamma) if args.prior_mean is None else args.prior_mean,
        steps=args.steps or default_steps,
    )


# ---- Estimators ----


def is_finite(tree: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


class ModelEstimator:
    """One ensemble for each seed, through which every policy is replayed."""

    def __init__(self, args: Args, run: runs.RunDirectory, policies: Policies) -> None:
        assert args.gamma is not None
        self.args = args
        self.gamma = args.gamma
        self.dataset = run.dataset
        self.policies = policies
        self.settings = get_fit_settings(args)
        self.regression = dynamics.build_regression(self.dataset, self.gamma)
        self.seeds = sorted(set(args.seed))
        states = []
        for seed in self.seeds:
            states += dynamics.create_member_states(self.settings, self.regression, seed)
        for stored_state in run.stored_states:
            stored_state.setdefault("network", stored_state.get("critic"))  # Its name in format 2.
        self.states = run.restore_states(states)
        self.metrics: list[dict[str, float]] = [{} for _ in states]
        self.evaluators: dict[int, Evaluator] = {}  # By seed.
        self.replays: dict[tuple[str, int], PolicyReplay] = {}  # By policy and seed.

    def train(self, steps: range, on_chunk: Callable[[int], object]) -> None:
        data = dynamics.build_training_data(self.regression)
        self.states, self.metrics = train_networks(
            dynamics.update_member, self.settings, data, self.states, steps, on_chunk
        )
        self.evaluators.clear()
        self.replays.clear()

    def evaluate(self, policy: str, seed: int, alpha: float, rollouts: list[Episode]) -> runs.Row:
        first_member = self.seeds.index(seed) * dynamics.MEMBER_COUNT
        members = slice(first_member, first_member + dynamics.MEMBER_COUNT)
        if not is_finite((self.states[members], self.metrics[members])):
            return {"diverged": True}
        if seed not in self.evaluators:
            ensemble = dynamics.create_ensemble(self.regression, self.states[members])
            self.evaluators[seed] = Evaluator(self.dataset, self.gamma, ensemble)
        evaluator = self.evaluators[seed]
        if (policy, seed) not in self.replays:
            self.replays[policy, seed] = evaluator.replay(self.policies[policy])
        replay = self.replays[policy, seed]
        estimate = estimate_gain(evaluator, replay, alpha=alpha, prior_mean=self.args.prior_mean)
        return self.metrics[first_member] | report.create_entry(evaluator, replay, estimate)


class CriticEstimator:
    """One critic for each policy, seed and alpha."""

    def __init__(self, args: Args, run: runs.RunDirectory, policies: Policies) -> None:
        assert args.gamma is not None and args.prior_mean is not None
        self.args = args
        self.gamma = args.gamma
        self.dataset = run.dataset
        self.policies = policies
        self.settings = get_fit_settings(args)
        self.data = critics.build_critic_data(self.dataset, args.method, self.gamma, list(policies.values()))
        self.behaviour_value = compute_behaviour_value(
            self.dataset, split_episodes(self.dataset, self.gamma), self.gamma
        )
        self.keys = sorted({(each["seed"], each["alpha"], args.policy.index(each["policy"])) for each in run.labels})
        create_state = partial(
            critics.create_critic_state,
            self.settings,
            self.dataset,
            self.gamma,
            prior_mean=args.prior_mean,
            init=None if run.step else args.init,
        )
        states = [create_state(seed=seed, alpha=alpha, policy_index=index) for seed, alpha, index in self.keys]
        self.states = run.restore_states(states)
        self.metrics: list[dict[str, float]] = [{} for _ in states]

    def train(self, steps: range, on_chunk: Callable[[int], object]) -> None:
        self.states, self.metrics = train_networks(
            critics.update_critic, self.settings, self.data, self.states, steps, on_chunk
        )

    def evaluate(self, policy: str, seed: int, alpha: float, rollouts: list[Episode]) -> runs.Row:
        index = self.keys.index((seed, alpha, self.args.policy.index(policy)))
        state = self.states[index]
        if not is_finite((state, self.metrics[index])):
            return {"diverged": True}
        value = critics.estimate_start_value(self.dataset, state, self.policies.get(policy))
        row = self.metrics[index] | {"value": value, "gain": value - self.behaviour_value}
        if policy in self.policies:
            row["bellman_error"] = critics.compute_bellman_error(self.dataset, state, self.policies[policy], self.gamma)
        if rollouts:
            row["value_error"] = critics.compute_value_error(self.dataset, state, rollouts, self.gamma)
        return row


Estimator = ModelEstimator | CriticEstimator


def evaluate_run(estimator: Estimator, labels: runs.Row, rollouts: list[Episode]) -> runs.Row:
    """One run's estimate and, where there is an env, the truth beside it."""
    row = estimator.evaluate(labels["policy"], labels["seed"], labels["alpha"], rollouts)
    simulator = estimator.dataset.simulator
    if row.get("diverged") or not (simulator and rollouts):
        return row
    row["true_value"] = float(np.mean([episode.compute_discounted_return(estimator.gamma) for episode in rollouts]))
    row.setdefault("value_error", abs(row["value"] - row["true_value"]))
    return row | simulator.compute_metrics(rollouts)


# ---- Report ----


def report_results(run: runs.RunDirectory, estimator: Estimator, final_rows: list[runs.Row]) -> runs.Row:
    """Prints and draws the verdicts, and returns the content of summary.json."""
    dataset = run.dataset
    episodes = split_episodes(dataset, estimator.gamma)
    evaluators = estimator.evaluators if isinstance(estimator, ModelEstimator) else {}
    replays = estimator.replays if isinstance(estimator, ModelEstimator) else {}
    evaluator = next(iter(evaluators.values()), None)
    inconclusive_reason = next(filter(None, (each.inconclusive_reason for each in evaluators.values())), None)

    entries = []
    for row in final_rows:
        replay = replays.get((row["policy"], row["seed"]))
        entry = dict.fromkeys(report.MEASURES) | {"method": estimator.args.method, "steps": row["step"]} | row
        entry["evidence"] = replay.evidence._asdict() if replay else None
        entries.append(report.add_verdict(entry, inconclusive_reason))
    ranking = report.rank_policies(entries, inconclusive_reason)
    behaviour_value = compute_behaviour_value(dataset, episodes, estimator.gamma)
    summary = {
        "transitions": dataset.row_count,
        "gamma": estimator.gamma,
        "horizon": episodes.horizon,
        "behaviour_value": behaviour_value,
        "behaviour_termination_rate": episodes.termination_rate if dataset.transitions.terminal.any() else None,
        "behaviour_evidence": evaluator.logged_evidence._asdict() if evaluator else None,
        "runs": entries,
        "ranking": ranking,
    }

    print(
        f"The logged controller's value, from {len(episodes.start_rows):,} episodes "
        f"with a discount of {estimator.gamma:g}, is {behaviour_value:.4g}."
    )
    if evaluator and len(evaluator.rare_rewards.rows):
        print(report.format_rare_rewards(evaluator))
    for entry in ranking:
        if estimator.args.method == "mc":
            print(f"Monte Carlo's fit gives {entry['value']:.4g}.")
        else:
            print(report.format_verdict(report.format_label(entry, ranking), entry, summary))
    if ranking:
        best_policy = ranking[0]["policy"]
        examples = ((evaluators[seed], replay, name) for (name, seed), replay in replays.items() if name == best_policy)
        save_figure(run.path / "figure.png", ranking, behaviour_value, next(examples, None))
    return summary


# ---- Training ----


def start_tracking(run: runs.RunDirectory, stack: ExitStack) -> list[Any]:
    """One Weights & Biases run for each run of the grid."""
    import wandb  # It takes over a second to import.

    group = f"{ALGORITHM}-{run.config['id']}"
    project = os.environ.get("WANDB_PROJECT", "pvp")
    start = partial(wandb.init, project=project, group=group, dir=run.path, resume="allow", reinit="create_new")
    try:
        return [
            stack.enter_context(start(id=f"{group}-{index}", config=run.config | labels))
            for index, labels in enumerate(run.labels)
        ]
    except wandb.Error as error:
        raise ValueError(f"--track: {error} (WANDB_MODE=offline needs no account; a sweep takes no grid)") from error


@jax.enable_x64(False)
def train(args: Args, dataset: Dataset | None = None) -> runs.Row:
    """Fits every network and evaluates every policy. Returns the content of summary.json."""
    dataset = datasets.load(args.dataset if dataset is None else dataset, args.env)
    policies = load_policies(args, dataset)
    args = resolve_defaults(args, dataset, policies)
    assert args.steps
    grid = runs.expand_grid(args, GRID_FLAGS)
    checksums: runs.Row = {"policy_checksums": [policy.compute_checksum() for policy in policies.values()] or [None]}

    @cache
    def get_rollouts(name: str) -> list[Episode]:
        if dataset.simulator is None or name not in policies:
            return []
        return dataset.simulator.rollout(policies[name], args.eval_episodes)

    with ExitStack() as stack:
        run = stack.enter_context(runs.open_run(ALGORITHM, __file__, args, dataset, grid, checksums))
        if run.dataset.scaling.obs_lag_count != dataset.scaling.obs_lag_count:
            raise ValueError(
                f"cannot resume {run.path}: it was fitted with history = {run.dataset.scaling.obs_lag_count}, and the "
                f"data now has {dataset.scaling.obs_lag_count}. Evaluate again with another --out"
            )
        estimator = (
            ModelEstimator(args, run, policies) if args.method == "model" else CriticEstimator(args, run, policies)
        )
        trackers = start_tracking(run, stack) if args.track else []
        run.write_config()

        def evaluate(index: int) -> runs.Row:
            return evaluate_run(estimator, run.labels[index], get_rollouts(run.labels[index]["policy"]))

        progress = stack.enter_context(tqdm(initial=run.step, total=args.steps, unit="step"))
        while run.step < args.steps and run.active_indices:
            last_step = min(args.steps, (run.step // args.eval_every + 1) * args.eval_every)
            estimator.train(range(run.step + 1, last_step + 1), progress.update)
            rows = [run.add_row(index, last_step, evaluate(index)) for index in run.active_indices]
            run.save_checkpoint(estimator.states)
            for row in rows if trackers else []:
                trackers[row["run"]].log(row, step=last_step)
        progress.close()

        final_rows = {row["run"]: row for row in run.rows}
        # A finished run that is resumed has no replays yet. Otherwise they are cached.
        for index in run.active_indices:
            final_rows[index] = final_rows[index] | evaluate(index)
        return run.write_summary(report_results(run, estimator, list(final_rows.values())))


def parse_args(argv: Sequence[str]) -> Args:
    """Flags override a stored run's settings, which override the defaults."""
    parse = partial(tyro.cli, Args, args=runs.expand_boolean_flags(Args, argv), description=__doc__)
    stored = runs.read_stored_flags(parse(), argv)
    if "depth" in stored:
        stored["depth"] = int(np.ravel(stored["depth"])[-1])  # A training run stores the actor's depth first.
    return parse(default=Args(**stored))


def main() -> None:
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        runs.check_convergence(train(parse_args(sys.argv[1:])))


if __name__ == "__main__":
    main()
