"""Times the main commands from launch to exit, on small and large logs of a control loop. Run it on an idle machine."""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import tyro

from algorithms.table.jobs import get_child_variables
from algorithms.table.reports import format_table
from experiments.loop_verdicts import LOOPS
from experiments.loops import WARMUP_STEP_COUNT, PIPolicy, Plant

LOOP = LOOPS["two-by-two"]
EPISODE_LENGTH = 3000
# Few steps, so that the times show what grows with the input. Later commands read the policy that the first one saves.
COMMANDS = (
    "algorithms.pvp_td3 --dataset logs.csv --steps 100 --out run",
    "algorithms.pvp_sac --dataset logs.csv --steps 100",
    "algorithms.pvp_td3 --dataset logs.csv --steps 100 --paper",
    "algorithms.pvp_sac --dataset logs.csv --steps 100 --paper",
    "algorithms.mb_pvp --dataset logs.csv --steps 100",
    "algorithms.gp_pvp --dataset logs.csv --steps 1",
    "algorithms.policy_selection --dataset logs.csv --steps 100",
    "algorithms.policy_evaluation --dataset logs.csv --policy run/policy-0.safetensors",
    "envs.commands.inspect_data logs.csv",
    "envs.commands.export_policy run/policy-0.safetensors policy.onnx",
)
# A child inherits its parent's peak memory, so a small process launches the command and reports it.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class CommandCost(NamedTuple):
    seconds: float
    peak_gigabytes: float


def measure_command(module: str, *flags: object, directory: Path) -> CommandCost:
    """Runs in `directory`, with an empty compilation cache."""
    command = [sys.executable, "-m", module, *map(str, flags)]
    with tempfile.TemporaryDirectory() as cache_directory:
        variables = get_child_variables() | {"JAX_COMPILATION_CACHE_DIR": cache_directory}
        start_time = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], cwd=directory, env=variables)
        return CommandCost(time.perf_counter() - start_time, int(output) / 1e6)


def write_logs(path: Path, row_count: int) -> None:
    plant = Plant(LOOP, copy_count=-(-row_count // EPISODE_LENGTH), seed=0)
    controller = PIPolicy(LOOP, dither_seed=1).create_controller()
    plant.run(controller, WARMUP_STEP_COUNT)
    obs, action, reward = (np.concatenate(array.swapaxes(0, 1)) for array in plant.run(controller, EPISODE_LENGTH))
    table = pd.DataFrame({"episode": np.arange(len(reward)) // EPISODE_LENGTH, "reward": reward})
    table = table.join(pd.DataFrame(obs).add_prefix("obs_")).join(pd.DataFrame(action).add_prefix("action_"))
    table.head(row_count).to_csv(path, index=False, float_format="%.4f")


def main(rows: tuple[int, ...] = (3000, 300_000), commands: tuple[str, ...] = COMMANDS) -> None:
    """Prints each command's time and peak memory.

    Args:
        rows: The sizes of the logs. A loop's usual log has about 30,000 rows.
        commands: Each is a module and its flags, and finds the logs in logs.csv.
    """
    table = [[command] for command in commands]
    for row_count in rows:
        with tempfile.TemporaryDirectory() as directory:
            write_logs(Path(directory, "logs.csv"), row_count)
            for command, cells in zip(commands, table, strict=True):
                cost = measure_command(*shlex.split(command), directory=Path(directory))
                cells.append(f"{cost.seconds:.1f} s, {cost.peak_gigabytes:.2f} GB")
                print(f"{row_count:,} rows, {command}: {cells[-1]}", file=sys.stderr)
    print(format_table(["Command", *(f"{row_count:,} rows" for row_count in rows)], table))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
