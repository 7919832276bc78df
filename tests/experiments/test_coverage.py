import numpy as np
import pytest

from algorithms import gp_pvp
from envs import datasets, toy_maze
from envs.policy import Policy
from experiments import coverage
from experiments.figures import Agent, Method


def test_an_interval_covers_the_discounted_return_only_if_it_reaches_it():
    """Steps of (0, -0.6) from these states have the returns 1, 0.9 and 0. The interval is 1 +- 0.196."""
    dataset = datasets.load(toy_maze.NAME)
    policy = Policy([(np.zeros((2, 2)), np.arctanh([0, -0.6]))], dataset.scaling)
    method = Method("GP-PVP", gp_pvp, paper=False)
    agent = Agent(method, dataset, policy, lambda obs, _: np.ones(len(obs)), lambda obs, _: np.full(len(obs), 0.1))
    start_states = np.array([[2.5, 1.1], [2.5, 1.9], [0.5, 1.5]], np.float32)
    assert coverage.measure_coverage(agent, start_states) == pytest.approx((3, 2 / 3, 0.196))


def test_start_states_are_split_in_proportion_to_the_regions_areas():
    """Of the 12 plotted cells, 4 are logged and 1 is the goal."""
    states = coverage.sample_start_states(seed=0)
    assert len(states["in support"]) / coverage.START_COUNT == pytest.approx(4 / 12, abs=0.04)
    assert len(states["out of support"]) / coverage.START_COUNT == pytest.approx(7 / 12, abs=0.04)
