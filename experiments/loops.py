"""Simulated control loops with dead time, a drifting load and a controller whose state is not logged.

Measurements are deviations from their operating point. An observation holds the measurements and then the
setpoints, and each action is a valve position in percent. Many copies of a loop are simulated at once.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from envs import datasets
from envs.controllers import Controller
from envs.datasets import Dataset
from envs.rollout import ControllerFactory

VALVE_RANGE = (0.0, 100.0)
NOMINAL_VALVE = 50.0
SETPOINT_HOLD_STEPS = 150  # The mean time between changes of a setpoint.
WARMUP_STEP_COUNT = 400  # Under the logged controller, before a log or a handover starts.
TRUTH_EPISODE_COUNT = 400  # Rollouts for a true value: its sampling error against time.
TRUTH_HORIZON_MULTIPLE = 6  # Of 1 / (1 - gamma). Later steps hold 0.25% of a return.
TRUTH_SEED = 10**6  # Far from the seeds of the logs.
HANDOVER_ROW_COUNT = 8  # From which a PI controller recovers its predecessor's integrator: noise against staleness.


class Channel(NamedTuple):
    """The response of one measurement to one valve: a dead time and two first-order lags."""

    gain: float
    dead_time: int
    time_constant: float
    second_time_constant: float = 1.0  # 1 is no lag.
    measurement: int = 0
    valve: int = 0


@dataclass(frozen=True)
class Loop:
    channels: tuple[Channel, ...]
    proportional_gain: tuple[float, ...]  # Of the logged controller, for each valve.
    integral_time: float  # Infinite for proportional control.
    dither_std: float = 1.5
    setpoint_range: float = 5.0
    load_std: float = 6.0  # In percent of a valve, to which it is added.
    load_time_constant: float = 400.0
    sensor_std: float = 0.15
    valve_cost: float = 0.0  # For each percent open.
    move_cost: float = 0.0  # For each percent moved.
    error_exponent: float = 1.0
    valve_curvature: float = 0.0  # The flow is x + this x^2, where x is the opening beyond the nominal one.
    outflow_curvature: float = 0.0  # The first lag's outflow is x + this x |x|.


class Trajectory(NamedTuple):
    """Each array starts with the axes (steps, copies)."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray


def compute_error(obs: np.ndarray) -> np.ndarray:
    measurement, setpoint = np.split(obs, 2, axis=-1)
    return setpoint - measurement


@dataclass(frozen=True)
class PIPolicy:
    """The loop's controller, retuned. A `gain_factor` of 0 freezes the valves where the handover finds them."""

    loop: Loop
    gain_factor: float = 1.0
    time_factor: float = 1.0
    setpoint_offset: float = 0.0
    dither_seed: int | None = None  # None is no dither.
    dtype = np.dtype(float)
    lag_count = HANDOVER_ROW_COUNT

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller:
        logged_gain = np.array(self.loop.proportional_gain)
        integral = np.full(len(logged_gain), NOMINAL_VALVE)
        if observations is not None and actions is not None:
            logged_integrals = np.nan_to_num(actions - logged_gain * compute_error(observations), nan=NOMINAL_VALVE)
            integral = logged_integrals[..., -HANDOVER_ROW_COUNT:, :].mean(axis=-2)
        rng = np.random.default_rng(self.dither_seed)
        dither_std = 0 if self.dither_seed is None else self.loop.dither_std

        def control(obs: np.ndarray, applied_action: np.ndarray | None = None) -> np.ndarray:
            nonlocal integral
            proportional = self.gain_factor * logged_gain * (compute_error(obs) + self.setpoint_offset)
            integral = np.clip(integral + proportional / (self.time_factor * self.loop.integral_time), *VALVE_RANGE)
            return np.clip(integral + proportional + dither_std * rng.standard_normal(integral.shape), *VALVE_RANGE)

        return control


