import numpy as np
import pytest
from control_loop import Loop, create_loop_dataset
from plant import create_log

from envs.datasets import Transitions, load
from envs.datasets.dataset import create_dataset
from envs.datasets.diagnostics import compute_action_variation, format_summary_line

CONTROLLERS = {
    "linear": lambda obs: obs @ [1.0, -2, 0.5],
    "saturating": lambda obs: (obs @ [1.0, -2, 0.5]).clip(-1, 1),
    "curved": lambda obs: np.sin(obs[:, 0]) + obs[:, 1] * obs[:, 2],
    "on-off": lambda obs: 1.0 * (obs[:, 0] > 1.5),
}


def compute_variation(obs, action):
    row_count = len(obs)
    transitions = Transitions(obs, action[:, None], np.ones(row_count), obs, np.zeros(row_count, bool))
    return compute_action_variation(create_dataset(transitions, np.arange(row_count) % 50 == 49, history=0))


@pytest.mark.parametrize("name", CONTROLLERS)
def test_a_deterministic_controller_is_told_from_a_noisy_one(name):
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(5000, 3))
    action = CONTROLLERS[name](obs)
    assert compute_variation(1e5 + 1e-3 * obs, action).is_deterministic
    noise_std = 0.5 * action.std()
    noisy_action = action + rng.normal(0, noise_std, 5000)
    assert 0.9 < compute_variation(obs, noisy_action).share[0] * noisy_action.std() / noise_std < 1.3


def test_actions_held_for_a_whole_episode_are_not_fixed_by_the_state():
    rng = np.random.default_rng(0)
    obs = np.repeat(rng.normal(size=(100, 3)), 50, axis=0) + rng.normal(0, 0.001, (5000, 3))
    assert compute_variation(obs, np.repeat(rng.normal(size=100), 50)).share[0] > 0.8


@pytest.mark.parametrize(("episode_length", "episode_count"), [(3000, 1), (15, 100)])
def test_a_pi_without_dither_is_deterministic_given_the_history(episode_length, episode_count):
    dataset = create_loop_dataset(Loop(dither_std=0), episode_length, episode_count)
    assert compute_action_variation(dataset).is_deterministic
    assert f"a history of {dataset.lag_count} steps; the state fixes the actions" in format_summary_line(dataset)


def test_rounding_in_the_log_is_not_dither():
    dataset = create_loop_dataset(Loop(dither_std=0, load_std=10, setpoint_range=0, gain=0.2), history=0)
    transitions = dataset.transitions._replace(action=(2 * dataset.transitions.action).round() / 2)
    assert compute_action_variation(create_dataset(transitions, dataset.episode_ends)).is_deterministic


@pytest.mark.parametrize("dither_std", [0.3, 2])
def test_the_unexplained_std_is_the_dithers_even_under_a_large_drift(dither_std):
    dataset = create_loop_dataset(Loop(dither_std=dither_std, load_std=10, setpoint_range=0))
    variation = compute_action_variation(dataset)
    assert variation.share[0] * dataset.transitions.action.std() == pytest.approx(dither_std, rel=0.15)
    assert not variation.is_deterministic


def test_loading_prints_one_line(capsys):
    frame = create_log(episodes=40).assign(operator="A")
    load(load(frame))
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert not captured.out
    assert line.startswith(f"<memory>: {len(frame)} transitions in 40 episodes")
    assert f"mean return {frame.reward.sum() / 40:.5g}; no history" in line
    assert line.endswith("not read: operator")
