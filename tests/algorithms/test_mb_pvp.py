"""Model-based PVP against plain NumPy versions, finite differences and a plant with a known optimum."""

import jax
import numpy as np
import pytest
from conftest import save_random_dataset
from scripts import create_state

from algorithms import mb_pvp
from envs import datasets
from envs.policy import Policy

SMALL = {"hidden": 16, "model_hidden": 16, "depth": (1,), "batch_size": 16, "lookahead": 4}


def log_integrator(episode_count=100, length=30):
    """x' = x + 0.5 u under random actions, at a cost of |x'|. The optimal action is -2 x, within the bounds."""
    rng = np.random.default_rng(0)
    action = rng.uniform(-1, 1, (episode_count, length))
    start = rng.uniform(-2, 2, (episode_count, 1))
    next_obs = start + 0.5 * action.cumsum(axis=1)
    return {
        "obs": (next_obs - 0.5 * action).ravel(),
        "action": action.ravel(),
        "reward": -np.abs(next_obs).ravel(),
        "next_obs": next_obs.ravel(),
        "episode": np.arange(episode_count).repeat(length),
    }


def create_agent(dataset):
    args, state = create_state(mb_pvp, mb_pvp.Args(**SMALL), dataset)
    return jax.device_put((mb_pvp.build_replay_buffer(args, dataset), state))


@pytest.mark.parametrize("seed", range(3))
def test_lambda_returns_follow_their_recursion(seed):
    _, state = create_agent(datasets.load(save_random_dataset()))
    rng = np.random.default_rng(seed)
    reward, discount, weight = rng.random((3, 5, 2), np.float32)
    values = rng.normal(size=(6, 2)).astype(np.float32)
    mu = float(state.prior_mean)
    decay = mb_pvp.Args().trace_decay
    expected = [values[-1]]
    for step in reversed(range(5)):
        future = (1 - decay) * values[step + 1] + decay * expected[0]
        expected.insert(0, mu + weight[step] * (reward[step] + discount[step] * future - mu))
    returns = mb_pvp.compute_lambda_returns(state, mb_pvp.Rollout(None, reward, discount, weight), values)
    np.testing.assert_allclose(returns, expected[:-1], rtol=1e-4)


def test_the_state_weight_vanishes_as_the_members_disagree():
    dataset = datasets.load(save_random_dataset())
    _, state = create_agent(dataset)
    spreads = np.float32([0, 0.9, 2, 1e3])  # The logged disagreement starts at a variance of 1.
    change = np.float32([1, -1, 1, -1])[:, None, None] * spreads[:, None]
    steps = (dataset.scaled.get_obs(np.arange(4)), dataset.scaled.action[:4])
    weights = mb_pvp.compute_state_weight(state, *steps, mb_pvp.Prediction(change, None))
    np.testing.assert_allclose(weights, [1, 1, 1 / (1 + 3 * 0.01), 0], atol=1e-3)


@pytest.mark.parametrize("history", [0, 2])
def test_the_state_weight_vanishes_far_from_the_logs_even_where_the_members_agree(history):
    dataset = datasets.load(log_integrator(), history=history)
    _, state = create_agent(dataset)
    obs = dataset.scaled.get_obs(np.arange(dataset.row_count))
    action = dataset.scaled.action
    agreement = mb_pvp.Prediction(np.zeros((mb_pvp.MEMBER_COUNT, len(obs), 1)), None)
    np.testing.assert_array_equal(mb_pvp.compute_state_weight(state, obs, action, agreement), 1)
    assert mb_pvp.compute_state_weight(state, obs + 50, action, agreement).max() < 0.01
    assert mb_pvp.compute_state_weight(state, obs, action + 50, agreement).max() < 0.01


def test_the_logged_actions_and_residuals_reproduce_the_logs():
    dataset = datasets.load(log_integrator(), history=0)
    buffer, state = create_agent(dataset)
    args = mb_pvp.Args(**SMALL)
    start_rows = np.array([5, 40])
    rows = start_rows + np.arange(args.lookahead)[:, None]
    noise, _ = mb_pvp.compute_logged_residuals(args, buffer, state, start_rows)
    obs = dataset.scaled.get_obs(rows)
    offsets = dataset.scaled.get_action(rows) - mb_pvp.select_action(state.actor.apply_fn(state.actor.params, obs))
    rollout = mb_pvp.run_rollouts(buffer, state, buffer.data.get_window(start_rows), noise, offsets)
    np.testing.assert_allclose(rollout.obs[1:], dataset.scaled.get_next_obs(rows), atol=1e-5)


@pytest.mark.parametrize("history", [0, 2])
def test_action_gradients_match_finite_differences_of_the_closed_loop(history):
    buffer, state = create_agent(datasets.load(log_integrator(), history=history))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.2, leaf.shape)), state.actor.params)
    state = state._replace(actor=state.actor.replace(params=params))
    start = buffer.data.get_window(jax.numpy.array([5, 40]))
    noise = np.zeros((4, 2, 1), np.float32)

    @jax.jit
    def compute_return(offsets):
        rollout = mb_pvp.run_rollouts(buffer, state, start, noise, offsets)
        values = mb_pvp.predict_value(state, state.target_critic, rollout.obs)
        return mb_pvp.compute_lambda_returns(state, rollout, values)[0].sum()

    gradients, _ = jax.jit(mb_pvp.compute_action_gradients)(buffer, state, start, noise)
    offsets = np.float32(0.02 * np.sign(gradients))
    expected = (compute_return(offsets) - compute_return(-offsets)) / 2
    assert float((gradients * offsets).sum()) == pytest.approx(float(expected), rel=0.1)


def test_rollouts_use_a_known_reward_formula_and_limit_each_action_change():
    import pandas as pd

    logs = pd.DataFrame(log_integrator()).drop(columns=["reward", "next_obs"]).rename(columns={"obs": "level"})
    dataset = datasets.load(logs, observations=["level"], reward="action + 0 * next(level)", max_action_change=0.1)
    buffer, state = create_agent(dataset)
    rows = np.array([5, 40])
    start = buffer.data.get_window(jax.numpy.array(rows))
    rollout = mb_pvp.run_rollouts(buffer, state, start, np.zeros((3, 2, 1), "f"), np.full((3, 2, 1), 5, "f"))
    expected = dataset.transitions.action[rows - 1, 0] + 0.1 * np.arange(1, 4)[:, None]
    np.testing.assert_allclose(rollout.reward, np.minimum(expected, dataset.scaling.action_high), atol=1e-5)


@pytest.mark.long_run
def test_it_learns_the_optimal_controller_of_an_integrator():
    dataset = datasets.load(log_integrator(), action_low=-1, action_high=1)
    settings = SMALL | {"hidden": 32, "depth": (2,), "batch_size": 64}
    mb_pvp.train(mb_pvp.Args(steps=4000, eval_every=4000, gamma=0.8, alpha=1e-5, out="run", **settings), dataset)
    obs = np.linspace(-2, 2, 21)[:, None]
    assert np.abs(Policy.load("run/policy-0.safetensors")(obs) - np.clip(-2 * obs, -1, 1)).mean() < 0.1
