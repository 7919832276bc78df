"""GP-PVP against dense Gaussian conditioning in NumPy, closed forms and rollouts."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import TINY_FLAGS, read_files, run_script, run_training, save_arrays, save_random_dataset
from scipy.spatial.distance import cdist
from scripts import create_state, read_rows

from algorithms import gp_pvp, pvp_td3
from envs import datasets, toy_maze
from envs.policy import Policy

GAMMA = 0.9
PRIOR_MEAN = -1.5
PRIOR_STD = 2.0
REWARD_NOISE = 0.1
STATE_LENGTHSCALE = 1.3
ACTION_LENGTHSCALE = 0.7
FIXED_FLAGS = {
    "gamma": GAMMA,
    "prior_mean": PRIOR_MEAN,
    "prior_std": PRIOR_STD,
    "reward_noise": REWARD_NOISE,
    "state_lengthscale": STATE_LENGTHSCALE,
    "action_lengthscale": ACTION_LENGTHSCALE,
    "standardise": False,
    "inducing": None,
    "hidden": 8,
}


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def create_run(dataset, **flags):
    """The args, buffer and first state of a run with a fixed kernel."""
    args, state = create_state(gp_pvp, gp_pvp.Args(**FIXED_FLAGS | flags), dataset)
    return args, jax.device_put(gp_pvp.build_replay_buffer(args, dataset)), state


def compute_moments(dataset, next_action, obs, action, **flags):
    """The script's posterior mean and covariance at raw observations and scaled actions."""
    args, buffer, state = create_run(dataset, **flags)

    @jax.jit
    def compute(buffer, state):
        posterior = gp_pvp.compute_posterior(args, buffer, state, next_action)
        query = gp_pvp.compute_kernel_inputs(buffer, state.scales, dataset.scaling.scale_obs(obs), action)
        return posterior.compute_mean(query), posterior.compute_covariance(query)

    return compute(buffer, state)


def compute_prior_covariance(obs, action):
    state_kernel = np.exp(-cdist(obs, obs, "sqeuclidean") / (2 * STATE_LENGTHSCALE**2))
    action_kernel = np.exp(-cdist(action, action, "sqeuclidean") / (2 * ACTION_LENGTHSCALE**2))
    return PRIOR_STD**2 * state_kernel * action_kernel


def build_joint(dataset, next_action, query_obs, query_action):
    """The prior covariance of Q at every x, x' and query, and Eq. 2's linear map from that vector to the rewards."""
    obs, _, _, next_obs, terminal = dataset.transitions
    all_actions = np.vstack([dataset.scaled.action, next_action, query_action])
    prior = compute_prior_covariance(np.vstack([obs, next_obs, query_obs]), all_actions)
    reward_map = np.hstack([np.eye(len(obs)), -GAMMA * np.diag(~terminal), np.zeros((len(obs), len(query_obs)))])
    return prior, reward_map


def condition_joint(prior, reward_map, reward):
    noise = REWARD_NOISE**2 * np.eye(len(reward))
    gain = prior @ reward_map.T @ np.linalg.inv(reward_map @ prior @ reward_map.T + noise)
    mean = PRIOR_MEAN + gain @ (reward - reward_map @ np.full(len(prior), PRIOR_MEAN))
    return mean, prior - gain @ reward_map @ prior


def create_random_problem(seed):
    """30 transitions, their next actions, and the observations and actions of 5 queries."""
    rng = np.random.default_rng(seed)
    dataset = datasets.load(save_random_dataset(30, 2, 2, seed))
    return dataset, rng.uniform(-1, 1, (30, 2)), rng.uniform(-1, 1, (5, 2)), rng.uniform(-1, 1, (5, 2))


def create_integrator_dataset(row_count=200, **settings):
    """One episode of s' = s + a / 10 with the reward -s^2, under slowly varying random actions."""
    rng = np.random.default_rng(0)
    obs = np.zeros(row_count + 1)
    action = np.zeros(row_count)
    for row in range(row_count):
        action[row] = np.clip(0.8 * action[row - 1] - 0.2 * obs[row] + rng.normal(0, 0.3), -1, 1)
        obs[row + 1] = obs[row] + action[row] / 10
    timeout = np.arange(row_count) == row_count - 1
    path = save_arrays(obs=obs[:-1], action=action, reward=-(obs[1:] ** 2), next_obs=obs[1:], timeout=timeout)
    return datasets.load(path, **settings)


# ---- Inference ----


