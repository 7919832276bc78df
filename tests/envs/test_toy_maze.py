import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env

from envs import toy_maze
from envs.datasets import load


def test_passes_the_gymnasium_checker():
    check_env(gym.make(toy_maze.ENV_ID).unwrapped)


def test_the_transitions_are_what_the_env_does():
    env = gym.make(toy_maze.ENV_ID)
    transitions = load("toy-maze").transitions
    assert len(np.unique(transitions.obs, axis=0)) == 100
    for obs, action, reward, next_obs, terminal in zip(*transitions, strict=True):
        env.reset(options={"state": obs})
        result = env.step(action)
        np.testing.assert_allclose(result[0], next_obs)
        assert result[1:3] == (reward, terminal)
    assert transitions.terminal.sum() == 15  # Three rows of five lie within 0.6 of the goal.


def test_following_the_data_stays_in_support_and_the_direct_path_does_not():
    simulator = toy_maze.MazeSimulator()
    transitions = toy_maze.create_transitions()

    def follow_data(obs):
        distances = np.linalg.norm(obs[:, None] - transitions.obs, axis=-1)
        return transitions.action[distances.argmin(axis=1)]

    def move_to_goal(obs):
        return np.clip([2.5, 0.5] - obs, -0.5, 0.5)

    def compute_metrics(policy):
        return simulator.compute_metrics(simulator.rollout(policy, 1))

    assert compute_metrics(follow_data)["in_support"] == 1
    assert compute_metrics(move_to_goal)["success"] == 1
    assert compute_metrics(move_to_goal)["in_support"] < 0.6
    assert compute_metrics(np.zeros_like)["in_support"] == 0
