from dataclasses import replace
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
from conftest import save_random_dataset
from control_loop import ENV_ID, create_loop_dataset, create_random_policy

from envs.commands.score_policy import Args, score_policy
from envs.datasets import load
from envs.rollout import Simulator

POLICY_PATH = Path("policy.safetensors")
LOG_PATH = Path("log.parquet")


def save_policy(dataset):
    policy = create_random_policy(dataset)
    policy.save(POLICY_PATH)
    return policy


def test_prints_the_mean_return_and_records_a_video(monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    dataset = load(save_random_dataset(), "Pendulum-v1")
    episodes = dataset.simulator.rollout(save_policy(dataset), 3, seed=4)
    expected = np.mean([episode.reward.sum() for episode in episodes])
    score_policy(Args(POLICY_PATH, "Pendulum-v1", episodes=3, seed=4, video=Path("a b.mp4")))
    assert capsys.readouterr().out == f"return {expected:.6g}\n"
    assert imageio.get_reader("a b.mp4").count_frames() == 201
    with pytest.raises(ValueError, match="maps 3 observations"):
        score_policy(Args(POLICY_PATH, "MountainCarContinuous-v0"))


def test_a_dataset_with_swapped_columns_is_refused():
    dataset = create_loop_dataset(episode_length=100, history=0)
    save_policy(dataset)
    obs, action, reward, *_ = dataset.transitions
    columns = {"PV": obs[:, 0], "SP": obs[:, 1], "OP": action[:, 0], "reward": reward, "episode": np.arange(100) // 50}
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    args = Args(POLICY_PATH, ENV_ID, "log.toml", episodes=1)
    Path("log.toml").write_text('file = "log.csv"\nobservations = ["PV", "SP"]\nactions = "OP"')
    assert score_policy(args)["return"] < 0
    Path("log.toml").write_text('file = "log.csv"\nobservations = ["SP", "PV"]\nactions = "OP"')
    with pytest.raises(ValueError, match="has the columns PV, SP, but the data has SP, PV"):
        score_policy(args)


@pytest.mark.parametrize(
    "settings",
    [
        {"history": 0, "obs_names": (), "action_names": ()},
        {"history": 3, "max_action_change": 9},
        {"history": 0, "obs_names": ("step", "`a b` - c"), "action_names": ("reward",)},
    ],
)
def test_a_recorded_log_loads_alone_as_the_episodes_and_suits_the_policy(settings):
    policy = save_policy(create_loop_dataset(episode_length=200, **settings))
    score_policy(Args(POLICY_PATH, ENV_ID, episodes=3, record=LOG_PATH))
    dataset = load(LOG_PATH)
    episodes = Simulator(ENV_ID).rollout(policy, 3)
    obs, action, reward, next_obs, terminal = dataset.transitions
    np.testing.assert_array_equal(obs, np.concatenate([episode.obs[:-1] for episode in episodes]))
    np.testing.assert_array_equal(next_obs, np.concatenate([episode.obs[1:] for episode in episodes]))
    np.testing.assert_array_equal(action, np.concatenate([episode.action for episode in episodes]))
    np.testing.assert_allclose(reward, np.concatenate([episode.reward for episode in episodes]), rtol=1e-6)
    assert dataset.start_rows.tolist() == [0, 60, 120]
    assert not terminal.any()
    dataset.load_policy(POLICY_PATH)
    assert dataset.scaling.obs_names == policy.scaling.obs_names or not policy.scaling.obs_names
    assert dataset.lag_count == policy.lag_count
    assert (dataset.scaling.action_low, dataset.scaling.action_high) == (0, 100)
    assert dataset.scaling.max_action_change == policy.scaling.max_action_change


def test_the_noise_has_the_given_std_and_the_policy_sees_the_noisy_actions():
    policy = save_policy(create_loop_dataset(episode_length=500, history=3))
    score_policy(Args(POLICY_PATH, ENV_ID, episodes=10, record=LOG_PATH, noise=0.5))
    dataset = load(LOG_PATH)
    rows = np.flatnonzero(dataset.step_indices >= 3)
    noise_free_actions = policy.create_controller(*dataset.get_history(rows, 3))(dataset.transitions.obs[rows])
    is_unclipped = np.abs(noise_free_actions - 50) < 48
    noise = (dataset.transitions.action[rows] - noise_free_actions)[is_unclipped]
    assert noise.std() == pytest.approx(0.5, rel=0.15)


def test_the_noise_respects_max_action_change():
    save_policy(create_loop_dataset(episode_length=200, history=0, max_action_change=1))
    score_policy(Args(POLICY_PATH, ENV_ID, episodes=1, record=LOG_PATH, noise=30))
    assert pd.read_parquet(LOG_PATH)["OP"].diff().abs().max() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"record": LOG_PATH}, "--record must name a new .parquet file"),
        ({"video": Path("video.gif")}, "--video must name a new .mp4 file"),
        ({"noise": float("nan")}, "--noise must be finite"),
        ({"episodes": 0}, "--episodes must be positive"),
        ({"env": None}, "pass --env"),
    ],
)
def test_invalid_flags_are_refused(changes, message):
    save_policy(create_loop_dataset(episode_length=50))
    LOG_PATH.write_text("existing")
    with pytest.raises(ValueError, match=message):
        score_policy(replace(Args(POLICY_PATH, ENV_ID), **changes))
    assert LOG_PATH.read_text() == "existing"