def test_reward_covariances_follow_from_the_bellman_equation(float64):
    dataset, next_action, query_obs, query_action = create_random_problem(seed=0)
    _, buffer, state = create_run(dataset)
    model = gp_pvp.build_reward_model(buffer, state, next_action)
    query = gp_pvp.compute_kernel_inputs(buffer, state.scales, dataset.scaling.scale_obs(query_obs), query_action)
    prior, reward_map = build_joint(dataset, next_action, query_obs, query_action)

    np.testing.assert_allclose(model.residual, buffer.reward - PRIOR_MEAN * reward_map.sum(axis=1), atol=1e-6)
    reward_covariance = PRIOR_STD**2 * gp_pvp.compute_reward_covariance(model)
    np.testing.assert_allclose(reward_covariance, reward_map @ prior @ reward_map.T, atol=1e-5)
    cross_covariance = PRIOR_STD**2 * gp_pvp.compute_value_reward_covariance(model, query)
    np.testing.assert_allclose(cross_covariance, prior[60:] @ reward_map.T, atol=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_exact_posterior_is_gaussian_conditioning_on_the_joint(float64, seed):
    dataset, *problem = create_random_problem(seed)
    expected_mean, expected_covariance = condition_joint(*build_joint(dataset, *problem), dataset.transitions.reward)
    mean, covariance = compute_moments(dataset, *problem)
    np.testing.assert_allclose(mean, expected_mean[60:], atol=1e-4)
    np.testing.assert_allclose(covariance, expected_covariance[60:, 60:], atol=1e-4)


@pytest.mark.parametrize(("seed", "block_size"), [(0, 30), (1, 7)])
def test_inducing_posterior_conditions_on_the_projected_rewards(float64, monkeypatch, seed, block_size):
    """With every x and x' as an inducing point, only the projection on the features of x remains."""
    monkeypatch.setattr(gp_pvp, "BLOCK_SIZE", block_size)
    dataset, *problem = create_random_problem(seed)
    prior, reward_map = build_joint(dataset, *problem)
    eigenvalues, eigenvectors = np.linalg.eigh(prior[:30, :30])
    projection = eigenvectors * np.sqrt(eigenvalues / (eigenvalues + REWARD_NOISE**2)) @ eigenvectors.T
    expected_mean, expected_covariance = condition_joint(
        prior, projection @ reward_map, projection @ dataset.transitions.reward
    )
    mean, covariance = compute_moments(dataset, *problem, inducing=60)
    np.testing.assert_allclose(mean, expected_mean[60:], atol=1e-4)
    np.testing.assert_allclose(covariance, expected_covariance[60:, 60:], atol=1e-4)


@pytest.mark.parametrize("copy_count", [1, 100])
def test_a_chain_has_its_known_values_with_or_without_duplicates(float64, copy_count):
    states = np.tile(10 * np.arange(5.0), copy_count)
    is_last = states == 40
    columns = {"obs": states, "action": 0 * states, "reward": is_last, "next_obs": states + 10}
    dataset = datasets.load(save_arrays(**columns, terminal=is_last, timeout=0 * states))
    query_obs = np.array([[0.0], [10], [20], [30], [40], [500]])
    action = dataset.scaled.action
    mean, covariance = compute_moments(dataset, action, query_obs, np.full((6, 1), action[0]), reward_noise=1e-3)
    np.testing.assert_allclose(mean, [*GAMMA ** np.arange(4, -1, -1), PRIOR_MEAN], atol=1e-4)
    np.testing.assert_allclose(np.diag(covariance), [0] * 5 + [PRIOR_STD**2], atol=1e-4)


def test_reported_q_and_std_are_the_posterior_of_the_actor(float64):
    dataset, _, query_obs, query_action = create_random_problem(seed=0)
    args, buffer, state = create_run(dataset)
    next_action = dataset.scaling.scale_action(gp_pvp.export(dataset, state.actor.params)(dataset.transitions.next_obs))
    joint = build_joint(dataset, next_action, query_obs, query_action)
    expected_mean, expected_covariance = condition_joint(*joint, dataset.transitions.reward)
    arguments = (args, buffer, state, dataset.scaling.scale_obs(query_obs), query_action)
    np.testing.assert_allclose(gp_pvp.compute_q(*arguments), expected_mean[60:], atol=1e-4)
    np.testing.assert_allclose(gp_pvp.compute_q_std(*arguments), np.diag(expected_covariance)[60:] ** 0.5, atol=1e-4)


def test_no_gradient_passes_through_the_next_action(float64):
    dataset = datasets.load(save_random_dataset(20))
    args, buffer, state = create_run(dataset)
    obs = dataset.scaled.get_obs(np.arange(20))

    def compute_objective(action, next_action):
        posterior = gp_pvp.compute_posterior(args, buffer, state, next_action)
        return posterior.compute_mean(gp_pvp.compute_kernel_inputs(buffer, state.scales, obs, action)).sum()

    action = dataset.scaled.action
    action_gradient, next_action_gradient = jax.jit(jax.grad(compute_objective, (0, 1)))(action, -action)
    assert np.abs(action_gradient).max() > 0
    assert np.abs(next_action_gradient).max() == 0


def test_the_interval_covers_values_drawn_from_the_prior(float64):
    rng = np.random.default_rng(0)
    dataset = datasets.load(save_random_dataset(25, 2, 1))
    args, buffer, state = create_run(dataset)
    obs = dataset.transitions.obs
    next_action = np.tanh(dataset.transitions.next_obs[:, :1])
    start_action = np.tanh(obs[:, :1])
    prior, reward_map = build_joint(dataset, next_action, obs, start_action)
    q = rng.multivariate_normal(np.full(75, PRIOR_MEAN), prior, 1000)
    rewards = q @ reward_map.T + rng.normal(0, REWARD_NOISE, (1000, 25))

    def estimate_value(reward):
        arguments = (state, next_action, dataset.scaling.scale_obs(obs), start_action)
        values, variance = gp_pvp.compute_start_values(args, buffer._replace(reward=reward), *arguments)
        return values.mean(), variance

    value, variance = jax.vmap(estimate_value)(rewards)
    is_covered = np.abs(value - q[:, 50:].mean(axis=1)) < gp_pvp.INTERVAL_STD_COUNT * np.sqrt(variance)
    assert 0.93 < is_covered.mean() < 0.97


# ---- Update ----


def test_a_paper_step_is_gradient_ascent_on_the_posterior_mean(float64):
    """Adam's first step follows the sign of the gradient, here of J by finite differences with x' held fixed."""
    dataset, *_ = create_random_problem(seed=0)
    args, buffer, state = create_run(dataset, plain=True)
    policy = gp_pvp.export(dataset, state.actor.params)
    obs = dataset.transitions.obs
    action = dataset.scaling.scale_action(policy(obs)).astype(float)
    next_action = dataset.scaling.scale_action(policy(dataset.transitions.next_obs))

    def compute_objective(bias_change):
        joint = build_joint(dataset, next_action, obs, np.tanh(np.arctanh(action) + bias_change))
        return condition_joint(*joint, dataset.transitions.reward)[0][60:].mean()

    gradient = np.array([compute_objective(change) - compute_objective(-change) for change in 1e-4 * np.eye(2)])
    new_state, metrics = gp_pvp.run_train_steps(args, buffer, state, np.array([1]))
    new_policy = gp_pvp.export(dataset, new_state.actor.params)
    assert metrics["q"][0] == pytest.approx(compute_objective(0), abs=1e-4)
    bias_change = new_policy.layers[-1][1] - policy.layers[-1][1]
    np.testing.assert_allclose(bias_change, args.actor_lr * np.sign(gradient), rtol=1e-3)
    np.testing.assert_array_equal(new_state.scales, state.scales)


def test_only_the_scales_that_no_flag_gives_are_fitted(float64):
    dataset = datasets.load(save_random_dataset())
    args, buffer, state = create_run(dataset, state_lengthscale=None, inducing=20)
    new_state, _ = gp_pvp.run_train_steps(args, buffer, state, np.array([1]))
    assert new_state.scales[0] != state.scales[0]
    np.testing.assert_allclose(np.exp(new_state.scales[1:]), [ACTION_LENGTHSCALE, REWARD_NOISE / PRIOR_STD])


def test_actions_are_valued_within_max_action_change(float64):
    dataset = create_integrator_dataset(history=0, max_action_change=0.05)
    args, buffer, state = create_run(dataset, plain=True)
    rows = np.arange(dataset.row_count)
    policy = gp_pvp.export(dataset, state.actor.params)
    next_action = gp_pvp.compute_next_actions(buffer, state)
    raw_change = dataset.scaling.unscale_action(np.asarray(next_action)) - dataset.transitions.action
    assert np.abs(raw_change).max() == pytest.approx(0.05, abs=1e-5)
    np.testing.assert_allclose(next_action, dataset.compute_scaled_actions(policy, rows, at_next_obs=True), atol=1e-4)

    _, metrics = gp_pvp.run_train_steps(args, buffer, state, np.array([1]))
    action = dataset.compute_scaled_actions(policy, rows)
    expected_q = gp_pvp.compute_q(args, buffer, state, dataset.scaled.get_obs(rows), action)
    assert metrics["q"][0] == pytest.approx(float(expected_q.mean()), abs=1e-4)


# ---- Flags ----


def test_the_default_prior_spans_the_least_return_to_the_logged_values():
    reward = np.tile([-2.0, 0.0], 32)
    dataset = datasets.load(save_random_dataset(rewards=reward, terminals=np.zeros(64)))
    args = gp_pvp.resolve_defaults(gp_pvp.Args(gamma=0.9), dataset)
    assert args.prior_mean == pytest.approx(-20)
    assert args.prior_std == pytest.approx(np.sqrt((0**2 + 20**2) / 2))


def test_too_many_transitions_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="at most 5,000.*--inducing"):
        run_training(gp_pvp, "--dataset", save_random_dataset(5001), "--paper")


