"""HDF5 files, including other libraries', written here in the layouts that their source code gives."""

import h5py
import numpy as np
import pandas as pd
import pytest
from conftest import save_random_dataset
from plant import assert_has_transitions, create_log, to_arrays

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]
TIANSHOU_KEYS = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
RING_SIZE = 50


def write_hdf5(arrays, **attributes):
    with h5py.File("log.h5", "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return "log.h5"


def test_an_untidy_file_equals_the_clean_one():
    clean = load(save_random_dataset())
    obs, action, reward, next_obs, terminal = clean.transitions
    with h5py.File("untidy.H5", "w") as file:
        file.update(Observations=obs.astype(float), action=action[:, 0], rewards=reward[:, None], next_obs=next_obs)
        file.update(terminals=terminal[:, None].astype(float), timeouts=np.zeros(64, int), state=np.ones((64, 9)))
        file.update({"metadata/algorithm": "SAC", "metadata/iteration": 3, "metadata/loop": file})
    assert load("untidy.H5").compute_fingerprint() == clean.compute_fingerprint()


def test_torchrls_next_group_outranks_the_flags_at_the_root():
    arrays = to_arrays(LOG, "next_obs", "terminated", "truncated", "done")
    never = np.zeros(len(LOG), bool)
    root = {"observation": arrays.pop("obs"), "action": arrays.pop("action"), "terminated": never, "done": never}
    arrays["observation"] = arrays.pop("next_obs")
    assert_has_transitions(load(write_hdf5(root | {f"next/{key}": values for key, values in arrays.items()})), LOG)


def test_robomimics_group_for_each_episode():
    arrays = {"mask/train": [b"demo_0"]}
    for index, episode in LOG.groupby("episode"):
        members = {"actions": episode[["action_0"]], "rewards": episode.reward, "dones": episode.terminated}
        members |= {"obs/a": episode[["obs_0"]], "obs/b": episode[["obs_1"]]}
        members |= {"next_obs/a": episode[["next_obs_0"]], "next_obs/b": episode[["next_obs_1"]]}
        arrays |= {f"data/demo_{index}/{key}": values.to_numpy() for key, values in members.items()}
    dataset = load(write_hdf5(arrays))
    assert_has_transitions(dataset, LOG)
    assert len(dataset.start_rows) == 12


def test_groups_with_a_final_observation_and_one_flag_for_the_episode():
    arrays = {}
    for index, episode in LOG.groupby("episode"):
        members = to_arrays(episode, "next_obs") | {"terminated": episode.terminated.any()}
        members["obs"] = np.vstack([members["obs"], members.pop("next_obs")[-1:]])
        arrays |= {f"episode_{index}/{key}": values for key, values in members.items()}
    assert_has_transitions(load(write_hdf5(arrays)), LOG)
    del arrays["episode_3/terminated"]
    with pytest.raises(ValueError, match="episode_0/ and episode_3/ differ in the keys terminated"):
        load(write_hdf5(arrays))


@pytest.mark.parametrize("is_tuple", [False, True])
def test_a_d3rlpy_dump(is_tuple):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 12, "version": "2.1"}
    for index, episode in LOG.groupby("episode"):
        obs, action, reward = to_arrays(episode).values()
        obs_parts = {f"{index}_0": obs[:, :1], f"{index}_1": obs[:, 1:]} if is_tuple else {index: obs}
        arrays |= {f"observations_{suffix}": part for suffix, part in obs_parts.items()}
        arrays |= {f"actions_{index}": action, f"rewards_{index}": reward[:, None]}
        arrays[f"terminated_{index}"] = episode.terminated.any()
    assert_has_transitions(load(write_hdf5(arrays)), USABLE)


def fill_ring_buffers(values, added_counts):
    """Consecutive stretches of `values`, each added to a ring buffer that starts full of stale ones."""
    slots = np.ones((len(added_counts), RING_SIZE, *values.shape[1:]), values.dtype)
    rows = iter(values)
    for ring_index, added_count in enumerate(added_counts):
        for position in range(added_count):
            slots[ring_index, position % RING_SIZE] = next(rows)
    return np.concatenate(slots)


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("added_counts", [[30], [50], [130], [70, 0, 30]])
def test_a_tianshou_buffer_that_is_part_full_or_wrapped_around(added_counts, has_next_obs):
    columns = to_arrays(LOG, "terminated", "truncated", "done", *["next_obs"] * has_next_obs)
    arrays = {
        f"_meta/{TIANSHOU_KEYS.get(key, key)}": fill_ring_buffers(values, added_counts)
        for key, values in columns.items()
    }
    offsets = RING_SIZE * np.arange(len(added_counts))
    sizes = np.minimum(added_counts, RING_SIZE)
    arrays["last_index"] = offsets + np.maximum(np.array(added_counts) - 1, 0) % RING_SIZE
    if len(added_counts) > 1:
        arrays |= {"_offset": offsets, "_lengths": sizes}
    path = write_hdf5(
        arrays, maxsize=RING_SIZE * len(sizes), _size=sizes[0], _insertion_idx=added_counts[0] % RING_SIZE
    )

    expected = []
    for end, size in zip(np.cumsum(added_counts), sizes, strict=True):
        rows = LOG[end - size : end]
        expected.append(rows if has_next_obs else rows[rows.terminated | ~rows.truncated & (rows.index < end - 1)])
    assert_has_transitions(load(path), pd.concat(expected))
