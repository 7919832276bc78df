"""Turns a file's columns into fields: applies `missing_values` and the filter, checks values and computes formulas."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from envs.datasets import outliers, validation
from envs.datasets.fields import CLOCK_FIELDS, FLAG_FIELDS, ID_FIELDS, VECTOR_FIELDS, Field, format_names, quote_toml
from envs.datasets.formulas import Formula, Variable
from envs.datasets.logs import MISSING_ID, Columns, Log, RawLog
from envs.datasets.selection import fold_name
from envs.datasets.settings import ALL_COLUMNS, FIELD_BY_KEY, Settings
from envs.datasets.transitions import sample_rows
from envs.datasets.validation import LocationFormatter

JOIN_BLOCK_SIZE = 4096  # Rows. A block that stays in the cache is several times faster on millions of rows.
PLACEHOLDER_SAMPLE_SIZE = 1000


def get_missing_codes(settings: Settings, name: str) -> list[float | str]:
    keys = [key for key in settings.missing_values if key == ALL_COLUMNS or fold_name(key) == fold_name(name)]
    return [code for key in keys for code in settings.missing_values[key]]


def mask_missing_codes(raw: RawLog, settings: Settings) -> RawLog:
    """The log with NaN in place of the numbers that `missing_values` lists."""
    values = dict(raw.values)
    for variable, matrix in raw.values.items():
        codes = [code for code in get_missing_codes(settings, variable.column) if not isinstance(code, str)]
        if codes and variable.text is None:
            with np.errstate(over="ignore"):
                stored_codes = np.array(codes, matrix.dtype if matrix.dtype.kind == "f" else float)
            is_code = np.isin(matrix, stored_codes)
            if is_code.any():
                values[variable] = np.where(is_code, np.nan, matrix)
    return replace(raw, values=values)


def get_variable(raw: RawLog, variable: Variable) -> np.ndarray:
    """A formula's input, as one float64 for each row."""
    matrix = raw.values[Variable(variable.column, variable.text)]
    width = matrix.shape[1]
    if variable.feature is None and width > 1 or (variable.feature or 0) >= width:
        raise ValueError(
            f"'{variable.column}' has {width} numbers in each row; "
            f"a formula reads one of them, from {variable.column}[0] to {variable.column}[{width - 1}]"
        )
    return matrix[:, variable.feature or 0].astype(float)


def evaluate_formula(
    formula: Formula, inputs: Mapping[Variable, np.ndarray], is_needed: np.ndarray, format_location: LocationFormatter
) -> np.ndarray:
    """The formula's value in each row, and NaN where an input is missing or `is_needed` is false."""
    is_defined = is_needed.copy()
    for values in inputs.values():
        is_defined &= ~np.isnan(values)
    result = np.where(is_defined, formula.evaluate(inputs), np.nan)
    is_valid = validation.is_finite_in_float32(result) | ~is_defined
    requirement = "a formula must be finite in float32, so exclude such rows with `filter`"
    validation.check_cells(formula.text, result, is_valid, format_location, requirement)
    return result


def get_matrix(raw: RawLog, name: str, is_needed: np.ndarray) -> np.ndarray:
    """The values of a column or formula, of shape (rows, features)."""
    if name not in raw.selection.formulas:
        return raw.values[Variable(name)]
    formula = raw.selection.formulas[name]
    inputs = {variable: get_variable(raw, variable) for variable in formula.variables}
    return evaluate_formula(formula, inputs, is_needed, raw.format_location)[:, None]


def evaluate_filter(raw: RawLog) -> np.ndarray:
    """1 for a row that passes, 0 for one that does not, and NaN where an input is missing."""
    name = raw.selection.row_filter
    every_row = np.ones(raw.row_count, bool)
    if name is None:
        return every_row
    values = validation.to_vector(name, get_matrix(raw, name, every_row))
    if not np.nansum(np.abs(values)):
        raise ValueError(f"no row passes filter = {quote_toml(name)}")
    return np.sign(np.abs(values.astype(float)))


def list_field_variables(raw: RawLog, *fields: Field) -> list[Variable]:
    """The keys of `raw.values` that those fields are computed from."""
    names = [name for field in fields for name in raw.selection.names.get(field, [])]
    variables = [Variable(each.column, each.text) for name in names for each in raw.selection.get_variables(name)]
    return list(dict.fromkeys(variables))


