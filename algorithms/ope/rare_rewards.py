"""Counts rewards that are too rare and too large for the models to learn, such as fines.

The models' long-tailed loss ignores them, although they may decide which policy is better. Each such event is
attributed to tail regions that contain it, such as the highest 3% of one action, in proportion to how well each region
explains it. A policy is then charged the region's logged rate of events for each step that it spends there.
"""

from typing import NamedTuple

import numpy as np

EVENT_STD_MULTIPLE = 5  # A prediction error this many times the rewards' ordinary spread is an event.
MEDIAN_TO_STD = 1.48  # For Gaussian noise, the std over the median absolute value.
TAIL_SHARES = 0.5 ** np.arange(1, 11)  # The regions' sizes. Smaller ones would rest on too few rows.
SAMPLE_SIZE = 100_000  # Rows from which the regions' thresholds are estimated.
EM_STEP_COUNT = 20  # More steps concentrate the attribution further where events are many.


class RareRewards(NamedTuple):
    rows: np.ndarray  # Of the events.
    excess: np.ndarray  # Each event's reward, less the models' prediction.
    thresholds: np.ndarray  # (tail shares, 2 * columns), on the columns and then on their negatives.
    logged_counts: np.ndarray  # The logged rows in each region.
    attribution: np.ndarray  # (events, regions); each row sums to 1.

    def compute_occupancy(self, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each region, the sum of `weights` over the rows of `columns` that lie in it."""
        return sum_by_region(self.thresholds, columns, weights) if len(self.rows) else np.zeros_like(self.logged_counts)

    def estimate_gain(self, occupancy_change: np.ndarray) -> tuple[float, float]:
        """The return that the events add when occupancies change by so much, and its standard error.

        The variance is that of a compound Poisson sum, plus the uncertainty about each event's region.
        """
        relative_change = occupancy_change / self.logged_counts
        gain = self.excess @ self.attribution @ relative_change
        variance = np.square(self.excess) @ self.attribution @ np.square(relative_change)
        return float(gain), float(np.sqrt(variance))


def add_negatives(columns: np.ndarray) -> np.ndarray:
    """So that a lower tail is an upper tail too."""
    return np.hstack([columns, -columns])


def sum_by_region(thresholds: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    signed_columns = add_negatives(columns)
    return np.concatenate([weights @ (signed_columns >= threshold) for threshold in thresholds], dtype=float)


def find_events(reward: np.ndarray, predicted_reward: np.ndarray, terminal: np.ndarray) -> np.ndarray:
    """The rows whose reward is far from its prediction. Terminal rows have a scale of their own."""
    error = np.abs(reward - predicted_reward)
    is_event = np.zeros(len(reward), bool)
    for is_in_group in (terminal, ~terminal):
        if is_in_group.any():
            spread = predicted_reward[is_in_group].std(dtype=float) + MEDIAN_TO_STD * np.median(error[is_in_group])
            is_event |= is_in_group & (error > EVENT_STD_MULTIPLE * spread)
    return np.flatnonzero(is_event)


def attribute_events(likelihood: np.ndarray) -> np.ndarray:
    """Each event's posterior over the regions, by EM on the regions' mixture weights with one pseudo-count each."""
    mixture_weights = np.ones(likelihood.shape[1])
    for _ in range(EM_STEP_COUNT):
        attribution = likelihood * mixture_weights
        attribution /= attribution.sum(axis=1, keepdims=True)
        mixture_weights = 1 + attribution.sum(axis=0)
    return attribution


def fit_rare_rewards(
    columns: np.ndarray, reward: np.ndarray, predicted_reward: np.ndarray, terminal: np.ndarray
) -> RareRewards:
    """`columns` are each row's observation and action, and `predicted_reward` is a held-out prediction."""
    rows = find_events(reward, predicted_reward, terminal)
    excess = reward[rows].astype(float) - predicted_reward[rows]
    sample = columns[np.random.default_rng(0).permutation(len(columns))[:SAMPLE_SIZE]]
    # The "lower" method makes the two halves of each column cover every row.
    thresholds = np.quantile(add_negatives(sample), 1 - TAIL_SHARES, axis=0, method="lower")
    logged_counts = sum_by_region(thresholds, sample, np.full(len(sample), len(columns) / len(sample)))
    is_in_region = add_negatives(columns[rows])[:, None] >= thresholds
    likelihood = is_in_region.reshape(len(rows), thresholds.size) / logged_counts
    return RareRewards(rows, excess, thresholds, logged_counts, attribute_events(likelihood))
