"""Draws the paper's Figures 1 and 2 from maze runs under --paper, with the default settings' runs below them."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from types import ModuleType
from typing import NamedTuple

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from algorithms import gp_pvp, mb_pvp, pvp_sac, pvp_td3, sac, td3
from envs import datasets, runs, toy_maze
from envs.datasets import Dataset
from envs.policy import Policy
from experiments.checkpoints import load_state

QFunction = Callable[[np.ndarray, np.ndarray], ArrayLike]  # Of observations and actions in the networks' units.
Panel = Callable[[Axes], str]  # Draws on the axes, and returns the title.

# The maze has 100 rows, and each sampled row brings 10 pseudo-actions. The paper's batch of 256 costs far more.
TD3_FLAGS = ("--batch-size", "32")
# SAC's temperature starts at 1 and falls at the actor's learning rate. At the paper's 3e-5 the entropy outweighs the
# maze's values, which are at most 1, for about 100,000 steps. The smaller network saves time.
SAC_FLAGS = (*TD3_FLAGS, "--actor-lr", "1e-3", "--hidden", "128", "--steps", "15000")

COLUMN_COUNT = 4
FIGURE_WIDTH = 13.0  # In inches, like the next two.
MAZE_ROW_HEIGHT = 2.5
ACTION_ROW_HEIGHT = 2.7
ACTION_TICK_COUNT = 101  # Along each axis of Figure 2. The logged action lies on this grid.
PROBE_ACTION = toy_maze.LOGGED_ACTIONS[2, 1]  # The logged action at toy_maze.PROBE_STATE.
ARROW_COLOUR = "#e8590c"


class Method(NamedTuple):
    name: str
    script: ModuleType
    paper: bool
    flags: tuple[str, ...] = ()  # Any others.


METHODS = [  # In the order of the panels. Any training script can be added.
    Method("GP-PVP", gp_pvp, paper=True),
    Method("PVP-TD3", pvp_td3, paper=True, flags=TD3_FLAGS),
    Method("PVP-SAC", pvp_sac, paper=True, flags=SAC_FLAGS),
    Method("TD3", td3, paper=True, flags=TD3_FLAGS),
    Method("SAC", sac, paper=True, flags=SAC_FLAGS),
    Method("GP-PVP", gp_pvp, paper=False),
    Method("PVP-TD3", pvp_td3, paper=False),
    Method("PVP-SAC", pvp_sac, paper=False),
    Method("MB-PVP", mb_pvp, paper=False),
]


@dataclass(frozen=True)
class Agent:
    """A method's policy and critic after training."""

    method: Method
    dataset: Dataset
    policy: Policy
    compute_q: QFunction
    compute_q_std: QFunction | None  # Where the method has a posterior variance.

    def compute_value(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.compute_q(self.dataset.scaling.scale_obs(obs), self.policy(obs)))

    def compute_value_std(self, obs: np.ndarray) -> np.ndarray:
        assert self.compute_q_std
        return np.asarray(self.compute_q_std(self.dataset.scaling.scale_obs(obs), self.policy(obs)))

    def compute_in_support(self) -> float | None:
        simulator = toy_maze.MazeSimulator()
        return simulator.compute_metrics(simulator.rollout(self.policy, self.dataset.row_count))["in_support"]


def train_agent(method: Method, run_root: Path, seed: int = 0) -> Agent:
    """Trains the method on the maze, unless its run directory under `run_root` holds a finished run."""
    script = method.script
    directory = run_root / f"{script.ALGORITHM}-{'paper' if method.paper else 'default'}-seed-{seed}"
    resume_flags = ["--out", str(directory), "--resume"]
    if not (directory / "summary.json").exists():
        flags = [*resume_flags, "--seed", str(seed), *method.flags]
        if method.paper:
            flags.append("--paper")
        runs.check_convergence(script.train(script.parse_args(flags)))

    args = script.parse_args(resume_flags)
    dataset = datasets.load(toy_maze.NAME, paper=method.paper)
    state = load_state(script, args, dataset)
    policy = Policy.load(directory / "policy-0.safetensors")
    if script is not gp_pvp:
        return Agent(method, dataset, policy, partial(script.compute_q, args, state), None)
    arguments = (args, gp_pvp.build_replay_buffer(args, dataset), state)
    return Agent(
        method, dataset, policy, partial(gp_pvp.compute_q, *arguments), partial(gp_pvp.compute_q_std, *arguments)
    )


def compute_probe_q(agent: Agent) -> tuple[np.ndarray, np.ndarray]:
    """A square grid of actions, with x along its second axis, and Q for each at the probe state."""
    ticks = np.linspace(-1, 1, ACTION_TICK_COUNT, dtype=np.float32)
    actions = np.stack(np.meshgrid(ticks, ticks), axis=-1)
    obs = np.tile(agent.dataset.scaling.scale_obs(toy_maze.PROBE_STATE), (ACTION_TICK_COUNT**2, 1))
    q = np.asarray(agent.compute_q(obs, actions.reshape(-1, 2)))
    return actions, q.reshape(actions.shape[:2])


