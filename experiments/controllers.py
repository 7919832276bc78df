"""Hand-tuned controllers for the suite's tasks. Each takes one observation, or a batch of them."""

from functools import partial

import numpy as np

from envs.controllers import ArrayFunction


def control_tank(obs: np.ndarray, gain: float, valve_bias: float = 50) -> np.ndarray:
    """Proportional control of the level and the temperature. A gain of 1 wrote the logs."""
    valve = valve_bias + 15 * gain * (obs[..., 0] - 2)
    heater = 25 - 0.3 * gain * (obs[..., 1] - 333)
    return np.stack([valve, heater], axis=-1).clip(0, [100, 50])


def control_masses(obs: np.ndarray, gain: float, damping: float) -> np.ndarray:
    """Proportional-derivative control of two masses."""
    position, velocity, target = np.split(obs, 3, axis=-1)
    return (gain * (target - position) - damping * velocity).clip(-1, 1)


def control_pendulum(obs: np.ndarray, pump_gain: float) -> np.ndarray:
    """Adds energy, or removes it if `pump_gain` is negative, and balances near the top."""
    cos, sin, speed = np.split(obs, 3, axis=-1)
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    balancing_torque = -10 * sin - 2 * speed
    return np.where(cos > 0.9, balancing_torque, pump_gain * speed * missing_energy).clip(-2, 2)


def control_point(obs: np.ndarray, gain: float) -> np.ndarray:
    """Heads straight for the goal, whatever walls are in the way."""
    _, goal, position, velocity = np.split(obs, 4, axis=-1)
    return (gain * (goal - position) - velocity).clip(-1, 1)


def name_controllers(*controllers: partial[np.ndarray]) -> dict[str, ArrayFunction]:
    return {"-".join(["hand", *map(str, controller.keywords.values())]): controller for controller in controllers}


CONTROLLERS_BY_TASK = {
    "tank": name_controllers(
        partial(control_tank, gain=0.5),
        partial(control_tank, gain=1.5),
        partial(control_tank, gain=6),
        partial(control_tank, gain=1, valve_bias=65),
    ),
    "dmsd": name_controllers(
        partial(control_masses, gain=0.3, damping=0.3),
        partial(control_masses, gain=1, damping=0.6),
        partial(control_masses, gain=2, damping=2),
        partial(control_masses, gain=4, damping=2.5),
    ),
    "pendulum": name_controllers(*(partial(control_pendulum, pump_gain=gain) for gain in (1, 0.003, -0.01))),
    "umaze": name_controllers(*(partial(control_point, gain=gain) for gain in (0.3, 10))),
}
