"""Reads Minari datasets, and downloads those that are missing."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import h5py
import minari
import numpy as np
from minari.dataset._storages import get_minari_storage
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space
from minari.storage.datasets_root_dir import get_dataset_path

from envs.datasets import validation
from envs.datasets.fields import Field
from envs.datasets.memory import check_memory
from envs.datasets.readers import d4rl, minari_env
from envs.datasets.readers.minari_env import Metadata
from envs.datasets.transitions import Transitions
from envs.rollout import Simulator, check_spaces

HDF5_FILE = "main_data.hdf5"


class MinariDataset(NamedTuple):
    transitions: Transitions
    episode_ends: np.ndarray
    simulator: Simulator | None
    action_space: gym.spaces.Box
    notes: list[str]


def list_episode_ids(data_directory: Path, metadata: Metadata) -> list[int]:
    """The episodes that are stored. The metadata's count is stale if a writer stopped before updating it."""
    if metadata["data_format"] == "hdf5":
        with h5py.File(data_directory / HDF5_FILE, locking=False) as file:
            names = [name.removeprefix("episode_") for name in file]
    else:
        names = [path.parent.name for path in data_directory.glob("*/part-*")]
    return sorted({int(name) for name in names if name.isdecimal()})


def is_complete(data_directory: Path) -> bool:
    try:
        metadata = MinariStorage.read_raw_metadata(data_directory)
        return len(list_episode_ids(data_directory, metadata)) >= metadata["total_episodes"]
    except (OSError, KeyError, ValueError):
        return False


def download_dataset(dataset_id: str, directory: Path) -> None:
    """Minari skips a directory that exists, so that is moved to a backup, and restored if the download fails."""
    backup = directory.with_name(f".{directory.name}.partial")
    if directory.exists():
        shutil.rmtree(backup, ignore_errors=True)
        directory.rename(backup)
    try:
        minari.download_dataset(dataset_id)
    except Exception as error:  # Each remote raises its own kind.
        state = "cut off or damaged" if backup.exists() else "not found"
        if backup.exists():
            shutil.rmtree(directory, ignore_errors=True)
            backup.rename(directory)
        raise ValueError(f"{state} in {directory}, and the download failed: {error}") from error
    shutil.rmtree(backup, ignore_errors=True)


def find_data_directory(location: str) -> Path:
    """The `data` directory of a dataset's directory or id. An id that is missing or incomplete is downloaded."""
    directory = Path(location)
    if not directory.is_dir():
        directory = get_dataset_path(location)
        if not is_complete(directory / "data"):
            d4rl.check_not_renamed(location)
            download_dataset(location, directory)
    return directory / "data" if (directory / "data").is_dir() else directory


def parse_space(description: dict[str, Any]) -> gym.Space:
    """The space with a Dict's keys in their stored order, which Minari's own parser would sort."""
    if description["type"] != "Dict":
        return deserialize_space(description)
    return gym.spaces.Dict([(key, parse_space(part)) for key, part in description["subspaces"].items()])


def get_spaces(metadata: Metadata, simulator: Simulator | None) -> tuple[gym.Space, gym.spaces.Box]:
    if "observation_space" in metadata and "action_space" in metadata:
        obs_space = parse_space(json.loads(metadata["observation_space"]))
        action_space = parse_space(json.loads(metadata["action_space"]))
    elif simulator:
        obs_space = simulator.observation_space
        action_space = simulator.action_space
    else:
        raise ValueError("metadata.json gives neither the spaces nor an env that can be rebuilt; pass --env")
    check_spaces(obs_space, action_space)
    assert isinstance(action_space, gym.spaces.Box)
    validation.check_feature_count(Field.OBS, gym.spaces.flatdim(obs_space))
    validation.check_feature_count(Field.ACTION, gym.spaces.flatdim(action_space))
    return obs_space, action_space


def to_finite_matrix(name: str, values: np.ndarray) -> np.ndarray:
    matrix = validation.to_matrix(name, values)
    validation.check_finite(name, matrix)
    return matrix


def flatten_observations(space: gym.Space, values: Any, name: str) -> np.ndarray:
    """Join a Dict in the order of its space, as each storage format returns another order."""
    if not isinstance(values, dict):
        return to_finite_matrix(name, values)
    if not isinstance(space, gym.spaces.Dict) or values.keys() != space.keys():
        raise ValueError(f"'{name}' has the keys {list(values)}, which its space does not")
    return np.hstack([flatten_observations(part, values[key], f"{name}/{key}") for key, part in space.items()])


