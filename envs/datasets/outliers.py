"""Refuses values that may be a logger's code for a missing sample, until the settings say which they are."""

import numpy as np

from envs.datasets.fields import format_names, quote_toml
from envs.datasets.transitions import sample_rows
from envs.datasets.validation import LocationFormatter

# Magnitudes that loggers use as codes. One is suspect where it lies a whole range beyond the column's other values.
NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99_999, 999_999, 9_999_999, 99_999_999, 999_999_999)
INTEGER_LIMITS = (2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**32 - 1)
CODE_MAGNITUDES = np.array(NINES + INTEGER_LIMITS, np.float32)
MIN_FLOAT_CODE = 1e20  # Codes such as 1e30 and 9.9e37.

# Any other value is suspect this many ranges beyond the rest. Lower would refuse heavy tails, such as contact forces.
MIN_DISTANCE = 100
EXTREME_COUNT = 5  # The distinct values at each end that are left out of that range, so that codes cannot mask others.
MIN_DISTINCT_COUNT = 16  # With fewer, as in a flag or a sparse reward, the range says nothing.
# A distant value that is common and small is an operating mode, such as 0 while a pump is off.
MAX_RARE_SHARE = 0.01
MIN_LARGE_MAGNITUDE = 9999
SCREENING_SAMPLE_SIZE = 2000
MAX_LISTED_ROWS = 5


def is_known_code(values: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(values.astype(np.float32))
    return np.isin(magnitudes, CODE_MAGNITUDES) | (magnitudes >= MIN_FLOAT_CODE)


def screen_features(matrix: np.ndarray) -> np.ndarray:
    """The indices of the features whose extremes could be suspect. The exact test sorts, so it runs only on those."""
    sample = np.sort(sample_rows(matrix, SCREENING_SAMPLE_SIZE).astype(float), axis=0)  # NaN sorts last.
    counts = np.sum(~np.isnan(sample), axis=0)
    lower, upper = np.take_along_axis(sample, np.stack([counts // 4, 3 * counts // 4]), axis=0)
    low = np.fmin.reduce(matrix).astype(float)
    high = np.fmax.reduce(matrix).astype(float)
    is_large = np.maximum(-low, high) >= CODE_MAGNITUDES.min()
    is_distant = np.maximum(lower - low, high - upper) > MIN_DISTANCE * (upper - lower)
    return np.flatnonzero(is_large | is_distant | (counts == 0))


def is_beyond(values: np.ndarray, ordinary: np.ndarray, range_count: float) -> np.ndarray:
    """Whether each value lies over `range_count` ranges outside the sorted values `ordinary`."""
    margin = range_count * (ordinary[-1] - ordinary[0])
    return (values < ordinary[0] - margin) | (values > ordinary[-1] + margin)


def find_suspect_values(values: np.ndarray, is_reward: bool) -> np.ndarray:
    distinct, counts = np.unique(values[~np.isnan(values)].astype(float), return_counts=True)
    is_code = is_known_code(distinct)
    if is_code.all():
        return distinct[:0]
    ordinary = distinct[~is_code]
    has_impossible_sign = (distinct < 0) & (ordinary[0] >= 0)
    is_suspect = is_code & (is_beyond(distinct, ordinary, range_count=1) | has_impossible_sign)
    if len(distinct) >= MIN_DISTINCT_COUNT:
        is_distant = is_beyond(distinct, distinct[EXTREME_COUNT:-EXTREME_COUNT], MIN_DISTANCE)
        is_suspect |= is_distant & (np.abs(distinct) >= MIN_LARGE_MAGNITUDE)
        if not is_reward:  # A rare bonus or fine that dwarfs the running costs is an ordinary reward.
            is_suspect |= is_distant & (counts <= max(1, MAX_RARE_SHARE * counts.sum()))
    return distinct[is_suspect]


def format_value(value: np.generic) -> str:
    """The shortest text that reads back as the same value."""
    return str(value).removesuffix(".0")


def check_outliers(
    name: str, values: np.ndarray, is_checked: np.ndarray, format_location: LocationFormatter, is_reward: bool
) -> None:
    """Refuse one feature of the column `name` if a suspect value is in a row where `is_checked` is true."""
    is_suspect = np.isin(values, find_suspect_values(values, is_reward))
    rows = np.flatnonzero(is_suspect & is_checked)
    if not len(rows):
        return
    ordinary = values[~is_suspect]
    codes = [format_value(code) for code in np.unique(values[rows])]
    locations = format_names(map(format_location, rows[:MAX_LISTED_ROWS].tolist()))
    if len(rows) > MAX_LISTED_ROWS:
        locations += f" and {len(rows) - MAX_LISTED_ROWS:,} more"
    raise ValueError(
        f"'{name}' has {format_names(codes)} in {locations}, far from its other values "
        f"({np.nanmin(ordinary):g} to {np.nanmax(ordinary):g}). In a TOML file, set "
        f"missing_values = {{ {quote_toml(name)} = [{', '.join(codes)}] }} if that is a logger's code, "
        f"or keep_outliers = [{quote_toml(name)}] if it is real"
    )
