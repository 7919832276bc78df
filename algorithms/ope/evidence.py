"""Statistics of trajectories in the user's units, for a policy beside the logs."""

from typing import NamedTuple

import numpy as np

from envs.datasets import Dataset

MIN_SURVIVAL = 0.5  # A replayed step counts while its episode is more likely running than terminated.

Statistics = dict[str, dict[str, float]]  # By column name and then by statistic, as in summary.json.


class Trajectories(NamedTuple):
    """In the data's units. Each array starts with the axes (steps, episodes)."""

    obs: np.ndarray
    action: np.ndarray
    survival: np.ndarray  # The probability that the episode reaches that step.

    def select_episode(self, index: int) -> "Trajectories":
        """That episode's running steps, without the episode axis."""
        is_running = self.survival[:, index] > MIN_SURVIVAL
        return Trajectories(*(array[is_running, index] for array in self))


class Evidence(NamedTuple):
    observations: Statistics  # mean, std, min and max.
    actions: Statistics  # Those, and also travel (the mean absolute change in a step) and largest_step.


def get_obs_names(dataset: Dataset) -> list[str]:
    return list(dataset.scaling.obs_names) or [f"obs[{index}]" for index in range(len(dataset.scaling.obs_mean))]


def get_action_names(dataset: Dataset) -> list[str]:
    return list(dataset.scaling.action_names) or [f"action[{index}]" for index in range(dataset.action_size)]


def describe_values(values: np.ndarray) -> dict[str, float]:
    return {
        "mean": float(values.mean(dtype=float)),
        "std": float(values.std(dtype=float)),
        "min": float(values.min()),
        "max": float(values.max()),
    }


def compute_evidence(dataset: Dataset, trajectories: Trajectories, previous_action: np.ndarray) -> Evidence:
    """`previous_action` precedes each episode, or is NaN, so that a jump at the handover counts as a step."""
    is_running = trajectories.survival > MIN_SURVIVAL
    observations = {}
    for name, values in zip(get_obs_names(dataset), trajectories.obs[is_running].T, strict=True):
        observations[name] = describe_values(values)

    all_steps = np.abs(np.diff(trajectories.action, axis=0, prepend=previous_action[None]))[is_running]
    actions = {}
    for index, name in enumerate(get_action_names(dataset)):
        steps = all_steps[np.isfinite(all_steps[:, index]), index]
        actions[name] = describe_values(trajectories.action[is_running, index])
        actions[name]["travel"] = float(steps.sum() / max(len(steps), 1))
        actions[name]["largest_step"] = float(steps.max(initial=0))
    return Evidence(observations, actions)