def convert_episode(episode: dict[str, Any], obs_space: gym.Space) -> tuple[Transitions, np.ndarray]:
    """An episode's transitions and their episode ends. It may have a final observation, or lack it."""
    obs = flatten_observations(obs_space, episode["observations"], "observations")
    action = to_finite_matrix("actions", episode["actions"]).astype(np.float32, copy=False)
    vectors = {
        name: validation.to_vector(name, to_finite_matrix(name, episode[name]))
        for name in ("rewards", "terminations", "truncations")
    }
    has_final_obs = len(obs) == len(action) + 1
    row_counts = {"actions": len(action)} | {name: len(vector) for name, vector in vectors.items()}
    validation.check_row_counts(row_counts | {"observations": len(obs) - has_final_obs})
    reward = vectors["rewards"].astype(np.float32)
    terminal = validation.to_flags("terminations", vectors["terminations"])
    ends = terminal | validation.to_flags("truncations", vectors["truncations"])
    ends[-1] = True
    if has_final_obs:
        return Transitions(obs[:-1], action, reward, obs[1:], terminal), ends
    is_usable = terminal | ~ends  # A terminal row needs no successor.
    rows = np.flatnonzero(is_usable)
    successors = rows + ~terminal[rows]
    transitions = Transitions(obs[rows], action[rows], reward[rows], obs[successors], terminal[rows])
    return transitions, terminal[rows] | ~is_usable[successors]


def read_episodes(
    storage: MinariStorage, episode_ids: list[int], obs_space: gym.Space
) -> tuple[Transitions, np.ndarray]:
    episodes = []
    episode_ends = []
    step_count = 0
    for episode in storage.get_episodes(episode_ids):
        try:
            transitions, ends = convert_episode(episode, obs_space)
        except ValueError as error:
            raise ValueError(f"episode {episode['id']}: {error}") from error
        episodes.append(transitions)
        episode_ends.append(ends)
        step_count += len(episode["rewards"])
    if storage.FORMAT != "hdf5" and step_count < storage.total_steps:
        raise ValueError(
            f"Minari reads only {step_count} of the {storage.total_steps} steps: in {storage.FORMAT} storage it drops "
            "the last step of an episode with as many observations as actions; save final observations, or use hdf5"
        )
    if not sum(map(len, episode_ends)):
        raise ValueError("no transitions: no row has a next observation or is terminal")
    joined = Transitions._make(map(np.concatenate, zip(*episodes, strict=True)))
    obs = joined.obs.astype(validation.choose_obs_dtype(joined.obs), copy=False)
    next_obs = joined.next_obs.astype(obs.dtype, copy=False)
    return joined._replace(obs=obs, next_obs=next_obs), np.concatenate(episode_ends)


def read_directory(data_directory: Path, given_simulator: Simulator | None) -> MinariDataset:
    metadata = MinariStorage.read_raw_metadata(data_directory)  # `MinariStorage.read` would build the recorded env.
    simulator = minari_env.choose_env(metadata, given_simulator)
    obs_space, action_space = get_spaces(metadata, simulator)
    storage = get_minari_storage(metadata["data_format"])(data_directory, obs_space, action_space)
    transition_size = 2 * gym.spaces.flatdim(obs_space) + gym.spaces.flatdim(action_space)
    check_memory("total_steps", storage.total_steps * transition_size)
    if simulator:
        minari_env.check_action_units(action_space, simulator)
        simulator.observation_space = minari_env.select_stored_keys(simulator.observation_space, obs_space)
        obs_space = simulator.observation_space

    episode_ids = list_episode_ids(data_directory, metadata)
    unlisted_count = len(episode_ids) - storage.total_episodes
    if unlisted_count < 0:
        raise ValueError(
            f"the Minari dataset in {data_directory} is cut off or damaged: "
            f"it has {len(episode_ids):,} of its {storage.total_episodes:,} episodes"
        )
    if not episode_ids:
        raise ValueError("the dataset has no rows")
    transitions, episode_ends = read_episodes(storage, episode_ids, obs_space)
    notes = [f"episodes read beyond the count in metadata.json: {unlisted_count:,}"] if unlisted_count else []
    return MinariDataset(transitions, episode_ends, simulator, action_space, notes)


def read_dataset(location: str, given_simulator: Simulator | None) -> MinariDataset:
    """Read the dataset at a directory or an id. `given_simulator` is the env that the user named, if any."""
    data_directory = find_data_directory(location)
    try:
        return read_directory(data_directory, given_simulator)
    except (OSError, KeyError, TypeError, AssertionError, MemoryError, json.JSONDecodeError) as error:
        raise ValueError(f"the Minari dataset in {data_directory} is cut off or damaged ({error!r})") from error
