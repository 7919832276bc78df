"""Checks the types, shapes and values of single columns."""

from collections.abc import Callable

import numpy as np

from envs.datasets.fields import SPELLINGS, Field
from envs.datasets.transitions import has_variation, sample_rows

LocationFormatter = Callable[[int], str]  # From a row's index to where a user finds it, such as "line 12".

MAX_FEATURE_COUNT = 4096  # Of observations, and of actions. Wider data is almost always flattened images.
FLOAT32_MAX = float(np.finfo(np.float32).max)
PRECISION_SAMPLE_SIZE = 100_000
# Float32 resolves a feature that lies this many spreads from zero to 1e-4 of its spread. Float64 doubles the memory.
MAX_FLOAT32_OFFSET = 1000


def format_row_location(row: int) -> str:
    return f"row {row}"


def check_feature_count(field: Field, feature_count: int) -> None:
    if feature_count > MAX_FEATURE_COUNT:
        raise ValueError(
            f"the {SPELLINGS[field][0]} have {feature_count:,} features, and the limit is {MAX_FEATURE_COUNT:,}; "
            "select or aggregate features"
        )


def check_row_counts(row_counts: dict[str, int]) -> None:
    (first_name, expected), *others = row_counts.items()
    for name, row_count in others:
        if row_count != expected:
            raise ValueError(f"'{name}' has {row_count} rows but '{first_name}' has {expected}")


def to_matrix(name: str, values: np.ndarray) -> np.ndarray:
    """The column as numbers of shape (rows, features)."""
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"'{name}' holds {values.dtype}, not numbers")
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"'{name}' has no rows")
    return values.reshape(len(values), -1)


def to_vector(name: str, matrix: np.ndarray) -> np.ndarray:
    if matrix.shape[1] != 1:
        raise ValueError(f"'{name}' has {matrix.shape[1]} numbers in each row; expected one")
    return matrix[:, 0]


def is_finite_in_float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.isfinite(values.astype(np.float32, copy=False))


def check_cells(
    name: str, values: np.ndarray, is_valid: np.ndarray, format_location: LocationFormatter, requirement: str
) -> None:
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), is_valid.shape)
        raise ValueError(f"'{name}' has {values[index]} in {format_location(int(index[0]))}; {requirement}")


def check_finite(name: str, values: np.ndarray, format_location: LocationFormatter = format_row_location) -> None:
    check_cells(name, values, is_finite_in_float32(values), format_location, "values must be finite in float32")


def to_flags(name: str, vector: np.ndarray, format_location: LocationFormatter = format_row_location) -> np.ndarray:
    """True where the value is 1. The caller deals with NaN."""
    is_valid = (vector == 0) | (vector == 1) | np.isnan(vector)
    check_cells(name, vector, is_valid, format_location, "flags must be 0 or 1")
    return vector == 1


def choose_obs_dtype(obs: np.ndarray) -> type[np.floating]:
    """Float32, unless a feature lies so far from zero that float32 would blur its changes."""
    if np.can_cast(obs.dtype, np.float32):
        return np.float32
    sample = sample_rows(obs, PRECISION_SAMPLE_SIZE).astype(np.float64)
    sample = sample[sample.any(axis=1) & np.isfinite(sample).all(axis=1)]  # Rows of zeros may be padding.
    if not len(sample):
        return np.float32
    low, lower, median, upper, high = np.quantile(sample, [0, 0.1, 0.5, 0.9, 1], axis=0)
    spread = np.where(upper > lower, upper - lower, high - low)
    is_blurred = has_variation(low, high) & (np.abs(median) > MAX_FLOAT32_OFFSET * spread)
    return np.float64 if is_blurred.any() else np.float32
