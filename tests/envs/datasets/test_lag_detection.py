import numpy as np
import pytest
from control_loop import Loop, create_loop_dataset

from envs.datasets import Transitions
from envs.datasets.dataset import create_dataset
from envs.datasets.lag_detection import NestedRegression
from envs.rollout import Simulator

LOOPS = {
    "no dead time": Loop(dead_time=0),
    "short dead time": Loop(dead_time=4),
    "long dead time": Loop(dead_time=25, gain=0.2, integral_time=30),
    "no dither": Loop(dither_std=0),
    "constant setpoint": Loop(dead_time=10, setpoint_range=0, gain=0.3),
    "noisy sensor": Loop(sensor_std=1),
    "no integrator": Loop(dead_time=12, integral_time=np.inf, sensor_std=0.3),
    "step test": Loop(dead_time=0, dither_std=12),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gets_lags_that_span_its_dead_time(name):
    dead_time = LOOPS[name].dead_time
    assert dead_time < create_loop_dataset(LOOPS[name]).lag_count < dead_time + 25


def test_a_slow_plant_whose_response_is_below_the_sensor_noise_gets_history():
    loop = Loop(dead_time=10, time_constant=100, gain=2, integral_time=np.inf, dither_std=1, sensor_std=0.5)
    assert create_loop_dataset(loop).lag_count > 0


def test_short_episodes_get_no_more_lags_than_they_have_steps():
    assert create_loop_dataset(Loop(dead_time=2), episode_length=7, episode_count=100).lag_count == 6


def create_rollout_dataset(episodes, obs_columns):
    obs = np.concatenate([episode.obs[:-1, obs_columns] for episode in episodes])
    next_obs = np.concatenate([episode.obs[1:, obs_columns] for episode in episodes])
    action = np.float32(np.concatenate([episode.action for episode in episodes]))
    transitions = Transitions(obs, action, obs[:, 0], next_obs, np.zeros(len(obs), bool))
    return create_dataset(transitions, np.arange(len(obs)) % 200 == 199)


def test_a_pendulum_needs_history_only_without_its_velocity():
    rng = np.random.default_rng(0)
    episodes = Simulator("Pendulum-v1").rollout(lambda obs: rng.uniform(-2, 2, (len(obs), 1)), 15)
    assert create_rollout_dataset(episodes, slice(3)).lag_count == 0
    assert create_rollout_dataset(episodes, slice(2)).lag_count > 0


def test_a_pi_on_a_fully_observed_plant_needs_no_history():
    loop = Loop(dead_time=0, load_std=0, sensor_std=0, dither_std=1, gain=0.1, integral_time=2)
    assert create_loop_dataset(loop).lag_count == 0


@pytest.mark.parametrize("row_count", [150, 300, 3000])
def test_independent_rows_need_no_history(row_count):
    rng = np.random.default_rng(row_count)
    obs, action, next_obs = np.float32(rng.standard_t(3, (3, row_count, 3)))
    transitions = Transitions(obs, action, obs[:, 0], next_obs, np.zeros(row_count, bool))
    assert create_dataset(transitions, np.arange(row_count) == row_count - 1).lag_count == 0


def test_nested_regression_matches_separate_least_squares():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5))
    columns = (columns - columns.mean(axis=0)) / columns.std(axis=0)
    regression = NestedRegression(columns.T @ columns / 200, np.arange(4), np.array([4]), 200)
    errors = []
    for input_count in range(1, 5):
        weights, (squared_error,), *_ = np.linalg.lstsq(columns[:, :input_count], columns[:, 4])
        errors.append(squared_error / (200 - input_count) + 0.01)
    np.testing.assert_allclose(regression.compute_errors().ravel(), errors, rtol=1e-3)
    standard_errors = np.sqrt(errors[-1] * np.linalg.inv(columns[:, :4].T @ columns[:, :4]).diagonal())
    t_values = regression.compute_t_values(np.arange(4)).ravel()
    np.testing.assert_allclose(t_values, np.abs(weights) / standard_errors, rtol=1e-3)
