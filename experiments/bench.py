"""Prints the tables of docs/speed.md. Run it on an idle machine."""

import os
import platform
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

import gymnasium as gym
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import tyro

from algorithms import gp_pvp, td3
from algorithms.table.reports import format_table
from envs import datasets, runs
from envs.datasets import Dataset
from envs.rollout import Episode, Simulator
from experiments import peer
from experiments.command_times import measure_command

Section = Literal["throughput", "updates", "sizes", "grid", "evaluation", "gp"]

ENV = "HalfCheetah-v5"
OBS_SIZE = 17
ACTION_SIZE = 6
EPISODE_LENGTH = 1000
ROW_COUNT = 1_000_000  # D4RL's.
REPEAT_COUNT = 3  # Every time is a median of this many.
GRID_SIZE = 64
PEER_EPOCH_STEPS = {"td3_bc": 500, "cql": 60}  # A few seconds of each.
COMPARISONS: list[tuple[str, Literal["td3_bc", "cql"]]] = [  # d3rlpy's algorithm gets our critics' layers.
    ("td3 --paper", "td3_bc"),
    ("td3 --paper --precision bfloat16", "td3_bc"),
    ("pvp_td3 --paper", "td3_bc"),
    ("pvp_td3 --hidden 256 --depth 2", "td3_bc"),
    ("pvp_td3", "td3_bc"),
    ("pvp_sac --hidden 256 --depth 2", "cql"),
    ("pvp_sac", "cql"),
]


class StepTiming(NamedTuple):
    compile_seconds: float
    step_seconds: float  # For one step of every run of the grid.


