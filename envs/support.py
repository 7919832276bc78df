"""The region that logged observations cover: within each feature's range, and near some logged row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SAMPLE_SIZE = 20_000  # More rows cover rarer states, and take longer to fit.
MAX_CENTRE_COUNT = 256  # More centres resolve smaller holes in the data, and slow each query.
MIN_ROWS_PER_CENTRE = 4  # With fewer, the radius would exclude fresh rows from the same distribution.
MAX_DIMENSION = 384  # Wider observations are projected to this size, so that cost is linear in their width.
RELATIVE_MARGIN = 0.05  # Widens each range and the radius: fewer false alarms, later true ones.
ABSOLUTE_MARGIN = 1e-3  # Keeps a constant feature inside its range despite rounding.
MIN_STD = 0.1  # The least spread of any direction, so that a near-exact relation between features has a tolerance.
BLOCK_SIZE = 1024  # Rows scaled at a time, which bounds the memory for wide observations.


class Support(NamedTuple):
    """In standardised observations."""

    low: np.ndarray
    high: np.ndarray
    whitening: np.ndarray  # Removes the features' correlations, and makes the radius around each centre 1.
    centres: np.ndarray

    def contains(self, obs: np.ndarray) -> np.ndarray:
        """Whether each observation is inside. One with a NaN is not."""
        whitened = obs @ self.whitening
        partial_distances = np.square(self.centres).sum(axis=1) - 2 * whitened @ self.centres.T
        squared_distance = partial_distances.min(axis=-1) + np.square(whitened).sum(axis=-1)
        is_in_range = ((self.low <= obs) & (obs <= self.high)).all(axis=-1)
        return is_in_range & (squared_distance <= 1)


def select_centres(points: np.ndarray, centre_count: int) -> tuple[np.ndarray, float]:
    """Farthest-point sampling: the centres, and the radius within which they cover all points."""
    squared_norms = np.square(points).sum(axis=1)
    squared_distances = np.full(len(points), np.inf)
    indices = []
    for _ in range(centre_count):
        index = squared_distances.argmax()
        indices.append(index)
        to_new_centre = squared_norms - 2 * points @ points[index] + squared_norms[index]
        squared_distances = np.minimum(squared_distances, to_new_centre)
        squared_distances[index] = -1
    return points[indices], math.sqrt(max(squared_distances.max(), 0))


def fit_support(obs: np.ndarray, start_rows: np.ndarray, scale_obs: Callable[[np.ndarray], np.ndarray]) -> Support:
    """`start_rows` are sampled separately, because every episode needs its start, however few rows hold one."""
    rng = np.random.default_rng(0)
    sampled_rows = rng.choice(len(obs), min(len(obs), SAMPLE_SIZE), replace=False)
    sampled_starts = rng.choice(start_rows, min(len(start_rows), SAMPLE_SIZE), replace=False)
    rows = np.append(sampled_rows, sampled_starts)

    obs_size = obs.shape[1]
    if obs_size > MAX_DIMENSION:
        projection = rng.normal(0, obs_size**-0.5, (obs_size, MAX_DIMENSION))
    else:
        projection = np.eye(obs_size)
    blocks = np.array_split(rows, math.ceil(len(rows) / BLOCK_SIZE))
    points = np.concatenate([scale_obs(obs[block]) @ projection for block in blocks])

    variances, directions = np.linalg.eigh(points.T @ points / len(points))
    whitening = directions / np.sqrt(variances.clip(min=MIN_STD**2))
    centre_count = min(MAX_CENTRE_COUNT, math.ceil(len(obs) / MIN_ROWS_PER_CENTRE))
    centres, covering_radius = select_centres(points @ whitening, centre_count)
    radius = max((1 + RELATIVE_MARGIN) * covering_radius, MIN_STD)

    low = scale_obs(obs.min(axis=0))
    high = scale_obs(obs.max(axis=0))
    margin = RELATIVE_MARGIN * (high - low) + ABSOLUTE_MARGIN
    arrays = (low - margin, high + margin, projection @ whitening / radius, centres / radius)
    return Support(*(array.astype(np.float32) for array in arrays))