def draw_data(axes: Axes) -> str:
    toy_maze.draw_maze(axes, lambda obs: toy_maze.create_transitions().action)
    return "data"


def draw_policy(agent: Agent, axes: Axes) -> str:
    toy_maze.draw_maze(axes, agent.policy)
    return f"{agent.method.name} policy: {agent.compute_in_support():.0%} in support"


def draw_value(agent: Agent, axes: Axes) -> str:
    image = toy_maze.draw_maze(axes, field=agent.compute_value)
    assert image
    axes.figure.colorbar(image, extend="both")
    return f"{agent.method.name} value"


def draw_value_std(agent: Agent, axes: Axes) -> str:
    image = toy_maze.draw_maze(axes, field=agent.compute_value_std, cmap="Purples", vmax=None)
    assert image
    axes.figure.colorbar(image)
    return f"{agent.method.name} posterior std"


def draw_policy_and_value(agent: Agent, axes: Axes) -> str:
    image = toy_maze.draw_maze(axes, agent.policy, agent.compute_value)
    assert image
    axes.figure.colorbar(image, extend="both")
    return f"{agent.method.name}: {agent.compute_in_support():.0%} in support"


def draw_probe_q(agent: Agent, axes: Axes) -> str:
    actions, q = compute_probe_q(agent)
    axes.figure.colorbar(axes.imshow(q, extent=(-1, 1, -1, 1), origin="lower", cmap="Blues"), label="Q")
    action = agent.policy(toy_maze.PROBE_STATE)
    axes.quiver(0, 0, *action, angles="xy", scale_units="xy", scale=1, color=ARROW_COLOUR, width=0.015)
    axes.plot(*PROBE_ACTION, "o", color="black", markerfacecolor="white", label="logged action")
    peak = actions.reshape(-1, 2)[q.argmax()]
    axes.plot(*peak, "x", color="#fab005", markeredgewidth=2, clip_on=False, label="highest Q")
    axes.set(xlabel="action x", ylabel="action y", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    return agent.method.name


def arrange_panels(paper_panels: list[Panel], default_panels: list[Panel], row_height: float) -> Figure:
    """Two headed groups of panels, lettered in one sequence."""
    groups = {"The paper's algorithms (--paper)": paper_panels, "The defaults": default_panels}
    row_counts = [math.ceil(len(panels) / COLUMN_COUNT) for panels in groups.values()]
    figure = Figure(figsize=(FIGURE_WIDTH, row_height * sum(row_counts)), layout="constrained")
    layout = figure.add_gridspec(len(groups), 1, height_ratios=row_counts)
    letters = iter(ascii_lowercase)
    for group_index, (heading, panels) in enumerate(groups.items()):
        subfigure = figure.add_subfigure(layout[group_index])
        subfigure.suptitle(heading, fontweight="bold")
        cells = subfigure.add_gridspec(row_counts[group_index], COLUMN_COUNT)
        for index, draw_panel in enumerate(panels):
            axes = subfigure.add_subplot(cells[index])
            axes.set_title(f"({next(letters)}) {draw_panel(axes)}", loc="left", fontsize=11)
    return figure


def draw_figure_1(agents: list[Agent]) -> Figure:
    """Policies and values over the states. Panels (a) to (h) are the paper's."""
    paper_panels: list[Panel] = [draw_data]
    default_panels: list[Panel] = []
    for agent in agents:
        drawers = [draw_policy_and_value]
        if agent.compute_q_std and agent.method.paper:
            drawers = [draw_policy, draw_value, draw_value_std]
        panels = paper_panels if agent.method.paper else default_panels
        panels.extend(partial(draw, agent) for draw in drawers)
    return arrange_panels(paper_panels, default_panels, MAZE_ROW_HEIGHT)


def draw_figure_2(agents: list[Agent]) -> Figure:
    """Q over the actions at the probe state. Panels (a) to (d) are the paper's, which omits plain SAC."""
    agents = [agent for agent in agents if agent.method.script not in (sac, mb_pvp)]  # MB-PVP learns V, not Q.
    paper_panels: list[Panel] = [partial(draw_probe_q, agent) for agent in agents if agent.method.paper]
    default_panels: list[Panel] = [partial(draw_probe_q, agent) for agent in agents if not agent.method.paper]
    figure = arrange_panels(paper_panels, default_panels, ACTION_ROW_HEIGHT)
    figure.axes[0].legend(loc="upper left")
    return figure


def main(out: Path = Path("docs/figures"), run_root: Path | None = None, seed: int = 0) -> None:
    """Writes figure1 and figure2, as PNG and PDF.

    Args:
        out: The directory for the figures.
        run_root: Keeps the runs here, and reuses those that it already holds. By default all are trained anew.
        seed: Of every run.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        agents = [train_agent(method, run_root or Path(temporary_directory), seed) for method in METHODS]
    out.mkdir(parents=True, exist_ok=True)
    for name, figure in {"figure1": draw_figure_1(agents), "figure2": draw_figure_2(agents)}.items():
        figure.savefig(out / f"{name}.png", dpi=150)
        figure.savefig(out / f"{name}.pdf", dpi=300)


if __name__ == "__main__":
    tyro.cli(main)
