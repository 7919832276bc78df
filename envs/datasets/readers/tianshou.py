"""Reads the HDF5 files of Tianshou's `ReplayBuffer.save_hdf5`, without the pickles in them."""

from typing import NamedTuple

import h5py
import numpy as np

from envs.datasets.memory import check_memory

KEYS = ("obs", "act", "rew", "obs_next", "terminated", "truncated", "done")


class RingBuffer(NamedTuple):
    offset: int
    size: int
    newest_row: int

    def list_rows(self) -> np.ndarray:
        """The filled rows, oldest first."""
        return self.offset + np.roll(np.arange(self.size), self.offset - self.newest_row - 1)


def is_tianshou_buffer(file: h5py.File) -> bool:
    return "_meta" in file and "maxsize" in file.attrs


def list_ring_buffers(file: h5py.File) -> list[RingBuffer]:
    """A vector buffer has one for each env."""
    newest_rows = file["last_index"][()]
    if "_offset" in file:
        return list(map(RingBuffer, file["_offset"][()], file["_lengths"][()], newest_rows))
    size = file.attrs["_size"]
    if file.attrs.get("_insertion_idx", file.attrs.get("_index")) == 0:
        return [RingBuffer(0, size, size - 1)]  # `from_data` fills a buffer without moving `last_index`.
    return [RingBuffer(0, size, newest_rows[0])]


def read_buffer(file: h5py.File) -> dict[str, np.ndarray]:
    datasets = {key: file["_meta"][key] for key in KEYS if key in file["_meta"]}
    for key, dataset in datasets.items():
        if not isinstance(dataset, h5py.Dataset) or len(dataset) != file.attrs["maxsize"]:
            raise ValueError(f"'{key}' is a nested Batch or a pickle; only plain arrays are read")
    check_memory("_meta", sum(dataset.size for dataset in datasets.values()))
    ring_buffers = list_ring_buffers(file)
    rows = np.concatenate([ring_buffer.list_rows() for ring_buffer in ring_buffers])
    if not datasets or not len(rows):
        raise ValueError("the buffer has no rows")
    env_index = np.repeat(np.arange(len(ring_buffers)), [ring_buffer.size for ring_buffer in ring_buffers])
    return {key: dataset[()][rows] for key, dataset in datasets.items()} | {"env_index": env_index}
