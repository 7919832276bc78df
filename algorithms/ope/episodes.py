"""The logged episodes and their discounted returns: the value of the behaviour policy."""

from typing import NamedTuple

import numpy as np

from algorithms.ope.statistics import compute_value_scaling
from envs.datasets import Dataset
from envs.rollout import Episode

HORIZON_MULTIPLE = 3  # Of 1 / (1 - gamma). That many steps hold 95% of a return; more make each replay longer.
MAX_HORIZON = 3000  # Bounds the cost of a replay as gamma approaches 1.
MIN_EPISODE_COUNT = 5  # A log with fewer is cut into segments of one horizon, whose starts are less typical.
MAX_EPISODE_COUNT = 100_000  # More cost time, and no longer reduce the sampling error.
FRAGMENT_DIVISOR = 6  # A truncated episode shorter than horizon / 6 is left out: its return is mostly extrapolated.


class LoggedEpisodes(NamedTuple):
    """Each array has one entry for each episode."""

    start_rows: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    horizon: int  # The steps that hold most of a return, or all steps up to the time limit.

    @property
    def termination_rate(self) -> float:
        """The share of the episodes that terminate within the horizon."""
        return float(np.mean(self.terminated & (self.lengths <= self.horizon)))


class ReturnsToGo(NamedTuple):
    """For each row, Q(row) = discounted_reward + discount * Q(end_row)."""

    discounted_reward: np.ndarray
    discount: np.ndarray
    end_row: np.ndarray


def is_unordered(dataset: Dataset) -> bool:
    """Whether the log is mostly single transitions, and not episodes."""
    is_truncated = dataset.episode_ends & ~dataset.transitions.terminal
    return bool(is_truncated.mean() > 0.5)


def split_episodes(dataset: Dataset, gamma: float) -> LoggedEpisodes:
    """The episodes that are long enough to compare a policy with."""
    horizon = min(round(HORIZON_MULTIPLE / (1 - gamma)), MAX_HORIZON)
    is_end = dataset.episode_ends
    if is_end.sum() < MIN_EPISODE_COUNT:
        is_end = is_end | ((dataset.step_indices + 1) % horizon == 0)
    end_rows = np.flatnonzero(is_end)
    lengths = np.diff(end_rows, prepend=-1)
    terminated = dataset.transitions.terminal[end_rows]

    has_time_limit = not is_unordered(dataset) and not terminated[lengths == lengths.max()].all()
    if has_time_limit:
        horizon = min(horizon, int(lengths.max()))
    complete = np.flatnonzero(terminated | (FRAGMENT_DIVISOR * lengths >= horizon) | is_unordered(dataset))
    sample = np.random.default_rng(0).permutation(len(complete))[:MAX_EPISODE_COUNT]
    kept = complete[np.sort(sample)]
    return LoggedEpisodes(end_rows[kept] - lengths[kept] + 1, lengths[kept], terminated[kept], horizon)


def compute_discounted_returns(episodes: LoggedEpisodes, reward: np.ndarray, gamma: float) -> np.ndarray:
    """Each episode's discounted sum of `reward`, continued past a time limit."""
    unused = np.empty(0)
    discounted_returns = []
    for start, length, terminated in zip(episodes.start_rows, episodes.lengths, episodes.terminated, strict=True):
        episode = Episode(unused, unused, reward[start : start + length], terminated)
        discounted_returns.append(episode.compute_discounted_return(gamma))
    return np.array(discounted_returns)


def compute_behaviour_value(dataset: Dataset, episodes: LoggedEpisodes, gamma: float) -> float:
    """The mean discounted return of the logged controller."""
    if is_unordered(dataset):  # Only the mean reward and the termination rate are known.
        mean_value, _ = compute_value_scaling(dataset, gamma)
        return mean_value
    return float(compute_discounted_returns(episodes, dataset.transitions.reward, gamma).mean())


def compute_returns_to_go(dataset: Dataset, gamma: float) -> ReturnsToGo:
    from scipy.signal import lfilter  # Slow to import.

    terminal = dataset.transitions.terminal
    rows = np.arange(dataset.row_count)
    end_rows = np.flatnonzero(dataset.episode_ends)
    end_row = end_rows[np.searchsorted(end_rows, rows)]
    # A time limit does not end the task, so the sum stops before a truncated row and bootstraps from it.
    reward = dataset.transitions.reward * (terminal | ~dataset.episode_ends)
    sums = [lfilter([1], [1, -gamma], part[::-1])[::-1] for part in np.split(reward, end_rows[:-1] + 1)]
    discount = gamma ** (end_row - rows) * ~terminal[end_row]
    return ReturnsToGo(np.concatenate(sums).astype(np.float32), discount.astype(np.float32), end_row)