def test_a_run_of_a_grid_equals_the_single_run():
    flags = ["--dataset", save_random_dataset(), "--hidden", 8, "--steps", 2, "--paper"]
    run_training(gp_pvp, *flags, "--gamma", 0.5, 0.9, "--out", "grid")
    run_training(gp_pvp, *flags, "--gamma", 0.9, "--out", "single")
    first_row, second_row = read_rows("grid")
    assert second_row["q"] == read_rows("single")[0]["q"] != first_row["q"]
    assert read_files("grid")["policy-1.safetensors"] == read_files("single")["policy-0.safetensors"]


def test_init_takes_the_actor_of_a_deep_run():
    flags = ["--dataset", save_random_dataset(), *TINY_FLAGS, "--depth", 3, 2, "--steps", 2]
    run_training(pvp_td3, *flags, "--out", "deep")
    run_training(gp_pvp, "--init", "deep", "--steps", 1, "--actor-lr", 1e-9, "--out", "gp")
    obs = datasets.load("data.npz").transitions.obs
    expected = Policy.load("deep/policy-0.safetensors")(obs)
    np.testing.assert_allclose(Policy.load("gp/policy-0.safetensors")(obs), expected, atol=1e-5)


# ---- The value of a given policy ----


def test_the_command_values_a_policy_with_history():
    dataset = create_integrator_dataset(history=2)
    Path("logs.toml").write_text('file = "data.npz"\nhistory = 2\n')
    weight = np.random.default_rng(0).normal(0, 0.1, (dataset.obs_size, 1))
    Policy([(weight, np.zeros(1))], dataset.scaling).save("given.safetensors")
    flags = ["--dataset", "logs.toml", "--policy", "given.safetensors", "--inducing", 20, "--out", "value"]
    result = run_script("algorithms/gp_pvp.py", *flags)
    assert result.returncode == 0, result.stderr
    (estimate,) = json.loads(Path("value/summary.json").read_text())["runs"]
    assert estimate["interval"][0] < estimate["value"] < estimate["interval"][1]
    assert f"Value {estimate['value']:.4g}; 95% interval" in result.stdout


