from pathlib import Path

import numpy as np
import pytest
from conftest import read_files, run_training

from algorithms import gp_pvp, pvp_td3, td3
from envs import datasets, toy_maze
from envs.policy import Policy
from experiments import figures


def create_agent(method, peak=(0.4, -0.2)):
    """An agent that always takes the action `peak`, where its Q is highest."""
    dataset = datasets.load(toy_maze.NAME)
    policy = Policy([(np.zeros((2, 2)), np.arctanh(peak))], dataset.scaling)

    def compute_q(obs, action):
        return 1 - np.square(action - peak).sum(axis=1)

    return figures.Agent(method, dataset, policy, compute_q, compute_q if method.script is gp_pvp else None)


def get_titles(figure):
    return [axes.get_title("left") for axes in figure.axes if axes.get_title("left")]


def find_probe_peak(agent):
    actions, q = figures.compute_probe_q(agent)
    return actions.reshape(-1, 2)[q.argmax()]


def test_the_papers_panels_come_first_and_a_further_method_gets_its_own():
    methods = [*figures.METHODS, figures.Method("Other", td3, paper=False)]
    agents = [create_agent(method) for method in methods]
    first_titles = [title.partition(":")[0] for title in get_titles(figures.draw_figure_1(agents))]
    assert first_titles[:4] == ["(a) data", "(b) GP-PVP policy", "(c) GP-PVP value", "(d) GP-PVP posterior std"]
    assert first_titles[4:8] == ["(e) PVP-TD3", "(f) PVP-SAC", "(g) TD3", "(h) SAC"]
    assert first_titles[-1].endswith("Other")
    second_titles = get_titles(figures.draw_figure_2(agents))
    assert second_titles[:5] == ["(a) GP-PVP", "(b) PVP-TD3", "(c) PVP-SAC", "(d) TD3", "(e) GP-PVP"]
    assert second_titles[-1].endswith("Other")


def test_figure_2_has_the_actions_x_along_its_horizontal_axis():
    agents = [create_agent(method) for method in figures.METHODS]
    axes = figures.draw_figure_2(agents).axes[0]
    q = axes.images[0].get_array()
    row, column = np.unravel_index(q.argmax(), q.shape)
    ticks = np.linspace(-1, 1, len(q))
    assert axes.images[0].origin == "lower"
    assert (ticks[column], ticks[row]) == pytest.approx((0.4, -0.2))
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), [[0.4, -0.2]], atol=1e-6)


@pytest.mark.parametrize("script", [gp_pvp, pvp_td3])
def test_a_finished_run_is_reused_with_the_q_that_it_reported(script):
    flags = ["--hidden", 8, "--steps", 2, "--out", f"{script.ALGORITHM}-default-seed-0"]
    (run,) = run_training(script, *flags)["runs"]
    files = read_files(".")
    agent = figures.train_agent(figures.Method("name", script, paper=False), Path())
    assert read_files(".") == files
    assert agent.compute_value(toy_maze.create_logged_states()).mean() == pytest.approx(run["value"], rel=1e-4)
    assert agent.compute_in_support() == run["in_support"]
    assert np.abs(find_probe_peak(agent)).max() <= 1


@pytest.mark.long_run
def test_algorithm_2_peaks_at_the_logged_action_and_plain_td3_does_not():
    flags = (*figures.TD3_FLAGS, "--steps", "2000", "--hidden", "128")
    prior_agent = figures.train_agent(figures.Method("PVP-TD3", pvp_td3, True, flags), Path())
    plain_agent = figures.train_agent(figures.Method("TD3", td3, True, flags), Path())
    assert np.linalg.norm(find_probe_peak(prior_agent) - figures.PROBE_ACTION) < 0.2
    assert np.linalg.norm(find_probe_peak(plain_agent) - figures.PROBE_ACTION) > 0.4
