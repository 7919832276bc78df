"""Joins one file for each tag on time, at a fixed sample period."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from envs.datasets import fields
from envs.datasets.fields import Field, format_names, normalize_name
from envs.datasets.files import explain_errors
from envs.datasets.logs import RawLog
from envs.datasets.memory import check_memory
from envs.datasets.ordering import GAP_FACTOR, HOUR, compute_daylight_saving_shift
from envs.datasets.readers import tables, times
from envs.datasets.readers.tables import Table
from envs.datasets.selection import Header, select_columns
from envs.datasets.settings import Settings

TIME_COLUMN = "time"  # Of the joined table.
EPOCH = np.datetime64(0, "s")
TIME_TOLERANCE = 1e-3  # Of the sample period. It absorbs the rounding of times such as 0.1 + 0.2.


class Tag(NamedTuple):
    file_name: str
    column: str


class Samples(NamedTuple):
    """One file's rows in order of time."""

    rows: np.ndarray
    times: np.ndarray  # Seconds since 1970, or the column's own numbers.
    is_datetime: bool
    has_utc_offset: bool


def find_time_columns(table: Table, settings: Settings) -> list[str]:
    """The columns that the `time` setting names if this file has them, or else one named like a time, or the first."""
    header = Header(table.header)
    given_names = settings.columns.get(Field.TIME, [])
    if given_names and all(map(header.contains, given_names)):
        return [header.find_column(name) for name in given_names]
    default_names = fields.find_default_columns(Field.TIME, {name: normalize_name(name) for name in table.header})
    return default_names or table.header[:1]


def list_tags(files: dict[str, Table], settings: Settings) -> dict[str, Tag]:
    """A file's only column, or its `Value`, takes the file's name. Others are FILE.COLUMN, or COLUMN in a lone file."""
    tags = {}
    for file_name, table in files.items():
        time_columns = find_time_columns(table, settings)
        columns = [column for column in table.header if column not in time_columns]
        value_columns = [column for column in columns if normalize_name(column).startswith("value")] or columns
        for column in columns:
            tag_name = column if len(files) == 1 else f"{file_name}.{column}"
            tags[file_name if [column] == value_columns and len(files) > 1 else tag_name] = Tag(file_name, column)
    return tags


def read_samples(table: Table, settings: Settings) -> Samples:
    names = find_time_columns(table, settings)
    values = tables.read_index(table, Field.TIME, names, tables.choose_decimal_mark(table, names, settings), settings)
    is_datetime = values.dtype.kind == "M"
    seconds = (values - EPOCH) / np.timedelta64(1, "s") if is_datetime else values.astype(float)
    rows = np.flatnonzero(~np.isnan(seconds))
    if not len(rows):
        raise ValueError("the file has no rows")
    if is_datetime:
        rows = rows[~find_repeated_hours(seconds[rows])]
    rows = rows[np.argsort(seconds[rows], kind="stable")]
    return Samples(rows, seconds[rows], is_datetime, times.has_utc_offset(table.read_cells(names[-1])))


def find_repeated_hours(seconds: np.ndarray) -> np.ndarray:
    """The samples in an hour that the local clock showed twice. Other files need not show which pass is which."""
    shift = compute_daylight_saving_shift(seconds, EPOCH, np.zeros(len(seconds), int))
    is_repeated = np.zeros(len(seconds), bool)
    for index in np.flatnonzero(np.diff(shift)):
        start = min(seconds[index : index + 2]) // HOUR * HOUR
        is_repeated |= (start <= seconds) & (seconds < start + HOUR)
    return is_repeated


def check_same_clock(samples: dict[str, Samples]) -> None:
    (first_name, first), *others = samples.items()
    for name, other in others:
        if other.is_datetime != first.is_datetime:
            raise ValueError(f"one of {first_name} and {name} has dates, and the other has numbers for its times")
        if other.has_utc_offset != first.has_utc_offset:
            raise ValueError(
                f"one of {first_name} and {name} has times with a UTC offset, and the other has local times; "
                "export them in the same way"
            )


