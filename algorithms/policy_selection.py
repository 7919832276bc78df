"""Trains several candidate policies on the logs, and selects one only on evidence. It needs no simulator.

The candidates are PVP-TD3 and model-based PVP, each at several strengths of the prior. An ensemble that had no part in
their training replays the logged episodes under each. The best guess is default PVP-TD3, unless intervals show that
another candidate is better than both that and the logs. It is selected if it is shown to be better than the logs.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tyro
from tqdm import tqdm

from algorithms import mb_pvp, pvp_td3
from algorithms.ope import dynamics, figure, intervals, report
from algorithms.ope.evaluator import Evaluator, PolicyReplay
from envs import datasets, runs
from envs.commands import export_policy
from envs.datasets import Dataset
from envs.policy import Policy

ALGORITHM = "policy_selection"

MAX_MODEL_BASED_STEPS = 4000  # Gradients through a model need few steps. More give time to exploit its errors.
FINE_TUNING_SHARE = 0.25  # Of --steps, for a candidate that starts from the default policy and its critics.
MIN_FINE_TUNING_STEPS = 5000  # Enough for the values to follow the new policy.
ONNX_FILE = "policy.onnx"
FLAG_RANGES = {"seed": (0, 2**31 - 1), "gamma": (0, 0.999999)}  # Any other number must be positive.


@dataclass(frozen=True)
class Args:
    dataset: str = "toy-maze"  # toy-maze, a file of logs, a Minari id or directory, or a D4RL name
    env: str | None = None  # Gymnasium id in which to report the true returns; it has no part in the selection
    seed: int = 0  # Of the candidates and of the ensemble
    steps: int | None = None  # Updates of the default policy, by default PVP-TD3's; the other candidates take fewer
    eval_episodes: int = 20  # Rollouts for the true returns, where there is an env
    out: str | None = None  # The run directory; by default a new one under runs/
    resume: bool = False  # Continue the run in --out
    init: str | None = None  # Start every candidate from this run directory or policy file of an earlier round
    gamma: float | None = None  # Discount; by default 0.99 (maze: 0.9), up to 0.997 where episodes terminate late

    def __post_init__(self) -> None:
        runs.validate_flags(self, FLAG_RANGES)


class Stage(NamedTuple):
    """One script's grid of strengths."""

    directory_name: str
    script: ModuleType
    alphas: tuple[float, ...]  # Each costs one training run, and widens every interval a little.
    is_fine_tuning: bool = False  # Whether it starts from the default policy.


STAGES = (  # The first candidate of all is the default policy.
    Stage("pvp_td3", pvp_td3, (1e-3,)),
    Stage("pvp_td3_fine_tuned", pvp_td3, (1e-4, 2e-5), is_fine_tuning=True),
    Stage("mb_pvp", mb_pvp, (1e-4, 1e-6)),
)


class Candidate(NamedTuple):
    algorithm: str
    alpha: float
    path: str  # Of its policy file, within the run directory.
    policy: Policy

    @property
    def label(self) -> str:
        return f"{self.algorithm} (alpha {self.alpha:g})"


def resolve_defaults(args: Args, dataset: Dataset) -> Args:
    """Fills in the flags whose defaults depend on the data, as PVP-TD3 does."""
    resolved = pvp_td3.resolve_defaults(pvp_td3.Args(steps=args.steps, gamma=args.gamma), dataset)
    assert isinstance(resolved.gamma, float)
    return replace(args, dataset=dataset.name, steps=resolved.steps, gamma=resolved.gamma)


def locate_init(source: str) -> str:
    """The policy file that --init names. For an earlier selection, that is its best guess."""
    if not Path(source).is_dir():
        return source
    summary_path = Path(source, "summary.json")
    summary = json.loads(summary_path.read_bytes()) if summary_path.is_file() else {}
    return str(Path(source, summary.get("best_guess", "policy-0.safetensors")))


def choose_step_count(stage: Stage, default_step_count: int) -> int:
    if stage.is_fine_tuning:
        return min(default_step_count, max(round(FINE_TUNING_SHARE * default_step_count), MIN_FINE_TUNING_STEPS))
    return min(default_step_count, MAX_MODEL_BASED_STEPS) if stage.script is mb_pvp else default_step_count


