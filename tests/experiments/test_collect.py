"""The collector of stand-in datasets."""

import jax
import numpy as np
import pytest
from conftest import save_random_dataset
from scripts import create_state

from algorithms import sac
from envs import datasets
from envs.policy import Policy, Scaling
from experiments import collect


def test_the_collected_datasets_load():
    args = collect.Args("Pendulum-v1", stop_return=-2000, transitions=400, warm_up=200, noise=0.1)
    collect.collect_datasets(args)
    for name in ("medium", "medium-replay"):
        dataset = datasets.load(f"stand-in/pendulum/{name}-v0")
        assert dataset.row_count == 400
        assert len(dataset.start_rows) == 2
        assert not dataset.transitions.terminal.any()
    Policy.load("minari/stand-in/pendulum/medium-v0/behaviour.safetensors").check_sizes(3, 1, "behaviour")
    with pytest.raises(ValueError, match="exists"):
        collect.collect_datasets(args)


def test_the_sampler_has_sacs_distribution():
    dataset = datasets.load(save_random_dataset(), action_low=-1, action_high=1)
    _, state = create_state(sac, sac.Args(hidden=16), dataset)
    params = jax.tree.map(lambda leaf: leaf + 0.02, state.actor.params)
    state = state._replace(actor=state.actor.replace(params=params))
    obs = np.ones((20_000, 3), np.float32)
    actions = collect.create_sampler(state, dataset.scaling, np.random.default_rng(0))(obs)
    expected, _ = sac.sample_action(state.actor.apply_fn(params, obs), jax.random.key(0))
    levels = [0.1, 0.5, 0.9]
    np.testing.assert_allclose(np.quantile(actions, levels), np.quantile(expected, levels), atol=0.02)


def test_noise_mixes_uniform_and_gaussian_actions():
    scaling = Scaling(None, None, np.array([-2.0]), np.array([2.0]))
    sample_action = collect.add_action_noise(np.zeros_like, scaling, 0.2, np.random.default_rng(0))
    assert sample_action(np.zeros((50_000, 1))).var() == pytest.approx(4 * (0.2 / 3 + 0.8 * 0.2**2), rel=0.03)
