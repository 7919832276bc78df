"""Reads Parquet files, one column at a time."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from envs.datasets.readers.tables import Table
from envs.datasets.settings import Settings

SETTINGS_KEY = b"pvp_offline_rl.settings"  # In the schema's metadata.
# Never `env`, which imports a module.
STORED_KEYS = (
    "observations",
    "next_observations",
    "actions",
    "action_low",
    "action_high",
    "history",
    "max_action_change",
)


def read_stored_settings(path: Path) -> dict[str, object]:
    """The settings that `score-policy --record` stores in its logs."""
    with pa.OSFile(str(path)) as file:
        metadata = pq.read_schema(file).metadata or {}
    stored = json.loads(metadata.get(SETTINGS_KEY, "{}"))
    if not isinstance(stored, dict):
        raise ValueError(f"the metadata '{SETTINGS_KEY.decode()}' is not a JSON object")
    return {key: stored[key] for key in STORED_KEYS if stored.get(key) is not None}


def count_values(metadata: pq.FileMetaData) -> Counter[str]:
    """How many values each column declares."""
    value_counts = Counter[str]()
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(row_group.column, range(row_group.num_columns)):
            value_counts[chunk.path_in_schema.split(".list.")[0]] += chunk.num_values
    return value_counts


def is_numeric(column_type: pa.DataType) -> bool:
    return pa.types.is_primitive(column_type) or pa.types.is_nested(column_type)


def is_bulky(column_type: pa.DataType) -> bool:
    return pa.types.is_nested(column_type) or pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type)


def open_table(path: Path, settings: Settings) -> Table:
    file = pq.ParquetFile(pa.OSFile(str(path)))  # Arrow would read a bare path as a URI.
    schema = file.schema_arrow
    return Table(
        schema.names,
        lambda name: file.read([name])[name],
        value_counts=count_values(file.metadata),
        numeric_columns={column.name for column in schema if is_numeric(column.type)},
        bulky_columns={column.name for column in schema if is_bulky(column.type)},
    )
