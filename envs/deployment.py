"""Runs an exported policy on a plant. This file needs only NumPy and onnxruntime, so it can be copied there alone."""

import os
from collections.abc import Callable

import numpy as np
import onnxruntime
from numpy.typing import ArrayLike

DWELL_STEP_COUNT = 20  # Steps inside the data before the policy resumes: fewer use it more, and switch more often.


class OnnxController:
    """Call it once a step. `observations` and `actions` are the rows before its first step, oldest first."""

    def __init__(
        self, path: str | os.PathLike, observations: ArrayLike | None = None, actions: ArrayLike | None = None
    ) -> None:
        self.session = onnxruntime.InferenceSession(os.fspath(path), providers=["CPUExecutionProvider"])
        inputs = {value.name: value for value in self.session.get_inputs()}
        self.output_names = [value.name for value in self.session.get_outputs()]
        self.action_size = self.session.get_outputs()[0].shape[1]
        self.dtype = np.float64 if inputs["observations"].type == "tensor(double)" else np.float32
        self.is_outside = False  # Of the last observation.
        self.history = None
        if "history" in inputs:
            _, lag_count, row_size = inputs["history"].shape
            rows = np.full((lag_count, row_size), np.nan)
            if observations is not None and actions is not None:
                rows = np.vstack([rows, np.column_stack([observations, actions])])
            self.history = np.array([rows[-lag_count:]], self.dtype)

    def __call__(self, obs: ArrayLike, applied_action: ArrayLike | None = None) -> np.ndarray:
        """The action for `obs`. `applied_action` is the previous step's, if it was not the one returned then."""
        inputs = {"observations": np.array([obs], self.dtype)}
        if self.history is not None:
            applied_action = np.nan if applied_action is None else applied_action
            inputs["applied_actions"] = np.full((1, self.action_size), applied_action, np.float32)
            inputs["history"] = self.history
        outputs = dict(zip(self.output_names, self.session.run(None, inputs), strict=True))
        self.history = outputs.get("next_history")
        self.is_outside = "outside" in outputs and bool(outputs["outside"][0])
        return outputs["actions"][0]


class FallbackController:
    """Uses the policy inside the logged data and `old_controller` outside it, with bumpless transfer both ways.

    `action` is the one in force now. No later action differs from the one before by more than `max_action_change`.
    If `old_controller` has `reset(observations, actions)`, each transfer to it passes one row: the current observation
    and the action in force, from which it should set its integrator.
    """

    def __init__(
        self,
        policy_controller: OnnxController,
        old_controller: Callable[[np.ndarray], ArrayLike],
        action: ArrayLike,
        max_action_change: ArrayLike,
        dwell_step_count: int = DWELL_STEP_COUNT,
    ) -> None:
        if "outside" not in policy_controller.output_names:
            raise ValueError("this policy has no record of its logs, so it cannot tell when to fall back")
        self.policy_controller = policy_controller
        self.old_controller = old_controller
        self.action = np.array(action, float, ndmin=1)
        self.max_action_change = np.asarray(max_action_change, float)
        self.dwell_step_count = dwell_step_count
        self.inside_step_count = dwell_step_count
        self.is_fallback_active = False

    def __call__(self, obs: ArrayLike, applied_action: ArrayLike | None = None) -> np.ndarray:
        obs = np.asarray(obs, float)
        if applied_action is not None:
            self.action = np.where(np.isfinite(applied_action), applied_action, self.action)
        # The policy runs at every step, so that its history holds the actions that were really applied.
        target: ArrayLike = self.policy_controller(obs, self.action)
        self.inside_step_count = 0 if self.policy_controller.is_outside else self.inside_step_count + 1
        if not np.isfinite(obs).all():  # Neither controller can act, and a NaN would corrupt an integrator.
            return self.action.copy()

        was_fallback_active = self.is_fallback_active
        self.is_fallback_active = self.inside_step_count <= self.dwell_step_count
        if self.is_fallback_active:
            if not was_fallback_active and hasattr(self.old_controller, "reset"):
                self.old_controller.reset(obs[None], self.action[None])
            target = self.old_controller(obs)
        self.action = np.clip(target, self.action - self.max_action_change, self.action + self.max_action_change)
        return self.action.copy()
