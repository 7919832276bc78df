import gymnasium as gym
import numpy as np
import pytest
from plant import assert_has_transitions, create_log, to_arrays

from envs.datasets import load

LOG = create_log(episodes=30)


class DriftEnv(gym.Env):
    """The observation holds the step and a random mark of the episode, so a transition shows whether it is real."""

    observation_space = gym.spaces.Box(0, 1000, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reward):
        self.reward = reward

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([0, self.np_random.uniform(1, 1000)])
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.float32([1, 0])
        terminated = self.obs[0] > 5 and self.np_random.random() < 0.1
        truncated = self.obs[0] == 12 and not terminated
        return self.obs, self.reward, terminated, truncated, {}


def record_vector_env(reward, mode):
    """Arrays of shape (steps, envs, ...)."""
    envs = gym.vector.SyncVectorEnv([lambda: DriftEnv(reward)] * 3, autoreset_mode=gym.vector.AutoresetMode(mode))
    obs, _ = envs.reset(seed=0)
    steps = []
    for action in np.random.default_rng(0).uniform(-1, 1, (80, 3, 1)):
        next_obs, rewards, terminated, truncated, _ = envs.step(action)
        steps.append((obs, action, next_obs, rewards, terminated, truncated))
        obs = next_obs
    keys = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
    return {key: np.array(values) for key, values in zip(keys, zip(*steps, strict=True), strict=True)}


@pytest.mark.parametrize("keys", [("next_obs", "done"), ("terminated", "truncated"), ("terminated", "episode", "step")])
def test_the_zeros_of_a_part_full_buffer_are_dropped(keys):
    padded = {key: np.concatenate([values, np.zeros_like(values)]) for key, values in to_arrays(LOG, *keys).items()}
    assert_has_transitions(load(padded), LOG if "next_obs" in keys else LOG[~LOG.truncated])


@pytest.mark.parametrize("reward", [1.0, 0.0])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_resets_are_found_among_rows_that_were_saved_in_turns(reward, mode):
    arrays = {key: values.reshape(-1, *values.shape[2:]) for key, values in record_vector_env(reward, mode).items()}
    is_real = (arrays["next_obs"][:, 0] > 0) | arrays["terminated"]
    np.testing.assert_array_equal(load(arrays, require_rewards=False).transitions.obs, arrays["obs"][is_real])


@pytest.mark.parametrize("reward", [1.0, 0.0])
@pytest.mark.parametrize(("mode", "has_next_obs"), [("NextStep", True), ("NextStep", False), ("SameStep", True)])
def test_a_vector_envs_resets_are_not_transitions(reward, mode, has_next_obs):
    arrays = record_vector_env(reward, mode)
    is_real = (arrays["next_obs"][..., 0] > 0) | arrays["terminated"]
    if not has_next_obs:
        is_real[-1] = arrays["terminated"][-1]
        del arrays["next_obs"]
    dataset = load(arrays, require_rewards=False)
    obs, _, _, next_obs, terminal = dataset.transitions
    np.testing.assert_array_equal(obs, arrays["obs"].swapaxes(0, 1)[is_real.T])
    assert ((next_obs - obs)[~terminal] == [1, 0]).all()
    assert terminal.sum() == arrays["terminated"].sum()
    assert not obs[dataset.start_rows, 0].any()


def test_a_first_step_that_pays_nothing_is_not_a_reset():
    log = LOG.assign(reward=LOG.reward * (LOG.step > 0))
    assert_has_transitions(load(to_arrays(log, "terminated", "truncated")), log[~log.truncated])
