"""Converts a column of times or steps to numbers or datetimes."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from envs.datasets.readers import cells as cell_types
from envs.datasets.readers.cells import Cells, is_text, match_pattern
from envs.datasets.validation import LocationFormatter

DATE_OR_TIME = r"^\d+[-/.](\d+|[A-Za-z]{3})[-/.]\d+|^\d+:\d\d"
# Abbreviations are ambiguous (CST is used in three continents), so such times are read as the local clock showed them.
ZONE_ABBREVIATION = r"\s+[A-Z]{3,5}$"
UTC_OFFSET = r"(\dZ|UTC|GMT|:\d\d(\.\d+)? ?[-+]\d\d(:?\d\d)?)$"
FORMAT_ADVICE = 'a time such as 2024-01-31 13:05:00; for others, set time_format = "%d.%m.%Y %H:%M:%S" in a TOML file'
# By default DuckDB downloads extensions and spills into the working directory.
DUCKDB_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
PACKED_SAMPLE_SIZE = 5000  # Leading rows on which the readings of an integer time are compared.
MIN_REGULARITY_GAIN = 2  # Intervals that a packed reading must mend, where its digits alone prove little.


class PackedFormat(NamedTuple):
    time_format: str
    low: int
    high: int
    has_century: bool  # A column of such valid dates does not occur by chance.


PACKED_FORMATS = (
    PackedFormat("%Y%m%d%H%M%S%g", 1990 * 10**13, 2100 * 10**13, True),
    PackedFormat("%Y%m%d%H%M%S", 1990 * 10**10, 2100 * 10**10, True),
    PackedFormat("%Y%m%d%H%M", 1990 * 10**8, 2100 * 10**8, True),
    PackedFormat("%Y%m%d%H", 1990 * 10**6, 2100 * 10**6, False),  # Or seconds since 1970.
    PackedFormat("%Y%m%d", 1990 * 10**4, 2100 * 10**4, True),
    PackedFormat("%y%m%d%H%M%S", 10**10, 10**12, False),
    PackedFormat("%H%M", 0, 2400, False),
    PackedFormat("%H%M%S", 0, 240_000, False),
)


def parse_with_formats(text: Cells, time_formats: list[str]) -> Cells:
    """Microseconds since 1970 by the first of the formats that fits each cell, or else by ISO 8601, or else null."""
    import duckdb

    local_formats = [time_format.removesuffix("%Z").strip() for time_format in time_formats]
    # DuckDB's cast would take the 01 of 01/02/03 for the year.
    readings = [r"try_cast(CASE WHEN regexp_matches(cell, '^\d{4}\D') THEN local END AS TIMESTAMPTZ)"]
    parameters = []
    if time_formats:
        readings = ["try_strptime(local, $1)", "try_strptime(cell, $2)", *readings]
        parameters = [local_formats, time_formats]
    query = f"SELECT coalesce({', '.join(f'epoch_us({reading})' for reading in readings)}) FROM cells"
    table = pa.table({"cell": text, "local": pc.replace_substring_regex(text, ZONE_ABBREVIATION, "")})
    try:
        with duckdb.connect(config=DUCKDB_CONFIG) as database:
            database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            database.register("cells", table)
            return pa.table(database.sql(query, params=parameters))[0]
    except duckdb.Error as error:
        raise ValueError(f"time_format cannot be used: {str(error).splitlines()[0]}") from error


def to_datetimes(microseconds: Cells) -> np.ndarray:
    return microseconds.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)


def parse_datetimes(name: str, text: Cells, time_formats: list[str], format_location: LocationFormatter) -> np.ndarray:
    if not time_formats:
        try:
            return to_datetimes(text)  # Plain ISO 8601, which Arrow reads several times faster.
        except pa.ArrowInvalid:
            pass
    microseconds = parse_with_formats(text, time_formats)
    is_valid = cell_types.to_mask(microseconds.is_valid()) | cell_types.to_mask(
        cell_types.normalize_text(text).is_null()
    )
    expected = f"a time like {' or '.join(time_formats)}" if time_formats else FORMAT_ADVICE
    cell_types.check_cells(name, text, is_valid, format_location, expected)
    return to_datetimes(microseconds)


def format_integers(numbers: np.ndarray) -> Cells:
    return cell_types.from_numpy(numbers).cast(pa.int64(), safe=False).cast(pa.string())


def restore_leading_zeros(digits: Cells, time_format: str) -> Cells:
    """As a number, a time such as 085900 loses its zero. Each code of the format, such as %H, has two digits."""
    return pc.utf8_lpad(digits, len(time_format), "0")


def count_regular_intervals(times: np.ndarray) -> int:
    intervals = np.diff(np.unique(times))
    return int(np.unique(intervals, return_counts=True)[1].max(initial=0))


def decode_packed_times(numbers: np.ndarray) -> np.ndarray:
    """Datetimes if the integers are digits such as 202601310859, whose next minute is 41 higher; else the numbers."""
    present = numbers[~np.isnan(numbers)]
    if not len(present) or (present % 1).any():
        return numbers
    for packed in PACKED_FORMATS:
        if not packed.low <= present.min() <= present.max() < packed.high:
            continue
        if not packed.time_format.endswith("%g") and (present % 100 >= 60).any():
            continue
        text = restore_leading_zeros(format_integers(numbers), packed.time_format)
        times = to_datetimes(parse_with_formats(text, [packed.time_format]))
        if np.sum(~np.isnat(times)) < len(present):
            continue
        gain = count_regular_intervals(times[:PACKED_SAMPLE_SIZE]) - count_regular_intervals(
            numbers[:PACKED_SAMPLE_SIZE]
        )
        if packed.has_century or gain >= MIN_REGULARITY_GAIN:
            return times
    return numbers


def starts_with_number(text: Cells) -> bool:
    first = cell_types.normalize_text(text.drop_null()[:1])
    return bool(match_pattern(first, r"^[-+]?[\d,' ]*[.,]?\d+(e[-+]?\d+)?$").all())


def has_utc_offset(cells: Cells) -> bool:
    """Whether the times name their zone's offset, as opposed to showing a local clock."""
    if is_text(cells):
        return bool(match_pattern(cell_types.trim_text(cells).drop_null()[:1], UTC_OFFSET).any())
    return getattr(cells.type, "tz", None) is not None


