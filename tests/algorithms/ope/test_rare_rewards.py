"""Rare, large rewards, which the models do not predict."""

import numpy as np
import pytest
from integrator import convert_columns, create_evaluator, simulate_columns

from algorithms.ope.intervals import estimate_gain
from algorithms.ope.rare_rewards import find_events, fit_rare_rewards


def compute_reward(x, action):
    """A high action pays."""
    return action - 0.1 * x**2


def create_fined_evaluator(fine_count, seed):
    """The fines fall on random rows among the highest 5% of the actions."""
    columns = simulate_columns(episode_count=100, gain=0.5, compute_reward=compute_reward, seed=seed)
    high_rows = np.flatnonzero(columns["action"] > np.quantile(columns["action"], 0.95))
    fined_rows = np.sort(np.random.default_rng(seed).choice(high_rows, fine_count, replace=False))
    columns["reward"][fined_rows] = -100_000
    return create_evaluator(convert_columns(columns), compute_reward), fined_rows


@pytest.mark.parametrize("seed", range(3))
def test_two_fines_at_high_actions_count_against_a_policy_that_favours_them(seed):
    evaluator, _ = create_fined_evaluator(0, seed)
    replay = evaluator.replay(lambda obs: 0.9 - 0.4 * obs)._replace(outside=0)
    assert estimate_gain(evaluator, replay).verdict == "better"

    evaluator, fined_rows = create_fined_evaluator(2, seed)
    assert evaluator.rare_rewards.rows.tolist() == fined_rows.tolist()
    replay = evaluator.replay(lambda obs: 0.9 - 0.4 * obs)._replace(outside=0)
    estimate = estimate_gain(evaluator, replay)
    assert estimate.verdict != "better" and estimate.gain < 0


@pytest.mark.parametrize("seed", range(3))
def test_the_charge_approaches_the_true_rate_where_events_are_many(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(40_000, 3))
    is_exposed = columns[:, 1] < np.quantile(columns[:, 1], 1 / 8)
    ordinary_reward = rng.normal(size=len(columns))
    reward = ordinary_reward - 1000 * is_exposed * (rng.random(len(columns)) < 0.1)
    rare_rewards = fit_rare_rewards(columns, reward, ordinary_reward, np.zeros(len(columns), bool))
    gains = []
    for visited in (columns[is_exposed], columns[~is_exposed]):
        occupancy = rare_rewards.compute_occupancy(visited, np.full(len(visited), 1 / len(visited)))
        gains.append(rare_rewards.estimate_gain(occupancy)[0])
    assert gains == pytest.approx([-100, 0], abs=15)


def test_noise_and_ordinary_terminal_rewards_are_not_events():
    rng = np.random.default_rng(0)
    terminal = rng.random(5000) < 0.01
    reward = np.where(terminal, -500 + 50 * rng.normal(size=5000), rng.normal(size=5000))
    reward[np.flatnonzero(~terminal)[7]] = -60
    assert find_events(reward, -500.0 * terminal, terminal).tolist() == [np.flatnonzero(~terminal)[7]]
