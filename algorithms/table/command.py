"""Runs algorithms x datasets x seeds, skipping what is finished and resuming what is not.

Writes table.md and a figure into --out: with --suite, each score against the data's, and otherwise learning curves
(the paper's Figure 3). An algorithm is a script's name or path with its flags, such as "pvp_td3 --paper" or
"fork.py", or the baseline "cloning".
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import tyro

from algorithms.table import reports, scheduling
from algorithms.table.jobs import BASELINES, Job, create_job
from algorithms.table.tasks import Task, load_suite_task, parse_task
from envs import runs

PAPER_STEPS = 500_000
QUICK_SETS = ("hopper-medium-expert-10k", "walker2d-expert-10k", "halfcheetah-expert", "hopper-medium", "dmsd", "tank")


@dataclass(frozen=True)
class Args:
    datasets: tuple[str, ...] = ()  # As --dataset takes them, or NAME@ENV; with --suite, which of its sets to run
    algorithms: tuple[str, ...] = ("pvp_td3", "pvp_sac")  # Scripts, each with any flags
    seeds: tuple[int, ...] = (0, 1, 2, 3)  # A run for each
    suite: Path | None = None  # A directory of NAME.json files, each with a NAME.npz or NAME.toml; adds cloning
    quick: bool = False  # Six varied sets of the suite, and the first seed
    steps: int | None = None  # By default 500k; in a suite 40k, or 10k on sets whose names end in -10k
    eval_every: int = 10_000  # Steps between evaluations
    fall_after: int = 100_000  # The worst fall counts evaluations after this step
    out: Path = Path("runs/table")  # Holds a directory for each run
    workers: int | None = None  # Runs at a time; by default one for each GPU or core, as far as memory goes
    slurm: str | None = None  # Submit to this Slurm partition instead; needs the `slurm` extra
    slurm_minutes: int = 240  # A job's time limit; it is requeued when that or a preemption stops it
    slurm_gpus: int = 0  # GPUs for each job

    def __post_init__(self) -> None:
        runs.validate_flags(self, dict.fromkeys(["seeds", "fall_after", "slurm_gpus"], (0, np.inf)))


def load_tasks(args: Args) -> list[Task]:
    if args.suite is None:
        return [parse_task(text, args.steps or PAPER_STEPS) for text in args.datasets]
    names = sorted(path.stem for path in args.suite.glob("*.json"))
    if args.quick:
        names = list(QUICK_SETS) if set(QUICK_SETS) <= set(names) else names[: len(QUICK_SETS)]
    return [load_suite_task(args.suite, name, args.steps) for name in args.datasets or names]


def plan_jobs(args: Args, baselines: Mapping[str, Path] = BASELINES) -> list[Job]:
    tasks = load_tasks(args)
    seeds = args.seeds[:1] if args.quick else args.seeds
    cells = list(product(seeds, args.algorithms, tasks))
    if not cells:
        raise ValueError("nothing to run: pass --datasets, or a --suite directory that holds NAME.json files")
    if args.suite:
        cells = [(seeds[0], "cloning", task) for task in tasks] + cells
    return [
        create_job(task, algorithm, seed, args.eval_every, args.out, baselines)
        for seed, algorithm, task in dict.fromkeys(cells)
    ]


def run_table(args: Args, baselines: Mapping[str, Path] = BASELINES) -> bool:
    """Returns whether every run finished."""
    jobs = plan_jobs(args, baselines)
    args.out.mkdir(parents=True, exist_ok=True)
    jobs_by_directory = {job.directory: job for job in jobs}  # One dataset may be given under two paths.
    pending_jobs = [job for job in jobs_by_directory.values() if not job.is_finished()]
    if pending_jobs and args.slurm:
        scheduling.run_on_slurm(pending_jobs, args.out / "slurm", args.slurm, args.slurm_minutes, args.slurm_gpus)
    elif pending_jobs:
        scheduling.run_locally(pending_jobs, args.workers)

    if args.suite:
        table = reports.report_suite(jobs, args.out)
    else:
        table = reports.report_curves(jobs, args.out, args.fall_after)
    (args.out / "table.md").write_text(table, encoding="utf-8")
    print(f"{table}Saved in {args.out}")
    return all(job.is_finished() for job in jobs)


def main(baselines: Mapping[str, Path] = BASELINES) -> None:
    try:
        if not run_table(tyro.cli(Args, description=__doc__), baselines):
            sys.exit("error: some runs did not finish; the same command continues them")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command continues the runs.")


if __name__ == "__main__":
    main()
