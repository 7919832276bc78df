"""Opens a run directory under a lock, and writes its files in an order that survives a crash at any point."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from flax import serialization

from envs.datasets import Dataset
from envs.files import open_atomic
from envs.policy import Policy
from envs.runs import checkpoint, compatibility, config, report

Row = dict[str, Any]
State = TypeVar("State")


@dataclass
class RunDirectory:
    """The files of one command: a grid of runs, each known by its index."""

    path: Path
    script: Path
    config: config.Config
    dataset: Dataset  # In the scaling that a resumed run was trained in.
    labels: list[Row]  # For each run: its seed, its alpha and any other flag that varies in the grid.
    rows: list[Row] = field(default_factory=list)  # The content of metrics.jsonl.
    stored_states: list[checkpoint.StateDict] = field(default_factory=list)
    policies: dict[int, Policy] = field(default_factory=dict)  # By index, as last saved.

    @property
    def step(self) -> int:
        """The step of the last evaluation."""
        return self.rows[-1]["step"] if self.rows else 0

    @property
    def active_indices(self) -> list[int]:
        """The runs that have not diverged."""
        diverged = {row["run"] for row in self.rows if row["diverged"]}
        return [index for index in range(len(self.labels)) if index not in diverged]

    @property
    def evaluated_indices(self) -> list[int]:
        """The runs whose policy file can be rebuilt. Format 2 stores a diverged run's non-finite state."""
        indices = {row["run"] for row in self.rows if not row["diverged"]}
        for index, state in enumerate(self.stored_states):
            if not checkpoint.is_finite(state.get("actor")):
                indices.discard(index)
        return sorted(indices)

    def restore_states(self, states: list[State]) -> list[State]:
        """The checkpoint's states in the types of `states`, which also supply any field that it lacks."""
        if not self.stored_states:
            return states
        restored = []
        for state, stored in zip(states, self.stored_states, strict=True):
            fields = {name: stored.get(name, value) for name, value in serialization.to_state_dict(state).items()}
            restored.append(serialization.from_state_dict(state, fields))
        return restored

    def write_file(self, name: str, content: bytes) -> None:
        with open_atomic(self.path / name) as file:
            file.write(content)

    def write_config(self) -> None:
        """Marks the run as unfinished, and records its settings and script."""
        (self.path / "summary.json").unlink(missing_ok=True)
        self.write_file(config.FILE_NAME, json.dumps(self.config, indent=2).encode())
        source = self.script.read_bytes()
        copy = self.path / "script.py"
        if copy.exists() and copy.read_bytes() != source:  # The run continues after an upgrade.
            copy.replace(self.path / f"script-until-step-{self.step}.py")
        self.write_file(copy.name, source)

    def save_policy(self, index: int, policy: Policy) -> str:
        """Saves it with the dataset's support, and returns the file's name."""
        name = f"policy-{index}.safetensors"
        replace(policy, support=self.dataset.support).save(self.path / name)
        self.policies[index] = policy
        return name

    def add_row(self, index: int, step: int, metrics: Row) -> Row:
        """Records an evaluation, which the next checkpoint writes."""
        self.rows.append(
            {"run": index, "alpha": None} | self.labels[index] | {"step": step, "diverged": False} | metrics
        )
        return self.rows[-1]

    def save_checkpoint(self, states: list[Any]) -> None:
        checkpoint.write_checkpoint(self.path, states, self.rows, self.dataset.scaling)
        self.write_metrics()

    def write_metrics(self) -> None:
        self.write_file("metrics.jsonl", checkpoint.format_rows(self.rows).encode())

    def write_summary(self, summary: Row) -> Row:
        """Marks the run as finished."""
        self.write_metrics()
        self.write_file("summary.json", json.dumps(summary, indent=2).encode())
        print(f"Saved in {self.path}")
        return summary

    def finish(self) -> Row:
        """Reports a training command's curves and last metrics, and returns its summary."""
        finals: list[Row] = [{"steps": 0, "return": None, "score": None, "policy": None} for _ in self.labels]
        for row in self.rows:
            finals[row["run"]] |= row if row["diverged"] else row | {"steps": row["step"]}
        first_policy = self.policies[min(self.policies)] if self.policies else None
        report.report_training(self.dataset, self.rows, self.labels, self.path, first_policy)
        return self.write_summary({"transitions": self.dataset.row_count, "runs": finals})