def screen_values(raw: RawLog, is_excluded: np.ndarray) -> tuple[RawLog, dict[str, int]]:
    """Refuse infinities and count NaNs, outside the excluded rows. Those rows become NaN."""
    values = dict(raw.values)
    missing_counts = {}
    measured = set(list_field_variables(raw, *VECTOR_FIELDS, Field.REWARD))
    for variable, matrix in raw.values.items():
        is_finite = validation.is_finite_in_float32(matrix)
        if not is_finite.all():
            is_missing = np.isnan(matrix)
            is_valid = is_finite | is_missing | is_excluded[:, None]
            requirement = "values must be finite in float32, or listed in missing_values"
            validation.check_cells(variable.column, matrix, is_valid, raw.format_location, requirement)
            missing_counts[variable.column] = int(np.sum(is_missing.any(axis=1) & ~is_excluded))
        if is_excluded.any() and variable in measured:
            values[variable] = np.where(is_excluded[:, None], np.nan, matrix)
    return replace(raw, values=values), missing_counts


def list_columns_with_real_outliers(raw: RawLog, settings: Settings) -> set[str]:
    """The folded names of the columns that `keep_outliers` lists, by name or by field."""
    names = {fold_name(name) for name in settings.keep_outliers}
    read_names = {fold_name(variable.column) for variable in raw.values}
    for name in names - read_names:
        if name not in FIELD_BY_KEY:
            raise ValueError(f"keep_outliers lists '{name}', which is not a field or a column that is read")
        names |= {fold_name(variable.column) for variable in list_field_variables(raw, FIELD_BY_KEY[name])}
    return names


def check_outliers(raw: RawLog, settings: Settings, is_terminal: np.ndarray) -> None:
    exempt_names = list_columns_with_real_outliers(raw, settings)
    state_variables = set(list_field_variables(raw, *VECTOR_FIELDS))
    every_row = np.ones(raw.row_count, bool)
    # A terminal cost may be any size. Its flag may be on a filler row after it.
    is_running = ~(is_terminal | np.roll(is_terminal, -1))
    for variable in list_field_variables(raw, *VECTOR_FIELDS, Field.REWARD):
        if fold_name(variable.column) in exempt_names:
            continue
        matrix = raw.values[variable]
        is_reward = variable not in state_variables
        is_checked = is_running if is_reward else every_row
        for feature in outliers.screen_features(matrix):
            outliers.check_outliers(variable.column, matrix[:, feature], is_checked, raw.format_location, is_reward)


def join_matrices(parts: list[np.ndarray], dtype: np.dtype | type) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    joined = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), dtype)
    for start in range(0, len(joined), JOIN_BLOCK_SIZE):
        block = slice(start, start + JOIN_BLOCK_SIZE)
        joined[block] = np.hstack([part[block] for part in parts])
    return joined


def build_vectors(raw: RawLog, passes_filter: np.ndarray) -> dict[Field, np.ndarray]:
    """The observations, the actions and, if they were logged, the next observations."""
    parts = {}
    for field in VECTOR_FIELDS:
        if field in raw.selection.names:
            parts[field] = [get_matrix(raw, name, passes_filter) for name in raw.selection.names[field]]
            validation.check_feature_count(field, sum(part.shape[1] for part in parts[field]))
    obs_dtype = np.result_type(*{validation.choose_obs_dtype(part) for part in parts[Field.OBS]})
    vectors = {
        field: join_matrices(parts[field], np.float32 if field is Field.ACTION else obs_dtype) for field in parts
    }
    if Field.NEXT_OBS in vectors and vectors[Field.NEXT_OBS].shape != vectors[Field.OBS].shape:
        raise ValueError(
            f"{raw.selection.format_label(Field.NEXT_OBS)} has {vectors[Field.NEXT_OBS].shape[1]} features "
            f"but {raw.selection.format_label(Field.OBS)} has {vectors[Field.OBS].shape[1]}"
        )
    return vectors


def build_flags(raw: RawLog) -> tuple[dict[Field, np.ndarray], np.ndarray]:
    """The flags that the log has, and whether any of them is missing in each row."""
    flags = {}
    is_missing = np.zeros(raw.row_count, bool)
    for field in FLAG_FIELDS:
        for name in raw.selection.names.get(field, []):
            vector = validation.to_vector(name, get_matrix(raw, name, np.ones(raw.row_count, bool)))
            flags[field] = validation.to_flags(name, vector, raw.format_location)
            is_missing |= np.isnan(vector)
    return flags, is_missing


def build_reward(raw: RawLog) -> np.ndarray:
    """A formula needs each row's successor, so it is computed after segmentation."""
    names = raw.selection.names.get(Field.REWARD)
    if names is None or names[0] in raw.selection.formulas:
        return np.ones(raw.row_count, np.float32)
    return validation.to_vector(names[0], raw.values[Variable(names[0])]).astype(np.float32, copy=False)


