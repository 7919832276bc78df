"""Finds the header row of a CSV file or a sheet, below any title lines, and the rows of units under it."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from envs.datasets.fields import SPELLINGS, normalize_name
from envs.datasets.readers import cells as cell_types
from envs.datasets.readers.times import DATE_OR_TIME
from envs.datasets.selection import fold_name
from envs.datasets.settings import Settings

RowScorer = Callable[[Sequence[str]], int]

MAX_TITLE_ROWS = 1000
MAX_UNIT_ROWS = 3  # Such as descriptions, units and tag addresses.
DEFAULT_NAME = re.compile(f"({'|'.join(name for names in SPELLINGS.values() for name in names)})_?\\d*")
TAG_FILE_NAME = re.compile("time|date|value")
WORD_OR_QUOTED = re.compile(r"`([^`]*)`|(\w+)")
DATA_CELL = rf"^[-+]?[\d.,' ]*\d(e[-+]?\d+)?$|{DATE_OR_TIME}"


def create_row_scorer(settings: Settings) -> RowScorer:
    """A function that counts the distinct cells of a row that look like the names of columns to read."""
    entries = [entry for group in settings.columns.values() for entry in group] + [settings.filter or ""]
    formula_names = [quoted or word for entry in entries for quoted, word in WORD_OR_QUOTED.findall(entry)]
    expected = {fold_name(name) for name in entries + formula_names if name and not name.isdigit()}
    expected |= {fold_name(entry) for entry in entries if entry}

    def is_expected(cell: str) -> bool:
        if fold_name(cell) in expected:
            return True
        if settings.sample_period:
            return bool(TAG_FILE_NAME.search(cell.lower()))
        return bool(DEFAULT_NAME.fullmatch(normalize_name(cell)))

    def score_row(row: Sequence[str]) -> int:
        titles = {cell.strip() for cell in row} - {""}
        return -1 if len(titles) < 2 else sum(map(is_expected, titles))

    return score_row


def create_titles(header: Sequence[str]) -> list[str]:
    return [title.strip() or f"column {number}" for number, title in enumerate(header, start=1)]


def find_blank_rows(table: pa.Table) -> np.ndarray:
    """The indices of the rows with no content."""
    rows = np.arange(table.num_rows)
    for cells in table.columns:
        candidates = cells if len(rows) == table.num_rows else cells.take(rows)
        rows = rows[cell_types.to_mask(cell_types.trim_text(candidates).is_null())]
        if not len(rows):
            break
    return rows


def count_unit_rows(table: pa.Table) -> int:
    """How many rows at the top hold no number, time or flag."""
    head = table.slice(0, MAX_UNIT_ROWS + 1)
    text = cell_types.normalize_text(pa.chunked_array([chunk for cells in head.columns for chunk in cells.chunks]))
    # "N", "T" and "F" are units too.
    flag_words = [word for word in cell_types.TRUE_WORDS + cell_types.FALSE_WORDS if len(word) > 1]
    is_data = cell_types.match_pattern(text, DATA_CELL) | cell_types.is_in(text, flag_words)
    return int(is_data.reshape(head.num_columns, -1).any(axis=0).argmax())


def select_data_rows(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """The text table without blank rows and rows of units, and the index that each remaining row had."""
    rows = np.delete(np.arange(table.num_rows), find_blank_rows(table))
    if not len(rows):
        raise ValueError("the file has no rows")
    if len(rows) < table.num_rows:
        table = table.take(rows)
    unit_row_count = count_unit_rows(table)
    return table.slice(unit_row_count), rows[unit_row_count:]
