"""Replays logged steps under another controller, through the models.

Each step adds back the models' residual on the logged step. A replay therefore meets the disturbances of its episode,
and under the logged actions it reproduces the log.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from algorithms.ope.drift_filter import DriftFilter, compute_signals
from algorithms.ope.dynamics import MEMBER_COUNT, REWARD, TERMINAL_REWARD, Ensemble, Prediction, get_scaled_lags
from envs.controllers import Controller
from envs.datasets import Dataset
from envs.rollout import AnyPolicy, ControllerFactory

# A residual may be a disturbance, which any policy meets, or an event that a calmer state does not have. The members
# range from the first reading to the second, in which it shrinks with the predicted noise scale.
RESIDUAL_EXPONENTS = np.linspace(0, 1, MEMBER_COUNT, dtype=np.float32)[:, None, None]


class PlantModel(NamedTuple):
    """Everything that was fitted to the logs."""

    dataset: Dataset
    ensemble: Ensemble
    drift_filter: DriftFilter | None  # Where there is one, it predicts the observations in place of the ensemble.
    ordinary_reward: np.ndarray  # Each row's reward, without the excess that `rare_rewards` counts.
    obs_bounds: tuple[np.ndarray, np.ndarray]  # Scaled observations are clipped to these.
    reward_bounds: np.ndarray  # The lower and the upper bounds of a predicted reward and terminal reward.


class ReplayStep(NamedTuple):
    """Each array starts with the axes (members, episodes)."""

    obs: np.ndarray  # In the data's units, as are the action and the rewards.
    action: np.ndarray
    inputs: np.ndarray  # The models' standardised inputs.
    reward: np.ndarray  # If the episode continues.
    terminal_reward: np.ndarray  # If it terminates.
    termination_probability: np.ndarray


def repeat_for_members(array: np.ndarray) -> np.ndarray:
    return np.stack([array] * MEMBER_COUNT)


def push_newest(window: np.ndarray, newest: np.ndarray) -> np.ndarray:
    """Shift a window of shape (..., lags, columns), whose newest row comes first, by one step."""
    return np.concatenate([newest[..., None, :], window], axis=-2)[..., :-1, :]


class DriftResponse:
    """The drift filter's response to a replay's departure from the logged signals."""

    def __init__(self, drift_filter: DriftFilter, first_logged_signals: np.ndarray) -> None:
        self.drift_filter = drift_filter
        self.previous_signals = first_logged_signals
        self.previous_logged_signals = first_logged_signals
        *batch_shape, signal_count = first_logged_signals.shape
        self.window = np.zeros((*batch_shape, drift_filter.order, signal_count), np.float32)

    def advance(self, signals: np.ndarray, logged_signals: np.ndarray, is_episode_start: np.ndarray) -> np.ndarray:
        """By how much the observation's change exceeds the logged change. A jump between episodes is not replayed."""
        logged_difference = (logged_signals - self.previous_logged_signals) * ~is_episode_start[:, None]
        self.window = push_newest(self.window, signals - self.previous_signals - logged_difference)
        self.previous_signals = signals
        self.previous_logged_signals = logged_signals
        return self.drift_filter.predict_change(self.window)