def select_labels(grid: list[Row]) -> list[Row]:
    varied = {name for name in grid[0] if any(values[name] != grid[0][name] for values in grid)}
    names = [name for name in grid[0] if name in varied or name in (*config.LIST_FLAGS, "policy")]
    return [{name: values[name] for name in names} for values in grid]


def has_been_evaluated(path: Path, stored: config.Config) -> bool:
    """Whether a checkpoint was written. A command without --eval-every writes none."""
    return "eval_every" in stored and any((path / name).exists() for name in ("metrics.jsonl", "figure.png"))


def resume_run(run: RunDirectory, args: Any) -> None:
    """Loads the stored run into `run`, or raises ValueError with the cause and the command that starts from it."""
    stored = config.read_config(run.path)
    loaded_lag_count = run.dataset.lag_count
    conflicts = compatibility.find_conflicts(stored, run.config)
    if not conflicts and (run.path / checkpoint.FILE_NAME).exists():
        try:
            run.stored_states, run.rows, scaling = checkpoint.read_checkpoint(run.path)
            run.dataset = run.dataset.with_scaling(scaling)
        except ValueError as error:
            conflicts.append(str(error))
    elif not conflicts and has_been_evaluated(run.path, stored):
        conflicts.append(f"its checkpoint is gone ({run.path / checkpoint.FILE_NAME})")
    if conflicts:
        command = compatibility.format_init_command(run.script, run.path, args, stored, run.config)
        raise ValueError(f"cannot resume {run.path}: {'; '.join(conflicts)}. To start from it: {command}")
    if run.step and run.step > args.steps:
        raise ValueError(f"{run.path} has already run {run.step} steps; --steps cannot be fewer")
    upgrade = compatibility.describe_upgrade(stored, run.config)
    if upgrade:
        print(upgrade, file=sys.stderr)
    if run.dataset.lag_count != loaded_lag_count:
        print(
            f"The run keeps history = {run.dataset.lag_count}, with which it began. A new run, which --init can start "
            f"from this one, would have history = {loaded_lag_count}.",
            file=sys.stderr,
        )
    run.config["id"] = stored["id"]
    run.config["is_stock_script"] |= stored.get("is_stock_script", False)  # Its stored copy may be the one running.


@contextmanager
def open_run(
    algorithm: str, script: str, args: Any, dataset: Dataset, grid: list[Row], inputs: Row | None = None
) -> Iterator[RunDirectory]:
    """Locks a new run directory, or the one to resume. `inputs` holds checksums of any inputs besides the dataset."""
    run_id = os.urandom(4).hex()
    path = Path(args.out or f"runs/{algorithm}-{time.strftime('%Y%m%d-%H%M%S')}-{run_id}")
    inputs = {"fingerprint": dataset.compute_fingerprint()} | (inputs or {})
    settings = config.create_config(algorithm, Path(script), args, inputs)
    run = RunDirectory(path, Path(script), settings, dataset, select_labels(grid))
    is_stored = args.resume and (path / config.FILE_NAME).exists()
    if not is_stored and any(path.glob("[!.]*")):
        raise ValueError(f"{path} is not empty; choose another --out, or pass --resume to continue its run")
    try:
        lock = FileLock(path / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise ValueError(f"another command is using --out {path}") from error
    with lock:
        if is_stored:
            resume_run(run, args)
        run.config.setdefault("id", run_id)
        run.config["working_directory"] = os.path.relpath(Path.cwd(), path.resolve())
        yield run


def check_convergence(summary: Row) -> None:
    diverged = [run["run"] for run in summary["runs"] if run["diverged"]]
    if diverged:
        raise ValueError(f"runs {diverged} went non-finite; their last finite results, if they had any, are kept")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Ends a command with a message and status 1, in place of a traceback, on an error that its user can correct."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. To continue, pass --resume with the run directory as --out.")