def measure_seconds(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        jax.block_until_ready(function())
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def write_random_data(directory: Path, row_count: int) -> str:
    """Transitions of HalfCheetah's shape. Their values do not change the work."""
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((row_count + 1, OBS_SIZE), np.float32)
    path = directory / "data.hdf5"
    with h5py.File(path, "w") as file:
        file["observations"] = obs[:-1]
        file["next_observations"] = obs[1:]
        file["actions"] = 2 * rng.random((row_count, ACTION_SIZE), np.float32) - 1
        file["rewards"] = rng.random(row_count, np.float32)
        file["timeouts"] = np.arange(1, row_count + 1) % EPISODE_LENGTH == 0
    return str(path)


def time_steps(command: str, dataset: Dataset, step_count: int) -> StepTiming:
    """Times the loop that `train` runs between two evaluations, for a script's name and flags."""
    script, *flags = command.split()
    module = import_module(f"algorithms.{script}")
    args = module.resolve_defaults(module.parse_args(flags), dataset)
    states = module.create_run_states(args, dataset, runs.expand_grid(args, module.Hyperparameters._fields))
    buffer = jax.device_put(module.build_replay_buffer(args, dataset))
    is_vectorised = module is not gp_pvp and module.is_vectorised(len(states))
    train_runs = module.train_vectorised if is_vectorised else module.train_in_threads
    run_steps = partial(train_runs, args, buffer, states, module.split_steps(1, step_count), lambda _: None)
    first_seconds = measure_seconds(run_steps, 1)
    seconds = measure_seconds(run_steps)
    return StepTiming(first_seconds - seconds, seconds / step_count)


def report_throughput(directory: Path, command: str, row_count: int, step_count: int, grid_size: int) -> str:
    """Updates a second of one run and of a grid, on whatever devices JAX has."""
    dataset = datasets.load(write_random_data(directory, row_count))
    rows = []
    for run_count in (1, grid_size):
        seeds = " ".join(map(str, range(run_count)))
        timing = time_steps(f"{command} --seed {seeds}", dataset, step_count)
        total_rate = f"{run_count / timing.step_seconds:.0f}"
        rate = f"{1 / timing.step_seconds:.0f}"
        rows.append([command, str(run_count), total_rate, rate, f"{timing.compile_seconds:.1f} s"])
    return format_table(["Command", "Runs", "Updates/s in total", "Updates/s of each run", "Compile"], rows)


def report_updates(directory: Path, row_count: int, step_count: int) -> str:
    """Beside d3rlpy, on the same data, batch size and layer sizes."""
    dataset = datasets.load(write_random_data(directory, row_count))
    peer_rates = {}
    rows = []
    for command, peer_algorithm in COMPARISONS:
        script, *flags = command.split()
        args = import_module(f"algorithms.{script}").parse_args(flags)
        layers = (args.hidden,) * args.depth[-1]
        if (peer_algorithm, layers) not in peer_rates:
            epoch_steps = PEER_EPOCH_STEPS[peer_algorithm]
            result = peer.run_peer(peer_algorithm, dataset, (REPEAT_COUNT + 1) * epoch_steps, epoch_steps, layers)
            peer_rates[peer_algorithm, layers] = epoch_steps / np.median(np.diff(result.seconds[1:]))
        peer_rate = peer_rates[peer_algorithm, layers]
        rate = 1 / time_steps(command, dataset, step_count).step_seconds
        rates = [f"{rate:.0f}", peer_algorithm, f"{peer_rate:.0f}", f"{rate / peer_rate:.1f}×"]
        rows.append([command, f"{len(layers)}×{args.hidden}", *rates])
    return format_table(["Command", "Critic's layers", "Updates/s", "d3rlpy", "Its updates/s", "Ratio"], rows)


def report_sizes(directory: Path) -> str:
    rows = []
    for row_count in (10_000, ROW_COUNT, 10 * ROW_COUNT):
        path = write_random_data(directory, row_count)
        repeat_count = REPEAT_COUNT if row_count <= ROW_COUNT else 1
        load_seconds = measure_seconds(partial(datasets.load, path, ENV), repeat_count)
        flags = ["--dataset", path, "--env", ENV, "--steps", 1, "--eval-episodes", 1]
        costs = [measure_command("algorithms.pvp_td3", *flags, directory=directory) for _ in range(repeat_count)]
        seconds, peak_gigabytes = np.median(costs, axis=0)
        rows.append([f"{row_count:,}", f"{load_seconds:.2f} s", f"{seconds:.1f} s", f"{peak_gigabytes:.2f} GB"])
    return format_table(["Transitions", "Loading", "Launch to exit, 1 update", "Peak memory"], rows)


def report_grid(directory: Path, row_count: int) -> str:
    """Whole commands, with their evaluations."""
    flags = ["--dataset", write_random_data(directory, row_count), "--env", ENV, "--steps", 20_000]
    single_seconds = measure_command("algorithms.pvp_td3", *flags, directory=directory).seconds
    grid_seconds = measure_command("algorithms.pvp_td3", *flags, "--seed", 0, 1, 2, 3, directory=directory).seconds
    return (
        f"Four runs of 20k steps: {grid_seconds:.0f} s in one command, 4 × {single_seconds:.0f} s in turn "
        f"({4 * single_seconds / grid_seconds:.2f}×).\n"
    )


def replay_episodes(env: gym.Env, episodes: list[Episode]) -> None:
    for seed, episode in enumerate(episodes):
        env.reset(seed=seed)
        for action in episode.action:
            env.step(action)


def report_evaluation() -> str:
    rng = np.random.default_rng(0)
    rows = []
    for env_id in (ENV, "Pendulum-v1"):
        simulator = Simulator(env_id)
        obs, action = (rng.uniform(-1, 1, (100, size)) for size in simulator.sizes)
        columns = {"obs": obs, "action": action, "reward": obs[:, 0], "terminal": np.ones(len(obs))}
        dataset = datasets.load(columns, env_id)
        args = td3.resolve_defaults(td3.Args(), dataset)
        (state,) = td3.create_run_states(args, dataset, runs.expand_grid(args, td3.Hyperparameters._fields))
        episodes = simulator.rollout(td3.export(dataset, state.policy), args.eval_episodes)
        seconds = measure_seconds(partial(td3.evaluate, args, dataset, state))
        env_seconds = measure_seconds(partial(replay_episodes, gym.make(env_id), episodes))
        rows.append([env_id, f"{seconds:.3f} s", f"{env_seconds:.3f} s", f"{seconds / env_seconds:.2f}×"])
    return format_table(["Env", "Evaluation, 10 episodes", "Stepping the envs alone", "Ratio"], rows)


@jax.enable_x64(True)
def report_gp(directory: Path) -> str:
    rows = []
    for row_count in (100, 2000):
        dataset = datasets.load(write_random_data(directory, row_count))
        seconds = time_steps("gp_pvp --inducing None", dataset, 5).step_seconds
        cholesky_seconds = measure_seconds(partial(jax.jit(jnp.linalg.cholesky), jnp.eye(row_count) + 1))
        times = [f"{1e3 * seconds:.1f} ms", f"{1e3 * cholesky_seconds:.2f} ms"]
        rows.append(["exact", f"{row_count:,}", *times, f"{seconds / cholesky_seconds:.1f}×"])
    for row_count in (20_000, 200_000):
        dataset = datasets.load(write_random_data(directory, row_count))
        seconds = time_steps("gp_pvp --inducing 500", dataset, 1).step_seconds
        rows.append(["500 inducing points", f"{row_count:,}", f"{1e3 * seconds:.0f} ms"])
    return format_table(["GP", "Transitions", "Step", "One Cholesky", "Ratio"], rows)


def main(
    only: tuple[Section, ...] = ("throughput", "updates", "sizes", "grid", "evaluation", "gp"),
    command: str = "pvp_td3",
    rows: int = ROW_COUNT,
    steps: int = 1000,
    grid_size: int = GRID_SIZE,
) -> None:
    """Prints the tables of docs/speed.md. Run it on an idle machine.

    Args:
        only: The tables to print. `updates` needs `make peer`.
        command: The script, with any flags, that `throughput` times.
        rows: Transitions for `throughput`, `updates` and `grid`.
        steps: Steps in each timing of `throughput` and `updates`.
        grid_size: Runs in the grid of `throughput`.
    """
    devices = f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}"
    print(f"{os.cpu_count()} cores, {devices}, Python {platform.python_version()}, JAX {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as directory_name, runs.exit_on_error():
        directory = Path(directory_name)
        reports: dict[Section, Callable[[], str]] = {
            "throughput": partial(report_throughput, directory, command, rows, steps, grid_size),
            "updates": partial(report_updates, directory, rows, steps),
            "sizes": partial(report_sizes, directory),
            "grid": partial(report_grid, directory, rows),
            "evaluation": report_evaluation,
            "gp": partial(report_gp, directory),
        }
        for section in only:
            print(reports[section](), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
