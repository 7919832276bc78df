"""Scores `policy-selection` on the datasets of a suite, over one or more rounds of deploying and logging.

Training and selection see no env. Finished selections are reused. Writes table.md into --out.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tyro

from algorithms import policy_selection, pvp_td3
from algorithms.table.tasks import Task, load_suite_task
from envs import datasets, runs
from envs.commands import score_policy
from envs.datasets import Dataset
from envs.files import open_atomic
from envs.simulators import create_simulator
from experiments.verdicts import format_rows

RESULT_FILE = "result.json"  # The summary, and the CPU seconds that it took.
RESET_SEED_LIMIT = 2**30  # A log's starts are drawn below this, so they almost surely differ from the scored ones.


@dataclass(frozen=True)
class Args:
    suite: Path  # A directory of NAME.json files, each beside a NAME.toml or a NAME.npz
    datasets: tuple[str, ...]  # Names in --suite
    seeds: tuple[int, ...] = (0,)
    steps: int | None = None  # Of the default policy; by default the suite's budget, or the command's own if fewer
    rounds: int = 1  # Each later round trains on a log of the last selected policy, or else of the first best guess
    noise: float = 0.0  # Std of the dither in those logs, in the actions' units
    out: Path = Path("runs/selection")


def run_selection(flags: policy_selection.Args, dataset: Dataset) -> runs.Row:
    path = Path(str(flags.out), RESULT_FILE)
    if not path.exists():
        start_time = time.process_time()
        summary = policy_selection.train(flags, dataset)
        with open_atomic(path) as file:
            file.write(json.dumps(summary | {"seconds": time.process_time() - start_time}).encode())
    return json.loads(path.read_bytes())


def record_log(args: Args, dataset: Dataset, policy_path: Path, path: Path, seed: int) -> Dataset:
    """A log of the policy with dither, of about as many rows as `dataset`."""
    assert dataset.simulator and dataset.simulator.time_limit
    if not path.exists():
        episode_count = -(-dataset.row_count // dataset.simulator.time_limit)
        flags = score_policy.Args(policy_path, dataset.simulator.env_id, episodes=episode_count, seed=seed)
        score_policy.score_policy(replace(flags, record=path, noise=args.noise))
    return replace(datasets.load(path), simulator=dataset.simulator)


def format_result(task: Task, result: runs.Row) -> dict[str, str]:
    entries = result["candidates"]
    (best_guess,) = [entry for entry in entries if entry["policy"] == result["best_guess"]]
    return {
        "Candidates": ", ".join(f"{task.compute_score(entry):.0f}" for entry in entries),
        "Best guess": f"{best_guess['algorithm']} {best_guess['alpha']:g}",
        "Its score": f"{task.compute_score(best_guess):.1f}",
        "Selected": "Yes" if result["selected"] else "No",
        "CPU seconds": f"{result['seconds']:.0f}",
    }


def run_rounds(args: Args, task: Task, seed: int) -> Iterator[dict[str, str]]:
    """A row of the table for each round."""
    assert task.env
    dataset = replace(datasets.load(task.dataset), simulator=create_simulator(task.env))
    flags = policy_selection.Args(seed=seed, resume=True)
    steps = args.steps or min(task.steps, pvp_td3.choose_step_count(dataset))
    for round_number in range(1, args.rounds + 1):
        directory = args.out / f"{task.name}-seed-{seed}-round-{round_number}"
        result = run_selection(replace(flags, steps=steps, out=str(directory)), dataset)
        labels = {"Dataset": task.name, "Seed": str(seed), "Round": str(round_number)}
        yield labels | {"First logs": f"{task.data_score:.0f}"} | format_result(task, result)
        if result["selected"] or round_number == 1:
            flags = replace(flags, init=str(directory / result["best_guess"]))
        if round_number < args.rounds:
            first_reset_seed = int(np.random.default_rng([seed, round_number]).integers(RESET_SEED_LIMIT))
            log_path = directory.with_name(f"{directory.name}.parquet")
            dataset = record_log(args, dataset, Path(str(flags.init)), log_path, first_reset_seed)


def main(args: Args) -> None:
    rows: list[dict[str, str]] = []
    for name in args.datasets:
        task = load_suite_task(args.suite, name, args.steps)
        for seed in args.seeds:
            rows += run_rounds(args, task, seed)
    table = format_rows(rows)
    (args.out / "table.md").write_text(table)
    print(table)


if __name__ == "__main__":
    runs.enable_compilation_cache()
    with runs.exit_on_error():
        main(tyro.cli(Args, description=__doc__))
