"""The checkpoint file, and the conversion of older formats' states to the current field names."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization

from envs.files import open_atomic
from envs.policy import Scaling

StateDict = dict[str, Any]

FILE_NAME = "checkpoints/latest.msgpack"
RUN_FIELDS = {  # Formats 1 and 2 keep these scalars in a dict named `run`.
    "centre": "value_offset",
    "unit": "value_scale",
    "mu": "prior_mean",
    "doubt": "prior_strength",
    "td_error": "td_error",
}


class Checkpoint(NamedTuple):
    states: list[StateDict]
    rows: list[dict[str, Any]]  # The content of metrics.jsonl.
    scaling: Scaling  # In which the networks were trained.


def format_rows(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def is_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def write_checkpoint(directory: Path, states: list[Any], rows: list[dict[str, Any]], scaling: Scaling) -> None:
    content = {"states": states, "metrics": format_rows(rows), "scaling": scaling.to_tensors()}
    path = directory / FILE_NAME
    path.parent.mkdir(exist_ok=True)
    with open_atomic(path) as file:
        file.write(serialization.to_bytes(content))


def migrate_state(state: StateDict) -> StateDict:
    """A state of format 1 or 2 under the current field names."""
    scalars = state.pop("run", {})
    return state | {RUN_FIELDS[name]: value for name, value in scalars.items() if name in RUN_FIELDS}


def read_checkpoint(directory: Path) -> Checkpoint:
    """Reads format 2 or 3."""
    path = directory / FILE_NAME
    try:
        content = serialization.msgpack_restore(path.read_bytes())
        if "states" in content:
            states = list(content["states"].values())
            metrics = content["metrics"]
            scaling = Scaling.from_tensors(content["scaling"])
        else:
            states = [migrate_state(state) for state in content["0"].values()]
            metrics = content["1"]
            scaling = Scaling(*content["2"].values())
        return Checkpoint(states, [json.loads(line) for line in metrics.splitlines()], scaling)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error})") from error


def read_format_1_state(directory: Path, index: int) -> StateDict:
    """One run's state from an Orbax checkpoint, or an empty dict if there is none."""
    steps = [int(path.name) for path in directory.glob("checkpoints/*") if path.name.isdecimal()]
    if not steps:
        return {}
    import orbax.checkpoint as ocp  # It is slow to import.

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of a metadata file that it does not need.
    path = directory.resolve() / f"checkpoints/{max(steps)}/default"
    reader = ocp.PyTreeCheckpointer()
    try:
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(path).item_metadata.tree)
        stacked_states = reader.restore(path, restore_args=restore_args)
    except Exception as error:  # Orbax raises the base class for an array that it cannot read.
        raise ValueError(f"{path} is damaged ({type(error).__name__})") from error
    return migrate_state(jax.tree.map(lambda leaf: leaf[index], stacked_states))
