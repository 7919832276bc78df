"""The user's own policy: a function of the observation, or a class whose instances keep state."""

import inspect
import pkgutil
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from envs.controllers import Controller, StatelessController
from envs.history import join_history

IMPORT_PATH = re.compile(r"([\w.]+?)(?:\.py)?(:[\w.]+)")  # MODULE:NAME, where MODULE may end in .py.
PROBE_ROW_COUNT = 32  # Logged observations on which it is checked, and from which its checksum is computed.
RESET_ROW_COUNT = 64  # Logged rows given to `reset`: more let a filter settle, and slow each query.

UserFunction = Callable[..., ArrayLike]


def is_import_path(source: str) -> bool:
    return IMPORT_PATH.fullmatch(source) is not None and not Path(source).exists()


def import_object(import_path: str) -> UserFunction:
    """Import MODULE:NAME, looking in the working directory too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(IMPORT_PATH.sub(r"\1\2", import_path))
    except Exception as error:  # Importing runs the user's module.
        raise ValueError(f"cannot import {import_path}: {error!r}") from error


class UserPolicy:
    """Passes one observation at a time, since `obs[0]` of a batch would be a row and not a feature."""

    def __init__(self, source: UserFunction | type, name: str, logged_obs: np.ndarray, action_size: int) -> None:
        self.source = source
        self.name = name
        self.action_size = action_size
        self.dtype = logged_obs.dtype
        self.is_stateful = inspect.isclass(source)
        self.lag_count = RESET_ROW_COUNT if self.is_stateful and hasattr(source, "reset") else 0
        self.probe_obs = logged_obs[np.linspace(0, len(logged_obs) - 1, PROBE_ROW_COUNT).astype(int)]
        self.needs_batch_axis = False
        try:
            self.create_function()(self.probe_obs[0].copy())
        except Exception:  # Such as from obs[:, 0]. Any other fault recurs below, where it is reported.
            self.needs_batch_axis = True
        self.check_deterministic()

    def create_function(self) -> UserFunction:
        if not self.is_stateful:
            return self.source
        try:
            return cast(UserFunction, self.source())
        except Exception as error:
            raise ValueError(f"cannot create {self.name} with no arguments: {error!r}") from error

    def check_deterministic(self) -> None:
        actions = self.compute_probe_actions()
        if self.is_stateful and not np.allclose(actions, self.compute_probe_actions()):
            raise ValueError(f"{self.name} has noise, or shares state between instances: two of them act differently")
        if not self.is_stateful and not np.allclose(actions, self(self.probe_obs[::-1])[::-1]):
            raise ValueError(
                f"{self.name} has memory or noise: a function's action must depend on the observation alone. "
                "Give a controller with state as MODULE:CLASS"
            )

    def compute_probe_actions(self) -> np.ndarray:
        controller = self.create_controller()
        return np.array([controller(obs) for obs in self.probe_obs])

    def compute_checksum(self) -> int:
        actions = self.compute_probe_actions()
        checksum = zlib.crc32(actions.tobytes())
        if self.lag_count:
            controller = self.create_controller(self.probe_obs, actions)
            checksum = zlib.crc32(controller(self.probe_obs[0]).tobytes(), checksum)
        return checksum

    def compute_actions(self, functions: list[UserFunction], obs: np.ndarray) -> np.ndarray:
        """Call each function on its own row of `obs`, which has the shape (..., obs_size)."""
        obs = np.array(obs, self.dtype)  # A copy, which the user's code may change.
        obs_size = obs.shape[-1]
        rows = obs.reshape((-1, 1, obs_size) if self.needs_batch_axis else (-1, obs_size))
        try:
            actions = np.array([np.array(function(row), float) for function, row in zip(functions, rows, strict=True)])
        except Exception as error:
            raise ValueError(f"{self.name} failed on an observation of {obs_size} numbers: {error!r}") from error
        actions = actions.reshape(len(rows), -1)
        is_finite = np.isfinite(actions).all(axis=1)
        if actions.shape[1] != self.action_size or not is_finite.all():
            raise ValueError(
                f"{self.name} must return {self.action_size} finite numbers for an observation, "
                f"not {actions[is_finite.argmin()]}"
            )
        return actions.reshape(*obs.shape[:-1], self.action_size)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        if self.is_stateful:
            raise ValueError(f"{self.name} has state: call `create_controller()`, and then its result at each step")
        return self.compute_actions([self.source] * int(np.prod(np.shape(obs)[:-1])), obs)

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller:
        """A function to call once a step. The arguments are the rows before its first step, oldest first."""
        if not self.is_stateful:
            return StatelessController(self)
        return InstanceController(self, join_history(observations, actions))


class InstanceController:
    """Holds one instance of the user's class for each member of a batch."""

    def __init__(self, policy: UserPolicy, history: np.ndarray | None) -> None:
        self.policy = policy
        self.history = history
        self.instances: list[UserFunction] = []

    def __call__(self, obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
        if not self.instances:  # The first observation gives the batch's shape.
            batch_shape = np.shape(obs)[:-1]
            self.instances = [self.create_instance(batch_shape, index) for index in np.ndindex(batch_shape)]
        return self.policy.compute_actions(self.instances, obs)

    def create_instance(self, batch_shape: tuple[int, ...], index: tuple[int, ...]) -> UserFunction:
        instance = self.policy.create_function()
        if self.history is None or not hasattr(instance, "reset"):
            return instance
        history = np.broadcast_to(self.history, batch_shape + self.history.shape[-2:])[index]
        known_rows = history[np.isfinite(history).all(axis=1)]
        if len(known_rows):
            observations, actions = np.split(known_rows, [-self.policy.action_size], axis=1)
            try:
                instance.reset(observations, actions)
            except Exception as error:
                raise ValueError(f"{self.policy.name}.reset(observations, actions) failed: {error!r}") from error
        return instance