class Replayer:
    """Replays the logged rows `rows`, of shape (steps, episodes), under any number of controllers."""

    def __init__(self, plant: PlantModel, rows: np.ndarray) -> None:
        self.plant = plant
        self.rows = rows
        self.dataset = plant.dataset
        self.regression = plant.ensemble.regression
        self.obs_size = len(self.dataset.scaling.obs_mean)
        self.column_count = self.obs_size + self.dataset.action_size
        self.logged_predictions = [plant.ensemble.predict_shared(self.regression.inputs[step]) for step in rows]

        targets = self.regression.targets[rows]
        reward_mean, reward_std = (units[REWARD] for units in self.regression.target_units)
        targets[..., REWARD] = (plant.ordinary_reward[rows] - reward_mean) / (reward_std or 1)
        means = np.array([prediction.mean.mean(axis=0) for prediction in self.logged_predictions])
        self.residuals = (targets - means) * ~self.regression.terminal[rows, None]
        self.residuals[..., TERMINAL_REWARD] = 0

    def create_controller(self, policy: AnyPolicy) -> Controller:
        """A fresh controller that takes over from the logged one, on a flat batch of members and episodes."""
        if not isinstance(policy, ControllerFactory):
            return lambda obs, applied_action=None: policy(obs)
        start_rows = np.tile(self.rows[0], MEMBER_COUNT)
        return policy.create_controller(*self.dataset.get_history(start_rows, policy.lag_count))

    def limit_action(self, action: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """Apply the plant's known limits. A previous action of NaN, at an episode's start, limits nothing."""
        max_change = self.dataset.scaling.max_action_change
        if max_change is not None:
            action = np.fmin(np.fmax(action, previous_action - max_change), previous_action + max_change)
        return np.clip(action, *self.dataset.action_limits)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Not clipped to [-1, 1], so that an action beyond the logged range counts as out of distribution."""
        scaling = self.dataset.scaling
        return (2 * (action - scaling.action_low) / (scaling.action_high - scaling.action_low) - 1).astype(np.float32)

    def unscale_obs(self, obs: np.ndarray) -> np.ndarray:
        return obs * self.dataset.scaling.obs_std + self.dataset.scaling.obs_mean

    def compute_drift_signals(self, inputs: np.ndarray, prediction: Prediction) -> np.ndarray:
        assert self.plant.drift_filter is not None
        change = prediction.mean[..., : self.obs_size]
        return compute_signals(inputs[..., : self.column_count], change, self.plant.drift_filter.square_limit)

    def compute_logged_drift_signals(self, step: int) -> np.ndarray:
        inputs = repeat_for_members(self.regression.inputs[self.rows[step]])
        return self.compute_drift_signals(inputs, self.logged_predictions[step])

    def compute_drift_change(
        self, response: DriftResponse, step: int, signals: np.ndarray, add_residuals: bool
    ) -> np.ndarray:
        rows = self.rows[step]
        if add_residuals:
            logged_change = self.regression.unscale_targets(self.regression.targets[rows])[:, : self.obs_size]
        else:
            logged_change = response.drift_filter.predict_logged_change(rows, self.dataset.step_indices)
        is_episode_start = self.dataset.step_indices[rows] == 0
        return logged_change + response.advance(signals, self.compute_logged_drift_signals(step), is_episode_start)

    def compute_targets(self, step: int, prediction: Prediction, add_residuals: bool) -> np.ndarray:
        """The observation's change in scaled units, and the two rewards."""
        noise_ratio = np.minimum(prediction.noise_scale / self.logged_predictions[step].noise_scale, 1)
        residual = self.residuals[step] * noise_ratio**RESIDUAL_EXPONENTS if add_residuals else 0
        return self.regression.unscale_targets(prediction.mean + residual)

    def run(self, controller: Controller, add_residuals: bool = True) -> Iterator[ReplayStep]:
        """Without residuals, the result is each member's open-loop prediction."""
        plant = self.plant
        start_rows = self.rows[0]
        obs = repeat_for_members(self.dataset.scaling.scale_obs(self.dataset.transitions.obs[start_rows]))
        lags = repeat_for_members(get_scaled_lags(self.dataset, start_rows, self.regression.lag_count))
        _, earlier_actions = self.dataset.get_history(np.tile(start_rows, MEMBER_COUNT), lag_count=1)
        flat_action = earlier_actions[:, 0]
        response = None
        if plant.drift_filter is not None:
            response = DriftResponse(plant.drift_filter, self.compute_logged_drift_signals(0))

        for step in range(len(self.rows)):
            raw_obs = self.unscale_obs(obs)
            flat_obs = raw_obs.reshape(-1, self.obs_size)
            flat_action = self.limit_action(controller(flat_obs, flat_action if step else None), flat_action)
            action = flat_action.reshape(*obs.shape[:-1], -1)
            columns = np.concatenate([obs, self.scale_action(action)], axis=-1)
            inputs = self.regression.compute_inputs(columns, lags)
            prediction = plant.ensemble.predict(inputs)

            targets = self.compute_targets(step, prediction, add_residuals)
            change = targets[..., : self.obs_size]
            if response is not None:
                signals = self.compute_drift_signals(inputs, prediction)
                change = self.compute_drift_change(response, step, signals, add_residuals)
            obs = (obs + change).clip(*plant.obs_bounds)
            lags = push_newest(lags, columns)

            rewards = targets[..., self.obs_size :].clip(*plant.reward_bounds)
            reward = rewards[..., REWARD]
            if self.dataset.reward_function is not None:
                flat_next_obs = self.unscale_obs(obs).reshape(flat_obs.shape)
                exact = np.reshape(self.dataset.reward_function(flat_obs, flat_action, flat_next_obs), reward.shape)
                reward = np.where(np.isfinite(exact), exact, reward)  # A replay can leave the formula's domain.
            terminal_reward = rewards[..., TERMINAL_REWARD]
            yield ReplayStep(raw_obs, action, inputs, reward, terminal_reward, prediction.termination_probability)
