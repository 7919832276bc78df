"""The record that every reader's output ends up as, and the helpers that its consumers share."""

from typing import NamedTuple

import numpy as np

ROUNDING_ULPS = 4  # A range of at most this many units in the last place is rounding error, not variation.


class Transitions(NamedTuple):
    """One row for each transition. Float32, except for observations that need float64."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminal: np.ndarray  # Boolean: do not bootstrap.


def compute_step_indices(episode_ends: np.ndarray) -> np.ndarray:
    """For each row, its index within its episode."""
    rows = np.arange(len(episode_ends))
    is_start = np.append(True, episode_ends[:-1])
    return rows - np.maximum.accumulate(np.where(is_start, rows, 0))


def has_variation(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether each feature's range exceeds rounding error."""
    magnitude = np.maximum(np.abs(low), np.abs(high))
    return high - low > ROUNDING_ULPS * np.spacing(magnitude)


def sample_rows(values: np.ndarray, max_count: int) -> np.ndarray:
    """A view of at most `max_count` evenly spaced rows."""
    return values[:: len(values) // max_count + 1]
