"""Cuts a log's rows into episodes, or refuses it where that cannot be done with confidence."""

from typing import NamedTuple

import numpy as np

from envs.datasets import autoreset, end_flags, gaps, splices, time_limits, unread_columns
from envs.datasets.fields import END_FLAG_FIELDS, ID_FIELDS, Field
from envs.datasets.logs import Columns, Log
from envs.datasets.ordering import sort_rows
from envs.datasets.settings import Settings

MIN_ALIASED_SHARE = 0.99  # Of the running steps. With fewer, a plant may simply be at rest.


class Segments(NamedTuple):
    """A log's sorted rows, with where and how each unbroken stretch of an episode ends."""

    columns: Columns
    terminal: np.ndarray
    ends: np.ndarray  # The next row is not this row's successor.
    is_autoreset: np.ndarray
    notes: list[str]


def check_next_obs_not_aliased(columns: Columns, log: Log) -> None:
    """An env that reuses its array leaves the same values in both."""
    if columns.next_obs is None:
        return
    rows = np.flatnonzero(columns.is_usable & ~columns.combine_flags(*END_FLAG_FIELDS))
    rows = rows[:: len(rows) // splices.INTERLEAVING_SAMPLE_SIZE + 1]
    is_unchanged = (columns.next_obs[rows] == columns.obs[rows]).all(axis=1)
    if len(rows) and is_unchanged.mean() >= MIN_ALIASED_SHARE and np.ptp(columns.obs[rows], axis=0).any():
        raise ValueError(
            f"{log.format_label(Field.NEXT_OBS)} equals {log.format_label(Field.OBS)}, so no action has any effect. "
            "List it under `ignore` in a TOML file, and set row_offsets = { observations = -1 } if the env reused its "
            "array, which leaves the observation after each step in both"
        )


def find_flagged_ends(columns: Columns) -> np.ndarray:
    is_flagged = columns.combine_flags(*END_FLAG_FIELDS, Field.EPISODE_END)
    is_flagged[:-1] |= columns.combine_flags(Field.EPISODE_START)[1:]
    return is_flagged


def get_flagged_terminals(columns: Columns) -> np.ndarray:
    if columns.terminal is not None:
        return columns.terminal
    return columns.combine_flags(Field.DONE) & ~columns.combine_flags(Field.TIMEOUT)


def find_episode_ends(
    columns: Columns, marked_ends: np.ndarray, clock_breaks: gaps.ClockBreaks
) -> tuple[np.ndarray, np.ndarray]:
    """The marked ends with those that clocks and next observations show, and the rows that have no successor."""
    has_gap = clock_breaks.missing_counts > 0
    if columns.next_obs is None:
        return marked_ends | clock_breaks.restarts, has_gap
    is_broken = end_flags.find_breaks(columns)
    episode_ends = marked_ends | is_broken & clock_breaks.restarts
    if columns.episode is None:
        episode_ends |= is_broken & ~has_gap
    return episode_ends, is_broken


def find_incomplete_steps(columns: Columns) -> np.ndarray:
    """The rows that lack a value that their transition needs, in the row itself or in its successor."""
    is_incomplete = ~columns.is_usable | np.isnan(columns.reward) | np.isnan(columns.action).any(axis=1)
    is_incomplete[:-1] |= ~columns.is_observed[1:]
    return is_incomplete


def count_rows_at_limit(time_limit: int | None, step_numbers: np.ndarray, is_flagged: np.ndarray) -> int | None:
    """An episode that reaches the limit has one row more than that, if its final observation has a row of its own."""
    if time_limit and step_numbers.max() == time_limit + 1 and is_flagged[step_numbers.argmax()]:
        return time_limit + 1
    return time_limit


def segment_log(log: Log, settings: Settings, time_limit: int | None) -> Segments:
    columns = log.columns
    is_padding = autoreset.find_padding(columns)
    if is_padding.any():
        columns = columns.take(np.flatnonzero(~is_padding))
    check_next_obs_not_aliased(columns, log)
    columns = sort_rows(columns, log)

    if settings.row_offsets.end_flags:
        columns = end_flags.shift_end_flags(columns, settings.row_offsets.end_flags)
    end_flags.check_not_inverted(columns, log)
    is_flagged = find_flagged_ends(columns)
    is_autoreset = np.zeros(columns.row_count, bool)
    is_autoreset[autoreset.find_autoreset_rows(columns, is_flagged)] = True
    if settings.row_offsets.end_flags is None:
        end_flags.check_flag_timing(columns, log, has_autoreset_rows=bool(is_autoreset.any()))

    marked_ends = is_flagged | is_autoreset | columns.find_changes(*ID_FIELDS)
    max_gap = None if settings.sample_period else settings.max_gap  # There, it applied to the join.
    clock_breaks = gaps.find_clock_breaks(columns, log, marked_ends, max_gap)
    episode_ends, lacks_successor = find_episode_ends(columns, marked_ends, clock_breaks)
    step_numbers = gaps.compute_step_numbers(columns, episode_ends, clock_breaks.missing_counts)
    flagged_terminals = terminal = get_flagged_terminals(columns)
    if columns.timeout is None:
        row_limit = count_rows_at_limit(time_limit, step_numbers, is_flagged)
        terminal, episode_ends = time_limits.resolve_timeouts(
            columns, log, flagged_terminals, episode_ends, step_numbers, row_limit
        )

    ends = episode_ends | lacks_successor
    is_cut = ends | find_incomplete_steps(columns)
    unread_columns.check_ignored_masks(log, settings)
    unread_columns.check_unread_columns(columns, log, terminal, ends, is_cut)
    if columns.next_obs is None:
        splices.check_splices(columns, log, settings, is_flagged, is_cut, step_numbers, time_limit)
        # An autoreset row's observation is the final one of the episode before it.
        ends[:-1] &= terminal[:-1] | ~is_autoreset[1:]

    is_autoreset &= ~terminal  # A terminal row needs no next observation.
    masks_by_note = {
        "rows of zeros dropped": is_padding,
        "autoreset rows dropped": is_autoreset,
        "gaps that split an episode": lacks_successor & ~episode_ends,
        "ends taken for the time limit": flagged_terminals & ~terminal,
    }
    notes = [f"{note}: {mask.sum():,}" for note, mask in masks_by_note.items() if mask.any()]
    return Segments(columns, terminal, ends, is_autoreset, notes)
