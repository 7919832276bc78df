"""Reads a set of named arrays, with one array or a few for each field."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from envs.datasets import fields, validation
from envs.datasets.fields import END_FLAG_FIELDS, FLAG_FIELDS, ID_FIELDS, INDEX_FIELDS, VECTOR_FIELDS, Field
from envs.datasets.formulas import Variable
from envs.datasets.logs import RawLog
from envs.datasets.memory import check_memory
from envs.datasets.selection import Selection, check_no_unread_next_obs, select_columns
from envs.datasets.settings import Settings
from envs.datasets.time_limits import SWAPPED_FLAGS_ADVICE
from envs.datasets.transitions import sample_rows
from envs.datasets.unread_columns import LABEL_SAMPLE_SIZE, is_boundary_candidate

MAX_GROUP_DEPTH = 6  # An HDF5 group may contain a link to itself.
SCOPE_RL_KEYS = {"pscore", "step_per_trajectory"}


class LazyArray(NamedTuple):
    """An array's shape and type, known without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


Arrays = dict[str, LazyArray]


class Grid(NamedTuple):
    """The two leading axes of arrays of shape (steps, envs, features) or (episodes, steps, features)."""

    shape: tuple[int, ...]
    time_axis: int

    def flatten(self, values: np.ndarray) -> np.ndarray:
        """One row for each step, with each env's or episode's steps together."""
        if values.ndim == 1:
            values = np.broadcast_to(values[:, None], self.shape)
        return np.moveaxis(values, self.time_axis, 1).reshape(math.prod(self.shape), -1)

    def compute_streams(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)) // self.shape[self.time_axis]

    def format_location(self, row: int) -> str:
        stream, step = divmod(row, self.shape[self.time_axis])
        return f"row {(stream, step) if self.time_axis else (step, stream)}"


def wrap_value(value: object) -> LazyArray:
    """A list becomes an array. What is ragged stays an object, which is refused if it is needed."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        array = np.array(None)
    return LazyArray(array.shape, array.dtype, lambda: array)


def flatten_mapping(
    mapping: Mapping[Any, Any], wrap: Callable[[Any], LazyArray] = wrap_value, depth: int = 0
) -> Arrays:
    """The arrays of a dict or an HDF5 file. Those in nested groups get names such as `next/reward`."""
    arrays = {}
    for key, value in mapping.items():
        if not isinstance(value, Mapping):
            arrays[str(key)] = wrap(value)
        elif depth < MAX_GROUP_DEPTH:
            arrays |= {f"{key}/{name}": array for name, array in flatten_mapping(value, wrap, depth + 1).items()}
    return arrays


def list_array_names(selection: Selection, *selected_fields: Field) -> list[str]:
    """The arrays that those fields are read or computed from."""
    entries = [name for field in selected_fields for name in selection.names.get(field, [])]
    return [variable.column for entry in entries for variable in selection.get_variables(entry)]


def drop_unfit_indices(arrays: Arrays, selection: Selection, settings: Settings) -> Selection:
    """A default name may hold something else, such as the `step` at which a buffer was saved."""
    row_axis = arrays[selection.list_columns()[0]].shape[:1]
    names = dict(selection.names)
    unread = list(selection.unread)
    for field in INDEX_FIELDS:
        if field in names and field not in settings.columns and arrays[names[field][0]].shape[:1] != row_axis:
            unread += names.pop(field)
    return replace(selection, names=names, unread=unread)


def find_grid_shape(arrays: Arrays, selection: Selection) -> tuple[int, ...] | None:
    """The two leading axes, if every stepwise array has the same two."""
    scalar_names = [
        name for field in (Field.REWARD, *FLAG_FIELDS) for name in selection.names.get(field, []) if name in arrays
    ]
    stepwise_shapes = [arrays[variable.column].shape for variable in selection.list_variables()]
    shape = arrays[scalar_names[0]].shape[:2] if scalar_names else max(stepwise_shapes, key=len)[:-1]
    is_grid = len(shape) == 2 and min(shape) > 1 and all(other[:2] == shape for other in stepwise_shapes)
    return shape if is_grid else None


def check_header(name: str, array: LazyArray, allowed_kinds: str, row_axis_count: int, feature_axis_count: int) -> None:
    if array.dtype.kind == "O" and not array.shape:
        raise ValueError(f"'{name}' is an object; save it as one array of shape (rows, features)")
    if array.dtype.kind not in allowed_kinds:
        raise ValueError(f"'{name}' holds {array.dtype}, not numbers (pickled objects are never read)")
    if sum(size > 1 for size in array.shape[row_axis_count:]) > feature_axis_count:
        raise ValueError(f"'{name}' has shape {array.shape}; expected (rows, features), and images are not supported")


def check_headers(arrays: Arrays, selection: Selection, row_axis_count: int) -> None:
    """Refuse what the arrays' types and shapes rule out, before any of them is read."""
    for variable in selection.list_variables():
        allowed_kinds = "biuf" if variable.text is None else "biufSU"
        check_header(variable.column, arrays[variable.column], allowed_kinds, row_axis_count, feature_axis_count=1)
    for field in INDEX_FIELDS:
        for name in selection.names.get(field, []):
            allowed_kinds = "biufSU" if field in ID_FIELDS else "biufMmU"
            check_header(name, arrays[name], allowed_kinds, row_axis_count, feature_axis_count=0)
    for field in VECTOR_FIELDS:
        names = selection.names.get(field, [])
        widths = {name: math.prod(arrays[name].shape[row_axis_count:]) for name in names if name in arrays}
        validation.check_feature_count(field, sum(widths.values()))
        for name, width in widths.items():
            if len(names) > 1 and width > 1 and "/" not in name and fields.normalize_name(name)[-1:].isdigit():
                raise ValueError(
                    f"'{name}' has shape {arrays[name].shape}, but a numbered column holds one number in each row"
                )
    value_counts = {name: math.prod(arrays[name].shape) for name in selection.list_columns()}
    check_memory(max(value_counts, key=value_counts.__getitem__), sum(value_counts.values()))


