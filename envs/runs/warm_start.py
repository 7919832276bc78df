"""--init: reads the networks of a stored run, of any format, as the same functions in another dataset's scaling."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from envs.datasets import Dataset
from envs.policy import Layers, Policy, Scaling, compute_input_conversion, get_dense_layers
from envs.runs import checkpoint
from envs.runs.config import locate_policy

Params = Any

MAX_SCALE_RATIO = 10  # Critics whose value scale differs by more were trained on other rewards.


def get_shapes(layers: Layers) -> list[tuple[int, ...]]:
    return [weight.shape for weight, _ in layers]


def replace_layers(params: Params, layers: Layers) -> Params:
    dtype = params["params"]["Dense_0"]["kernel"].dtype
    replacements = {
        f"Dense_{index}": {"kernel": weight.astype(dtype), "bias": bias.astype(dtype)}
        for index, (weight, bias) in enumerate(layers)
    }
    return {"params": params["params"] | replacements}


def compute_action_conversion(old: Scaling, new: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """The gain and offset that turn an action in the new scaling into the old."""
    old_range = old.action_high - old.action_low
    centre_shift = (new.action_high + new.action_low) - (old.action_high + old.action_low)
    return (new.action_high - new.action_low) / old_range, centre_shift / old_range


def load_actor(source: str, dataset: Dataset, params: Params) -> Params:
    """`params` with the stored policy's layers. It is the same function if the action bounds are the same."""
    directory, index = locate_policy(source)
    path = directory / f"policy-{index}.safetensors"
    stored = Policy.load(path)
    stored.check_columns(dataset.scaling, path)
    layers = list(stored.layers)
    matrix, offset = compute_input_conversion(stored.scaling, dataset.scaling)
    weight, bias = layers[0]
    layers[0] = (matrix @ weight, bias + offset @ weight)
    if get_shapes(layers) != get_shapes(get_dense_layers(params)):
        raise ValueError(f"{path} needs --hidden {len(bias)} and a depth of {len(layers) - 1}")
    action_gain, action_offset = compute_action_conversion(stored.scaling, dataset.scaling)
    weight, bias = layers[-1]
    layers[-1] = (weight / action_gain, (bias - action_offset) / action_gain)  # To first order in the tanh.
    return replace_layers(params, layers)


def read_state(directory: Path, index: int, default_scaling: Scaling) -> tuple[checkpoint.StateDict, Scaling]:
    """One run's state, which is empty without a checkpoint, and the scaling that it was trained in."""
    if (directory / checkpoint.FILE_NAME).exists():
        stored = checkpoint.read_checkpoint(directory)
        return stored.states[index], stored.scaling
    policy_path = directory / f"policy-{index}.safetensors"
    scaling = Policy.load(policy_path).scaling if policy_path.exists() else default_scaling
    return checkpoint.read_format_1_state(directory, index), scaling


def convert_critics(source: str, dataset: Dataset, value_offset: float, value_scale: float) -> Layers:
    """The layers of all stored critics, in this dataset's units. Raises ValueError if there are no usable ones."""
    state, scaling = read_state(*locate_policy(source), dataset.scaling)
    critics = state.get("critics") or state.get("critic") or {}
    layers = get_dense_layers(critics.get("params", {}))
    if not layers or not all(np.isfinite(weight).all() for weight, _ in layers):
        raise ValueError(f"{source} stores no usable critics")
    value_gain = state.get("value_scale", value_scale) / value_scale
    value_shift = (state.get("value_offset", value_offset) - value_offset) / value_scale
    if not 1 / MAX_SCALE_RATIO < value_gain < MAX_SCALE_RATIO:
        raise ValueError(f"{source} was trained on rewards of another scale")

    obs_matrix, obs_offset = compute_input_conversion(scaling, dataset.scaling)
    action_gain, action_offset = compute_action_conversion(scaling, dataset.scaling)
    is_first_layer = True
    for index, (weight, bias) in enumerate(layers):
        if is_first_layer:
            obs_weight, action_weight = np.split(weight, [len(obs_offset)])
            bias = bias + obs_offset @ obs_weight + action_offset @ action_weight
            weight = np.vstack([obs_matrix @ obs_weight, action_gain[:, None] * action_weight])
        is_last_layer = len(bias) == 1
        layers[index] = (value_gain * weight, value_gain * bias + value_shift) if is_last_layer else (weight, bias)
        is_first_layer = is_last_layer
    return layers


def load_critics(source: str, dataset: Dataset, params: Params, value_offset: float, value_scale: float) -> Params:
    """`params` with the stored critics' layers, or unchanged, with the reason on stderr, if those do not fit."""
    try:
        layers = convert_critics(source, dataset, value_offset, value_scale)
        if get_shapes(layers) != get_shapes(get_dense_layers(params)):
            raise ValueError(f"{source} has critics of another shape")
    except ValueError as error:
        print(f"The critics are initialised at random: {error}.", file=sys.stderr)
        return params
    return replace_layers(params, layers)
