"""Reads a table that is in memory: a DataFrame of pandas or Polars, or an Arrow table."""

from typing import Any

import pyarrow as pa

from envs.datasets.readers.tables import Table


def move_index_to_columns(frame: Any) -> Any:
    """pandas keeps ids and times in its index."""
    if frame.index.dtype.kind in "Mm" and not frame.index.name:
        frame = frame.rename_axis("timestamp")
    return frame.reset_index([name for name in frame.index.names if name and name not in frame.columns])


def open_table(frame: Any) -> Table:
    if hasattr(frame, "reset_index"):
        frame = move_index_to_columns(frame)
    labels = getattr(frame, "column_names", frame.columns)  # An Arrow table's `columns` are its data.
    label_by_name = {str(label): label for label in labels}

    def read_column(name: str) -> pa.ChunkedArray:
        column = frame[label_by_name[name]]
        try:
            return pa.table({name: column})[0]
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # Numbers mixed with text. As text, the bad cell gets named.
            return pa.chunked_array([[str(cell) for cell in column]])

    return Table([str(label) for label in labels], read_column)
