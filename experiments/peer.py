"""Runs d3rlpy on our data, in the separate environment that `make peer` sets up.

As a command it trains TD3+BC, as a table's baseline.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tyro

from algorithms.table import baseline
from envs import datasets, runs
from envs.datasets import Dataset
from envs.policy import Policy
from envs.rollout import AnyPolicy

PEER_PYTHON = Path(".venv-peer/bin/python")
WORKER_SCRIPT = Path(__file__).with_name("peer_worker.py")


class PeerResult(NamedTuple):
    seconds: list[float]  # From launch to the first update, and then to the end of each epoch.
    policies: list[Policy]  # TD3+BC's, at the end of each epoch.
    values: list[float]  # FQE's, for each policy of the pool.


def save_inputs(directory: Path, dataset: Dataset, pool: Sequence[AnyPolicy]) -> None:
    rows = np.arange(dataset.row_count)
    terminal = dataset.transitions.terminal
    np.savez(
        directory / "data.npz",
        observations=dataset.scaled.get_obs(rows),
        actions=dataset.scaled.get_action(rows),
        rewards=dataset.transitions.reward,
        terminals=terminal,
        timeouts=dataset.episode_ends & ~terminal,
    )
    np.save(directory / "start_obs.npy", dataset.scaled.get_obs(dataset.start_rows))
    np.save(directory / "pool_actions.npy", [dataset.compute_scaled_actions(policy, rows) for policy in pool])


def load_policy(path: Path, dataset: Dataset) -> Policy:
    arrays = list(np.load(path).values())
    layers = list(zip(arrays[::2], arrays[1::2], strict=True))
    return Policy(layers, dataset.scaling)


def run_peer(
    algorithm: Literal["td3_bc", "cql", "fqe"],
    dataset: Dataset,
    steps: int,
    epoch_steps: int,
    layers: tuple[int, ...] = (256, 256),
    seed: int = 0,
    pool: Sequence[AnyPolicy] = (),
) -> PeerResult:
    if not PEER_PYTHON.exists():
        raise ValueError(f"{PEER_PYTHON} is missing; run `make peer`")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        save_inputs(directory, dataset, pool)
        job = {"algorithm": algorithm, "steps": steps, "epoch_steps": epoch_steps, "layers": layers, "seed": seed}
        (directory / "job.json").write_text(json.dumps(job))

        launch_time = time.time()
        worker = subprocess.run([PEER_PYTHON, WORKER_SCRIPT, directory], capture_output=True, text=True)
        if worker.returncode:
            raise ChildProcessError(f"d3rlpy failed:\n{worker.stderr}")

        result = json.loads((directory / "result.json").read_text())
        epochs = range(1, steps // epoch_steps + 1) if algorithm == "td3_bc" else []
        return PeerResult(
            seconds=[timestamp - launch_time for timestamp in result["timestamps"]],
            policies=[load_policy(directory / f"policy-{epoch}.npz", dataset) for epoch in epochs],
            values=result["values"],
        )


def main() -> None:
    with runs.exit_on_error():
        args = tyro.cli(baseline.Args, description=__doc__)
        dataset = datasets.load(args.dataset, args.env)
        result = run_peer("td3_bc", dataset, args.steps, args.eval_every, seed=args.seed)
        rows = [{"step": epoch * args.eval_every, "seconds": seconds} for epoch, seconds in enumerate(result.seconds)]
        baseline.save_results(args, dataset, rows[1:], result.policies)


if __name__ == "__main__":
    main()
