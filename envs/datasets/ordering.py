"""Sorts a log's rows by its ids and clocks."""

import numpy as np

from envs.datasets.fields import CLOCK_FIELDS, ID_FIELDS, Field
from envs.datasets.logs import Columns, Log

HOUR = 3600
GAP_FACTOR = 1.5  # An interval over this many times the usual one is a gap. Lower would take jitter for gaps.
MIN_ORDERED_SHARE = 0.9  # Of the intervals, which must run one way for a file to count as written in order.
# Where and when clocks go back, in either hemisphere.
DAYLIGHT_SAVING_MONTHS = (3, 4, 9, 10, 11)
DAYLIGHT_SAVING_HOURS = (23, 0, 1, 2, 3)
MIN_RUN_LENGTH = 4  # The mean length of the runs of one id, from which they are recordings and not turns.
SHORT_INTERVAL_FACTOR = 0.75


def compute_groups(columns: Columns) -> np.ndarray:
    """One number for each combination of stream and episode, in their sorted order."""
    if columns.stream is not None and columns.episode is not None:
        combined = columns.stream * (columns.episode.max() + 1) + columns.episode
        return np.unique(combined, return_inverse=True)[1]
    ids = columns.get_present(*ID_FIELDS)
    return ids[0] if ids else np.zeros(columns.row_count, int)


def split_reused_episode_ids(columns: Columns) -> Columns:
    """Give a new id to each run of rows, where joined recordings each count their episodes from the start."""
    if columns.episode is None:
        return columns
    is_run_start = np.roll(columns.find_changes(*ID_FIELDS), 1)
    run_starts = np.flatnonzero(is_run_start)
    if len(run_starts) * MIN_RUN_LENGTH > columns.row_count:
        return columns
    if len(np.unique(compute_groups(columns)[run_starts])) == len(run_starts):
        return columns
    if clocks := columns.get_present(*CLOCK_FIELDS):
        is_reused = np.ptp(np.minimum.reduceat(clocks[0], run_starts)) == 0  # Otherwise they are fragments.
    else:
        is_reused = columns.next_obs is None  # Next observations show where an episode breaks.
    return columns._replace(episode=np.cumsum(is_run_start) - 1) if is_reused else columns


def compute_daylight_saving_shift(
    seconds: np.ndarray, origin: np.datetime64, groups: np.ndarray, obs: np.ndarray | None = None
) -> np.ndarray:
    """The seconds to add to each row's local time, so that it keeps rising through the hour that repeats in autumn."""
    shift = np.zeros(len(seconds))
    order = np.argsort(groups, kind="stable")
    is_same_group = np.diff(groups[order]) == 0
    intervals = np.diff(seconds[order])
    if not is_same_group.any():
        return shift
    if np.median(intervals[is_same_group]) < 0:  # The newest row comes first.
        order = order[::-1]
        is_same_group = is_same_group[::-1]
        intervals = -intervals[::-1]
    period = np.median(intervals[is_same_group])
    if not 0 < period <= HOUR or np.mean(intervals[is_same_group] > 0) < MIN_ORDERED_SHARE:
        return shift
    is_hour_back = is_same_group & (intervals <= 0) & (np.abs(intervals + HOUR - period) <= period / 2)
    changes = np.flatnonzero(is_hour_back) + 1
    for index in changes:
        row = order[index]
        local_time = (origin + np.timedelta64(round(seconds[row]), "s")).astype("datetime64[s]").item()
        if local_time.month not in DAYLIGHT_SAVING_MONTHS or local_time.hour not in DAYLIGHT_SAVING_HOURS:
            continue
        is_in_group = groups[order] == groups[row]
        is_same_day = is_in_group[changes] & (np.abs(seconds[order[changes]] - seconds[row]) < 24 * HOUR)
        hour_earlier = order[max(index - round(HOUR / period), 0)]
        is_duplicate = obs is not None and np.array_equal(obs[row], obs[hour_earlier])  # As where exports overlap.
        if is_same_day.sum() == 1 and not is_duplicate:
            shift[order[index:][is_in_group[index:]]] += HOUR
    return shift


