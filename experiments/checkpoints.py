"""Reads a training run's networks back from its checkpoint."""

from pathlib import Path
from types import ModuleType
from typing import Any

from flax import serialization

from envs import runs
from envs.datasets import Dataset
from envs.runs.checkpoint import read_checkpoint


def load_state(algorithm: ModuleType, args: Any, dataset: Dataset, index: int = 0) -> Any:
    """The `AgentState` of one run of the grid that `algorithm.train(args, dataset)` wrote to `args.out`."""
    args = algorithm.resolve_defaults(args, dataset)
    grid = runs.expand_grid(args, algorithm.Hyperparameters._fields)
    (template,) = algorithm.create_run_states(args, dataset, [grid[index]])
    return serialization.from_state_dict(template, read_checkpoint(Path(args.out)).states[index])
