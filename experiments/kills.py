"""Kills a grid at random moments, resumes it each time, and compares the result with an uninterrupted run's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

STEPS_PER_KILL = 300  # Enough that the run is still unfinished at the last kill.
START_UP_KILL_INTERVAL = 4  # One kill in this many comes during start-up; the others follow a new checkpoint.
START_UP_SECONDS = 5.0
TRAINING_SECONDS = 0.3  # Several evaluations and checkpoints.
POLL_SECONDS = 0.002
RESULT_FILES = ("policy-0.safetensors", "policy-1.safetensors", "metrics.jsonl", "summary.json")


def count_rows(directory: Path) -> int:
    path = directory / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def wait_for_checkpoint(process: subprocess.Popen, directory: Path) -> None:
    initial_row_count = count_rows(directory)
    while count_rows(directory) <= initial_row_count and process.poll() is None:
        time.sleep(POLL_SECONDS)


def main(kills: int = 20, seed: int = 0) -> None:
    rng = random.Random(seed)
    flags = ["--seed", "0", "1", "--hidden", "32", "--eval-every", "50", "--steps", str(STEPS_PER_KILL * kills)]
    command = [sys.executable, "-m", "algorithms.pvp_td3", *flags, "--resume", "--out"]
    with tempfile.TemporaryDirectory() as directory:
        reference = Path(directory, "reference")
        interrupted = Path(directory, "interrupted")
        subprocess.run([*command, reference], check=True, capture_output=True)
        for index in range(kills):
            process = subprocess.Popen([*command, interrupted], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            with process:
                if index % START_UP_KILL_INTERVAL == 0:
                    time.sleep(rng.uniform(0, START_UP_SECONDS))
                else:
                    wait_for_checkpoint(process, interrupted)
                    time.sleep(rng.uniform(0, TRAINING_SECONDS))
                process.kill()
            print(f"kill {index + 1}: exit status {process.returncode}, {count_rows(interrupted)} rows", flush=True)
        subprocess.run([*command, interrupted], check=True, capture_output=True)
        for name in RESULT_FILES:
            if (reference / name).read_bytes() != (interrupted / name).read_bytes():
                sys.exit(f"{name} differs from the uninterrupted run's")
    print("The policies, metrics and summary equal the uninterrupted run's, byte for byte.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