def sort_by_clock(groups: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """The order by group, then by clock. Two sorts of plain numbers are several times faster than a lexsort."""
    by_clock = np.argsort(clock)
    row_count = len(clock)
    return by_clock[np.sort(groups[by_clock] * row_count + np.arange(row_count)) % row_count]


def compute_roughness(obs: np.ndarray, rows: np.ndarray, successors: np.ndarray) -> float:
    """The mean distance from each row's observation to its supposed successor's, in standard deviations."""
    spread = obs[rows].std(axis=0, dtype=float)
    return float(np.mean(np.abs(obs[successors] - obs[rows]) / np.where(spread > 0, spread, np.inf)))


def overlaps_itself(columns: Columns, groups: np.ndarray, clock: np.ndarray, sorted_order: np.ndarray) -> bool:
    """Whether the file holds sequences, one after another, that cover the same time. Sorting would splice them."""
    file_order = np.argsort(groups, kind="stable")
    pairs = np.flatnonzero(np.diff(groups[file_order]) == 0)
    intervals = np.diff(clock[file_order])[pairs]
    is_rising = intervals > 0
    if is_rising.all() or is_rising.mean() < MIN_ORDERED_SHARE:
        return False
    short_interval = SHORT_INTERVAL_FACTOR * np.median(intervals)
    if np.sum(np.diff(clock[sorted_order])[pairs] < short_interval) <= np.sum(intervals < short_interval):
        return False
    file_roughness = compute_roughness(columns.obs, file_order[pairs], file_order[pairs + 1])
    return file_roughness < compute_roughness(columns.obs, sorted_order[pairs], sorted_order[pairs + 1])


def sort_within_groups(columns: Columns, groups: np.ndarray, log: Log) -> np.ndarray:
    """The order by group, then by a clock if one gives an order, and otherwise as in the file."""
    clocks = columns.get_present(*CLOCK_FIELDS)
    # Without episode ids a step counter restarts again and again, so only a clock that never repeats gives an order.
    for clock in clocks[::-1] if columns.episode is None else clocks[:1]:
        order = sort_by_clock(groups, clock)
        is_repeat = (np.diff(clock[order]) == 0) & (np.diff(groups[order]) == 0)
        if not is_repeat.any() and not overlaps_itself(columns, groups, clock, order):
            return order
        if is_repeat.any() and columns.episode is not None:
            first, second = sorted(order[is_repeat.argmax() :][:2])
            clock_label = log.format_label(Field.TIME if columns.step is None else Field.STEP)
            raise ValueError(
                f"{log.format_location(columns, first)} and {log.format_location(columns, second)} have the same "
                f"{log.format_label(Field.EPISODE)} and the same {clock_label}. Remove the duplicate, or, if another "
                "column tells two machines or recordings apart, name it as env_index in a TOML file"
            )
    return np.argsort(groups, kind="stable")


def sort_groups(order: np.ndarray, groups: np.ndarray, clock: np.ndarray | None) -> np.ndarray:
    """Arrange the groups by `clock` if they do not overlap, or else by id; with no clock, as in the file."""
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    sort_keys = order[starts]
    if clock is not None:
        sort_keys = clock[order[starts]]
        end_times = np.maximum.reduceat(clock[order], starts)
        if (np.sort(sort_keys)[1:] <= np.sort(end_times)[:-1]).any():
            return order
    group_order = np.argsort(sort_keys)
    lengths = np.diff(starts, append=len(order))[group_order]
    new_starts = np.cumsum(lengths) - lengths
    return order[np.arange(len(order)) + np.repeat(starts[group_order] - new_starts, lengths)]


def sort_rows(columns: Columns, log: Log) -> Columns:
    """The rows, episode by episode. For a table with a clock, the result does not depend on their order in the file."""
    has_clock = columns.has_any(*CLOCK_FIELDS)
    is_buffer = columns.next_obs is not None and not log.raw.is_table  # Its transitions stand alone, in any order.
    if not columns.has_any(*ID_FIELDS) and (is_buffer or not has_clock):
        return columns
    columns = split_reused_episode_ids(columns)
    groups = compute_groups(columns)
    if columns.time is not None and log.time_origin is not None:
        shift = compute_daylight_saving_shift(columns.time, log.time_origin, groups, columns.obs)
        columns = columns._replace(time=columns.time + shift)
    order = sort_within_groups(columns, groups, log)
    group_clock = columns.get_present(*CLOCK_FIELDS)[-1] if has_clock and log.raw.is_table else None
    order = sort_groups(order, groups, group_clock)
    return columns if (np.diff(order) > 0).all() else columns.take(order)
