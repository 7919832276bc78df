"""Reads HDF5 files: flat or nested arrays, one group for each episode, or the buffers of d3rlpy and Tianshou."""

from pathlib import Path

import h5py
import numpy as np

from envs.datasets.logs import RawLog
from envs.datasets.readers import d3rlpy, episode_groups, tianshou
from envs.datasets.readers.arrays import Arrays, LazyArray, flatten_mapping, read_arrays, wrap_value
from envs.datasets.settings import Settings


def wrap_dataset(dataset: object) -> LazyArray:
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:  # A broken link, or an empty dataset.
        return wrap_value(None)
    if h5py.check_string_dtype(dataset.dtype):
        return LazyArray(dataset.shape, np.dtype("S"), lambda: np.asarray(dataset[()], "S"))
    return LazyArray(dataset.shape, dataset.dtype, lambda: np.asarray(dataset[()]))


def list_arrays(file: h5py.File, settings: Settings) -> Arrays:
    if d3rlpy.is_d3rlpy_dump(file):
        return flatten_mapping(d3rlpy.read_dump(file))
    if tianshou.is_tianshou_buffer(file):
        return flatten_mapping(tianshou.read_buffer(file))
    return episode_groups.join_episode_groups(flatten_mapping(file, wrap_dataset), settings)


def read_log(path: Path, settings: Settings) -> RawLog:
    try:
        with h5py.File(path) as file:
            return read_arrays(list_arrays(file, settings), settings)
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"the file is cut off, damaged or not {path.suffix} ({error})") from error