def test_a_missing_policy_file_is_refused_before_anything_is_written():
    with pytest.raises(ValueError, match="absent.safetensors"):
        run_training(gp_pvp, "--policy", "absent.safetensors", "--out", "value")
    assert not Path("value").exists()


@pytest.mark.long_run
def test_noisy_dynamics_do_not_flatten_the_value():
    """s' = s + a + noise under a = -s / 2, with the reward -s^2, has a closed form."""
    rng = np.random.default_rng(0)
    obs = rng.normal(size=1500)
    action = -obs / 2 + rng.normal(0, 0.3, len(obs))
    next_obs = obs + action + rng.normal(0, 0.4, len(obs))
    logs = {"obs": obs, "action": action, "reward": -(obs**2), "next_obs": next_obs, "timeout": np.ones(len(obs))}
    args = gp_pvp.Args(policy=lambda obs: -obs / 2, gamma=GAMMA, inducing=60)
    (estimate,) = gp_pvp.train(args, datasets.load(logs))["runs"]
    true_value = -(np.mean(obs**2) + 0.4**2 * GAMMA / (1 - GAMMA)) / (1 - GAMMA / 4)
    assert estimate["interval"][0] < true_value < estimate["interval"][1]
    assert estimate["value"] == pytest.approx(true_value, rel=0.2)


# ---- Learning ----


@pytest.mark.long_run
def test_the_default_solves_the_maze_and_then_values_its_policy():
    (run,) = run_training(gp_pvp, "--out", "run", "--eval-every", 1000)["runs"]
    assert run["in_support"] >= 0.98
    policy = Policy.load("run/policy-0.safetensors")
    assert np.linalg.norm(policy(toy_maze.PROBE_STATE) - [0, -0.6]) < 0.1
    # The kernel extrapolates the next cell's action to this state, where it misses the goal.
    assert np.linalg.norm(policy(np.array([1.9, 1.1])) - [0.6, 0]) < 0.2

    (estimate,) = run_training(gp_pvp, "--policy", "run/policy-0.safetensors", "--out", "value")["runs"]
    assert read_files("value").keys() == {"config.json", "script.py", "summary.json"}
    assert estimate["interval"][0] < estimate["true_value"] < estimate["interval"][1]
    assert estimate["value"] == pytest.approx(estimate["true_value"], abs=0.02)
