"""Chooses the Simulator class for an env id."""

from typing import Any

from envs import toy_maze
from envs.rollout import Simulator


def create_simulator(env: str, kwargs: dict[str, Any] | None = None, time_limit: int | None = None) -> Simulator:
    if env == toy_maze.ENV_ID:
        return toy_maze.MazeSimulator()
    return Simulator(env, kwargs, time_limit)
