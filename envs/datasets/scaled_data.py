"""The transitions in the networks' units, stored compactly for sampling on a device."""

import math
from typing import Any, NamedTuple

import numpy as np

from envs.datasets.transitions import Transitions
from envs.history import HistoryEncoder
from envs.scaling import Scaling

Array = Any  # A NumPy or a JAX array; this package does not import JAX.

BLOCK_SIZE = 2**20  # Numbers processed at a time: more need more temporary memory, fewer more calls.
ALIGNMENT = 64  # In bytes. JAX on a CPU shares the memory of an array that is so aligned, and copies any other.


class Window(NamedTuple):
    """A state in network units, before its history is encoded."""

    obs: Array  # (..., obs_size): the current observation alone.
    history: Array  # (..., lag_count, obs_size + action_size), oldest first. lag_count may be 0.

    def advance(self, action: Array, next_obs: Array) -> "Window":
        """The state one step later."""
        xp = next_obs.__array_namespace__()
        newest_row = xp.concat([self.obs, action], axis=-1)
        history = xp.concat([self.history, newest_row[..., None, :]], axis=-2)
        return Window(next_obs, history[..., 1:, :])


class ScaledData(NamedTuple):
    """A JAX pytree. Its methods take an integer array of rows, in NumPy or, after `jax.device_put`, inside `jit`."""

    obs_table: Array  # Each row's observation, then the next observations that are not the following row's.
    next_obs_indices: Array  # Into obs_table.
    action: Array
    step_indices: Array = None  # Present with a history_encoder.
    history_encoder: HistoryEncoder | None = None
    max_action_change: Array | None = None

    def get_obs(self, rows: Array) -> Array:
        return self.encode_window(self.get_window(rows))

    def get_next_obs(self, rows: Array) -> Array:
        return self.encode_window(self.get_next_window(rows))

    def get_action(self, rows: Array) -> Array:
        return self.action[rows]

    def get_window(self, rows: Array) -> Window:
        obs = self.obs_table[rows]
        history = self.gather_history(rows, step_offset=0)
        if self.history_encoder is None:
            return Window(obs, history)
        # No action precedes an episode's first row. Pad as a controller does that starts from one observation.
        xp = obs.__array_namespace__()
        typical_action = self.history_encoder.predict_previous_action(obs, self.action.shape[1])
        padding = xp.concat([obs, typical_action], axis=-1)
        is_start = self.step_indices[rows] == 0
        return Window(obs, xp.where(is_start[..., None, None], padding[..., None, :], history))

    def get_next_window(self, rows: Array) -> Window:
        next_obs = self.obs_table[self.next_obs_indices[rows]]
        return Window(next_obs, self.gather_history(rows, step_offset=1))

    def encode_window(self, window: Window) -> Array:
        """The network's observation."""
        if self.history_encoder is None:
            return window.obs
        return self.history_encoder.encode(window.obs, window.history)

    def gather_history(self, rows: Array, step_offset: int) -> Array:
        """The lags of the state `step_offset` steps after each row, repeating an episode's first row as padding."""
        xp = self.action.__array_namespace__()
        if self.history_encoder is None:
            row_size = self.obs_table.shape[1] + self.action.shape[1]
            return xp.zeros((*np.shape(rows), 0, row_size), dtype=self.action.dtype)
        lags = xp.arange(self.history_encoder.lag_count, 0, -1) - step_offset
        lag_rows = rows[..., None] - xp.minimum(lags, self.step_indices[rows][..., None])
        return xp.concat([self.obs_table[lag_rows], self.action[lag_rows]], axis=-1)

    def get_action_bounds(self, rows: Array) -> tuple[Array, Array]:
        """The lowest and highest action allowed at each row's observation; broadcastable to the actions."""
        if self.max_action_change is None:
            return -1.0, 1.0
        low, high = self.get_bounds_after(self.action[rows - 1])
        is_start = self.step_indices[rows][..., None] == 0
        xp = low.__array_namespace__()
        return xp.where(is_start, -1, low), xp.where(is_start, 1, high)

    def get_next_action_bounds(self, rows: Array) -> tuple[Array, Array]:
        return self.get_bounds_after(self.action[rows])

    def get_window_action_bounds(self, window: Window) -> tuple[Array, Array]:
        if self.max_action_change is None:
            return -1.0, 1.0
        return self.get_bounds_after(window.history[..., -1, -self.action.shape[1] :])

    def get_bounds_after(self, previous_action: Array) -> tuple[Array, Array]:
        if self.max_action_change is None:
            return -1.0, 1.0
        low = previous_action - self.max_action_change
        high = previous_action + self.max_action_change
        return low.clip(-1, 1), high.clip(-1, 1)


def split_rows(row_count: int, column_count: int) -> list[slice]:
    """Blocks of about BLOCK_SIZE numbers."""
    block_length = math.ceil(BLOCK_SIZE / column_count)
    return [slice(start, min(start + block_length, row_count)) for start in range(0, row_count, block_length)]


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def find_discontinuities(transitions: Transitions) -> np.ndarray:
    """The rows whose next observation is not the following row's observation."""
    row_count, obs_size = transitions.obs.shape
    is_discontinuous = np.ones(row_count, bool)
    for block in split_rows(row_count - 1, obs_size):
        is_discontinuous[block] = (transitions.next_obs[block] != transitions.obs[1:][block]).any(axis=1)
    return np.flatnonzero(is_discontinuous)


def create_scaled_data(transitions: Transitions, step_indices: np.ndarray, scaling: Scaling) -> ScaledData:
    row_count, obs_size = transitions.obs.shape
    discontinuities = find_discontinuities(transitions)
    obs_table = allocate_aligned((row_count + len(discontinuities), obs_size), np.float32)
    action = allocate_aligned(transitions.action.shape, np.float32)
    for block in split_rows(row_count, obs_size):
        obs_table[block] = scaling.scale_obs(transitions.obs[block])
        action[block] = scaling.scale_action(transitions.action[block])
    for block in split_rows(len(discontinuities), obs_size):
        obs_table[row_count:][block] = scaling.scale_obs(transitions.next_obs[discontinuities[block]])

    next_obs_indices = allocate_aligned((row_count,), np.int32)
    next_obs_indices[:] = np.arange(1, row_count + 1, dtype=np.int32)
    next_obs_indices[discontinuities] = row_count + np.arange(len(discontinuities))
    if scaling.history_encoder is None:
        return ScaledData(obs_table, next_obs_indices, action)

    max_action_change = None
    if scaling.max_action_change is not None:
        max_action_change = 2 * scaling.max_action_change / (scaling.action_high - scaling.action_low)
    return ScaledData(
        obs_table, next_obs_indices, action, step_indices.astype(np.int32), scaling.history_encoder, max_action_change
    )
