"""Reads the selected columns of a table with one row for each step, whatever file it came from."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from envs.datasets import fields, validation
from envs.datasets.assembly import get_missing_codes
from envs.datasets.fields import CLOCK_FIELDS, ID_FIELDS, Field, quote_toml
from envs.datasets.formulas import Variable
from envs.datasets.logs import RawLog
from envs.datasets.memory import check_memory
from envs.datasets.readers import cells as cell_types
from envs.datasets.readers import times
from envs.datasets.readers.cells import Cells, is_text
from envs.datasets.selection import Selection, check_no_unread_next_obs, select_columns
from envs.datasets.settings import Settings
from envs.datasets.unread_columns import LABEL_SAMPLE_SIZE, is_boundary_candidate
from envs.datasets.validation import LocationFormatter


@dataclass(frozen=True)
class Table:
    """A table whose cells are read on demand, so that the header can be checked first."""

    header: list[str]
    read_column: Callable[[str], Cells]
    format_location: LocationFormatter = validation.format_row_location
    value_counts: Mapping[str, int] = field(default_factory=dict)  # Declared by each column that is not in memory.
    numeric_columns: Collection[str] = ()  # Known to hold no text, without reading them.
    bulky_columns: Collection[str] = ()  # Lists and blobs, which are not read unless they are selected.
    ambiguous_marks: str = ","  # Those that may separate thousands, in a table that does not show its decimal mark.

    def read_cells(self, name: str) -> Cells:
        return cell_types.decode_cells(self.read_column(name))


def create_table(table: pa.Table, format_location: LocationFormatter = validation.format_row_location) -> Table:
    return Table(table.column_names, table.column, format_location)


def get_missing_texts(settings: Settings, name: str) -> list[str]:
    return [code for code in get_missing_codes(settings, name) if isinstance(code, str)]


def choose_decimal_mark(table: Table, names: list[str], settings: Settings) -> str:
    """The decimal mark of the whole table, from the setting or from the columns `names`."""
    columns = ((name, table.read_cells(name)) for name in names if name not in table.numeric_columns)
    text_columns = {name: cells for name, cells in columns if is_text(cells)}
    decimal_mark = settings.decimal or cell_types.detect_decimal_mark(text_columns.values())
    if decimal_mark is None:
        for name, cells in text_columns.items():
            for mark in table.ambiguous_marks:
                cell_types.check_mark_is_unambiguous(name, cells, mark, table.format_location)
    return decimal_mark or "."


def read_variable(table: Table, variable: Variable, decimal_mark: str, settings: Settings) -> np.ndarray:
    name = variable.column
    cells = table.read_cells(name)
    missing_texts = get_missing_texts(settings, name)
    if variable.text is not None:
        return cell_types.compare_text(cells, variable.text, missing_texts)
    if is_text(cells):
        return cell_types.parse_numbers(name, cells, decimal_mark, missing_texts, table.format_location)
    if hasattr(cells.type, "value_type"):
        return cell_types.unpack_lists(name, cells, table.format_location)
    if pa.types.is_boolean(cells.type) and cells.null_count:
        cells = cells.cast(pa.float32())
    return cells.to_numpy(zero_copy_only=False)


def read_index(table: Table, index_field: Field, names: list[str], decimal_mark: str, settings: Settings) -> np.ndarray:
    columns = [table.read_cells(name) for name in names]
    for name, cells in zip(names, columns, strict=True):
        if pa.types.is_nested(cells.type):
            raise ValueError(f"'{name}' holds {cells.type}; expected one value in each row")
    if index_field in ID_FIELDS:
        return cell_types.combine_ids([cell_types.rank_ids(cells) for cells in columns])
    if index_field is Field.STEP:
        return times.parse_steps(names[0], columns[0], decimal_mark, table.format_location)
    cells = times.join_date_and_time(columns)
    return times.parse_times(" ".join(names), cells, settings.time_format, decimal_mark, table.format_location)


def check_not_a_clock(name: str, cells: Cells) -> None:
    """The file's order may stand in for time only if no column tells the time."""
    has_dates = pa.types.is_temporal(cells.type)
    if is_text(cells):
        has_dates = cell_types.match_pattern(cell_types.trim_text(cells[:1]), times.DATE_OR_TIME).any()
    if has_dates or fields.CLOCK_HINT.search(fields.normalize_name(name)):
        raise ValueError(
            f"'{name}' may be the step or time that orders the rows; in a TOML file, set time = {quote_toml(name)} "
            "if it is, and otherwise list it under `ignore`"
        )


def inspect_unread_columns(table: Table, selection: Selection) -> dict[str, np.ndarray]:
    """Refuse an unread clock that is needed, and return the ranks of the columns that could mark episodes."""
    needs_clock = not selection.names.keys() & {Field.NEXT_OBS, *CLOCK_FIELDS}
    candidates = {}
    for name, count in Counter(selection.unread).items():
        if count > 1 or name in table.bulky_columns:
            continue
        cells = table.read_cells(name)
        if pa.types.is_nested(cells.type):
            continue
        if needs_clock:
            check_not_a_clock(name, cells)
        if is_boundary_candidate(name, cell_types.rank_ids(cell_types.sample_cells(cells, LABEL_SAMPLE_SIZE))):
            candidates[name] = cell_types.rank_ids(cells)
    return candidates


def read_selection(table: Table, selection: Selection, settings: Settings) -> RawLog:
    value_counts = {name: table.value_counts.get(name, 0) for name in selection.list_columns()}
    check_memory(max(value_counts, key=value_counts.__getitem__), sum(value_counts.values()))
    check_no_unread_next_obs(selection)
    variables = selection.list_variables()
    numeric_names = [variable.column for variable in variables if variable.text is None]
    decimal_mark = choose_decimal_mark(table, numeric_names + selection.names.get(Field.TIME, []), settings)
    values = {
        variable: validation.to_matrix(variable.column, read_variable(table, variable, decimal_mark, settings))
        for variable in variables
    }
    indices = {
        index_field: read_index(table, index_field, selection.names[index_field], decimal_mark, settings)
        for index_field in fields.INDEX_FIELDS
        if index_field in selection.names
    }
    candidates = inspect_unread_columns(table, selection)
    has_stream_ids = Field.STREAM in indices
    return RawLog(selection, values, indices, candidates, table.format_location, True, has_stream_ids)


def read_table(table: Table, settings: Settings) -> RawLog:
    return read_selection(table, select_columns(table.header, settings), settings)
