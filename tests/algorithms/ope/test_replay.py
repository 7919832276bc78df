"""Replays through hand-written models, against plain NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from integrator import GAMMA, LOGGED_GAIN, create_evaluator, create_linear_policy, create_log

from algorithms.ope.dynamics import MEMBER_COUNT
from algorithms.ope.intervals import compare_with_logs


def collect_steps(evaluator, policy):
    """The first member's observations and actions, as (steps, episodes)."""
    replayer = evaluator.replayer
    steps = list(replayer.run(replayer.create_controller(policy)))
    return np.array([step.obs[0, :, 0] for step in steps]), np.array([step.action[0, :, 0] for step in steps])


@pytest.mark.parametrize("history", [0, 3])
def test_the_logged_policy_reproduces_the_log_whatever_the_model(history):
    dataset = create_log({"history": history}, dither_std=0, episode_count=40, length=15)
    evaluator = create_evaluator(dataset, lambda x, action: x, action_effects=[-3] * MEMBER_COUNT)
    assert (evaluator.plant.drift_filter is not None) == bool(history)
    returns = evaluator.replay(create_linear_policy(LOGGED_GAIN)).returns
    expected = evaluator.logged_returns[evaluator.replayed_episodes]
    np.testing.assert_allclose(returns, [expected] * MEMBER_COUNT, atol=1e-3)
    assert compare_with_logs(evaluator, returns.mean(axis=0), 0.9) == pytest.approx((0, 0), abs=1e-4)


def test_another_policy_meets_the_logged_disturbances():
    dataset = create_log(episode_count=20)
    evaluator = create_evaluator(dataset)
    obs, action, _, next_obs, _ = dataset.transitions
    disturbances = (next_obs - obs - action)[evaluator.replayer.rows, 0]
    expected = [obs[evaluator.replayer.rows[0], 0]]
    for disturbance in disturbances[:-1]:
        expected.append(0.5 * expected[-1] + disturbance)
    np.testing.assert_allclose(collect_steps(evaluator, create_linear_policy(0.5))[0], expected, atol=1e-5)


def test_a_class_is_created_anew_for_each_episode_and_takes_over_from_the_logged_rows():
    class RampFromLastAction:
        action = 0.0

        def reset(self, observations, actions):
            self.action = actions[-1, 0]

        def __call__(self, obs):
            self.action += 0.01
            return self.action

    dataset = create_log(episode_count=1, length=150)
    evaluator = create_evaluator(dataset)
    _, actions = collect_steps(evaluator, dataset.load_policy(RampFromLastAction))
    start_rows = evaluator.replayer.rows[0]
    previous_actions = np.where(start_rows > 0, dataset.transitions.action[start_rows - 1, 0], 0)
    np.testing.assert_allclose(actions, previous_actions + 0.01 * np.arange(1, 16)[:, None], atol=1e-6)


def test_max_action_change_limits_a_function_too_from_the_last_logged_action():
    dataset = create_log({"max_action_change": 0.05}, episode_count=1, length=150)
    evaluator = create_evaluator(dataset)
    _, actions = collect_steps(evaluator, dataset.load_policy(lambda obs: 9.0))
    start_rows = evaluator.replayer.rows[0]
    ramps = dataset.transitions.action[start_rows - 1, 0] + 0.05 * np.arange(1, 16)[:, None]
    np.testing.assert_allclose(actions, np.where(start_rows > 0, ramps, 9), atol=1e-5)


@pytest.mark.parametrize(("settings", "expected"), [({}, 40), ({"action_bounds": np.float32([[-5], [5]])}, 5)])
def test_only_known_bounds_clip_actions(settings, expected):
    evaluator = create_evaluator(create_log(settings, episode_count=5))
    np.testing.assert_array_equal(collect_steps(evaluator, lambda obs: 40 + 0 * obs)[1], expected)


def test_a_reward_function_replaces_the_learnt_reward():
    dataset = create_log(episode_count=20)
    expected = create_evaluator(dataset).replay(create_linear_policy(0.5)).returns
    dataset = replace(dataset, reward_function=lambda obs, action, next_obs: -(obs[:, 0] ** 2))
    evaluator = create_evaluator(dataset, compute_reward=lambda x, action: 7 * action)
    np.testing.assert_allclose(evaluator.replay(create_linear_policy(0.5)).returns, expected, atol=1e-3)


def test_evidence_is_in_the_units_of_the_data():
    dataset = create_log(episode_count=20, length=round(3 / (1 - GAMMA)))
    evaluator = create_evaluator(dataset)
    logged_obs = dataset.transitions.obs
    expected = {"mean": logged_obs.mean(), "std": logged_obs.std(), "min": logged_obs.min(), "max": logged_obs.max()}
    assert evaluator.logged_evidence.observations == {"obs[0]": pytest.approx(expected, abs=1e-5)}

    obs, actions = collect_steps(evaluator, create_linear_policy(0.5))
    evidence = evaluator.replay(create_linear_policy(0.5)).evidence
    steps = np.abs(np.diff(actions, axis=0))
    assert evidence.observations["obs[0]"]["std"] == pytest.approx(obs.std())
    assert evidence.actions["action[0]"]["travel"] == pytest.approx(steps.mean())
    assert evidence.actions["action[0]"]["largest_step"] == pytest.approx(steps.max())


def test_the_example_is_predicted_open_loop_by_the_member_that_was_not_fitted_to_it():
    dataset = create_log(episode_count=20)
    action_effects = (0.7, 0.8, 0.9, 1.0)
    evaluator = create_evaluator(dataset, action_effects=action_effects)
    rows = evaluator.replayer.rows[:, evaluator.example_index].reshape(3, 5)
    effect = action_effects[evaluator.ensemble.regression.folds[rows[0, 0]]]
    actions = dataset.transitions.action[rows]
    expected = dataset.transitions.obs[rows[:, :1]] + effect * (actions.cumsum(axis=1) - actions)
    np.testing.assert_allclose(evaluator.predict_example(5), expected, atol=1e-5)
