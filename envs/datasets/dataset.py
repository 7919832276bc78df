"""`Dataset`: validated transitions, with their scaling and an env to evaluate in."""

import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from envs import toy_maze
from envs.datasets.history import fit_history_encoder
from envs.datasets.lag_detection import detect_lag_count
from envs.datasets.scaled_data import Array, ScaledData, create_scaled_data, split_rows
from envs.datasets.scaling import Bounds, fit_action_range, fit_obs_scaling
from envs.datasets.transitions import Transitions, compute_step_indices
from envs.history import resize_history
from envs.policy import Policy
from envs.rollout import AnyPolicy, ControllerFactory, Episode, Simulator
from envs.scaling import Scaling
from envs.support import Support, fit_support
from envs.user_policy import UserFunction, UserPolicy, import_object, is_import_path

RewardFunction = Callable[[Array, Array, Array], Array]  # Of raw, batched obs, action and next_obs.

IN_MEMORY = "<memory>"
POLICY_BATCH_SIZE = 4096  # Rows in one call of a policy, which bounds the memory of its hidden layers.


@dataclass(frozen=True)
class Dataset:
    transitions: Transitions  # In the data's own units, and without lags.
    episode_ends: np.ndarray  # Whether each transition ends its episode, for any reason.
    scaling: Scaling
    action_limits: Bounds  # From the user or the env, and infinite where neither gives any.
    simulator: Simulator | None = None
    name: str = IN_MEMORY
    notes: tuple[str, ...] = ()  # What the loader left out or inferred.
    action_bounds: Bounds | None = None  # From the user. They take precedence over an env's.
    reward_function: RewardFunction | None = None  # Where a formula of observations and actions gives the reward.

    @property
    def is_maze(self) -> bool:
        return isinstance(self.simulator, toy_maze.MazeSimulator)

    @property
    def row_count(self) -> int:
        return len(self.episode_ends)

    @property
    def obs_size(self) -> int:
        """The width that networks see, which includes the encoded history."""
        return self.scaling.network_obs_size

    @property
    def action_size(self) -> int:
        return self.transitions.action.shape[1]

    @property
    def lag_count(self) -> int:
        return self.scaling.lag_count

    @cached_property
    def start_rows(self) -> np.ndarray:
        """The index of each episode's first row."""
        return np.flatnonzero(np.append(True, self.episode_ends[:-1]))

    @cached_property
    def step_indices(self) -> np.ndarray:
        """Each row's index within its episode."""
        return compute_step_indices(self.episode_ends)

    @cached_property
    def support(self) -> Support:
        return fit_support(self.transitions.obs, self.start_rows, self.scaling.scale_obs)

    @cached_property
    def scaled(self) -> ScaledData:
        return create_scaled_data(self.transitions, self.step_indices, self.scaling)

    def compute_fingerprint(self) -> str:
        """Identifies the transitions and the actions' limits. Stored runs hold it, so its value must never change."""
        obs, action, reward, next_obs, terminal = self.transitions
        checksum = 0
        for array in (obs, action, reward, next_obs):
            for block in split_rows(self.row_count, array[0].size):
                checksum = zlib.crc32(np.ascontiguousarray(array[block], np.float32).data, checksum)
        checksum = zlib.crc32(terminal.tobytes() + self.episode_ends.tobytes(), checksum)
        checksum = zlib.crc32(self.scaling.action_low.tobytes() + self.scaling.action_high.tobytes(), checksum)
        if self.scaling.max_action_change is not None:
            checksum = zlib.crc32(self.scaling.max_action_change.tobytes(), checksum)
        return f"{self.row_count}-{checksum:08x}"

    def with_scaling(self, scaling: Scaling) -> "Dataset":
        """The same data in another scaling, such as a stored run's. The column names stay the data's."""
        if scaling.compute_checksum() == self.scaling.compute_checksum():
            return self
        scaling = scaling._replace(obs_names=self.scaling.obs_names, action_names=self.scaling.action_names)
        return replace(self, scaling=scaling)

    def load_policy(self, source: str | os.PathLike | UserFunction, name: str | None = None) -> Policy | UserPolicy:
        """Open a policy file, MODULE:FUNCTION, MODULE:CLASS, a callable or a Policy, and check it against the data."""
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            name = name or path
            source = import_object(path) if is_import_path(path) else Policy.load(path)
        name = name or getattr(source, "__name__", type(source).__name__)
        if isinstance(source, Policy):
            source.check_columns(self.scaling, name)
            return source
        if isinstance(source, UserPolicy):
            return source
        return UserPolicy(source, name, self.transitions.obs, self.action_size)

    def get_history(self, rows: np.ndarray, lag_count: int, at_next_obs: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The raw observations and actions before `rows`, for `create_controller`; NaN before an episode's start."""
        lags = np.arange(lag_count, 0, -1) - at_next_obs
        is_known = (lags <= self.step_indices[rows, None])[..., None]
        lag_rows = np.maximum(rows[:, None] - lags, 0)
        observations = np.where(is_known, self.transitions.obs[lag_rows], np.nan)
        actions = np.where(is_known, self.transitions.action[lag_rows], np.nan)
        return observations, actions

    def compute_scaled_actions(self, policy: AnyPolicy, rows: np.ndarray, at_next_obs: bool = False) -> np.ndarray:
        """The policy's actions at logged rows, in network units.

        Known limits clip them, as a plant would. The logged range does not, so they may lie outside [-1, 1].
        """
        obs = self.transitions.next_obs if at_next_obs else self.transitions.obs
        actions = np.empty((len(rows), self.action_size), np.float32)
        low, high = self.scaling.action_low, self.scaling.action_high
        for start in range(0, len(rows), POLICY_BATCH_SIZE):
            batch = slice(start, start + POLICY_BATCH_SIZE)
            if isinstance(policy, ControllerFactory):
                history = self.get_history(rows[batch], policy.lag_count, at_next_obs)
                action = policy.create_controller(*history)(obs[rows[batch]])
            else:
                action = policy(obs[rows[batch]])
            actions[batch] = 2 * (np.clip(action, *self.action_limits) - low) / (high - low) - 1
        return actions

    def compute_start_obs(self, episodes: list[Episode]) -> np.ndarray:
        """The network's observation at the first step of each rollout."""
        no_history = np.empty((0, self.transitions.obs.shape[1] + self.action_size))
        histories = [no_history if episode.history is None else episode.history for episode in episodes]
        history = np.stack([resize_history(history, self.lag_count) for history in histories])
        return self.scaling.compute_network_obs(np.array([episode.obs[0] for episode in episodes]), history)

    def evaluate_policy(
        self, policy: AnyPolicy, compute_q: Callable[[Array, Array], ArrayLike], episode_count: int, gamma: float
    ) -> dict[str, float | None]:
        """The rollouts' metrics, and the error of `compute_q` at their first steps, which it gets in network units."""
        if self.simulator is None:
            return {"return": None, "score": None}
        episodes = self.simulator.rollout(policy, episode_count)
        first_actions = self.scaling.scale_action(np.array([episode.action[0] for episode in episodes]))
        values = np.asarray(compute_q(self.compute_start_obs(episodes), first_actions), float)
        discounted_returns = np.array([episode.compute_discounted_return(gamma) for episode in episodes])
        return self.simulator.compute_metrics(episodes) | {
            "value": float(values.mean()),
            "true_value": float(discounted_returns.mean()),
            "value_error": float(np.abs(values - discounted_returns).mean()),
        }


def check_simulator_sizes(transitions: Transitions, simulator: Simulator) -> None:
    obs_size = transitions.obs.shape[1]
    action_size = transitions.action.shape[1]
    if (obs_size, action_size) != simulator.sizes:
        raise ValueError(
            f"the data has {obs_size} observations and {action_size} actions in each row, "
            f"but {simulator.env_id} has {simulator.sizes[0]} and {simulator.sizes[1]}; check --env"
        )


def get_action_limits(action_size: int, action_bounds: Bounds | None, action_space: gym.spaces.Box | None) -> Bounds:
    if action_bounds is not None:
        return action_bounds
    if action_space is not None:
        return action_space.low.ravel(), action_space.high.ravel()
    return np.full(action_size, -np.inf, np.float32), np.full(action_size, np.inf, np.float32)


def broadcast_max_action_change(max_action_change: ArrayLike, action_size: int) -> np.ndarray:
    values = np.asarray(max_action_change, np.float32).ravel()
    if len(values) not in (1, action_size) or not (values > 0).all():
        raise ValueError(f"max_action_change needs one positive number, or one for each of the {action_size} actions")
    return np.full(action_size, values)


def add_history(dataset: Dataset, lag_count: int) -> Dataset:
    """The dataset with an encoder fitted for `lag_count` lags, or for the previous action if its change is limited."""
    encoder = None
    if lag_count or dataset.scaling.max_action_change is not None:
        encoder = fit_history_encoder(dataset.transitions, dataset.step_indices, dataset.scaling, lag_count)
    return replace(dataset, scaling=dataset.scaling._replace(history_encoder=encoder))


def create_dataset(
    transitions: Transitions,
    episode_ends: np.ndarray,
    *,
    name: str = IN_MEMORY,
    notes: Sequence[str] = (),
    simulator: Simulator | None = None,
    action_space: gym.spaces.Box | None = None,
    action_bounds: Bounds | None = None,
    obs_names: Sequence[str] = (),
    action_names: Sequence[str] = (),
    history: int | None = None,
    max_action_change: ArrayLike | None = None,
    reward_function: RewardFunction | None = None,
) -> Dataset:
    """Fit the scaling. `history` is the number of lags, or None to detect it."""
    action_size = transitions.action.shape[1]
    if simulator is not None:
        check_simulator_sizes(transitions, simulator)
        action_space = simulator.action_space
    action_limits = get_action_limits(action_size, action_bounds, action_space)
    obs_mean, obs_std = fit_obs_scaling(transitions.obs)
    action_low, action_high = fit_action_range(transitions.action, action_limits)
    scaling = Scaling(obs_mean, obs_std, action_low, action_high, tuple(obs_names), tuple(action_names))
    if max_action_change is not None:
        scaling = scaling._replace(max_action_change=broadcast_max_action_change(max_action_change, action_size))
    dataset = Dataset(
        transitions, episode_ends, scaling, action_limits, simulator, name, tuple(notes), action_bounds, reward_function
    )
    if history is None:
        history = detect_lag_count(transitions, dataset.step_indices, scaling)
    return add_history(dataset, history)


def attach_simulator(dataset: Dataset, simulator: Simulator) -> Dataset:
    """The dataset with that env, and the action range that follows from it."""
    check_simulator_sizes(dataset.transitions, simulator)
    action_limits = get_action_limits(dataset.action_size, dataset.action_bounds, simulator.action_space)
    action_low, action_high = fit_action_range(dataset.transitions.action, action_limits)
    scaling = dataset.scaling._replace(action_low=action_low, action_high=action_high)
    dataset = replace(dataset, scaling=scaling, action_limits=action_limits, simulator=simulator)
    return add_history(dataset, scaling.obs_lag_count)


def apply_paper_scaling(dataset: Dataset) -> Dataset:
    """Float32 observations with the paper's normaliser, and no history among the networks' inputs."""
    transitions = dataset.transitions._replace(
        obs=np.asarray(dataset.transitions.obs, np.float32),
        next_obs=np.asarray(dataset.transitions.next_obs, np.float32),
    )
    obs_mean, obs_std = fit_obs_scaling(transitions.obs, paper=True)
    scaling = dataset.scaling._replace(obs_mean=obs_mean, obs_std=obs_std)
    dataset = add_history(replace(dataset, transitions=transitions, scaling=scaling), lag_count=0)
    encoder = dataset.scaling.history_encoder
    if encoder is None:
        return dataset
    # `max_action_change` is a safety limit, so the policy keeps the previous action. The networks do not see it.
    encoder = encoder._replace(whitening=encoder.whitening[:, :0])
    return replace(dataset, scaling=dataset.scaling._replace(history_encoder=encoder))
