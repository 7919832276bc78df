"""How often GP-PVP's 95% interval covers its policy's true value on the maze, inside and outside the logged cells."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from algorithms import gp_pvp
from envs import toy_maze
from experiments.figures import Agent, Method, train_agent

START_COUNT = 2000  # Drawn uniformly over the plotted region.


class Coverage(NamedTuple):
    state_count: int
    covered_share: float
    median_half_width: float


def measure_coverage(agent: Agent, start_states: np.ndarray) -> Coverage:
    episodes = toy_maze.MazeSimulator().rollout_from(agent.policy, start_states)
    true_values = np.array([episode.compute_discounted_return(gp_pvp.MAZE_DISCOUNT) for episode in episodes])
    half_widths = gp_pvp.INTERVAL_STD_COUNT * agent.compute_value_std(start_states)
    is_covered = np.abs(agent.compute_value(start_states) - true_values) < half_widths
    return Coverage(len(start_states), float(is_covered.mean()), float(np.median(half_widths)))


def sample_start_states(seed: int) -> dict[str, np.ndarray]:
    """States inside and outside the logged cells. None is in the goal."""
    left, right, bottom, top = toy_maze.PLOT_EXTENT
    states = np.random.default_rng(seed).uniform((left, bottom), (right, top), (START_COUNT, 2)).astype(np.float32)
    states = states[~toy_maze.is_in_cell(states, toy_maze.GOAL_CELL)]
    is_logged = np.any([toy_maze.is_in_cell(states, cell) for cell in toy_maze.LOGGED_ACTIONS], axis=0)
    return {"in support": states[is_logged], "out of support": states[~is_logged]}


def main(paper: bool = False, run_root: Path | None = None, seed: int = 0) -> None:
    """Trains GP-PVP, and prints its interval's coverage.

    Args:
        paper: Use the paper's settings.
        run_root: Keeps the run here, or reuses one that experiments.figures left there.
        seed: Of the run and of the start states.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        agent = train_agent(Method("GP-PVP", gp_pvp, paper), run_root or Path(temporary_directory), seed)
    for region, start_states in sample_start_states(seed).items():
        coverage = measure_coverage(agent, start_states)
        print(
            f"{region}: {coverage.covered_share:.1%} of {coverage.state_count} states covered; "
            f"median interval ±{coverage.median_half_width:.2f}"
        )


if __name__ == "__main__":
    tyro.cli(main)
