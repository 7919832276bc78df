"""Refuses a log in which the next row would be taken for the next observation, but is from another episode or env."""

import numpy as np

from envs.datasets.fields import CLOCK_FIELDS, Field
from envs.datasets.jumps import compute_contrast, compute_moves
from envs.datasets.logs import Columns, Log
from envs.datasets.settings import Settings

MARK_ADVICE = (
    "add an episode or truncated column, or give the time limit by --env or by time_limit in a TOML file; "
    "if the rows do follow each other, set truncated = false"
)
MAX_UNMARKED_LENGTH = 1000  # Few envs allow longer episodes.

INTERLEAVING_SAMPLE_SIZE = 4096
INTERLEAVING_FEATURE_COUNT = 64
MAX_ENV_COUNT = 128
MAX_TIMED_ENV_COUNT = 4  # Rows with a clock may well repeat with a longer period, as an oscillating loop's do.
MIN_ROWS_PER_ENV = 10
MAX_LAG_RATIO = 0.4  # Rows are interleaved if they are this much closer to a later row than to the next.
MAX_TIMED_LAG_RATIO = 0.2
MAX_TIMEOUT_SHARE = 0.2  # With more timeouts than this, runs of them say nothing.

MIN_STEP_COUNT = 20  # To estimate the usual move from.
# One step is a reset if most features move this many usual moves, and it exceeds its neighbours this many times.
RESET_MOVE = 8
RESET_CONTRAST = 4
# A smaller jump is a reset if it recurs at this share of the multiples of some time limit, and not by chance.
RECURRING_CONTRAST = 1.5
MIN_RECURRING_SHARE = 0.6
MAX_CHANCE = 0.01
MAX_TIME_LIMIT = 20_000


def count_simultaneous_timeouts(is_timeout: np.ndarray) -> int | None:
    """The length of the runs of timeouts, if they all have one length, as when envs are cut off together."""
    run_edges = np.flatnonzero(np.diff(is_timeout, prepend=False, append=False))
    run_lengths = np.diff(run_edges)[::2]
    if len(run_lengths) > 1 and 2 < run_lengths.min() == run_lengths.max() and is_timeout.mean() < MAX_TIMEOUT_SHARE:
        return int(run_lengths[0])
    return None


def find_closest_lag(obs: np.ndarray, max_lag: int, max_ratio: float) -> int | None:
    """The lag at which rows are most alike, if they are far more alike there than at lag 1."""
    obs = obs[:INTERLEAVING_SAMPLE_SIZE, :INTERLEAVING_FEATURE_COUNT].astype(float)
    lags = np.arange(1, min(len(obs) // MIN_ROWS_PER_ENV, max_lag) + 1)
    if len(lags) < 2:
        return None
    changes = np.array([np.abs(obs[lag:] - obs[:-lag]).mean(axis=0) for lag in lags])
    is_moving = changes[0] > 0
    if not is_moving.any():
        return None
    ratios = np.median(changes[:, is_moving] / changes[0, is_moving], axis=1)
    return int(lags[ratios.argmin()]) if ratios.min() < max_ratio else None


def check_not_interleaved(columns: Columns, log: Log, is_flagged: np.ndarray) -> None:
    if columns.episode is not None or columns.step is not None or log.raw.has_stream_ids:
        return
    if columns.time is None:
        is_timeout = is_flagged & ~columns.combine_flags(Field.TERMINAL)
        env_count = count_simultaneous_timeouts(is_timeout) or find_closest_lag(
            columns.obs, MAX_ENV_COUNT, MAX_LAG_RATIO
        )
    else:
        env_count = find_closest_lag(columns.obs, MAX_TIMED_ENV_COUNT, MAX_TIMED_LAG_RATIO)
    if env_count:
        raise ValueError(
            f"the rows look as if {env_count} envs took turns; add env_index or episode, or save arrays of "
            "(steps, envs, features). If they come from one process, set env_index = false in a TOML file"
        )


def find_recurring_jump(contrast: np.ndarray, step_numbers: np.ndarray) -> int | None:
    """The index of a jump that comes back at every multiple of some time limit."""
    # By chance, the surprisal of a rank is exponential, so a sum of them is gamma-distributed.
    surprisal = -np.log(1 - np.searchsorted(np.sort(contrast), contrast) / len(contrast))
    is_in_range = step_numbers < len(step_numbers) + MAX_TIME_LIMIT
    by_step = np.stack(
        [
            np.bincount(step_numbers[is_in_range], weights[is_in_range])
            for weights in (surprisal, np.ones(len(contrast)), contrast > RECURRING_CONTRAST)
        ]
    )
    limits = np.arange(2, min(by_step.shape[1], MAX_TIME_LIMIT))
    if not len(limits):
        return None
    from scipy.special import gammaincc

    total_surprisal, row_counts, jump_counts = np.array([by_step[:, limit::limit].sum(axis=1) for limit in limits]).T
    is_significant = gammaincc(row_counts, total_surprisal) * len(limits) < MAX_CHANCE
    evidence = np.where(is_significant & (jump_counts > MIN_RECURRING_SHARE * row_counts), total_surprisal, 0)
    return int(np.argmax(step_numbers == limits[evidence.argmax()])) if evidence.any() else None


def find_unmarked_reset(columns: Columns, is_cut: np.ndarray, step_numbers: np.ndarray) -> int | None:
    """A row after which the log is not cut, but the observation jumps as at a reset."""
    rows = np.flatnonzero(~is_cut)
    if len(rows) < MIN_STEP_COUNT:
        return None
    moves = compute_moves(columns, rows)
    if columns.time is None:
        contrast = compute_contrast(moves.max(axis=1))
        is_reset = (np.mean(moves > RESET_MOVE, axis=1) > 0.5) & (contrast > RESET_CONTRAST)
        if is_reset.any():
            return int(rows[is_reset.argmax()])
    else:
        # A plant with a running clock has real jumps, at start-ups and on schedules, but in only some of its features.
        contrast = compute_contrast(moves.min(axis=1))
    index = find_recurring_jump(contrast, step_numbers[rows])
    return None if index is None else int(rows[index])


def check_resets_marked(
    columns: Columns, log: Log, is_cut: np.ndarray, step_numbers: np.ndarray, time_limit: int | None
) -> None:
    if columns.has_any(Field.EPISODE, Field.TIMEOUT, Field.EPISODE_END, Field.EPISODE_START, Field.STEP):
        return
    row = find_unmarked_reset(columns, is_cut, step_numbers)
    if row is not None:
        raise ValueError(
            f"the observation jumps after {log.format_location(columns, row)} as at a reset, "
            f"but no episode ends there; {MARK_ADVICE}"
        )
    marks_only_terminals = columns.terminal is not None and not columns.has_any(Field.DONE, *CLOCK_FIELDS)
    if marks_only_terminals and not time_limit and step_numbers.max() > MAX_UNMARKED_LENGTH:
        raise ValueError(
            f"{step_numbers.max():,} rows pass without a terminal, so time limits may be unmarked; {MARK_ADVICE}"
        )


def check_splices(
    columns: Columns,
    log: Log,
    settings: Settings,
    is_flagged: np.ndarray,
    is_cut: np.ndarray,
    step_numbers: np.ndarray,
    time_limit: int | None,
) -> None:
    if Field.STREAM not in settings.columns:
        check_not_interleaved(columns, log, is_flagged)
    check_resets_marked(columns, log, is_cut, step_numbers, time_limit)
