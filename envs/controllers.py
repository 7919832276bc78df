"""Controllers run a policy step by step, and hold whatever state it has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from envs.history import resize_history
from envs.scaling import Scaling

ArrayFunction = Callable[[np.ndarray], np.ndarray]


class Controller(Protocol):
    def __call__(self, obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
        """The action for `obs`. `applied_action` is the previous step's, if it was not the one returned then."""


@dataclass(frozen=True)
class StatelessController:
    compute_action: ArrayFunction

    def __call__(self, obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
        return self.compute_action(obs)


class HistoryController:
    """Keeps the last rows for a network that reads them, and limits each action's change."""

    def __init__(self, compute_scaled_action: ArrayFunction, scaling: Scaling, history: np.ndarray | None) -> None:
        self.compute_scaled_action = compute_scaled_action
        self.scaling = scaling
        self.obs_size = len(scaling.obs_mean)
        column_count = self.obs_size + len(scaling.action_low)
        if history is None:
            history = np.empty((0, column_count))
        if history.shape[-1] != column_count:
            raise ValueError(
                f"the earlier rows have {history.shape[-1]} columns in all, but the policy has "
                f"{self.obs_size} observations and {len(scaling.action_low)} actions"
            )
        self.history = mask_non_finite(resize_history(history, scaling.lag_count))

    def __call__(self, obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
        obs = mask_non_finite(obs)
        if obs.shape[-1:] != (self.obs_size,):
            raise ValueError(f"`obs` has the shape {obs.shape}, but the policy has {self.obs_size} observations")
        history = np.broadcast_to(self.history, obs.shape[:-1] + self.history.shape[-2:]).copy()
        previous_action = history[..., -1, self.obs_size :]  # A view.
        if applied_action is not None:
            np.copyto(previous_action, applied_action, where=np.isfinite(applied_action))

        network_obs = self.scaling.compute_network_obs(obs, history)
        action = self.scaling.unscale_action(self.compute_scaled_action(network_obs))
        if self.scaling.max_action_change is not None:
            # fmax and fmin ignore NaN, so nothing is limited while the previous action is unknown.
            action = np.fmax(action, previous_action - self.scaling.max_action_change)
            action = np.fmin(action, previous_action + self.scaling.max_action_change)
        is_sample_missing = np.isnan(obs).any(axis=-1, keepdims=True)
        action = np.where(is_sample_missing, previous_action, action).astype(np.float32)

        newest_row = np.concatenate([obs, action], axis=-1)
        self.history = np.concatenate([history[..., 1:, :], newest_row[..., None, :]], axis=-2)
        return action


def mask_non_finite(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values, np.nan)
