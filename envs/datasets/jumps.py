"""Measures how far observations move in a step, which shows where an env was reset."""

import numpy as np

from envs.datasets.logs import Columns

SCALE_SAMPLE_SIZE = 10_000
SCALE_QUANTILE = 0.9  # Moves are measured in units of this quantile of each feature's moves.
MIN_NEIGHBOUR_MOVE = 0.75  # In those units. It keeps an ordinary move between two still steps from standing out.
MIN_CONTRAST = 2


def compute_changes(columns: Columns, rows: np.ndarray) -> np.ndarray:
    next_obs = columns.obs.take(rows + 1, axis=0, mode="clip") if columns.next_obs is None else columns.next_obs[rows]
    return np.abs(next_obs - columns.obs[rows])


def compute_moves(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """How far each feature moves in the steps from `rows`. Features that seldom move are left out."""
    sample = np.random.default_rng(0).integers(columns.row_count, size=SCALE_SAMPLE_SIZE)
    is_pair_observed = columns.is_usable[sample] & columns.is_observed.take(sample + 1, mode="clip")
    sample = np.unique(sample[is_pair_observed] if is_pair_observed.any() else sample)
    scale = np.quantile(compute_changes(columns, sample), SCALE_QUANTILE, axis=0)
    is_moving = scale > 0
    if not is_moving.any():
        return np.zeros((len(rows), 1))
    return compute_changes(columns, rows)[:, is_moving] / scale[is_moving]


def compute_contrast(moves: np.ndarray) -> np.ndarray:
    """Each move over the larger of its neighbours, which tells a reset from a spell of fast motion."""
    padded = np.pad(moves, 1)
    return moves / np.maximum(padded[:-2], padded[2:]).clip(MIN_NEIGHBOUR_MOVE)


def is_jump(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """Whether the step from each of `rows` stands out from the steps before and after it."""
    moves = np.zeros(columns.row_count, np.float32)
    neighbourhood = np.clip([rows - 1, rows, rows + 1], 0, columns.row_count - 1).ravel()
    moves[neighbourhood] = compute_moves(columns, neighbourhood).max(axis=1)
    return compute_contrast(moves)[rows] > MIN_CONTRAST


def are_mostly_jumps(columns: Columns, rows: np.ndarray) -> bool:
    return bool(is_jump(columns, rows).mean() > 0.5)