def create_script_args(args: Args, stage: Stage, out: Path, init: str | None) -> Any:
    """The script's flags. A stage that has already begun keeps its stored ones, whichever release chose them."""
    assert args.steps
    steps = choose_step_count(stage, args.steps)
    if (out / "config.json").exists():
        stored = stage.script.parse_args(["--out", str(out), "--resume"])
        return replace(stored, steps=max(steps, stored.steps))
    script_args = stage.script.Args(
        seed=args.seed, steps=steps, out=str(out), resume=True, gamma=args.gamma, alpha=stage.alphas
    )
    if init is None:
        return script_args
    layers = Policy.load(init).layers
    return replace(script_args, init=init, hidden=len(layers[0][1]), depth=(len(layers) - 1, script_args.depth[-1]))


def train_stage(args: Args, dataset: Dataset, stage: Stage, directory: Path, init: str | None) -> list[Candidate]:
    """Trains, or resumes, the stage without an env. Runs that diverge are left out."""
    algorithm = stage.script.ALGORITHM
    print(f"Training {algorithm} at alpha {', '.join(map(str, stage.alphas))}", file=sys.stderr)
    script_args = create_script_args(args, stage, directory / stage.directory_name, init)
    candidates = []
    for run in stage.script.train(script_args, replace(dataset, simulator=None))["runs"]:
        if not run["diverged"]:
            path = f"{stage.directory_name}/{run['policy']}"
            candidates.append(Candidate(algorithm, run["alpha"], path, Policy.load(directory / path)))
    return candidates


def train_candidates(args: Args, dataset: Dataset, directory: Path) -> list[Candidate]:
    """The default policy comes first."""
    default_stage, *other_stages = STAGES
    init = locate_init(args.init) if args.init else None
    candidates = train_stage(args, dataset, default_stage, directory, init)
    if not candidates or candidates[0].alpha != default_stage.alphas[0]:
        raise ValueError("default PVP-TD3 went non-finite, so there is no policy to compare the others with")
    for stage in other_stages:
        stage_init = str(directory / candidates[0].path) if stage.is_fine_tuning else init
        candidates += train_stage(args, dataset, stage, directory, stage_init)
    return candidates


def correct_confidence(comparison_count: int) -> float:
    """Bonferroni's correction: all intervals then hold together at CONFIDENCE, so the best one's does."""
    return 1 - (1 - intervals.CONFIDENCE) / comparison_count


def compare_candidates(
    evaluator: Evaluator, candidates: list[Candidate], replays: list[PolicyReplay]
) -> list[runs.Row]:
    """Each candidate's entry of summary.json: its gain over the logs, and over the first candidate."""
    confidence = correct_confidence(len(candidates))
    gains = [intervals.estimate_gain(evaluator, replay, confidence) for replay in replays]
    challenger_count = sum(gain.verdict == "better" for gain in gains[1:])  # Only these can replace the default.
    paired_confidence = correct_confidence(max(challenger_count, 1))
    entries = []
    for candidate, replay, gain in zip(candidates, replays, gains, strict=True):
        paired_gain = intervals.GainEstimate(0.0, 0.0, 0.0)
        if replay is not replays[0]:
            paired_gain = intervals.estimate_paired_gain(evaluator, replay, replays[0], paired_confidence)
        entry = {"policy": candidate.path, "algorithm": candidate.algorithm, "alpha": candidate.alpha}
        entry |= report.create_entry(evaluator, replay, gain)
        entry["gain_over_default"] = paired_gain.gain
        entry["gain_over_default_interval"] = [paired_gain.low, paired_gain.high]
        entry["evidence"] = replay.evidence._asdict()
        entries.append(report.add_verdict(entry, evaluator.inconclusive_reason))
    return entries


def choose_best_guess(entries: list[runs.Row]) -> int:
    """Among the candidates shown to beat both the default and the logs, the one with the highest bound; otherwise 0.

    Beating the default is not enough. Each member's bias cancels from that interval, so it can be narrow for a policy
    that exploits an error which the members share. The interval against the logs still shows how much they disagree.
    """
    lower_bounds = [entry["gain_over_default_interval"][0] for entry in entries]
    eligible = [
        index for index, bound in enumerate(lower_bounds) if bound > 0 and entries[index]["verdict"] == "better"
    ]
    return max(eligible, key=lower_bounds.__getitem__, default=0)


def measure_true_returns(args: Args, dataset: Dataset, policy: Policy) -> runs.Row:
    if dataset.simulator is None:
        return {"true_value": None, "return": None, "score": None}
    assert args.gamma is not None
    episodes = dataset.simulator.rollout(policy, args.eval_episodes)
    true_value = float(np.mean([episode.compute_discounted_return(args.gamma) for episode in episodes]))
    return {"true_value": true_value} | dataset.simulator.compute_metrics(episodes)


