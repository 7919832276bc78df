"""Rollouts with noise on the actions, and the Parquet log that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from envs.controllers import Controller
from envs.datasets.readers.parquet import SETTINGS_KEY
from envs.files import open_atomic
from envs.policy import Policy, Scaling
from envs.rollout import Episode


class ColumnNames(NamedTuple):
    obs: list[str]
    action: list[str]
    next_obs: list[str]


@dataclass(frozen=True)
class NoisyPolicy:
    policy: Policy
    noise_std: float
    rng: np.random.Generator

    @property
    def dtype(self) -> np.dtype:
        return self.policy.dtype

    @property
    def lag_count(self) -> int:
        return self.policy.lag_count

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller:
        previous_action = actions[..., -1, :] if actions is not None and actions.size else None
        return NoisyController(self, self.policy.create_controller(observations, actions), previous_action)


@dataclass
class NoisyController:
    """Adds noise within the policy's limits, and tells its controller which action was applied."""

    noisy_policy: NoisyPolicy
    controller: Controller
    previous_action: np.ndarray | None

    def __call__(self, obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
        scaling = self.noisy_policy.policy.scaling
        previous_action = self.previous_action if applied_action is None else applied_action
        action = self.controller(obs, previous_action)
        action = action + self.noisy_policy.rng.normal(0, self.noisy_policy.noise_std, action.shape)
        action = action.clip(scaling.action_low, scaling.action_high)
        if scaling.max_action_change is not None and previous_action is not None:
            action = action.clip(
                previous_action - scaling.max_action_change, previous_action + scaling.max_action_change
            )
        self.previous_action = action.astype(np.float32)
        return self.previous_action


def get_unused_name(name: str, feature_names: list[str]) -> str:
    """A feature may be called "step" or "reward". The loader ignores trailing underscores when it matches names."""
    while name in feature_names:
        name += "_"
    return name


def create_episode_table(episode: Episode, episode_index: int, names: ColumnNames) -> pa.Table:
    step_count = len(episode.reward)
    is_last = np.arange(step_count) == step_count - 1
    columns = dict(zip(names.obs, episode.obs[:-1].T, strict=True))
    columns.update(zip(names.action, episode.action.T, strict=True))
    columns.update(zip(names.next_obs, episode.obs[1:].T, strict=True))
    standard_columns: dict[str, np.ndarray] = {
        "reward": episode.reward,
        "episode": np.full(step_count, episode_index),
        "step": np.arange(step_count),
        "terminated": is_last & episode.terminated,
        "truncated": is_last & (not episode.terminated),
    }
    for name, values in standard_columns.items():
        columns[get_unused_name(name, names.obs + names.action)] = values
    return pa.table(columns)


def write_log(path: Path, episodes: list[Episode], scaling: Scaling) -> None:
    """One row a step, under the policy's column names, with the policy's limits and history as its settings."""
    obs_names = list(scaling.obs_names) or [f"obs_{index}" for index in range(len(scaling.obs_mean))]
    action_names = list(scaling.action_names) or [f"action_{index}" for index in range(len(scaling.action_low))]
    next_obs_names = [get_unused_name(f"next_{name}", obs_names + action_names) for name in obs_names]
    names = ColumnNames(obs_names, action_names, next_obs_names)
    table = pa.concat_tables(create_episode_table(episode, index, names) for index, episode in enumerate(episodes))
    settings = {
        "observations": obs_names,
        "next_observations": next_obs_names,
        "actions": action_names,
        "action_low": scaling.action_low.tolist(),
        "action_high": scaling.action_high.tolist(),
        "history": scaling.obs_lag_count,
    }
    if scaling.max_action_change is not None:
        settings["max_action_change"] = scaling.max_action_change.tolist()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        pq.write_table(table.replace_schema_metadata({SETTINGS_KEY: json.dumps(settings)}), file)
