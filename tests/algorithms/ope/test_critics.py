"""The claims of "Why Should I Trust You, Bellman?", exactly, and the critics against closed forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.train_state import TrainState
from integrator import convert_columns

from algorithms import policy_evaluation
from algorithms.ope import critics
from envs import datasets
from envs.rollout import Episode

GAMMA = 0.9


def create_constant_policy(action):
    return lambda obs: action + 0 * obs


def compute_errors(compute_q, state_count):
    """The Bellman error, the value error and the held-out rows, on a chain of states 0, 1, ... with rewards of 1."""
    obs = np.arange(state_count, dtype=float)
    columns = {"obs": obs, "action": np.sin(obs), "reward": 1 + 0 * obs, "next_obs": obs + 1}
    dataset = convert_columns(columns | {"terminal": 0 * obs, "timeout": obs == obs[-1]})
    critic = TrainState(0, lambda _, inputs: compute_q(inputs[:, 0] * obs.std() + obs.mean()), None, None, None)
    state = critics.CriticState(0, 0, 0, 0, value_offset=0, value_scale=1, critic=critic, target=None, average=None)
    rollout = Episode(np.zeros((1, 1)), np.zeros((1, 1)), np.ones(state_count), terminated=False)
    bellman_error = critics.compute_bellman_error(dataset, state, create_constant_policy(0.0), GAMMA)
    value_error = critics.compute_value_error(dataset, state, [rollout], GAMMA)
    return bellman_error, value_error, critics.select_held_out_rows(dataset)


@pytest.mark.parametrize("seed", range(5))
def test_bellman_error_is_a_difference_of_value_errors(seed):
    """Every true value is 10."""
    errors = np.random.default_rng(seed).normal(size=101)
    bellman_error, value_error, rows = compute_errors(lambda x: 10 + jnp.array(errors)[x.round().astype(int)], 100)
    assert bellman_error == pytest.approx(np.mean((errors[rows] - GAMMA * errors[rows + 1]) ** 2), rel=1e-4)
    assert value_error == pytest.approx(abs(errors[0]), abs=1e-5)


def test_a_constant_bias_nearly_cancels_from_the_bellman_error():
    biased = compute_errors(lambda x: 11 + 0 * x, 100)
    alternating = compute_errors(lambda x: 10 + jnp.cos(np.pi * x), 100)
    assert biased[:2] == pytest.approx(((1 - GAMMA) ** 2, 1), rel=1e-3)
    assert alternating[:2] == pytest.approx(((1 + GAMMA) ** 2, 1), rel=1e-3)


@pytest.mark.parametrize("last_value", [0, 100])
def test_incomplete_data_has_distant_solutions_with_no_bellman_error(last_value):
    """The chain's last state was never logged, so any value for it fits."""
    bellman_error, value_error, _ = compute_errors(lambda x: 10 + (last_value - 10) * GAMMA ** (4 - x), 4)
    assert bellman_error < 1e-8
    assert value_error == pytest.approx(abs(last_value - 10) * GAMMA**4, rel=1e-4)


@pytest.mark.long_run
@pytest.mark.parametrize("method", ["mc", "fqe", "brm", "pvp"])
def test_each_method_finds_the_closed_form_value(method):
    """One state, a reward of 1 + the action, and a time limit of 4 steps."""
    actions = np.random.default_rng(0).choice([-1, -0.5, 0.5, 1], 4000)
    obs = np.zeros(len(actions))
    timeouts = np.arange(len(actions)) % 4 == 3
    dataset = datasets.load(
        {"obs": obs, "action": actions, "reward": 1 + actions, "next_obs": obs, "timeout": timeouts}
    )
    policies = [create_constant_policy(-0.5), create_constant_policy(0.5)]
    args = policy_evaluation.Args(policy=policies, method=method, gamma=0.7, steps=2500, hidden=32, batch_size=64)
    summary = policy_evaluation.train(args, dataset)
    expected = np.divide([1] if method == "mc" else [0.5, 1.5], 1 - 0.7)  # Stopping at the limit would lose 24%.
    np.testing.assert_allclose([run["value"] for run in summary["runs"]], expected, rtol=0.05)
    assert summary["runs"][0]["true_value"] is None
    if method == "mc":
        assert [run["policy"] for run in summary["ranking"]] == ["logged behaviour"]
    else:
        assert summary["ranking"][0]["policy"] == "<lambda>-1"
        assert summary["runs"][0]["bellman_error"] < 0.01


@pytest.mark.parametrize("distance", [0.0, 0.5, 2.0])
def test_novelty_is_the_variance_that_the_nearest_logged_pair_leaves(distance):
    obs = 10.0 * np.arange(5000)[:, None]  # More than one block, and too far apart to affect each other.
    logged = np.hstack([obs, 0 * obs])
    queries = np.hstack([obs, 0 * obs + distance])
    covariance = np.exp(-(distance**2) / 2)
    assert critics.compute_novelty(logged, queries, np.ones(5000)) == pytest.approx(1 - covariance**2, abs=1e-5)


def test_monte_carlo_refuses_unordered_transitions():
    obs = np.arange(9.0)
    dataset = datasets.load({"obs": obs, "action": obs, "reward": obs, "next_obs": 0 * obs, "terminal": 0 * obs})
    with pytest.raises(ValueError, match="whole episodes"):
        policy_evaluation.train(policy_evaluation.Args(method="mc"), dataset)