def format_advice(evaluator: Evaluator) -> str:
    """What to log next, so that a later selection can find a gain."""
    lacking = [action for action in evaluator.excitation if action.is_lacking]
    dither = [
        f"{action.suggested_dither_std:.2g} on {action.name} (now {action.dither_std:.2g})"
        for action in lacking or evaluator.excitation
    ]
    if not dither:
        return "Log more episodes, with random noise added to each action."
    return f"Log more episodes, with independent random dither of std {', '.join(dither)}."


def print_summary(summary: runs.Row, candidates: list[Candidate], best_index: int, directory: Path) -> None:
    confidence = summary["confidence"]
    print(f"\nGain over the logged controller, whose value is {summary['behaviour_value']:.4g}:")
    for candidate, entry in zip(candidates, summary["candidates"], strict=True):
        low, high = entry["gain_interval"]
        truth = "" if entry["return"] is None else f"; return in the env {entry['return']:.5g}"
        print(f"  {candidate.label:<22} {entry['gain']:+9.3g} ({low:+.3g} to {high:+.3g}), {entry['verdict']}{truth}")
    print(report.format_verdict(candidates[best_index].label, summary["candidates"][best_index], summary, confidence))
    if summary["selected"]:
        print(f"Selected {directory / summary['selected']}, which is also in {directory / ONNX_FILE}.")
    else:
        print("Keep the current controller: no candidate is shown to beat both it and the default policy.")
        print(f"The best guess is {directory / summary['best_guess']}. {summary['advice']}")


def select_policy(args: Args, dataset: Dataset, candidates: list[Candidate], directory: Path) -> runs.Row:
    """Evaluates the candidates, writes the figure and any ONNX file, and returns the summary."""
    assert args.gamma is not None
    step_count = dynamics.MODEL_STEP_COUNT
    with tqdm(desc="Fitting the evaluation's models", total=step_count, unit="step") as progress:
        ensemble = dynamics.fit_ensemble(
            dataset, args.gamma, args.seed, step_count=step_count, on_chunk=progress.update
        )
    evaluator = Evaluator(dataset, args.gamma, ensemble)
    replays = [evaluator.replay(candidate.policy) for candidate in tqdm(candidates, "Replaying", unit="policy")]
    entries = compare_candidates(evaluator, candidates, replays)
    best_index = choose_best_guess(entries)
    best = candidates[best_index]
    is_selected = entries[best_index]["verdict"] == "better"
    for candidate, entry in zip(candidates, entries, strict=True):
        entry |= measure_true_returns(args, dataset, candidate.policy)

    confidence = correct_confidence(len(candidates))
    labelled_entries = [
        entry | {"policy": candidate.label, "alpha": None} for candidate, entry in zip(candidates, entries, strict=True)
    ]
    example = (evaluator, replays[best_index], best.label)
    figure.save_figure(directory / "figure.png", labelled_entries, evaluator.behaviour_value, example, confidence)
    if is_selected:
        export_policy.export_policy(export_policy.Args(directory / best.path, directory / ONNX_FILE))
    summary = {
        "transitions": dataset.row_count,
        "selected": best.path if is_selected else None,
        "best_guess": best.path,
        "advice": None if is_selected else format_advice(evaluator),
        "confidence": confidence,
        "behaviour_value": evaluator.behaviour_value,
        "behaviour_termination_rate": evaluator.episodes.termination_rate,
        "behaviour_evidence": evaluator.logged_evidence._asdict(),
        "horizon": evaluator.episodes.horizon,
        "candidates": entries,
    }
    print_summary(summary, candidates, best_index, directory)
    return summary


def train(args: Args, dataset: Dataset | None = None) -> runs.Row:
    """Trains the candidates and selects one. Returns the content of summary.json."""
    dataset = datasets.load(args.dataset if dataset is None else dataset, args.env)
    args = resolve_defaults(args, dataset)
    with runs.open_run(ALGORITHM, __file__, args, dataset, [{"seed": args.seed}]) as run:
        run.write_config()
        for name in (ONNX_FILE, "figure.png"):  # They belong to an earlier summary, if the run is being extended.
            (run.path / name).unlink(missing_ok=True)
        candidates = train_candidates(args, dataset, run.path)
        summary = select_policy(args, dataset, candidates, run.path)
        run.write_file("summary.json", json.dumps(summary, indent=2).encode())
    return summary


def parse_args(argv: Sequence[str]) -> Args:
    """Flags override a stored run's settings, which override the defaults."""
    parse = partial(tyro.cli, Args, args=runs.expand_boolean_flags(Args, argv), description=__doc__)
    return parse(default=Args(**runs.read_stored_flags(parse(), argv)))


def main() -> None:
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        train(parse_args(sys.argv[1:]))


if __name__ == "__main__":
    main()
