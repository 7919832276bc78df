"""Reads JSON Lines, with one object for each step. Python's parser accepts the NaN that its writer emits."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd

from envs.datasets.readers import frames
from envs.datasets.readers.tables import Table
from envs.datasets.readers.text import read_as_utf8
from envs.datasets.settings import Settings


def parse_record(line: bytes, line_number: int) -> dict[str, object]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line_number} is not JSON: {error.msg} at column {error.colno}") from error
    if not isinstance(record, dict):
        raise ValueError(f"line {line_number} is not a JSON object; expected one object for each step")
    return record


def open_table(path: Path, settings: Settings) -> Table:
    """The members of a nested object become columns such as `info.level`."""
    lines = enumerate(read_as_utf8(path).splitlines(), start=1)
    records = {line_number: parse_record(line, line_number) for line_number, line in lines if line.strip()}
    if not records:
        raise ValueError("the file has no rows")
    line_numbers = list(records)
    table = frames.open_table(pd.json_normalize(list(records.values())))
    return replace(table, format_location=lambda row: f"line {line_numbers[row]}")
