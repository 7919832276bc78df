"""What the deep scripts learn, on tasks whose best policy is known, and with rewards as real logs have them."""

import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import run_training
from scripts import PVP_SCRIPTS, create_state, get_name

from algorithms import pvp_td3
from envs import datasets, toy_maze
from envs.policy import Policy

pytestmark = pytest.mark.long_run

PROBE_OBS = np.array([[-0.6], [0.6]])
SMALL_SETTINGS = {"hidden": 32, "depth": 1, "batch_size": 64, "steps": 1500}


def is_outside(position):
    return np.abs(position) > 1


def compute_distance_reward(position):
    return -np.abs(position)


def log_random_walks(compute_reward, is_terminal=None):
    """A point on a line, moved by a fifth of the action, in 800 episodes of up to 50 steps."""
    rng = np.random.default_rng(0)
    action = rng.normal(0, 0.4, (50, 800)).clip(-1, 1)
    start = rng.uniform(-0.9, 0.9, 800)
    next_obs = start + 0.2 * action.cumsum(axis=0)
    terminal = is_terminal(next_obs) if is_terminal else np.zeros(action.shape, bool)
    columns = {
        "obs": np.vstack([start, next_obs[:-1]]),
        "action": action,
        "reward": compute_reward(next_obs),
        "next_obs": next_obs,
        "terminal": terminal,
        "timeout": (np.arange(50)[:, None] == 49) & ~terminal,
    }
    is_running = terminal.cumsum(axis=0) == terminal
    return {name: column.T[is_running.T] for name, column in columns.items()}


def learn_actions(data, module=pvp_td3, base_args=None, **flags):
    """Each run's actions at PROBE_OBS."""
    args = replace(base_args or module.Args(), **SMALL_SETTINGS | flags)
    directory = tempfile.mkdtemp(dir=".")
    summary = module.train(replace(args, eval_every=args.steps, out=directory), datasets.load(data))
    policies = [Policy.load(Path(directory, run["policy"])) for run in summary["runs"]]
    return np.squeeze([policy(PROBE_OBS) for policy in policies])


def steers_to_zero(actions):
    return actions[0] > 0.3 and actions[1] < -0.3


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_maze_is_solved_with_the_readmes_alpha(module):
    (run,) = run_training(module, "--alpha", "1e-3", "--steps", 1200, "--eval-every", 1200, "--out", "run")["runs"]
    assert run["in_support"] >= 0.95
    assert run["success"] == run["return"]
    action = Policy.load("run/policy-0.safetensors")(toy_maze.PROBE_STATE)
    assert np.linalg.norm(action - [0, -0.6]) < 0.1


def test_a_larger_alpha_keeps_the_policy_nearer_the_data():
    actions = learn_actions(log_random_walks(compute_distance_reward), alpha=(1e-3, 0.1, 10))
    assert steers_to_zero(actions[0])
    assert (np.diff(np.abs(actions).sum(axis=1)) < 0).all()
    assert np.abs(actions[2]).max() < 0.1


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_papers_settings_learn(module):
    # Its SAC temperature suits rewards of MuJoCo's size.
    columns = log_random_walks(lambda position: 3 - 3 * np.abs(position).clip(0, 1))
    assert steers_to_zero(learn_actions(columns, module, module.paper_args("file"), gamma=0.5, steps=4000, depth=2))


def test_a_terminal_cost_is_paid_once():
    columns = log_random_walks(lambda position: -np.abs(position).clip(0, 1) - 200 * is_outside(position), is_outside)
    assert pvp_td3.compute_least_return(datasets.load(columns), 0.99) == pytest.approx(-100 - 201, abs=1)
    assert all(map(steers_to_zero, learn_actions(columns, seed=range(6))))


def test_a_constant_cost_teaches_it_to_finish_soon():
    columns = log_random_walks(lambda position: np.full(position.shape, -0.1), is_outside)
    assert steers_to_zero(-learn_actions(columns))


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_scale_of_the_rewards_does_not_change_the_policy(module):
    """Rounding differences grow as training goes on, so this compares short runs."""
    dataset = datasets.load(log_random_walks(compute_distance_reward, is_outside))
    actions = []
    for scale in (1, 1e-4, 1e4):
        transitions = dataset.transitions._replace(reward=scale * dataset.transitions.reward)
        scaled_dataset = replace(dataset, transitions=transitions)
        args, state = create_state(module, module.Args(hidden=16, depth=1, batch_size=16), scaled_dataset)
        initial_action = module.export(scaled_dataset, state.policy)(PROBE_OBS)
        args = replace(args, prior_mean=None)  # The state holds it, so one compiled loop serves every scale.
        buffer = module.build_replay_buffer(args, scaled_dataset)
        state, _ = module.run_train_steps(args, buffer, state, np.arange(1, 101))
        actions.append(module.export(scaled_dataset, jax.device_get(state.policy))(PROBE_OBS))
    np.testing.assert_allclose(actions[1:], actions[:1] * 2, atol=1e-3)
    assert np.abs(actions[0] - initial_action).max() > 0.02


@pytest.mark.parametrize("module", PVP_SCRIPTS, ids=get_name)
def test_the_prior_pays_no_survival_bonus(module):
    """Continuing costs 1 a step; stopping costs 2, once. With the rewards shifted by +2, continuing would win."""
    action = np.linspace(-1, 1, 2000)
    terminal = action > 0
    obs = np.resize(PROBE_OBS, 2000)
    columns = {"obs": obs, "action": action, "reward": -1.0 - terminal, "next_obs": -obs, "terminal": terminal}
    assert (learn_actions(datasets.load(columns, history=0), module) > 0).all()


def test_a_policy_trained_with_max_action_change_keeps_to_it_and_steers():
    dataset = datasets.load(log_random_walks(compute_distance_reward), max_action_change=0.2)
    pvp_td3.train(pvp_td3.Args(**SMALL_SETTINGS, eval_every=1500, out="run"), dataset)
    controller = Policy.load("run/policy-0.safetensors").create_controller(PROBE_OBS[:, None], np.zeros((2, 1, 1)))
    actions = np.squeeze([np.zeros((2, 1)), *(controller(PROBE_OBS) for _ in range(4))])
    assert np.abs(np.diff(actions, axis=0)).max() <= 0.2 + 1e-6
    assert steers_to_zero(actions[-1])