def is_smoother_across(obs: np.ndarray) -> bool:
    """Whether a grid of observations changes far less along its second axis than along its first."""
    along_first = np.abs(np.diff(obs, axis=0)).mean(axis=(0, 1))
    along_second = np.abs(np.diff(obs, axis=1)).mean(axis=(0, 1))
    return bool(np.sum(2 * along_second < along_first) > np.sum(along_first < along_second))


def find_time_axis(arrays: Arrays, selection: Selection, shape: tuple[int, ...]) -> int:
    """0 for arrays of (steps, envs, features), and 1 for (episodes, steps, features)."""

    def read_stacked(names: list[str]) -> np.ndarray:
        parts = [arrays[name].read().reshape(*shape, -1) for name in names]
        return np.dstack([np.empty((*shape, 0)), *parts])

    obs = read_stacked(list_array_names(selection, Field.OBS))
    next_obs = read_stacked(list_array_names(selection, Field.NEXT_OBS))
    if next_obs.shape == obs.shape:
        return int((next_obs[:, :-1] == obs[:, 1:]).mean() > (next_obs[:-1] == obs[1:]).mean())
    flag_names = [name for field in (*END_FLAG_FIELDS, Field.EPISODE_END) for name in selection.names.get(field, [])]
    ends = read_stacked([name for name in flag_names if name in arrays]).sum(axis=2) > 0
    ends_with_each_row = ends[:, -1].all()
    if ends_with_each_row != ends.all(axis=1).any():
        return int(ends_with_each_row)
    if is_smoother_across(obs):
        raise ValueError(
            f"arrays of shape {obs.shape} are read as (steps, envs, features), but these look like (episodes, steps, "
            "features); if so, flag the last step of each episode as truncated, and otherwise add next_observations"
        )
    return 0


