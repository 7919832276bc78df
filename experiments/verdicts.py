"""Scores offline estimates against rollouts, on a pool of policies for each dataset of a suite.

Finished pools and estimates are reused. Writes table.md and verdicts.png into --out.
"""

import json
import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure

from algorithms import gp_pvp, policy_evaluation
from algorithms.ope.episodes import compute_behaviour_value, split_episodes
from algorithms.ope.figure import VERDICT_COLOURS
from algorithms.ope.statistics import choose_discount
from algorithms.table.reports import format_table
from envs import datasets
from envs.datasets import Dataset
from envs.files import open_atomic
from envs.policy import Policy
from envs.runs import Row
from experiments import pools
from experiments.peer import run_peer

CLEAR_GAIN_SHARE = 0.1  # Of a pool's range of true values.
PANELS_PER_ROW = 3

Method = Literal["model", "fqe", "d3rlpy", "gp"]


@dataclass(frozen=True)
class Args:
    suite: Path  # A directory of NAME.npz files, each with a NAME.json
    actors: Path  # A directory of TASK_*.npz actors that were trained elsewhere
    datasets: tuple[str, ...] = ("dmsd", "pendulum-random", "tank", "hopper-medium-expert-10k")  # Names in --suite
    methods: tuple[Method, ...] = ("model",)  # d3rlpy needs `make peer`
    fqe_steps: int = 4000  # For each policy; d3rlpy's FQE gets half
    seed: int = 0  # Of the estimates
    out: Path = Path("runs/verdicts")  # Holds the pools and the estimates


def estimate_values(args: Args, method: Method, dataset: Dataset, pool: list[Any], run_directory: Path) -> list[Row]:
    """One row for each policy of the pool."""
    shutil.rmtree(run_directory, ignore_errors=True)
    if method == "d3rlpy":
        steps = args.fqe_steps // 2
        values = run_peer("fqe", dataset, steps, steps, (128, 128), args.seed, pool).values
        return [{"value": value} for value in values]
    if method == "gp":
        rows = []
        for index, policy in enumerate(pool):
            gp_args = gp_pvp.Args(seed=args.seed, policy=policy, out=str(run_directory / str(index)))
            rows += gp_pvp.train(gp_args, dataset)["runs"]
        return rows
    flags = policy_evaluation.Args(policy=pool, method=method, seed=(args.seed,), out=str(run_directory))
    if method == "fqe":
        flags = replace(flags, steps=args.fqe_steps)
    return policy_evaluation.train(flags, dataset)["runs"]


def evaluate_pool(args: Args, name: str) -> pd.DataFrame:
    """A row for each method and policy."""
    env = json.loads((args.suite / f"{name}.json").read_bytes())["env"]
    dataset = datasets.load(args.suite / f"{name}.npz", env)
    gamma = choose_discount(dataset)
    directory = args.out / name
    external_policies = pools.load_external_policies(name, args.actors)
    true_values = pools.create_candidates(dataset, external_policies, gamma, directory / "pool")
    behaviour_value = compute_behaviour_value(dataset, split_episodes(dataset, gamma), gamma)
    model_exploiting = [key for key in true_values if key.startswith(pools.MODEL_EXPLOITING_PREFIX)]
    names = pools.select_pool(true_values, behaviour_value, [*external_policies, *model_exploiting])
    pool = [external_policies.get(key) or Policy.load(directory / "pool" / f"{key}.safetensors") for key in names]

    frames = []
    for method in args.methods:
        path = directory / f"{method}-{args.seed}.json"
        if not path.exists():
            start_time = time.process_time()
            rows = estimate_values(args, method, replace(dataset, simulator=None), pool, path.with_suffix(""))
            seconds = (time.process_time() - start_time) / len(pool)
            with open_atomic(path) as file:
                file.write(json.dumps([row | {"seconds": seconds} for row in rows]).encode())
        frame = pd.DataFrame(json.loads(path.read_bytes())).assign(policy=names, method=method, dataset=name)
        frame["true_gain"] = [true_values[key] - behaviour_value for key in names]
        if method == "gp":
            frame["gain_interval"] = list(np.array(frame["interval"].tolist()) - behaviour_value)
        frames.append(frame)
    return pd.concat(frames)


def format_count(is_success: np.ndarray, is_trial: np.ndarray) -> str:
    return f"{np.sum(is_success & is_trial)} of {np.sum(is_trial)}"


def score_pool(pool: pd.DataFrame) -> dict[str, str]:
    """The table's cells for one method on one dataset."""
    true_gain = pool["true_gain"].to_numpy()
    is_first_choice_worse = true_gain[pool["value"].argmax()] < 0 < true_gain.max()
    cells = {
        "Method": pool["method"].iloc[0],
        "Dataset": pool["dataset"].iloc[0],
        "Spearman": f"{pool['true_gain'].corr(pool['value'], method='spearman'):.2f}",
        "First choice": "worse" if is_first_choice_worse else "sound",
        "CPU seconds a policy": f"{pool['seconds'].mean():.1f}",
    }
    if cells["Method"] in ("model", "gp"):
        low, high = np.transpose(pool["gain_interval"].tolist())
        is_wrong = ((low > 0) & (true_gain < 0)) | ((high < 0) & (true_gain > 0))
        cells["Wrong verdicts"] = format_count(is_wrong, (low > 0) | (high < 0))
        cells["Clear gains found"] = format_count(low > 0, true_gain >= CLEAR_GAIN_SHARE * np.ptp(true_gain))
        cells["Covered"] = format_count((low <= true_gain) & (true_gain <= high), np.isfinite(true_gain))
        cells["Median width over range"] = f"{np.median(high - low) / np.ptp(true_gain):.2f}"
    return cells


def format_rows(rows: list[dict[str, str]]) -> str:
    """A Markdown table with a column for each key."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    return format_table(header, [[row.get(key, "") for key in header] for row in rows])


def draw_estimates(results: pd.DataFrame, path: Path) -> None:
    """Estimated against true gains, with a panel for each dataset."""
    groups = list(results.groupby("dataset", sort=False))
    row_count = math.ceil(len(groups) / PANELS_PER_ROW)
    figure = Figure(figsize=(10, 3.1 * row_count), layout="constrained")
    for index, (name, pool) in enumerate(groups, start=1):
        axes = figure.add_subplot(row_count, PANELS_PER_ROW, index)
        axes.set(title=name, xlabel="true gain", ylabel="estimated gain")
        colours = pool["verdict"].map(VERDICT_COLOURS).tolist()
        low, high = np.transpose(pool["gain_interval"].tolist())
        axes.vlines(pool["true_gain"], low, high, colors=colours, linewidth=1)
        axes.scatter(pool["true_gain"], pool["gain"], 12, colours)
        axes.axline((0, 0), slope=1, color="0.7", linestyle="--", linewidth=0.8)
        axes.axhline(0, color="black", linewidth=0.6)
    figure.savefig(path, dpi=120)


def main(args: Args) -> None:
    results = pd.concat([evaluate_pool(args, name) for name in args.datasets])
    rows = [score_pool(pool) for _, pool in results.groupby(["method", "dataset"], sort=False)]
    table = format_rows(sorted(rows, key=lambda row: row["Method"]))
    (args.out / "table.md").write_text(table)
    if "model" in args.methods:
        draw_estimates(results[results["method"] == "model"], args.out / "verdicts.png")
    print(table)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