def join_date_and_time(columns: list[Cells]) -> Cells:
    if len(columns) == 1:
        return columns[0]
    texts = [cell_types.trim_text(cells.cast(pa.string())) for cells in columns]
    texts[0] = pc.replace_substring_regex(texts[0], r" 00:00:00(\.0+)?$", "")  # A spreadsheet's dates are midnights.
    return pc.binary_join_element_wise(*texts, " ")


def parse_steps(name: str, cells: Cells, decimal_mark: str, format_location: LocationFormatter) -> np.ndarray:
    if is_text(cells):
        values = cell_types.parse_numbers(name, cells, decimal_mark, (), format_location)
    else:
        values = cells.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "iufMm":
        raise ValueError(f"'{name}' holds {cells.type}, not steps or times; list it under `ignore` in a TOML file")
    cell_types.check_cells(name, cells, ~np.isinf(values), format_location, "a finite value")
    return values


def parse_times(
    name: str, cells: Cells, time_formats: list[str], decimal_mark: str, format_location: LocationFormatter
) -> np.ndarray:
    if pa.types.is_time(cells.type):
        return cells.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns")).to_numpy(zero_copy_only=False)
    if is_text(cells):
        cells = cell_types.trim_text(cells)
        if not starts_with_number(cells):
            return parse_datetimes(name, cells, time_formats, format_location)
    values = parse_steps(name, cells, decimal_mark, format_location)
    if values.dtype.kind in "Mm":
        return values
    if not time_formats:
        return decode_packed_times(values)
    text = cells if is_text(cells) else format_integers(values)
    return parse_datetimes(name, restore_leading_zeros(text, time_formats[0]), time_formats, format_location)
