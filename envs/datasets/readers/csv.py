"""Reads delimited text. Every cell is read as text, so that a bad one can be named."""

import csv
import io
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from envs.datasets.readers import headers
from envs.datasets.readers.tables import Table
from envs.datasets.readers.text import read_as_utf8
from envs.datasets.settings import Settings

DELIMITERS = "\t;|,"  # In order of preference: a comma may also be part of a title or a number.
MAX_HEAD_SIZE = 2**17  # Characters in which the header must start. Each delimiter is tried on all of them.
# Bytes that Arrow parses at once. A block that stays in the cache is faster, but each block costs time per column.
MIN_BLOCK_SIZE = 2**20
BLOCK_SIZE_PER_COLUMN = 2**12


class Record(NamedTuple):
    cells: list[str]
    first_line: int  # Counted from 1. A quoted cell may span several lines.
    last_line: int

    @property
    def is_blank(self) -> bool:
        return is_blank_line("".join(self.cells))


def is_blank_line(text: str) -> bool:
    return not text.strip(DELIMITERS + ' "')


def iterate_records(data: bytes, delimiter: str) -> Iterator[Record]:
    """The records, by Python's parser, which knows line numbers. It stops where the text is not CSV."""
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(data), "utf-8"), delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            yield Record(cells, first_line, reader.line_num)
            first_line = reader.line_num + 1
    except csv.Error:
        return


def find_header(data: bytes, settings: Settings) -> tuple[Record, str]:
    """The first record that has the most expected names, and the delimiter that splits it so."""
    candidates = []
    for delimiter in DELIMITERS:
        head_size = 0
        for record in islice(iterate_records(data, delimiter), headers.MAX_TITLE_ROWS):
            candidates.append((record, delimiter))
            head_size += sum(map(len, record.cells))
            if head_size > MAX_HEAD_SIZE:
                break
    if not candidates:
        raise ValueError("the file has no rows")
    candidates.sort(key=lambda candidate: candidate[0].first_line)
    score_row = headers.create_row_scorer(settings)
    return max(candidates, key=lambda candidate: score_row(candidate[0].cells))


class CsvFile:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.data = read_as_utf8(path)
        self.header, self.delimiter = find_header(self.data, settings)
        self.titles = headers.create_titles(self.fit_header_to_rows())
        self.column_indices = {title: index for index, title in enumerate(self.titles)}

    def iterate_body(self) -> Iterator[Record]:
        records = iterate_records(self.data, self.delimiter)
        return (record for record in records if record.first_line > self.header.last_line and not record.is_blank)

    def fit_header_to_rows(self) -> list[str]:
        """The header's cells, as many as a row has. Either may end in a delimiter that the other lacks."""
        first_row = next(self.iterate_body(), None)
        if first_row is None:
            raise ValueError("the file has no rows")
        width = len(first_row.cells)
        surplus = self.header.cells[width:] + first_row.cells[len(self.header.cells) :]
        return (self.header.cells + [""] * width)[:width] if is_blank_line("".join(surplus)) else self.header.cells

    def describe_misfit(self) -> str | None:
        for record in self.iterate_body():
            if len(record.cells) != len(self.titles):
                return (
                    f"line {record.first_line} does not fit the header: "
                    f"it has {len(record.cells)} cells, not {len(self.titles)}"
                )
        return None

    def parse_body(self) -> pa.Table:
        names = [str(index) for index in range(len(self.titles))]  # Titles may repeat.
        block_size = max(MIN_BLOCK_SIZE, BLOCK_SIZE_PER_COLUMN * len(names))
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=block_size, skip_rows=self.header.last_line, column_names=names
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "skip" if is_blank_line(row.text) else "error",
        )
        convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        try:
            return pyarrow.csv.read_csv(pa.BufferReader(self.data), read_options, parse_options, convert_options)
        except pa.ArrowInvalid as error:
            raise ValueError(self.describe_misfit() or f"the file is not valid CSV: {error}") from error

    @cached_property
    def body(self) -> pa.Table:
        return headers.select_data_rows(self.parse_body())[0]

    @cached_property
    def line_numbers(self) -> np.ndarray:
        """Of the data rows, which are the last ones. This is slow, and only messages need it."""
        return np.array([record.first_line for record in self.iterate_body()])[-self.body.num_rows :]

    def read_column(self, name: str) -> pa.ChunkedArray:
        return self.body.column(self.column_indices[name])

    def format_location(self, row: int) -> str:
        return f"line {self.line_numbers[row]}" if row < len(self.line_numbers) else f"data row {row + 1}"


def open_table(path: Path, settings: Settings) -> Table:
    file = CsvFile(path, settings)
    ambiguous_marks = ",." if file.delimiter == ";" else ","  # Semicolons go with locales in which 1.234 is 1234.
    return Table(file.titles, file.read_column, file.format_location, ambiguous_marks=ambiguous_marks)
