"""Times each script from launch to the return that d3rlpy's TD3+BC ends with. Run it on an idle machine."""

import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tyro

from algorithms.table.jobs import Job, create_job, get_child_variables
from algorithms.table.reports import format_table
from algorithms.table.tasks import parse_task
from envs import runs
from experiments.table import BASELINES

POLL_SECONDS = 0.1  # The resolution of the times.


@dataclass(frozen=True)
class Args:
    dataset: str  # As --dataset takes it; write NAME@ENV for data that names no env
    algorithms: tuple[str, ...] = ("pvp_td3", "pvp_sac")  # Script names, each with any flags
    seeds: tuple[int, ...] = (0, 1, 2)  # d3rlpy runs only the first
    steps: int = 100_000  # d3rlpy's updates, and the most that a script gets
    eval_every: int = 2000  # Steps between evaluations
    out: Path = Path("runs/race")  # Keeps d3rlpy's run for the next race


class Arrival(NamedTuple):
    step: int
    seconds: float


def run_until_return(job: Job, target_return: float) -> Arrival | None:
    """When the job first logs `target_return` or more, if it does."""
    launch_time = time.perf_counter()
    with subprocess.Popen(job.command, stdout=subprocess.DEVNULL, env=get_child_variables()) as process:
        while True:
            has_exited = process.poll() is not None
            for row in job.read_rows():
                if not row["diverged"] and row["return"] >= target_return:
                    process.kill()
                    return Arrival(row["step"], time.perf_counter() - launch_time)
            if has_exited:
                return None
            time.sleep(POLL_SECONDS)


def format_arrival(arrival: Arrival | None, peer_seconds: float) -> list[str]:
    if arrival is None:
        return ["never"]
    return [f"{arrival.step:,}", f"{arrival.seconds:.0f}", f"1/{peer_seconds / arrival.seconds:.1f}"]


def run_race(args: Args) -> None:
    task = parse_task(args.dataset, args.steps)
    if not task.has_env:
        raise ValueError(f"{args.dataset} names no env to score in; write NAME@ENV")
    peer_job = create_job(task, "d3rlpy", args.seeds[0], args.eval_every, args.out, BASELINES)
    if not peer_job.is_finished():
        peer_job.run()
    peer_rows = peer_job.read_rows()
    target_return = peer_rows[-1]["return"]
    print(f"d3rlpy ends with a return of {target_return:.0f}, after {peer_rows[-1]['seconds']:.0f} s.\n")

    peer_arrival = next(Arrival(row["step"], row["seconds"]) for row in peer_rows if row["return"] >= target_return)
    rows = [["d3rlpy's TD3+BC", str(peer_job.seed), *format_arrival(peer_arrival, peer_arrival.seconds)]]
    for algorithm in args.algorithms:
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as directory:
                job = create_job(task, algorithm, seed, args.eval_every, Path(directory))
                arrival = run_until_return(job, target_return)
            rows.append([algorithm, str(seed), *format_arrival(arrival, peer_arrival.seconds)])
    print(format_table(["Algorithm", "Seed", "First there at step", "Seconds", "Share of d3rlpy's time"], rows))


if __name__ == "__main__":
    with runs.exit_on_error():
        run_race(tyro.cli(Args, description=__doc__))