def get_usual_interval(samples: Samples) -> float:
    intervals = np.diff(np.unique(samples.times))
    return float(np.median(intervals)) if len(intervals) else 0.0


def create_grid(samples: dict[str, Samples], period: float, max_gap: float | None) -> np.ndarray:
    """The multiples of `period` in the span that every file covers."""
    start = max(each.times[0] for each in samples.values())
    latest = max(each.times[-1] for each in samples.values())
    end = min(latest, *(each.times[-1] + (max_gap or 0) for each in samples.values()))
    first_index = int(np.ceil(start / period - TIME_TOLERANCE))
    last_index = int(np.floor(end / period + TIME_TOLERANCE))
    if last_index <= first_index:
        last_to_start = max(samples, key=lambda name: samples[name].times[0])
        first_to_end = min(samples, key=lambda name: samples[name].times[-1])
        raise ValueError(
            f"{first_to_end} ends before {last_to_start} has run for a sample_period; check their times. "
            "If a tag is logged only when it changes, set max_gap to the longest time that a value may be held"
        )
    check_memory("sample_period", (last_index - first_index) * len(samples))
    return np.arange(first_index, last_index + 1) * float(period)


def hold_samples(samples: Samples, grid: np.ndarray, period: float, max_gap: float | None) -> pa.Array:
    """For each time of the grid, the row of the latest sample, or null if that is too old. No later sample is used."""
    tolerance = TIME_TOLERANCE * period
    latest = np.maximum(np.searchsorted(samples.times, grid + tolerance, side="right") - 1, 0)
    age = grid - samples.times[latest]
    if max_gap is not None:
        is_fresh = age <= max_gap
    else:
        usual_interval = get_usual_interval(samples)
        is_followed_in_time = np.diff(samples.times, append=np.inf)[latest] <= GAP_FACTOR * usual_interval
        is_fresh = is_followed_in_time | (age < max(period, usual_interval) - tolerance)
    return pa.array(samples.rows[latest], mask=~is_fresh)


def read_tags(files: dict[str, Table], settings: Settings) -> RawLog:
    """`files` maps each tag's name to its table. Only the files that the settings use limit the span."""
    period = settings.sample_period
    assert period is not None
    tags = list_tags(files, settings)
    joined_settings = replace(settings, columns=settings.columns | {Field.TIME: [TIME_COLUMN]}, time_format=[])
    selection = select_columns([TIME_COLUMN, *tags], joined_settings)
    used_tags = {name: tags[name] for name in selection.list_columns() if name != TIME_COLUMN}
    samples = {}
    for file_name in dict.fromkeys(tag.file_name for tag in used_tags.values()):
        with explain_errors(file_name):
            samples[file_name] = read_samples(files[file_name], settings)
    check_same_clock(samples)
    grid = create_grid(samples, period, settings.max_gap)
    held_rows = {name: hold_samples(each, grid, period, settings.max_gap) for name, each in samples.items()}

    is_datetime = next(iter(samples.values())).is_datetime
    grid_times = EPOCH + np.round(grid * 1e6).astype("timedelta64[us]") if is_datetime else grid
    columns = {TIME_COLUMN: pa.array(grid_times)}
    for name, tag in tags.items():
        is_joined = tag.file_name in held_rows
        cells = files[tag.file_name].read_cells(tag.column).take(held_rows[tag.file_name]) if is_joined else None
        columns[name] = pa.nulls(len(grid)) if cells is None else cells
    table = tables.create_table(pa.table(columns), lambda row: f"the sample at {columns[TIME_COLUMN][row].as_py()}")
    log = tables.read_selection(table, selection, joined_settings)
    span = f"{columns[TIME_COLUMN][0].as_py()} to {columns[TIME_COLUMN][-1].as_py()}"
    return replace(log, notes=(f"joined {format_names(samples, max_count=4)} over their common span, {span}",))
