import sys

import gymnasium as gym
import numpy as np
import pytest
from control_loop import ENV_ID, Loop, LoopEnv, create_loop_dataset, create_random_policy

from envs.rollout import Episode, Simulator
from envs.simulators import create_simulator


class SharedEngineEnv(gym.Env):
    """Like a wrapper of a native simulator, whose state is global."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    position = np.zeros(1)

    def reset(self, seed=None, options=None):
        self.position[:] = seed
        return self.position, {}

    def step(self, action):
        self.position += action
        return self.position, self.position[0], False, False, {}


class FourValueStepEnv(SharedEngineEnv):
    def step(self, action):
        return self.position, 0.0, False, {}


class UnseededResetEnv(SharedEngineEnv):
    def reset(self):
        return self.position


class WrongShapeEnv(SharedEngineEnv):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))


def create_test_simulator(env_class, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Test-v0", env_class, max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return Simulator(spec.id)


def test_an_env_with_one_engine_for_the_process_gets_the_right_returns(monkeypatch):
    episodes = create_test_simulator(SharedEngineEnv, monkeypatch).rollout(np.ones_like, 4, seed=10)
    for start, episode in enumerate(episodes, 10):
        assert episode.obs.ravel().tolist() == [start, start + 1, start + 2, start + 3]
        assert episode.reward.sum() == 3 * start + 6


@pytest.mark.parametrize("env_class", [FourValueStepEnv, UnseededResetEnv, WrongShapeEnv])
def test_an_env_with_another_interface_is_refused_at_once(env_class, monkeypatch):
    with pytest.raises(ValueError, match="Test-v0 failed on its first step.*five values"):
        create_test_simulator(env_class, monkeypatch)


def test_episodes_in_lockstep_equal_episodes_run_alone():
    def push_with_velocity(obs):
        return np.sign(obs[..., 1:])

    episodes = Simulator("MountainCarContinuous-v0").rollout(push_with_velocity, 23, seed=5)
    assert len({len(episode.reward) for episode in episodes}) > 1
    env = gym.make("MountainCarContinuous-v0")
    for seed, episode in enumerate(episodes, 5):
        obs, _ = env.reset(seed=seed)
        rewards = []
        terminated = False
        while not terminated:
            obs, reward, terminated, _, _ = env.step(push_with_velocity(obs))
            rewards.append(reward)
        assert episode.terminated
        np.testing.assert_allclose(episode.reward, rewards)


def test_each_episode_starts_a_controller_from_the_envs_history():
    policy = create_random_policy(create_loop_dataset(episode_length=200, history=5, max_action_change=1))
    env = LoopEnv()
    for seed, episode in enumerate(Simulator(ENV_ID).rollout(policy, 2)):
        obs, info = env.reset(seed=seed)
        controller = policy.create_controller(**info["history"])
        assert episode.action[0] == pytest.approx(info["history"]["actions"][-1], abs=1.001)
        for recorded_action in episode.action:
            assert controller(obs) == pytest.approx(recorded_action, abs=1e-3)
            obs, *_ = env.step(recorded_action)


def test_a_users_class_continues_the_logging_controller():
    loop = Loop(dither_std=0)
    policy = create_loop_dataset(loop, 50).load_policy("control_loop:PIController")
    env = LoopEnv(loop)
    for seed, episode in enumerate(Simulator(ENV_ID, {"loop": loop}).rollout(policy, 2)):
        env.reset(seed=seed)
        assert episode.action[0] == pytest.approx(env.log_steps(1)[1][0], abs=1e-4)


@pytest.mark.parametrize(("terminated", "expected"), [(True, 2 * (1 - 0.9**30) / 0.1), (False, 2 / 0.1)])
def test_the_discounted_return_continues_past_a_time_limit(terminated, expected):
    episode = Episode(np.zeros((31, 1)), np.zeros((30, 1)), np.full(30, 2.0), terminated)
    assert episode.compute_discounted_return(0.9) == pytest.approx(expected)


@pytest.mark.parametrize("env", ["Hopper-v5", "NotInstalled-v0"])
def test_a_missing_simulator_names_the_extra(env, monkeypatch):
    for name in ("mujoco", "gymnasium_robotics"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ValueError, match=r"pvp-offline-rl\[sim\]"):
        create_simulator(env)
    assert create_simulator("Pendulum-v1").sizes == (3, 1)
