"""The paper's maze: steer around a corner that the data never visits, to a goal cell."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from envs.controllers import ArrayFunction
from envs.rollout import AnyPolicy, Episode, Simulator

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

    from envs.datasets.transitions import Transitions

NAME = "toy-maze"
ENV_ID = "ToyMaze-v0"
TIME_LIMIT = 20
POSITION_LIMIT = 25.0  # Out of reach within the time limit.
GOAL_CELL = (2, 0)  # Unit cells are named by their lower-left corners.
LOGGED_ACTIONS = {(0, 0): (0, 0.6), (0, 1): (0.6, 0), (1, 1): (0.6, 0), (2, 1): (0, -0.6)}  # For each cell with data.
GRID_TICKS = np.linspace(0.1, 0.9, 5)  # The logged states within a cell, along each axis.
SUPPORT_MARGIN = 0.1  # A state this far outside a cell with data still counts as in support.
PROBE_STATE = np.array([2.5, 1.1], np.float32)  # Where the paper's Figure 2 plots Q over the actions.
PLOT_EXTENT = (-0.5, 3.5, -0.5, 2.5)  # Left, right, bottom, top.


def is_in_cell(state: np.ndarray, cell: tuple[int, int], margin: float = 0.0) -> np.ndarray:
    centre = np.add(cell, 0.5)
    return (np.abs(state - centre) < 0.5 + margin).all(axis=-1)


def create_logged_states() -> np.ndarray:
    grid = np.stack(np.meshgrid(GRID_TICKS, GRID_TICKS), axis=-1).reshape(-1, 2)
    return np.concatenate([grid + cell for cell in LOGGED_ACTIONS], dtype=np.float32)


def create_transitions() -> "Transitions":
    from envs.datasets.transitions import Transitions  # That package imports this module.

    obs = create_logged_states()
    cell_actions = np.array(list(LOGGED_ACTIONS.values()), np.float32)
    action = np.repeat(cell_actions, len(GRID_TICKS) ** 2, axis=0)
    next_obs = obs + action
    is_at_goal = is_in_cell(next_obs, GOAL_CELL)
    return Transitions(obs, action, is_at_goal.astype(np.float32), next_obs, is_at_goal)


class ToyMaze(gym.Env):
    """Starts at a random logged state, or at `options["state"]`. The action is added to the state."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-POSITION_LIMIT, POSITION_LIMIT, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self.start_states = create_logged_states()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        random_state = self.np_random.choice(self.start_states)
        self.state = np.array((options or {}).get("state", random_state), np.float32)
        return self.state.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        next_state = self.state + np.clip(action, -1, 1)
        self.state = next_state.clip(-POSITION_LIMIT, POSITION_LIMIT).astype(np.float32)
        is_at_goal = bool(is_in_cell(self.state, GOAL_CELL))
        return self.state.copy(), float(is_at_goal), is_at_goal, False, {}


gym.register(ENV_ID, "envs.toy_maze:ToyMaze", max_episode_steps=TIME_LIMIT)


def is_success_in_support(episode: Episode) -> bool:
    is_near_cell = [is_in_cell(episode.obs[:-1], cell, SUPPORT_MARGIN) for cell in LOGGED_ACTIONS]
    return episode.terminated and bool(np.any(is_near_cell, axis=0).all())


class MazeSimulator(Simulator):
    """Always runs one episode from each of the 100 logged states."""

    def __init__(self) -> None:
        super().__init__(ENV_ID)

    def rollout_from(self, policy: AnyPolicy, start_states: np.ndarray) -> list[Episode]:
        envs = self.get_envs(len(start_states))
        reset_results = [env.reset(options={"state": state}) for env, state in zip(envs, start_states, strict=True)]
        return self.run_episodes(policy, envs, reset_results)

    def rollout(self, policy: AnyPolicy, episode_count: int, seed: int = 0) -> list[Episode]:
        return self.rollout_from(policy, create_logged_states())

    def compute_metrics(self, episodes: list[Episode]) -> dict[str, float | None]:
        return super().compute_metrics(episodes) | {
            "success": float(np.mean([episode.terminated for episode in episodes])),
            "in_support": float(np.mean([is_success_in_support(episode) for episode in episodes])),
        }


def draw_maze(
    axes: "Axes", policy: ArrayFunction | None = None, field: ArrayFunction | None = None, **style: Any
) -> "AxesImage | None":
    """Draw the maze, `policy` as arrows, and `field`, a function of the state, as an image that takes `style`."""
    left, right, bottom, top = PLOT_EXTENT
    image = None
    if field is not None:
        x, y = np.meshgrid(np.linspace(left, right, 120), np.linspace(bottom, top, 90))
        states = np.stack([x.ravel(), y.ravel()], axis=-1, dtype=np.float32)
        options: dict[str, Any] = {"vmin": 0, "vmax": 1, "cmap": "Blues", **style}
        image = axes.imshow(np.reshape(field(states), x.shape), extent=PLOT_EXTENT, origin="lower", **options)
    data_colour = "#cfe3f5" if field is None else "none"
    axes.fill([0, 1, 1, 3, 3, 0], [0, 0, 1, 1, 2, 2], facecolor=data_colour, edgecolor="0.25", linewidth=0.8)
    axes.fill([2, 3, 3, 2], [0, 0, 1, 1], facecolor="#cdebc5", edgecolor="0.25", linewidth=0.8)
    axes.text(2.5, 0.25, "goal", ha="center", va="center")
    if policy is not None:
        states = create_logged_states()
        actions = policy(states)
        axes.quiver(*states.T, *actions.T, angles="xy", scale_units="xy", scale=3.6, width=0.005, color="#e8590c")
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", xticks=range(4), yticks=range(3))
    return image
