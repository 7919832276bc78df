import jax
import numpy as np
import pytest
from control_loop import create_loop_dataset

from envs.datasets import scaled_data

ROWS = np.arange(120)


def create_episodic_dataset(**settings):
    return create_loop_dataset(episode_length=12, episode_count=10, **settings)


def test_rows_equal_the_scaled_transitions_and_each_observation_is_stored_once(monkeypatch):
    monkeypatch.setattr(scaled_data, "BLOCK_SIZE", 14)
    dataset = create_episodic_dataset(history=0)
    obs, action, _, next_obs, _ = dataset.transitions
    mean = obs.mean(axis=0, dtype=float)
    std = obs.std(axis=0, dtype=float)
    np.testing.assert_allclose(dataset.scaled.get_obs(ROWS), (obs - mean) / std, atol=1e-5)
    np.testing.assert_allclose(dataset.scaled.get_next_obs(ROWS), (next_obs - mean) / std, atol=1e-5)
    np.testing.assert_allclose(dataset.scaled.get_action(ROWS), action / 50 - 1, atol=1e-6)
    assert len(dataset.scaled.obs_table) == 120 + 10
    assert dataset.scaled.obs_table.ctypes.data % 64 == 0


def test_a_history_repeats_its_episodes_first_row_and_never_reads_another_episode():
    data = create_episodic_dataset(history=4).scaled
    for row, expected_rows in {13: [12, 12, 12, 12], 15: [12, 12, 13, 14], 23: [19, 20, 21, 22]}.items():
        expected = np.hstack([data.obs_table[expected_rows], data.action[expected_rows]])
        np.testing.assert_array_equal(data.get_window(np.array([row])).history[0], expected)


@pytest.mark.parametrize("history", [0, 4])
def test_the_next_state_is_the_following_rows_state_and_the_advanced_window(history):
    dataset = create_episodic_dataset(history=history)
    data = dataset.scaled
    rows = np.flatnonzero(~dataset.episode_ends)
    np.testing.assert_array_equal(data.get_next_obs(rows), data.get_obs(rows + 1))
    rows = np.flatnonzero(dataset.step_indices)
    next_window = data.get_next_window(rows)
    np.testing.assert_equal(data.get_window(rows).advance(data.get_action(rows), next_window.obs), next_window)


def test_memory_does_not_grow_with_the_lags():
    def count_row_bytes(history):
        return sum(array.nbytes for array in create_episodic_dataset(history=history).scaled[:4])

    assert count_row_bytes(1) == count_row_bytes(10)


def test_action_bounds_surround_the_previous_logged_action():
    dataset = create_episodic_dataset(history=0, max_action_change=50)
    action = dataset.transitions.action
    expected = np.clip([action - 50, action + 50], 0, 100) / 50 - 1
    np.testing.assert_allclose(dataset.scaled.get_next_action_bounds(ROWS), expected, atol=1e-6)
    window = dataset.scaled.get_next_window(ROWS)
    np.testing.assert_allclose(dataset.scaled.get_window_action_bounds(window), expected, atol=1e-6)
    expected = np.roll(expected, 1, axis=1)
    expected[:, dataset.start_rows] = [[[-1]], [[1]]]
    np.testing.assert_allclose(dataset.scaled.get_action_bounds(ROWS), expected, atol=1e-6)


@pytest.mark.parametrize("settings", [{"history": 0}, {"history": 3, "max_action_change": 2}])
def test_jit_gives_what_numpy_gives(settings):
    def sample_batch(data, rows):
        return data.get_obs(rows), data.get_next_obs(rows), data.get_action(rows), data.get_action_bounds(rows)

    data = create_episodic_dataset(**settings).scaled
    rows = ROWS.reshape(4, 30)
    results = jax.tree.leaves(jax.jit(sample_batch)(jax.device_put(data), rows))
    for result, expected in zip(results, jax.tree.leaves(sample_batch(data, rows)), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert result.dtype == np.float32
