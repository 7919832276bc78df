"""Rebuilds the env that a Minari dataset records, without importing any code that its metadata names."""

import json
import logging
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import parse_env_id

from envs.optional_imports import is_registered
from envs.rollout import EnvWrapper, Simulator

Metadata = dict[str, Any]

# Gymnasium's wrappers that their recorded arguments describe in full.
REBUILT_WRAPPERS = (
    "RescaleAction",
    "ClipAction",
    "ClipReward",
    "TimeLimit",
    "FlattenObservation",
    "FilterObservation",
    "RescaleObservation",
    "TimeAwareObservation",
)
# Those that change nothing that an agent sees.
PASSIVE_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "OrderEnforcing", "PassiveEnvChecker")
# Those that cannot be rebuilt but change only the reward, so a policy acts the same without them.
REWARD_WRAPPERS = ("NormalizeReward", "TransformReward")
CUSTOM_ENV_ADVICE = "to evaluate, register an env that applies it under an id of your own, and name that in --env"


class RecordedWrapper(NamedTuple):
    name: str
    is_builtin: bool  # Whether it is one of Gymnasium's.
    kwargs: dict[str, Any] | None

    def is_among(self, names: tuple[str, ...]) -> bool:
        return self.is_builtin and self.name in names


class RecordedEnv(NamedTuple):
    env_id: str
    entry_point: str
    kwargs: dict[str, Any]
    time_limit: int | None
    wrappers: list[RecordedWrapper]


def parse_recorded_env(metadata: Metadata) -> RecordedEnv | None:
    """The env to evaluate in. Unless it has wrappers of its own, those of the recording apply."""
    logging_spec = json.loads(metadata.get("env_spec") or "{}")
    spec = json.loads(metadata.get("eval_env_spec") or "{}") or logging_spec
    if not spec:
        return None
    wrapper_specs = spec.get("additional_wrappers") or logging_spec.get("additional_wrappers") or []
    wrappers = [
        RecordedWrapper(each["name"], each["entry_point"].startswith("gymnasium.wrappers."), each["kwargs"])
        for each in wrapper_specs
    ]
    kwargs = {name: value for name, value in dict(spec.get("kwargs") or {}).items() if name != "render_mode"}
    return RecordedEnv(spec["id"], spec["entry_point"], kwargs, spec.get("max_episode_steps"), wrappers)


def rebuild_wrappers(wrappers: list[RecordedWrapper]) -> list[EnvWrapper]:
    for wrapper in wrappers:
        if not wrapper.is_among(REBUILT_WRAPPERS + PASSIVE_WRAPPERS + REWARD_WRAPPERS):
            raise ValueError(
                f"it was recorded under the wrapper {wrapper.name}, which cannot be rebuilt; {CUSTOM_ENV_ADVICE}"
            )
    rebuilt = [wrapper for wrapper in wrappers if wrapper.is_among(REBUILT_WRAPPERS)]
    return [partial(getattr(gym.wrappers, wrapper.name), **wrapper.kwargs or {}) for wrapper in rebuilt]


def rebuild_env(recorded: RecordedEnv) -> Simulator | None:
    """The recorded env, if an installed package has registered it. Entry points are compared, never imported."""
    try:
        if not is_registered(recorded.env_id) or gym.spec(recorded.env_id).entry_point != recorded.entry_point:
            raise ValueError(
                f"no installed package registers {recorded.env_id} as it describes; pass --env to evaluate"
            )
        wrappers = rebuild_wrappers(recorded.wrappers)
        try:
            return Simulator(recorded.env_id, recorded.kwargs, recorded.time_limit, wrappers)
        except ValueError as error:
            raise ValueError(f"{error}; pass --env to evaluate") from error
    except ValueError as error:
        logging.warning(f"Going on without the dataset's env: {error}.")
        return None


def is_same_task(first_id: str, second_id: str) -> bool:
    """Whether two env ids differ at most in their module and version."""
    first_task, second_task = (parse_env_id(env_id.split(":")[-1])[:2] for env_id in (first_id, second_id))
    return first_task == second_task


def apply_recording(recorded: RecordedEnv, given: Simulator) -> tuple[Simulator, bool]:
    """The given env with the recorded arguments, time limit and Gymnasium wrappers, and whether it took them all."""
    builtin_wrappers = [wrapper for wrapper in recorded.wrappers if wrapper.is_builtin]
    wrappers = rebuild_wrappers(builtin_wrappers)
    try:
        simulator = Simulator(given.env_id, recorded.kwargs, recorded.time_limit, wrappers)
    except ValueError as error:
        logging.warning(f"Evaluating without the recorded arguments {recorded.kwargs}, and with no score: {error}")
        return Simulator(given.env_id, None, recorded.time_limit, wrappers), False
    return simulator, builtin_wrappers == recorded.wrappers


def choose_env(metadata: Metadata, given: Simulator | None) -> Simulator | None:
    """The given env, or else the recorded one. The dataset's reference returns hold only for the env as recorded."""
    recorded = parse_recorded_env(metadata)
    simulator = given
    is_as_recorded = True
    if recorded and given is None:
        simulator = rebuild_env(recorded)
    elif recorded and given:
        if not is_same_task(recorded.env_id, given.env_id):
            return given
        simulator, is_as_recorded = apply_recording(recorded, given)
    if simulator is None:
        return None
    for wrapper in recorded.wrappers if recorded else []:
        if wrapper.is_among(REWARD_WRAPPERS):
            logging.warning(f"The logged rewards passed through {wrapper.name}. Evaluation reports the env's own.")
            is_as_recorded = False
    random_return = metadata.get("ref_min_score")
    expert_return = metadata.get("ref_max_score")
    if not is_as_recorded:
        simulator.reference_returns = None
    elif random_return is not None and expert_return is not None and random_return != expert_return:
        simulator.reference_returns = (float(random_return), float(expert_return))
    return simulator


def select_stored_keys(env_space: gym.Space, stored_space: gym.Space) -> gym.Space:
    """The part of an env's observation space that a dataset keeps, in the env's order."""
    if not isinstance(stored_space, gym.spaces.Dict):
        return env_space
    stored = stored_space.spaces
    if not isinstance(env_space, gym.spaces.Dict) or stored.keys() - env_space.keys():
        raise ValueError(f"the data's observations have the keys {list(stored)}, and the env's do not; check --env")
    kept = [(key, select_stored_keys(space, stored[key])) for key, space in env_space.items() if key in stored]
    return gym.spaces.Dict(kept)


def check_action_units(stored_space: gym.spaces.Box, simulator: Simulator) -> None:
    """Minari drops the spec of an env whose wrappers take arrays, which leaves only the bounds to show a rescaling."""
    env_bounds = np.stack([simulator.action_space.low.ravel(), simulator.action_space.high.ravel()])
    stored_bounds = np.stack([stored_space.low.ravel(), stored_space.high.ravel()])
    is_comparable = env_bounds.shape == stored_bounds.shape and np.isfinite([env_bounds, stored_bounds]).all()
    if is_comparable and not np.allclose(env_bounds, stored_bounds):
        raise ValueError(
            f"the data's actions are in {stored_space}, but {simulator.env_id} takes {simulator.action_space}; "
            "register the env with the wrapper that rescaled them, and name that in --env"
        )
