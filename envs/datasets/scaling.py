"""Fits the map from the data's units to the networks' units."""

import logging

import numpy as np

from envs.datasets.scaled_data import split_rows
from envs.datasets.transitions import has_variation

Bounds = tuple[np.ndarray, np.ndarray]  # Low and high, for each action.

PAPER_STD_OFFSET = 1e-3  # The paper adds this to each std, which erases a feature in small units.
BOUND_TOLERANCE = 1e-5  # An action this far outside its bounds is rounding error, and draws no warning.
MIN_RELATIVE_RANGE = 1e-6  # The range given to a constant action, which would otherwise divide by zero.


def fit_obs_scaling(obs: np.ndarray, paper: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean and std. A constant feature gets a std of 1, so that a later change is not magnified."""
    mean = obs.mean(axis=0, dtype=np.float64).astype(obs.dtype)
    sum_of_squares = np.zeros(obs.shape[1])
    for block in split_rows(*obs.shape):
        deviation = obs[block] - mean
        sum_of_squares += np.einsum("ij,ij->j", deviation, deviation, dtype=np.float64)
    std = np.sqrt(sum_of_squares / len(obs))
    low = obs.min(axis=0)
    high = obs.max(axis=0)
    if paper:
        return mean, np.where(low < high, std + PAPER_STD_OFFSET, 1).astype(np.float32)
    return mean, np.where(has_variation(low, high), std, 1).astype(np.float32)


def fit_action_range(action: np.ndarray, limits: Bounds) -> Bounds:
    """The limits where they are finite, and otherwise the data's range."""
    low_limit, high_limit = limits
    logged_low = action.min(axis=0)
    logged_high = action.max(axis=0)
    if (logged_low < low_limit - BOUND_TOLERANCE).any() or (logged_high > high_limit + BOUND_TOLERANCE).any():
        logging.warning("Some logged actions lie outside the action space; they count as its bounds.")
    low = np.where(np.isfinite(low_limit), low_limit, logged_low)
    high = np.where(np.isfinite(high_limit), high_limit, logged_high)
    is_constant = high - low <= MIN_RELATIVE_RANGE * np.abs(low)
    high = np.where(is_constant, low + MIN_RELATIVE_RANGE * np.maximum(1, np.abs(low)), high)
    return low.astype(np.float32), high.astype(np.float32)
