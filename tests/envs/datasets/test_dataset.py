import json

import numpy as np
import pytest
from conftest import ROOT
from control_loop import ENV_ID, LoopEnv, create_loop_dataset, create_random_policy

from envs.datasets import load
from envs.datasets.dataset import apply_paper_scaling, attach_simulator
from envs.rollout import Simulator

ROWS = np.arange(100)


def create_small_dataset(**settings):
    return create_loop_dataset(episode_length=20, episode_count=5, **settings)


def test_the_fingerprint_is_the_one_in_stored_runs():
    config = (ROOT / "tests/format-1/pvp_td3/config.json").read_text()
    assert json.dumps(load("toy-maze").compute_fingerprint()) in config


def test_the_fingerprint_ignores_the_history_but_not_the_action_limits():
    fingerprint = create_small_dataset(history=0).compute_fingerprint()
    assert create_small_dataset(history=3).compute_fingerprint() == fingerprint
    assert create_small_dataset(max_action_change=3).compute_fingerprint() != fingerprint
    assert create_small_dataset(action_bounds=None).compute_fingerprint() != fingerprint


def test_a_policy_reads_its_own_lags_whatever_the_datasets():
    training_dataset = create_small_dataset(history=4)
    policy = create_random_policy(training_dataset)
    dataset = create_small_dataset(history=0)
    for at_next_obs, get_obs in enumerate((training_dataset.scaled.get_obs, training_dataset.scaled.get_next_obs)):
        expected = policy.compute_scaled_action(get_obs(ROWS))
        np.testing.assert_allclose(dataset.compute_scaled_actions(policy, ROWS, at_next_obs), expected, atol=1e-4)


def test_known_limits_clip_a_policys_actions_and_the_logged_range_does_not():
    def open_valve(obs):
        return np.full((len(obs), 1), 500)

    assert (create_small_dataset().compute_scaled_actions(open_valve, ROWS) == 1).all()
    assert (create_small_dataset(action_bounds=None).compute_scaled_actions(open_valve, ROWS) > 10).all()


def test_evaluation_gives_the_critic_each_rollouts_first_state_with_its_history():
    dataset = create_small_dataset(history=4, simulator=Simulator(ENV_ID))
    policy = create_random_policy(dataset)

    def compute_q(network_obs, action):
        np.testing.assert_allclose(policy.compute_scaled_action(network_obs), action, atol=1e-4)
        return np.full(len(action), 5.0)

    metrics = dataset.evaluate_policy(policy, compute_q, episode_count=1, gamma=0.0)
    env = LoopEnv()
    obs, info = env.reset(seed=0)
    first_reward = env.step(policy.create_controller(**info["history"])(obs))[1]
    assert metrics["value"] == 5
    assert metrics["true_value"] == pytest.approx(first_reward)
    assert metrics["value_error"] == pytest.approx(5 - first_reward)


def test_attaching_an_env_equals_loading_with_it():
    simulator = Simulator(ENV_ID)
    attached = attach_simulator(create_small_dataset(history=3, action_bounds=None), simulator)
    expected = create_small_dataset(history=3, action_bounds=None, simulator=simulator)
    np.testing.assert_equal(attached.scaling, expected.scaling)
    with pytest.raises(ValueError, match="Pendulum-v1 has 3 and 1; check --env"):
        attach_simulator(attached, Simulator("Pendulum-v1"))


def test_the_papers_networks_see_no_history_but_its_policy_keeps_max_action_change():
    dataset = apply_paper_scaling(create_small_dataset(history=3))
    assert (dataset.obs_size, dataset.lag_count) == (2, 0)
    np.testing.assert_allclose(dataset.scaling.obs_std, dataset.transitions.obs.std(axis=0) + 1e-3, rtol=1e-5)
    dataset = apply_paper_scaling(create_small_dataset(history=3, max_action_change=1))
    assert dataset.scaled.get_obs(ROWS).shape == (100, 2)
    assert create_random_policy(dataset).create_controller()([50, 50], applied_action=[0]) == [1]


@pytest.mark.parametrize("max_action_change", [0, -1, np.nan, [1, 2]])
def test_an_invalid_max_action_change_is_refused(max_action_change):
    with pytest.raises(ValueError, match="max_action_change needs one positive number"):
        create_small_dataset(max_action_change=max_action_change)
