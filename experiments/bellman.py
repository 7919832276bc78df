"""Bellman error against value error, following "Why Should I Trust You, Bellman?" (Fujimoto et al.).

For each task it collects data from a deterministic target policy at several noise levels, fits critics
with policy_evaluation.py, and compares them with the true Q from rollouts. Finished fits are reused.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro
from flax import serialization
from matplotlib.figure import Figure

from algorithms import policy_evaluation
from algorithms.ope import critics
from algorithms.ope.training import Method
from envs import datasets
from envs.datasets import Dataset, Transitions
from envs.policy import Policy
from envs.rollout import ResetResult, Simulator
from envs.runs import Row
from envs.runs.checkpoint import read_checkpoint
from experiments import collect
from experiments.verdicts import format_rows

GAMMA = 0.99
HORIZON = 300  # Of the rollouts for the true Q; the 5% beyond it is extrapolated.
LOCKSTEP_ENV_COUNT = 50
TEST_ROW_COUNT = 1000
TEST_SAMPLING_INTERVAL = 20  # One row in this many is kept, so that the test rows come from many episodes.
TEST_SEED = 10**6  # Far from the seeds of the training data's episodes.
MIN_CORRELATED_FIT_COUNT = 4
STOP_RETURNS = {"Pendulum-v1": -200.0, "HalfCheetah-v5": 1000.0}  # At which a target policy's training stops.
METHOD_COLOURS: dict[Method, str] = {"mc": "C7", "fqe": "C0", "brm": "C3", "pvp": "C2"}
AXIS_LABELS = {
    "noise": "noise level",
    "bellman_error": "Bellman error, held out",
    "value_error": "normalised value error",
}


@dataclass(frozen=True)
class Args:
    envs: tuple[str, ...] = tuple(STOP_RETURNS)  # Which of these two tasks to study
    noise: tuple[float, ...] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)  # Noise levels of the data; 0 is on-policy
    seeds: tuple[int, ...] = (0, 1, 2)  # Of the critics
    transitions: int = 100_000  # At each noise level
    steps: int = 20_000  # For each fit
    out: Path = Path("runs/bellman")  # Holds the data, the fits, table.md and bellman.png


def reset_to_obs(env: Any, obs: np.ndarray) -> ResetResult:
    """Reset a Pendulum or HalfCheetah env into the state that `obs` describes."""
    env.reset(seed=0)
    if env.spec.name == "Pendulum":
        cos, sin, speed = obs
        env.unwrapped.state = np.array([np.arctan2(sin, cos), speed], float)
    else:
        position, velocity = np.split(obs.astype(float), [env.unwrapped.model.nq - 1])
        env.unwrapped.set_state(np.append(0.0, position), velocity)  # The x position does not matter.
    return obs, {}


def compute_true_q(env_id: str, policy: Policy, transitions: Transitions) -> np.ndarray:
    """Both envs are deterministic, so Q(s, a) = r + gamma V(s'), and one rollout gives V."""
    simulator = Simulator(env_id, time_limit=HORIZON)
    next_values = []
    for block in np.array_split(transitions.next_obs, math.ceil(len(transitions.next_obs) / LOCKSTEP_ENV_COUNT)):
        envs = simulator.get_envs(len(block))
        episodes = simulator.run_episodes(policy, envs, list(map(reset_to_obs, envs, block)))
        next_values += [episode.compute_discounted_return(GAMMA) for episode in episodes]
    return transitions.reward + GAMMA * np.array(next_values)


def collect_dataset(simulator: Simulator, policy: Policy, noise_level: float, row_count: int, seed: int) -> Dataset:
    noisy_policy = collect.add_action_noise(policy, policy.scaling, noise_level, np.random.default_rng(seed))
    episodes = collect.collect_episodes(simulator, noisy_policy, row_count, seed)
    columns = collect.join_episodes(episodes)._asdict()
    columns["timeout"] = collect.get_episode_ends(episodes)
    return datasets.load(columns, simulator.env_id, history=0)


def fit_critics(
    args: Args, dataset: Dataset, method: Method, policy_path: Path, run_directory: Path
) -> list[critics.CriticState]:
    """One for each seed, in ascending order of the seeds."""
    flags = policy_evaluation.Args(
        policy=str(policy_path),
        method=method,
        seed=args.seeds,
        steps=args.steps,
        eval_every=args.steps,
        eval_episodes=1,
        gamma=GAMMA,
        hidden=64,
        depth=4,
        average_rate=0.002,
        out=str(run_directory),
        resume=True,
    )
    policy_evaluation.train(flags, dataset)
    settings = policy_evaluation.get_fit_settings(flags)
    template = critics.create_critic_state(settings, dataset, GAMMA, seed=0, alpha=0, policy_index=0, prior_mean=0)
    return [serialization.from_state_dict(template, state) for state in read_checkpoint(run_directory).states]


def measure_errors(
    dataset: Dataset, state: critics.CriticState, policy: Policy, test: Transitions, true_q: np.ndarray
) -> Row:
    scaling = dataset.scaling
    q = critics.compute_q(state, scaling.scale_obs(test.obs), scaling.scale_action(test.action))
    next_q = critics.compute_q(state, scaling.scale_obs(test.next_obs), scaling.scale_action(policy(test.next_obs)))
    return {
        "bellman_error": critics.compute_bellman_error(dataset, state, policy, GAMMA),
        "on_policy_bellman_error": float(np.square(q - test.reward - GAMMA * next_q).mean()),
        "value_error": float(np.abs(q - true_q).mean() / abs(true_q.mean())),
    }


def study_env(args: Args, env_id: str) -> list[Row]:
    """A row for each noise level, method and seed."""
    directory = args.out / env_id
    directory.mkdir(parents=True, exist_ok=True)
    simulator = Simulator(env_id)
    policy_path = directory / "target.safetensors"
    if not policy_path.exists():
        collect_args = collect.Args(env_id, STOP_RETURNS[env_id])
        collect.train_online(collect_args, simulator, np.random.default_rng(0)).policy.save(policy_path)
    policy = Policy.load(policy_path)

    on_policy = collect_dataset(simulator, policy, 0.0, TEST_SAMPLING_INTERVAL * TEST_ROW_COUNT, TEST_SEED)
    test_rows = np.random.default_rng(0).choice(on_policy.row_count, TEST_ROW_COUNT, replace=False)
    test = Transitions(*(column[test_rows] for column in on_policy.transitions))
    true_q = compute_true_q(env_id, policy, test)

    results = []
    for noise_level in args.noise:
        dataset = collect_dataset(simulator, policy, noise_level, args.transitions, seed=0)
        for method in METHOD_COLOURS:
            if method == "mc" and noise_level:  # It would estimate the noisy policy's value.
                continue
            for state in fit_critics(args, dataset, method, policy_path, directory / f"{method}-{noise_level}"):
                labels = {"env": env_id, "noise": noise_level, "method": method, "seed": int(state.seed)}
                results.append(labels | measure_errors(dataset, state, policy, test, true_q))
    return results


def format_results(results: pd.DataFrame) -> str:
    rows = []
    for (env_id, method), fits in results.groupby(["env", "method"], sort=False):
        row = {"Task": str(env_id), "Method": str(method)}
        row |= {f"n = {noise_level:g}": "" for noise_level in results["noise"].unique()}
        for noise_level, seeds in fits.groupby("noise"):
            row[f"n = {noise_level:g}"] = f"{seeds['bellman_error'].mean():.2g} / {seeds['value_error'].mean():.2g}"
        if len(fits) >= MIN_CORRELATED_FIT_COUNT:
            row["r, own data"] = f"{fits['bellman_error'].corr(fits['value_error']):.2f}"
            row["r, on-policy"] = f"{fits['on_policy_bellman_error'].corr(fits['value_error']):.2f}"
        rows.append(row)
    return format_rows(rows)


def draw_results(results: pd.DataFrame) -> Figure:
    """For each task: both errors against the noise level, and against each other."""
    panels = [("noise", "bellman_error"), ("noise", "value_error"), ("bellman_error", "value_error")]
    env_ids = results["env"].unique()
    figure = Figure(figsize=(12, 3.3 * len(env_ids)), layout="constrained")
    for env_id, row_axes in zip(env_ids, figure.subplots(len(env_ids), len(panels), squeeze=False), strict=True):
        for axes, (x_name, y_name) in zip(row_axes, panels, strict=True):
            for method, colour in METHOD_COLOURS.items():
                fits = results[(results["env"] == env_id) & (results["method"] == method)]
                axes.plot(fits[x_name], fits[y_name], "o", markersize=4, color=colour, label=method.upper())
                if x_name == "noise":
                    axes.plot(fits.groupby("noise")[y_name].mean(), color=colour)
            axes.set(title=env_id, xlabel=AXIS_LABELS[x_name], ylabel=AXIS_LABELS[y_name], yscale="log")
        row_axes[-1].set_xscale("log")
        row_axes[-1].legend()
    return figure


def main(args: Args) -> None:
    rows = [row for env_id in args.envs for row in study_env(args, env_id)]
    (args.out / "results.json").write_text(json.dumps(rows, indent=1))
    results = pd.DataFrame(rows)
    table = format_results(results)
    (args.out / "table.md").write_text(table)
    draw_results(results).savefig(args.out / "bellman.png", dpi=140)
    print(f"Bellman error / normalised value error, and their correlations\n{table}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
