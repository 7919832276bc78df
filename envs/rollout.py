"""Runs a policy in a Gymnasium env and scores it."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np

from envs.controllers import ArrayFunction, Controller, StatelessController
from envs.history import join_history
from envs.optional_imports import import_env_modules

EnvWrapper = Callable[[gym.Env], gym.Env]
Observation = np.ndarray | Mapping[str, Any]
ResetResult = tuple[Observation, dict[str, Any]]

LOCKSTEP_EPISODE_COUNT = 20  # Episodes that share each policy call: more are faster, and hold more envs in memory.
# Instances of these packages' envs are independent. Any other env may keep one engine for the whole process.
LOCKSTEP_PACKAGES = ("gymnasium", "gymnasium_robotics")
DEFAULT_TIME_LIMIT = 1000  # For an env that registers none; MuJoCo's.
TAIL_FRACTION = 0.1  # Of a truncated episode, whose mean reward is extrapolated: longer is less noisy and more stale.
D4RL_RETURNS = {  # Of a random policy and of an expert.
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}


@runtime_checkable
class ControllerFactory(Protocol):
    """A policy that may have state, such as a Policy or a UserPolicy."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def lag_count(self) -> int: ...

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller: ...


AnyPolicy = ControllerFactory | ArrayFunction  # A plain function maps a batch of observations to a batch of actions.


class Episode(NamedTuple):
    obs: np.ndarray  # One row more than the actions.
    action: np.ndarray
    reward: np.ndarray
    terminated: bool
    history: np.ndarray | None = None  # The rows before the episode, where the env's `reset` gave them.

    def compute_discounted_return(self, gamma: float) -> float:
        """A time limit does not end the task, so the mean of the last rewards is taken to continue."""
        step_count = len(self.reward)
        discounted_return = self.reward @ gamma ** np.arange(step_count)
        if not self.terminated:
            tail_reward = self.reward[-math.ceil(TAIL_FRACTION * step_count) :].mean()
            discounted_return += gamma**step_count * tail_reward / (1 - gamma)
        return float(discounted_return)


@dataclass
class EpisodeBuffer:
    """An episode in progress."""

    obs: list[np.ndarray]
    history: np.ndarray | None
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False

    @property
    def is_finished(self) -> bool:
        return self.terminated or self.truncated

    def to_episode(self) -> Episode:
        return Episode(
            np.array(self.obs), np.array(self.actions), np.array(self.rewards), bool(self.terminated), self.history
        )


def check_spaces(observation_space: gym.Space, action_space: gym.Space) -> None:
    if not isinstance(action_space, gym.spaces.Box):
        raise ValueError(f"the actions are {action_space}; only continuous (Box) actions are supported")
    if isinstance(observation_space, gym.spaces.Dict):
        for subspace in observation_space.values():
            check_spaces(subspace, action_space)
    elif not isinstance(observation_space, gym.spaces.Box) or len(observation_space.shape) > 1:
        description = f"{type(observation_space).__name__} of shape {observation_space.shape}"
        raise ValueError(
            f"the observations are {description}; only vectors and Dicts of them are supported, not images"
        )


