import numpy as np
import pytest
from control_loop import Loop, create_loop_dataset, create_ring_obs, create_stream_dataset


def test_the_current_observation_comes_first_and_the_lags_are_white():
    dataset = create_loop_dataset(Loop(sensor_std=0.5), history=5)
    network_obs = dataset.scaled.get_obs(np.arange(dataset.row_count))
    assert network_obs.shape[1] == dataset.obs_size == 2 + 5 * 3
    np.testing.assert_array_equal(network_obs[:, :2], dataset.scaling.scale_obs(dataset.transitions.obs))
    np.testing.assert_allclose(np.cov(network_obs.T)[2:], np.eye(17)[2:], atol=0.05)


def test_a_constant_setpoint_and_the_pi_law_add_no_features():
    dataset = create_loop_dataset(Loop(dither_std=0, setpoint_range=0), history=6)
    assert dataset.obs_size == 2 + 6 + 1  # The lagged measurements, and the integrator.

    rows = np.arange(10, 200)
    history = np.concatenate(dataset.get_history(rows, 6), axis=-1)
    rounding_noise = np.random.default_rng(0).uniform(-5e-4, 5e-4, history.shape)
    network_obs = dataset.scaling.compute_network_obs(dataset.transitions.obs[rows], history + rounding_noise)
    np.testing.assert_allclose(network_obs, dataset.scaled.get_obs(rows), atol=0.05)


def test_a_history_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="set `history` to at most 341"):
        create_stream_dataset(create_ring_obs(0, 50), history=10**9)


def test_a_history_needs_consecutive_rows():
    with pytest.raises(ValueError, match="every episode has only one"):
        create_loop_dataset(episode_length=1, episode_count=5, history=2)


def test_max_action_change_on_wide_data_keeps_the_scaling_linear_in_the_width():
    obs = np.float32(np.random.default_rng(0).normal(size=(50, 4000)))
    dataset = create_stream_dataset(obs, max_action_change=1)
    assert sum(array.size for array in dataset.scaling.to_tensors().values()) < 5 * 4000
