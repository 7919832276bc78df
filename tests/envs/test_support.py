from pathlib import Path

import numpy as np
import pytest
from control_loop import create_random_policy, create_ring_obs, create_stream_dataset

from envs.policy import Policy


def create_policy(obs):
    return create_random_policy(create_stream_dataset(obs, history=0))


def test_fresh_logs_are_inside():
    policy = create_policy(create_ring_obs(seed=0))
    fresh_obs = create_ring_obs(seed=1)
    assert policy.outside(fresh_obs).mean() < 0.02
    assert not policy.outside(fresh_obs[0])


@pytest.mark.parametrize(
    "obs",
    [[0, 0, 0, 3], [1, 0, -100, 3], [1, 0, 100, 4], [2, 0, 200, 3], [1, np.nan, 100, 3]],
    ids=["hole", "broken relation", "changed constant", "out of range", "NaN"],
)
def test_unlogged_observations_are_outside(obs):
    assert create_policy(create_ring_obs(seed=0)).outside(obs)


def test_a_wide_policy_file_grows_linearly_and_still_flags_broken_relations():
    rng = np.random.default_rng(0)
    file_sizes = []
    for obs_size in (500, 2000):
        obs = np.float32(rng.normal(size=(2200, 3)) @ rng.normal(size=(3, obs_size)))
        create_policy(obs[:2000]).save("policy.safetensors")
        file_sizes.append(Path("policy.safetensors").stat().st_size)
        policy = Policy.load("policy.safetensors")
        assert policy.outside(obs[2000:]).mean() < 0.1
        assert policy.outside(rng.permuted(obs[:400], axis=0)).all()  # Each feature keeps its range.
    assert file_sizes[1] < 4 * file_sizes[0]
