"""A deterministic policy in NumPy, from raw observations to actions in the data's units, and its safetensors file."""

import json
import re
import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from envs.controllers import ArrayFunction, Controller, HistoryController, StatelessController
from envs.files import open_atomic
from envs.history import join_history
from envs.scaling import Scaling, compute_input_conversion
from envs.support import Support

if TYPE_CHECKING:
    from envs.datasets.dataset import Dataset

__all__ = ["Layers", "Policy", "Scaling", "check_export", "compute_input_conversion", "get_dense_layers"]

Layers = list[tuple[np.ndarray, np.ndarray]]  # A weight and a bias for each layer.

ACTIVATIONS: dict[str, ArrayFunction] = {  # As jax.nn defines them.
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "tanh": np.tanh,
}
FORMAT_VERSIONS = ("1", "2", "3")
SUPPORT_TENSORS = [f"logged_{name}" for name in Support._fields]
EXPORT_CHECK_ROW_COUNT = 256  # More rows catch rarer differences, and delay training.
EXPORT_TOLERANCE = 1e-3  # In network units: above the rounding error of JAX, below any difference in architecture.


@dataclass(frozen=True)
class Policy:
    """A multilayer perceptron with a tanh output."""

    layers: Layers
    scaling: Scaling
    activation: str = "relu"
    support: Support | None = None  # Of the logs that it was trained on.

    @property
    def dtype(self) -> np.dtype:
        """The precision in which it takes observations."""
        return self.scaling.obs_dtype

    @property
    def lag_count(self) -> int:
        """The number of earlier rows that it reads."""
        return self.scaling.lag_count

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        if self.lag_count:
            raise ValueError(
                f"this policy also reads earlier steps (history = {self.lag_count}): call "
                "`controller = policy.create_controller()` once, and then `controller(obs)` at each step"
            )
        network_obs = self.scaling.scale_obs(np.asarray(obs, self.dtype))
        return self.scaling.unscale_action(self.compute_scaled_action(network_obs))

    def compute_scaled_action(self, network_obs: np.ndarray) -> np.ndarray:
        """The network alone, with its output in [-1, 1]."""
        *hidden_layers, (output_weight, output_bias) = self.layers
        hidden = network_obs
        for weight, bias in hidden_layers:
            hidden = ACTIVATIONS[self.activation](hidden @ weight + bias)
        return np.tanh(hidden @ output_weight + output_bias)

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller:
        """A function to call once a step. The arguments are the rows before its first step, oldest first."""
        if not self.lag_count:
            return StatelessController(self)
        return HistoryController(self.compute_scaled_action, self.scaling, join_history(observations, actions))

    def outside(self, obs: np.ndarray) -> np.ndarray:
        """Whether each observation lies outside what was logged, or holds a NaN."""
        if self.support is None:
            raise ValueError("this policy file has no record of its logs; train it again, with --init to keep it")
        return ~self.support.contains(self.scaling.scale_obs(np.asarray(obs, self.dtype)))

    def check_sizes(self, obs_size: int, action_size: int, name: str | Path) -> None:
        own_obs_size = len(self.scaling.obs_mean)
        own_action_size = len(self.scaling.action_low)
        if (own_obs_size, own_action_size) != (obs_size, action_size):
            raise ValueError(
                f"{name} maps {own_obs_size} observations to {own_action_size} actions, "
                f"but the task has {obs_size} and {action_size}"
            )

    def check_columns(self, data_scaling: Scaling, name: str | Path) -> None:
        """Refuse data of other sizes, or whose columns have other names or come in another order."""
        self.check_sizes(len(data_scaling.obs_mean), len(data_scaling.action_low), name)
        for own_names, data_names in (
            (self.scaling.obs_names, data_scaling.obs_names),
            (self.scaling.action_names, data_scaling.action_names),
        ):
            if own_names and data_names and list(map(str.lower, own_names)) != list(map(str.lower, data_names)):
                raise ValueError(
                    f"{name} has the columns {', '.join(own_names)}, but the data has {', '.join(data_names)}"
                )

    def compute_checksum(self) -> int:
        """Of everything that determines its actions."""
        checksum = self.scaling.compute_checksum(zlib.crc32(self.activation.encode()))
        for weight, bias in self.layers:
            checksum = zlib.crc32(np.asarray(weight).tobytes() + np.asarray(bias).tobytes(), checksum)
        return checksum

    def get_column_metadata(self) -> dict[str, str]:
        """The column names as JSON lists, where the data named them."""
        columns = {"obs_names": self.scaling.obs_names, "action_names": self.scaling.action_names}
        return {key: json.dumps(names) for key, names in columns.items() if names}

    def save(self, path: str | Path) -> None:
        """Write the lowest format version that can hold it, so that a reader refuses only what it would misread."""
        tensors = {}
        for index, (weight, bias) in enumerate(self.layers):
            tensors[f"weight_{index}"] = weight
            tensors[f"bias_{index}"] = bias
        if self.support is not None:
            tensors.update(zip(SUPPORT_TENSORS, self.support, strict=True))
        tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}

        if self.lag_count:
            metadata = {"format_version": "3", "activation": self.activation}
        elif self.activation != "relu":
            metadata = {"format_version": "2", "activation": self.activation}
        else:
            metadata = {"format_version": "1"}
        content = serialize_tensors(tensors | self.scaling.to_tensors(), metadata | self.get_column_metadata())
        with open_atomic(Path(path)) as file:
            file.write(content)

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        try:
            metadata = read_metadata(path)
            version = metadata.get("format_version")
            if version not in FORMAT_VERSIONS:
                raise ValueError(f"its format version is {version}; this release reads {', '.join(FORMAT_VERSIONS)}")
            tensors = safetensors.numpy.load_file(path)
            layer_count = max(1, sum(name.startswith("weight_") for name in tensors))
            layers = [(tensors[f"weight_{index}"], tensors[f"bias_{index}"]) for index in range(layer_count)]
            scaling = Scaling.from_tensors(tensors)._replace(
                obs_names=tuple(json.loads(metadata.get("obs_names", "[]"))),
                action_names=tuple(json.loads(metadata.get("action_names", "[]"))),
            )
            support = Support(*(tensors[name] for name in SUPPORT_TENSORS)) if SUPPORT_TENSORS[0] in tensors else None
            policy = cls(layers, scaling, metadata.get("activation", "relu"), support)
            if not np.isfinite(policy.create_controller()(scaling.obs_mean)).all():
                raise ValueError("its actions are not finite")
        except (OSError, LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is not a usable policy file: {error}") from error
        return policy


def read_metadata(path: str | Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def serialize_tensors(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    """A safetensors file with its header's keys sorted. The library writes the metadata in a random order."""
    content = safetensors.numpy.save(tensors, metadata)
    header_start = 8  # After the header's length, a 64-bit integer.
    header_length = int.from_bytes(content[:header_start], "little")
    header_end = header_start + header_length
    header = json.loads(content[header_start:header_end])
    sorted_header = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    return content[:header_start] + sorted_header.ljust(header_length) + content[header_end:]


def get_dense_layers(params: Mapping[str, Any], name: str = r"\w+_\d+") -> Layers:
    """A Flax module's layers that match the pattern `name`: by default the unnamed ones, in order of creation."""
    if "kernel" in params:
        return [(params["kernel"], params["bias"])]
    keys = [key for key in params if re.fullmatch(f"params|{name}", key)]
    keys.sort(key=lambda key: (len(key), key))  # Dense_9 comes before Dense_10.
    return [layer for key in keys for layer in get_dense_layers(params[key], name)]


def reload_policy(policy: Policy) -> Policy:
    """The policy that its users would get from its file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "policy.safetensors")
        policy.save(path)
        try:
            is_standard_format = "format_version" in read_metadata(path)
        except (OSError, safetensors.SafetensorError):
            is_standard_format = False
        if is_standard_format:
            return Policy.load(path)
        # A subclass's own format: `Policy.load` refuses it, so only the subclass can read it back.
        has_own_loader = type(policy).load.__code__ is not Policy.load.__code__
        return type(policy).load(path) if has_own_loader else policy


def check_export(create_policy: Callable[[], Policy], dataset: "Dataset", compute_actor_action: ArrayFunction) -> None:
    """Raise ValueError unless the policy, and also its saved file, take the actor's actions on logged rows.

    `compute_actor_action` maps network observations to actions in [-1, 1], before `max_action_change` is applied.
    """
    rows = np.linspace(0, dataset.row_count - 1, min(dataset.row_count, EXPORT_CHECK_ROW_COUNT)).astype(int)
    actor_action = np.asarray(compute_actor_action(dataset.scaled.get_obs(rows)))
    expected = actor_action
    if dataset.scaling.max_action_change is not None:
        expected = actor_action.clip(*dataset.scaled.get_action_bounds(rows))
    # Raw actions are float32, which resolves a narrow range far from zero only coarsely.
    low, high = dataset.scaling.action_low, dataset.scaling.action_high
    tolerance = EXPORT_TOLERANCE + 8 * np.spacing(np.maximum(np.abs(low), np.abs(high))) / (high - low)

    def check_actions(policy: Policy, message: str) -> None:
        if not (np.abs(dataset.compute_scaled_actions(policy, rows) - expected) <= tolerance).all():
            raise ValueError(message)

    try:
        policy = create_policy()
        check_actions(policy, "their actions differ")
        check_actions(reload_policy(policy), "the saved file, once reloaded, takes other actions")
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"this actor cannot be saved, as `export` returns another function ({error}). Edit `export` to match "
            f"the actor; a Policy's activation may be {', '.join(ACTIVATIONS)}"
        ) from error
