"""A log's rows between reading and segmentation: `RawLog` as a file stores them, and `Log` by field."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envs.datasets.fields import Field, format_names, normalize_name
from envs.datasets.formulas import Variable
from envs.datasets.selection import Selection
from envs.datasets.validation import LocationFormatter

MISSING_ID = -1


@dataclass(frozen=True)
class RawLog:
    """What a reader returns: the selected columns, in the file's row order."""

    selection: Selection
    values: dict[Variable, np.ndarray]  # Of shape (rows, features), with NaN for a blank.
    indices: dict[Field, np.ndarray]  # Ids as ranks or MISSING_ID; clocks as numbers or datetimes, or NaN or NaT.
    boundary_candidates: dict[str, np.ndarray]  # Unread columns that could mark episodes or streams.
    format_location: LocationFormatter
    is_table: bool
    has_stream_ids: bool  # Whether the file itself tells its streams apart.
    notes: tuple[str, ...] = ()

    @property
    def row_count(self) -> int:
        return len(next(iter(self.values.values())))


class Columns(NamedTuple):
    """A log's fields. Those that it lacks are None."""

    row: np.ndarray  # The index in the RawLog.
    is_observed: np.ndarray  # The row passes the filter and has its observation, so it can be a successor.
    is_usable: np.ndarray  # Its flags and next observation are known too, so a transition can start at it.
    obs: np.ndarray  # Finite, with a placeholder in rows that are not observed.
    action: np.ndarray  # NaN where missing.
    reward: np.ndarray  # NaN where missing. All ones if the reward is a formula or absent.
    next_obs: np.ndarray | None = None
    terminal: np.ndarray | None = None
    timeout: np.ndarray | None = None
    done: np.ndarray | None = None
    episode_end: np.ndarray | None = None
    episode_start: np.ndarray | None = None
    episode: np.ndarray | None = None
    stream: np.ndarray | None = None
    step: np.ndarray | None = None  # Counted from the lowest.
    time: np.ndarray | None = None  # Likewise, in seconds for datetimes.

    @property
    def row_count(self) -> int:
        return len(self.row)

    def get_column(self, field: Field) -> np.ndarray | None:
        return getattr(self, field)

    def get_present(self, *fields: Field) -> list[np.ndarray]:
        return [column for column in map(self.get_column, fields) if column is not None]

    def has_any(self, *fields: Field) -> bool:
        return bool(self.get_present(*fields))

    def combine_flags(self, *fields: Field) -> np.ndarray:
        """True where any of these flags is set. An absent flag is never set."""
        return np.logical_or.reduce([np.zeros(self.row_count, bool), *self.get_present(*fields)])

    def find_changes(self, *fields: Field) -> np.ndarray:
        """True where the next row has another value in any of these fields, and at the last row."""
        changes = np.arange(self.row_count) == self.row_count - 1
        for column in self.get_present(*fields):
            changes[:-1] |= np.diff(column) != 0
        return changes

    def take(self, rows: np.ndarray) -> "Columns":
        return Columns._make(None if column is None else column.take(rows, axis=0) for column in self)


@dataclass(frozen=True)
class Log:
    raw: RawLog
    columns: Columns
    time_origin: np.datetime64 | None  # The datetime at which `columns.time` is 0.
    passes_filter: np.ndarray  # For each row of `raw`.
    missing_counts: dict[str, int]  # By column, among the rows that pass the filter.
    notes: tuple[str, ...]

    def format_label(self, field: Field) -> str:
        return self.raw.selection.format_label(field)

    def format_location(self, columns: Columns, index: int) -> str:
        """Where the row at `index` of the sorted `columns` is in the file."""
        return self.raw.format_location(int(columns.row[index]))


def describe_layout(log: RawLog) -> list[str]:
    """What must be the same in files that are read together."""
    names = [normalize_name(name) for group in log.selection.names.values() for name in group]
    widths = [f"{each.column} ({x.shape[1]} wide)".lower() for each, x in log.values.items() if x.shape[1] > 1]
    datetimes = [f"{field} as dates" for field, column in log.indices.items() if column.dtype.kind in "Mm"]
    return names + widths + datetimes


def create_file_formatter(paths: list[Path], logs: list[RawLog]) -> LocationFormatter:
    starts = np.cumsum([0] + [log.row_count for log in logs])
    formatters: list[Callable[[int], str]] = [log.format_location for log in logs]

    def format_location(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{formatters[index](row - int(starts[index]))} of {paths[index].name}"

    return format_location


def concatenate_logs(paths: list[Path], logs: list[RawLog]) -> RawLog:
    """One log in which each file is a stream of its own, so that no episode spans two files."""
    first = logs[0]
    for path, log in zip(paths, logs, strict=True):
        if difference := set(describe_layout(log)) ^ set(describe_layout(first)):
            raise ValueError(
                f"{path.name} and {paths[0].name} differ in the columns {format_names(sorted(difference))}"
            )
    # The files may differ in letter case, so their columns are matched by position.
    parts_by_variable = zip(*(log.values.values() for log in logs), strict=True)
    values = dict(zip(first.values, map(np.concatenate, parts_by_variable), strict=True))
    indices: dict[Field, np.ndarray] = {
        field: np.concatenate([log.indices[field] for log in logs])
        for field in first.indices
        if field is not Field.STREAM
    }
    streams = []
    stream_count = 0
    for log in logs:
        stream = log.indices.get(Field.STREAM, np.zeros(log.row_count, int))
        streams.append(np.where(stream == MISSING_ID, MISSING_ID, stream + stream_count))
        stream_count += stream.max() + 1
    indices[Field.STREAM] = np.concatenate(streams)
    candidates = {
        name: np.concatenate([log.boundary_candidates[name] for log in logs])
        for name in first.boundary_candidates
        if all(name in log.boundary_candidates for log in logs)
    }
    return RawLog(
        first.selection,
        values,
        indices,
        candidates,
        create_file_formatter(paths, logs),
        first.is_table,
        first.has_stream_ids,
        notes=(f"files: {len(logs):,}",),
    )