class Simulator:
    """An env by name, with the scale on which its returns are scored."""

    def __init__(
        self,
        env_id: str,
        kwargs: dict[str, Any] | None = None,
        time_limit: int | None = None,
        wrappers: Sequence[EnvWrapper] = (),
    ) -> None:
        self.env_id = env_id
        self.kwargs = kwargs or {}
        self.time_limit = time_limit
        self.wrappers = wrappers
        try:
            import_env_modules(env_id)
            env = self.create_env()
        except Exception as error:  # An env's constructor may raise anything.
            raise ValueError(f"cannot make the env {env_id}: {str(error) or repr(error)}") from error
        check_spaces(env.observation_space, env.action_space)
        assert env.spec is not None and isinstance(env.action_space, gym.spaces.Box)
        self.envs = [env]
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.time_limit = env.spec.max_episode_steps
        self.reference_returns = D4RL_RETURNS.get(env.spec.name)
        self.check_interface()

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a flattened observation and of an action."""
        return gym.spaces.flatdim(self.observation_space), gym.spaces.flatdim(self.action_space)

    def create_env(self, **kwargs: str) -> gym.Env:
        with warnings.catch_warnings(action="ignore"):  # Older env versions are chosen on purpose.
            env = gym.make(self.env_id, self.time_limit, disable_env_checker=True, **self.kwargs | kwargs)
            for wrapper in self.wrappers:
                env = wrapper(env)
        return env

    def check_interface(self) -> None:
        """Take one step, so that a faulty env is reported before training and not at the first evaluation."""
        env = self.envs[0]
        action = np.zeros(self.action_space.shape, np.float32).clip(self.action_space.low, self.action_space.high)
        try:
            buffer = self.start_episode(env.reset(seed=0))
            self.step_episode(env, buffer, action)
            for obs in buffer.obs:
                if obs.shape != self.sizes[:1]:
                    raise ValueError(f"an observation has the shape {obs.shape}, not {self.sizes[:1]}")
        except Exception as error:  # The env's own code may raise anything.
            raise ValueError(
                f"the env {self.env_id} failed on its first step: {error!r}. In Gymnasium's interface, "
                "`reset(seed, options)` returns (observation, info), and `step` returns five values: "
                "(observation, reward, terminated, truncated, info)"
            ) from error

    def flatten_obs(self, obs: Observation) -> np.ndarray:
        """Always a copy, as an env may reuse its array."""
        if isinstance(obs, Mapping):
            return np.array(gym.spaces.flatten(self.observation_space, obs))
        return np.array(obs, ndmin=1)

    def start_episode(self, reset_result: ResetResult) -> EpisodeBuffer:
        obs, info = reset_result
        earlier_rows = info.get("history")
        history = None
        if isinstance(earlier_rows, Mapping):
            history = join_history(earlier_rows.get("observations"), earlier_rows.get("actions"))
        return EpisodeBuffer([self.flatten_obs(obs)], history)

    def step_episode(self, env: gym.Env, buffer: EpisodeBuffer, action: np.ndarray) -> None:
        env_action = np.array(action).reshape(self.action_space.shape)  # A copy, which the env may change.
        next_obs, reward, buffer.terminated, buffer.truncated, _ = env.step(env_action)
        buffer.obs.append(self.flatten_obs(next_obs))
        buffer.actions.append(np.array(action).ravel())
        buffer.rewards.append(np.asarray(reward, float).item())

    def create_controller(self, policy: AnyPolicy, buffers: list[EpisodeBuffer]) -> Controller:
        if not isinstance(policy, ControllerFactory):
            return StatelessController(policy)
        histories = [buffer.history for buffer in buffers if buffer.history is not None]
        if not histories:
            return policy.create_controller()
        observations, actions = np.split(np.stack(histories), self.sizes[:1], axis=-1)
        return policy.create_controller(observations, actions)

    def run_episodes(self, policy: AnyPolicy, envs: list[gym.Env], reset_results: list[ResetResult]) -> list[Episode]:
        """Run envs that have just been reset to the ends of their episodes, in lockstep."""
        buffers = [self.start_episode(result) for result in reset_results]
        controller = self.create_controller(policy, buffers)
        obs_dtype = getattr(policy, "dtype", np.float32)
        for _ in range(self.time_limit or DEFAULT_TIME_LIMIT):
            # A finished episode repeats its last observation, so that the controller's batch keeps its shape.
            actions = controller(np.array([buffer.obs[-1] for buffer in buffers], obs_dtype))
            for env, buffer, action in zip(envs, buffers, np.asarray(actions), strict=True):
                if not buffer.is_finished:
                    self.step_episode(env, buffer, action)
            if all(buffer.is_finished for buffer in buffers):
                break
        return [buffer.to_episode() for buffer in buffers]

    def get_envs(self, env_count: int) -> list[gym.Env]:
        while len(self.envs) < env_count:
            self.envs.append(self.create_env())
        return self.envs[:env_count]

    def rollout(self, policy: AnyPolicy, episode_count: int, seed: int = 0) -> list[Episode]:
        """Episode i starts from `reset(seed=seed + i)`, so every policy meets the same starts."""
        package = type(self.envs[0].unwrapped).__module__.partition(".")[0]
        batch_size = LOCKSTEP_EPISODE_COUNT if package in LOCKSTEP_PACKAGES else 1
        episodes: list[Episode] = []
        while len(episodes) < episode_count:
            envs = self.get_envs(min(batch_size, episode_count - len(episodes)))
            first_seed = seed + len(episodes)
            reset_results = [env.reset(seed=first_seed + index) for index, env in enumerate(envs)]
            episodes += self.run_episodes(policy, envs, reset_results)
        return episodes

    def compute_score(self, mean_return: float) -> float | None:
        """0 for a random policy and 100 for an expert, where their returns are known."""
        if self.reference_returns is None:
            return None
        random_return, expert_return = self.reference_returns
        return 100 * (mean_return - random_return) / (expert_return - random_return)

    def compute_metrics(self, episodes: list[Episode]) -> dict[str, float | None]:
        mean_return = float(np.mean([episode.reward.sum() for episode in episodes]))
        return {"return": mean_return, "score": self.compute_score(mean_return)}