class ArrayReader:
    """Reads arrays as columns with one row for each step."""

    def __init__(self, arrays: Arrays, grid: Grid | None) -> None:
        self.arrays = arrays
        self.grid = grid
        self.format_location = grid.format_location if grid else validation.format_row_location

    def read_rows(self, name: str) -> np.ndarray:
        values = self.arrays[name].read()
        return self.grid.flatten(values) if self.grid else values

    def read_variable(self, variable: Variable) -> np.ndarray:
        values = self.read_rows(variable.column)
        if variable.text is not None:
            from envs.datasets.readers import cells

            values = cells.compare_text(cells.from_numpy(values.ravel()), variable.text, missing_texts=())
        return validation.to_matrix(variable.column, values)

    def read_index(self, field: Field, names: list[str], settings: Settings) -> np.ndarray:
        from envs.datasets.readers import cells, tables  # Arrow is slow to import, and many files need none of it.

        table = tables.Table(names, lambda name: cells.from_numpy(self.read_rows(name).ravel()), self.format_location)
        return tables.read_index(table, field, names, ".", settings)

    def read_boundary_candidates(self, selection: Selection, row_count: int) -> dict[str, np.ndarray]:
        has_episode_marks = selection.names.keys() & {Field.EPISODE, Field.TIMEOUT, Field.EPISODE_END, Field.NEXT_OBS}
        candidates = {}
        for name in selection.unread:
            array = self.arrays[name]
            has_one_value_per_row = math.prod(array.shape) == row_count and (
                not self.grid or array.shape[:2] == self.grid.shape
            )
            if has_one_value_per_row and not array.dtype.hasobject:
                values = self.read_rows(name).ravel()
                if is_boundary_candidate(name, sample_rows(values, LABEL_SAMPLE_SIZE)):
                    candidates[name] = np.unique(values, return_inverse=True)[1]
            elif len(array.shape) == 1 and fields.has_boundary_hint(name) and not has_episode_marks:
                raise ValueError(f"'{name}' may say where episodes end; give each row its episode's id in `episode`")
        return candidates


def check_library_conventions(arrays: Arrays, selection: Selection, settings: Settings) -> None:
    """Refuse the files of two libraries that use a default name with another meaning."""
    has_default_terminal = Field.TERMINAL in selection.names and Field.TERMINAL not in settings.columns
    if has_default_terminal and SCOPE_RL_KEYS & set(selection.unread):
        raise ValueError(f"this is SCOPE-RL's layout; {SWAPPED_FLAGS_ADVICE}")
    d3rlpy_flag = arrays.get("discrete_action")
    is_discrete = d3rlpy_flag and d3rlpy_flag.shape == () and d3rlpy_flag.dtype == bool and d3rlpy_flag.read()
    if is_discrete and not (settings.env or settings.action_low):
        raise ValueError(
            f"{selection.format_label(Field.ACTION)} holds discrete actions; only continuous ones are supported"
        )


def read_arrays(arrays: Arrays, settings: Settings) -> RawLog:
    selection = drop_unfit_indices(arrays, select_columns(list(arrays), settings), settings)
    check_no_unread_next_obs(selection)
    check_library_conventions(arrays, selection, settings)
    grid_shape = find_grid_shape(arrays, selection)
    check_headers(arrays, selection, row_axis_count=2 if grid_shape else 1)
    grid = Grid(grid_shape, find_time_axis(arrays, selection, grid_shape)) if grid_shape else None

    reader = ArrayReader(arrays, grid)
    values = {variable: reader.read_variable(variable) for variable in selection.list_variables()}
    index_names = {field: selection.names[field] for field in INDEX_FIELDS if field in selection.names}
    indices = {field: reader.read_index(field, names, settings) for field, names in index_names.items()}
    row_counts = {variable.column: len(matrix) for variable, matrix in values.items()}
    row_counts |= {index_names[field][0]: len(column) for field, column in indices.items()}
    validation.check_row_counts(row_counts)
    if grid:
        indices[Field.STREAM] = grid.compute_streams()
    candidates = reader.read_boundary_candidates(selection, row_count=max(row_counts.values()))

    row_axis = arrays[selection.list_columns()[0]].shape[:1]
    is_metadata = {
        name: not arrays[name].shape or "/" in name and arrays[name].shape[:1] != row_axis for name in arrays
    }
    selection = replace(selection, unread=[name for name in selection.unread if not is_metadata[name]])
    return RawLog(selection, values, indices, candidates, reader.format_location, False, Field.STREAM in indices)
