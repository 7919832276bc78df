"""One training command of a table, and its run directory."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from algorithms.table.tasks import Task

ALGORITHM_DIRECTORY = Path(__file__).parents[1]
BASELINES = {"cloning": Path(__file__).with_name("cloning.py")}
MAX_NAME_LENGTH = 60  # Of a directory, in characters of up to four bytes: file systems allow 255 bytes.


@dataclass(frozen=True)
class Job:
    task: Task
    algorithm: str  # A script with its flags, as the user gave it.
    seed: int
    directory: Path
    command: tuple[str, ...]

    def read_rows(self) -> list[dict[str, Any]]:
        path = self.directory / "metrics.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [row for row in map(json.loads, lines) if row["step"] <= self.task.steps]

    def is_finished(self) -> bool:
        last_rows = {row.get("run"): row for row in self.read_rows()}.values()
        return bool(last_rows) and all(row["step"] == self.task.steps or row["diverged"] for row in last_rows)

    def run(self, cores: Sequence[int] = (), gpu: str | None = None) -> None:
        """Raises ChildProcessError unless the run finishes."""
        variables = get_child_variables(gpu)
        with psutil.Popen(self.command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            try:
                if cores:
                    child.cpu_affinity(list(cores))
                _, errors = child.communicate()
            except BaseException:
                child.kill()
                raise
        if not self.is_finished():
            raise ChildProcessError(f"exit status {child.returncode}: {errors.decode(errors='replace').strip()}")

    def __call__(self) -> None:
        """submitit's entry point. It ignores SIGTERM and requeues on the signal that follows, so the child must too."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.run()

    def checkpoint(self) -> object:
        """submitit calls this on preemption. The requeued job resumes from its directory."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def get_child_variables(gpu: str | None = None) -> dict[str, str]:
    """The environment of a job, in which a script at any path imports this copy of `envs`."""
    import_paths = [str(ALGORITHM_DIRECTORY.parent), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
        "TQDM_DISABLE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if gpu is not None:
        variables["CUDA_VISIBLE_DEVICES"] = gpu
    return os.environ | variables


def find_script(name: str, baselines: Mapping[str, Path]) -> Path:
    stock_script = ALGORITHM_DIRECTORY / f"{name.replace('-', '_')}.py"
    script = Path(name) if name.endswith(".py") else baselines.get(name, stock_script)
    if not script.is_file():
        raise ValueError(f"--algorithms: {name} is neither a script's name or path, nor one of {', '.join(baselines)}")
    return script


def format_directory_name(text: str) -> str:
    return re.sub(r"\W", "_", text)[-MAX_NAME_LENGTH:]


def create_job(
    task: Task,
    algorithm: str,
    seed: int,
    eval_every: int,
    output_directory: Path,
    baselines: Mapping[str, Path] = BASELINES,
) -> Job:
    name, *flags = shlex.split(algorithm)
    script = find_script(name, baselines)
    settings = {"env": task.env, "eval-every": eval_every, "eval-episodes": task.episode_count}
    # Whatever changes the result changes the directory, so a finished run is never taken for another.
    checksum = zlib.crc32(repr([algorithm, settings, task.fingerprint]).encode() + script.read_bytes())
    directory = output_directory / format_directory_name(task.name)
    directory /= f"{format_directory_name(algorithm)}-{checksum:08x}/seed-{seed}"

    settings |= {"dataset": task.dataset, "seed": seed, "steps": task.steps, "out": str(directory)}
    for flag in flags:
        if flag.partition("=")[0].removeprefix("--").replace("_", "-") in settings:
            raise ValueError(f"the table sets {flag} itself; remove it from '{algorithm}'")
    flags += [f"--{flag}={value}" for flag, value in settings.items() if value is not None]
    if name not in baselines:
        flags.append("--resume")
    return Job(task, algorithm, seed, directory, (sys.executable, str(script), *flags))
