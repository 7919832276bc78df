"""Finds where a sorted log's clocks restart or skip rows."""

from typing import NamedTuple

import numpy as np

from envs.datasets.fields import CLOCK_FIELDS, Field
from envs.datasets.logs import Columns, Log
from envs.datasets.ordering import GAP_FACTOR
from envs.datasets.transitions import compute_step_indices

MIN_PAUSE = 10  # Periods. With no ids or steps to say otherwise, a longer gap starts a new episode.
MAX_RESTART_SHARE = 1 / 3  # More restarts than this mean that rows are interleaved or shuffled.
PERIOD_TOLERANCE = 0.1  # Lost rows leave a whole number of periods, to within this.
MAX_IRREGULAR_SHARE = 0.05  # Of the intervals. If more are long but no whole number of periods, they are not gaps.
MAX_IRREGULAR_COUNT = 2  # Allowed on top of that share, for short logs.
MAX_PERIOD_COUNT = 1e12  # Keeps sums of missing steps within int64.


class ClockBreaks(NamedTuple):
    """What the clocks say about the interval after each row."""

    restarts: np.ndarray  # Whether a new episode starts.
    missing_counts: np.ndarray  # How many steps were not logged.


def find_restarts(intervals: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """Where the clock does not rise, and between two pairs of equal times, whose rows could belong either way."""
    is_tie = is_inside & (intervals == 0)
    return is_inside & ((intervals <= 0) | np.roll(is_tie, 1) & np.roll(is_tie, -1))


def is_irregular(period_counts: np.ndarray, is_gap: np.ndarray, interval_count: int) -> bool:
    is_fractional = np.abs(period_counts - period_counts.round()) > PERIOD_TOLERANCE
    return np.sum(is_gap & is_fractional) > MAX_IRREGULAR_COUNT + MAX_IRREGULAR_SHARE * interval_count


def find_clock_breaks(columns: Columns, log: Log, episode_ends: np.ndarray, max_gap: float | None) -> ClockBreaks:
    """The step counter, or else the time, decides on restarts. Either can show a gap."""
    restarts = np.zeros(columns.row_count, bool)
    missing_counts = np.zeros(columns.row_count, int)
    clock_fields = [field for field in CLOCK_FIELDS if columns.has_any(field)]
    for field, clock in zip(clock_fields, columns.get_present(*CLOCK_FIELDS), strict=True):
        is_primary = field is clock_fields[0]
        decides_successors = is_primary and columns.next_obs is None
        intervals = np.diff(clock, append=np.inf)
        is_inside = ~(episode_ends | restarts)
        if is_primary:
            restarts = find_restarts(intervals, is_inside)
        if decides_successors and restarts.sum() > MAX_RESTART_SHARE * is_inside.sum():
            raise ValueError(
                f"{log.format_label(field)} does not rise from row to row; in a TOML file, name the column that tells "
                "the episodes apart as episode, or the one that tells machines apart as env_index"
            )
        is_inside &= intervals > 0
        if not is_inside.any():
            continue
        period = np.quantile(intervals[is_inside], 0 if field is Field.STEP else 0.5, method="lower")
        period_counts = np.where(is_inside, intervals / period, 1).clip(max=MAX_PERIOD_COUNT)
        is_gap = is_inside & (intervals > (max_gap if max_gap and field is Field.TIME else GAP_FACTOR * period))
        if not max_gap and is_irregular(period_counts, is_gap, is_inside.sum()):
            if not decides_successors:
                continue
            raise ValueError(
                f"{log.format_label(field)} is irregular: rows are mostly {period:g} apart, but often far more, "
                "so a gap cannot be told from a slow step; set max_gap in a TOML file"
            )
        if is_primary and field is Field.TIME and columns.episode is None:
            restarts |= is_gap & (period_counts > MIN_PAUSE)
        skipped_counts = np.maximum(period_counts.round() - 1, 1).astype(int)
        missing_counts = np.maximum(missing_counts, is_gap * skipped_counts)
    return ClockBreaks(restarts, missing_counts)


def compute_step_numbers(columns: Columns, episode_ends: np.ndarray, missing_counts: np.ndarray) -> np.ndarray:
    """Each row's step in its episode, from 1. Missing rows count, as they did towards the time limit."""
    step_indices = compute_step_indices(episode_ends)
    first_rows = np.arange(columns.row_count) - step_indices
    missing_before = np.cumsum(missing_counts) - missing_counts
    step_numbers = 1 + step_indices + missing_before - missing_before[first_rows]
    if columns.step is not None:
        counts_from_zero = np.median(columns.step[step_indices == 0]) == 0 and np.median(np.diff(columns.step)) == 1
        if counts_from_zero:  # Then it also shows the rows that are missing at an episode's start.
            step_numbers += columns.step[first_rows].astype(int)
    return step_numbers