def fill_missing_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix with a typical row in place of those that hold NaN, and which rows were complete."""
    is_complete = ~np.isnan(matrix).any(axis=1)
    if is_complete.all() or not is_complete.any():
        return matrix, is_complete
    placeholder = matrix[sample_rows(np.flatnonzero(is_complete), PLACEHOLDER_SAMPLE_SIZE)].mean(axis=0)
    return np.where(is_complete[:, None], matrix, placeholder), is_complete


def compute_elapsed(clock: np.ndarray) -> np.ndarray:
    """Steps or seconds since the earliest, which float64 holds exactly where it cannot hold epoch nanoseconds."""
    elapsed = clock - np.fmin.reduce(clock)
    return elapsed / np.timedelta64(1, "s") if clock.dtype.kind in "Mm" else elapsed.astype(float)


def build_indices(raw: RawLog) -> tuple[dict[Field, np.ndarray], dict[Field, np.ndarray]]:
    """The ids and clocks, and for each of them the rows in which it is blank."""
    indices = {field: raw.indices[field] for field in ID_FIELDS if field in raw.indices}
    is_blank = {field: ids == MISSING_ID for field, ids in indices.items()}
    for field in CLOCK_FIELDS:
        if field in raw.indices:
            elapsed = compute_elapsed(raw.indices[field])
            if np.nansum(elapsed):  # A `timestep` that never changes is the step's length, not a clock.
                indices[field] = elapsed
                is_blank[field] = np.isnan(elapsed)
    for field, blank_rows in is_blank.items():
        if blank_rows.all():
            raise ValueError(f"{raw.selection.format_label(field)} is blank in every row; list it under `ignore`")
    return indices, is_blank


def drop_unindexed_rows(columns: Columns, is_unindexed: np.ndarray) -> Columns:
    """A row with no id or time cannot be sorted. No transition may skip over it to the next row of the file."""
    if not is_unindexed.any():
        return columns
    if columns.next_obs is None:
        needs_successor = ~columns.combine_flags(Field.TERMINAL, Field.DONE)
        loses_successor = needs_successor & np.append(is_unindexed[1:], False)
        columns = columns._replace(is_usable=columns.is_usable & ~loses_successor)
    return columns.take(np.flatnonzero(~is_unindexed))


def format_notes(excluded_count: int, missing_counts: dict[str, int]) -> list[str]:
    notes = []
    if excluded_count:
        notes.append(f"rows filtered out: {excluded_count:,}")
    if missing_counts:
        counts = [f"{count:,} in {name}" for name, count in missing_counts.items()]
        notes.append(f"missing values: {format_names(counts, max_count=4)}")
    return notes


def assemble_log(raw: RawLog, settings: Settings) -> Log:
    raw = mask_missing_codes(raw, settings)
    filter_values = evaluate_filter(raw)
    passes_filter = filter_values == 1
    is_excluded = filter_values == 0
    flags, is_flag_missing = build_flags(raw)
    indices, is_blank = build_indices(raw)
    never = np.zeros(raw.row_count, bool)
    is_unindexed = np.logical_or.reduce([never, *is_blank.values()])  # Such as a row of totals.
    raw, missing_counts = screen_values(raw, is_excluded | is_unindexed)
    for field, blank_rows in is_blank.items():
        missing_counts[format_names(raw.selection.names.get(field, []))] = int(blank_rows.sum())
    check_outliers(raw, settings, flags.get(Field.TERMINAL, flags.get(Field.DONE, never)))

    vectors = build_vectors(raw, passes_filter)
    vectors[Field.OBS], has_obs = fill_missing_rows(vectors[Field.OBS])
    is_observed = passes_filter & has_obs
    is_usable = is_observed & ~is_flag_missing
    if Field.NEXT_OBS in vectors:
        vectors[Field.NEXT_OBS], has_next_obs = fill_missing_rows(vectors[Field.NEXT_OBS])
        is_usable &= has_next_obs | flags.get(Field.TERMINAL, never)  # Nothing reads it after a terminal.

    by_name = {str(field): column for field, column in (vectors | flags | indices).items()}
    columns = Columns(np.arange(raw.row_count), is_observed, is_usable, reward=build_reward(raw), **by_name)
    columns = drop_unindexed_rows(columns, is_unindexed)

    time = raw.indices.get(Field.TIME)
    time_origin = np.fmin.reduce(time) if time is not None and time.dtype.kind == "M" else None
    missing_counts = {name: count for name, count in missing_counts.items() if count}
    notes = (*raw.notes, *format_notes(int(is_excluded.sum()), missing_counts))
    return Log(raw, columns, time_origin, ~is_excluded, missing_counts, notes)
