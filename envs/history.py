"""Lagged observations and actions, and the linear map that turns them into network inputs.

A history has the shape (..., lag_count, obs_size + action_size). Each of its rows is an earlier observation and the
action that followed it, oldest first. NaN marks a value that is unknown, such as one before an episode's start.
"""

from typing import NamedTuple

import numpy as np


class HistoryEncoder(NamedTuple):
    """Whitens the part of a scaled history that the current observation does not predict.

    It reads the last `len(std)` columns of a history: all of them, or only the actions.
    Its methods take NumPy arrays, or JAX arrays inside `jit`.
    """

    mean: np.ndarray  # (lag_count, column_count)
    regression: np.ndarray  # (obs_size, lag_count * column_count): predicts the lags from the current observation.
    std: np.ndarray  # (column_count,)
    whitening: np.ndarray  # (lag_count * column_count, feature_count)

    @property
    def lag_count(self) -> int:
        return len(self.mean)

    @property
    def feature_count(self) -> int:
        return self.whitening.shape[1]

    def predict_lags(self, obs: np.ndarray) -> np.ndarray:
        deviation = multiply_matrices(obs, self.regression)
        return self.mean + deviation.reshape(*obs.shape[:-1], *self.mean.shape)

    def predict_previous_action(self, obs: np.ndarray, action_size: int) -> np.ndarray:
        """The action that typically precedes `obs` in the logs. It pads a history that holds no action yet."""
        deviation = multiply_matrices(obs, self.regression[:, -action_size:])
        return (self.mean[-1, -action_size:] + deviation).clip(-1, 1)

    def encode(self, obs: np.ndarray, history: np.ndarray) -> np.ndarray:
        """The network's input: `obs`, then the whitened lags. Both arguments are scaled, and hold no NaN."""
        lags = history[..., -len(self.std) :]
        residual = (lags - self.predict_lags(obs)) / self.std
        flat_residual = residual.reshape(*obs.shape[:-1], self.mean.size)
        features = multiply_matrices(flat_residual, self.whitening)
        return obs.__array_namespace__().concat([obs, features], axis=-1)


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` in full float32. On a GPU, JAX's default keeps 10 bits, and whitening would amplify the error."""
    if isinstance(left, np.ndarray):
        return left @ right
    return left.__array_namespace__().matmul(left, right, precision="highest")


def backfill_history(history: np.ndarray) -> np.ndarray:
    """Replace each NaN with the next newer value in its column, as if the plant had been at a steady state."""
    filled = history.copy()
    for index in reversed(range(history.shape[-2] - 1)):
        row = filled[..., index, :]
        np.copyto(row, filled[..., index + 1, :], where=np.isnan(row))
    return filled


def join_history(observations: np.ndarray | None, actions: np.ndarray | None) -> np.ndarray | None:
    """Earlier observations and actions, each of shape (..., steps, size), as one float64 history."""
    if observations is None and actions is None:
        return None
    observations = np.asarray(observations, float)
    actions = np.asarray(actions, float)
    if observations.ndim < 2 or observations.shape[:-1] != actions.shape[:-1]:
        raise ValueError(
            "`observations` and `actions` must both have the shape (steps, size), with equal steps; "
            f"got {observations.shape} and {actions.shape}"
        )
    return np.concatenate([observations, actions], axis=-1)


def resize_history(history: np.ndarray, lag_count: int) -> np.ndarray:
    """The newest `lag_count` rows, padded with unknown rows if there are fewer."""
    *batch_shape, step_count, column_count = history.shape
    padding = np.full((*batch_shape, max(lag_count - step_count, 0), column_count), np.nan)
    return np.concatenate([padding, history[..., max(step_count - lag_count, 0) :, :]], axis=-2)