@dataclass(frozen=True)
class FixedValvePolicy:
    position: float
    dtype = np.dtype(float)
    lag_count = 0

    def create_controller(
        self, observations: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> Controller:
        return lambda obs, applied_action=None: np.full_like(compute_error(obs), self.position)


class Plant:
    """Its loads, setpoints and sensor noise depend only on the seed, so every controller meets the same ones."""

    def __init__(self, loop: Loop, copy_count: int, seed: int) -> None:
        self.loop = loop
        self.rng = np.random.default_rng(seed)
        self.channels = Channel._make(map(np.array, zip(*loop.channels, strict=True)))  # Each field is an array.
        self.shape = (copy_count, len(loop.proportional_gain))
        self.summation = np.eye(self.shape[1])[self.channels.measurement]
        self.flows = np.zeros((np.max(self.channels.dead_time) + 1, *self.shape))  # Newest first.
        self.first_lag = np.zeros((copy_count, len(loop.channels)))
        self.second_lag = np.zeros_like(self.first_lag)
        self.load = loop.load_std * self.rng.standard_normal(self.shape)
        self.setpoint = np.zeros(self.shape)
        self.action = np.full(self.shape, NOMINAL_VALVE)
        self.obs = np.hstack([np.zeros(self.shape), self.setpoint])

    def step(self, action: np.ndarray) -> np.ndarray:
        """Advance one step, and return the rewards."""
        loop = self.loop
        channels = self.channels
        persistence = 1 - 1 / loop.load_time_constant
        load_step = loop.load_std * np.sqrt(1 - persistence**2) * self.rng.standard_normal(self.shape)
        self.load = persistence * self.load + load_step
        opening = action - NOMINAL_VALVE
        self.flows = np.concatenate([[opening + loop.valve_curvature * opening**2], self.flows[:-1]])
        inflow = channels.gain * (self.flows[channels.dead_time, :, channels.valve].T + self.load[:, channels.valve])
        outflow = self.first_lag * (1 + loop.outflow_curvature * np.abs(self.first_lag))
        self.first_lag += (inflow - outflow) / channels.time_constant
        self.second_lag += (self.first_lag - self.second_lag) / channels.second_time_constant
        measurement = self.second_lag @ self.summation + loop.sensor_std * self.rng.standard_normal(self.shape)

        cost = np.abs(measurement - self.setpoint) ** loop.error_exponent
        cost += loop.valve_cost * action + loop.move_cost * np.abs(action - self.action)
        new_setpoint = loop.setpoint_range * self.rng.uniform(-1, 1, self.shape)
        self.setpoint = np.where(self.rng.random(self.shape) < 1 / SETPOINT_HOLD_STEPS, new_setpoint, self.setpoint)
        self.action = action
        self.obs = np.hstack([measurement, self.setpoint])
        return -cost.sum(axis=1)

    def run(self, controller: Controller, step_count: int) -> Trajectory:
        steps = []
        for _ in range(step_count):
            obs = self.obs
            action = np.clip(controller(obs), *VALVE_RANGE)
            steps.append((obs, action, self.step(action)))
        return Trajectory(*map(np.array, zip(*steps, strict=True)))


def create_log(
    loop: Loop,
    row_count: int,
    seed: int,
) -> Dataset:
    """One continuous stream under the logged controller."""
    plant = Plant(loop, copy_count=1, seed=seed)
    controller = PIPolicy(loop, dither_seed=seed + 1).create_controller()
    plant.run(controller, WARMUP_STEP_COUNT)
    obs, action, reward = (array[:, 0] for array in plant.run(controller, row_count + 1))
    columns = {"obs": obs[:-1], "action": action[:-1], "reward": reward[:-1], "next_obs": obs[1:]}
    columns["terminal"] = np.zeros(row_count, bool)
    return datasets.load(columns, action_low=VALVE_RANGE[0], action_high=VALVE_RANGE[1])


def measure_value(loop: Loop, policy: ControllerFactory | None, gamma: float) -> float:
    """The mean discounted return after a handover to `policy`, or with no handover if it is None."""
    plant = Plant(loop, TRUTH_EPISODE_COUNT, TRUTH_SEED)
    controller = PIPolicy(loop, dither_seed=TRUTH_SEED + 1).create_controller()
    warmup = plant.run(controller, WARMUP_STEP_COUNT)
    if policy is not None:
        controller = policy.create_controller(warmup.obs.swapaxes(0, 1), warmup.action.swapaxes(0, 1))
    step_count = round(TRUTH_HORIZON_MULTIPLE / (1 - gamma))
    return float(gamma ** np.arange(step_count) @ plant.run(controller, step_count).reward.mean(axis=1))


@cache
def measure_logged_value(loop: Loop, gamma: float) -> float:
    return measure_value(loop, None, gamma)


def measure_true_gain(loop: Loop, policy: ControllerFactory, gamma: float) -> float:
    """Over the logged controller, on the same disturbances."""
    return measure_value(loop, policy, gamma) - measure_logged_value(loop, gamma)
