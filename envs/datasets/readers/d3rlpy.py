"""Reads the HDF5 files of d3rlpy 2's `ReplayBuffer.dump`, which hold a set of arrays for each episode."""

from itertools import count, takewhile

import h5py
import numpy as np

from envs.datasets.memory import check_memory
from envs.datasets.validation import check_row_counts


def is_d3rlpy_dump(file: h5py.File) -> bool:
    return "columns" in file and "num_episodes" in file


def list_episode_keys(file: h5py.File, index: int) -> list[str]:
    """The keys of an episode's observations, actions and rewards. A tuple observation is stored part by part."""
    obs_key = f"observations_{index}"
    part_keys = list(takewhile(file.__contains__, (f"{obs_key}_{part}" for part in count())))
    return [*(part_keys or [obs_key]), f"actions_{index}", f"rewards_{index}"]


def read_episode(file: h5py.File, index: int) -> dict[str, np.ndarray]:
    """An episode that did not terminate was truncated."""
    keys = list_episode_keys(file, index)
    check_row_counts({key: len(file[key]) for key in keys})
    *obs_parts, action, reward = (file[key][()] for key in keys)
    is_last = np.arange(len(reward)) == len(reward) - 1
    terminal = is_last & bool(file[f"terminated_{index}"][()])
    return {
        "observations": np.column_stack(obs_parts),
        "actions": action,
        "rewards": reward,
        "terminated": terminal,
        "truncated": is_last & ~terminal,
    }


def read_dump(file: h5py.File) -> dict[str, np.ndarray]:
    indices = range(file["num_episodes"][()])
    if not indices:
        raise ValueError("the dataset has no rows")
    check_memory("observations", sum(file[key].size for index in indices for key in list_episode_keys(file, index)))
    episodes = [read_episode(file, index) for index in indices]
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
