"""A process loop with dead time and an unmeasured load, the PI controller that logs it, and policies for its logs."""

from collections import deque
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from envs.datasets import Transitions
from envs.datasets.dataset import create_dataset
from envs.policy import Policy

ENV_ID = "control_loop:ControlLoop-v0"
WARMUP_STEP_COUNT = 40
VALVE_BOUNDS = (np.float32([0]), np.float32([100]))


@dataclass(frozen=True)
class Loop:
    dead_time: int = 4
    time_constant: float = 10
    gain: float = 0.5  # Of the controller, as is the integral time.
    integral_time: float = 20
    dither_std: float = 2
    load_std: float = 5
    sensor_std: float = 0.1
    setpoint_range: float = 6


class PIController:
    def __init__(self, gain=Loop.gain, integral_time=Loop.integral_time):
        self.gain = gain
        self.integral_time = integral_time
        self.integral = 50.0

    def reset(self, observations, actions):
        measurement, setpoint = observations[-1]
        self.integral = actions[-1][0] - self.gain * (setpoint - measurement)

    def __call__(self, obs):
        proportional = self.gain * float(obs[1] - obs[0])
        self.integral += proportional / self.integral_time
        return [self.integral + proportional]


class LoopEnv(gym.Env):
    """Observes the measurement and the setpoint. An episode starts at a transfer from the PI controller."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(*VALVE_BOUNDS)

    def __init__(self, loop=None):
        self.loop = loop or Loop()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.output = self.setpoint = 50.0
        self.load = self.np_random.normal(0, self.loop.load_std)
        self.pending_actions = deque([50.0] * self.loop.dead_time)
        self.controller = PIController(self.loop.gain, self.loop.integral_time)
        self.obs = np.float32([50, 50])
        observations, actions, _, _ = self.log_steps(WARMUP_STEP_COUNT)
        return self.obs, {"history": {"observations": observations, "actions": actions}}

    def step(self, action):
        loop, rng = self.loop, self.np_random
        self.pending_actions.append(float(action[0]))
        self.load = 0.995 * self.load + rng.normal(0, 0.1 * loop.load_std)
        self.output += (self.pending_actions.popleft() + self.load - self.output) / loop.time_constant
        measurement = self.output + rng.normal(0, loop.sensor_std)
        reward = -abs(measurement - self.setpoint)
        if rng.random() < 0.02:
            self.setpoint = 50 + loop.setpoint_range * rng.uniform(-1, 1)
        self.obs = np.float32([measurement, self.setpoint])
        return self.obs, reward, False, False, {}

    def log_steps(self, step_count):
        """Observations, actions, rewards and next observations under the dithered PI controller."""
        rows = []
        for _ in range(step_count):
            obs = self.obs
            action = [self.controller(obs)[0] + self.np_random.normal(0, self.loop.dither_std)]
            next_obs, reward, *_ = self.step(action)
            rows.append((obs, action, reward, next_obs))
        return [np.float32(column) for column in zip(*rows, strict=True)]


gym.register("ControlLoop-v0", LoopEnv, max_episode_steps=60)


def create_loop_dataset(loop=None, episode_length=3000, episode_count=1, seed=0, **settings):
    env = LoopEnv(loop)
    episodes = []
    for index in range(episode_count):
        env.reset(seed=seed + index)
        episodes.append(env.log_steps(episode_length))
    obs, action, reward, next_obs = map(np.concatenate, zip(*episodes, strict=True))
    episode_ends = np.arange(len(obs)) % episode_length == episode_length - 1
    transitions = Transitions(obs, action, reward, next_obs, np.zeros(len(obs), bool))
    defaults = {"action_bounds": VALVE_BOUNDS, "obs_names": ("PV", "SP"), "action_names": ("OP",)}
    return create_dataset(transitions, episode_ends, **defaults | settings)


def create_random_policy(dataset, activation="relu", seed=0):
    rng = np.random.default_rng(seed)
    layers = []
    for input_size, output_size in ((dataset.obs_size, 16), (16, 16), (16, dataset.action_size)):
        weight = rng.normal(0, 0.7 * input_size**-0.5, (input_size, output_size))
        layers.append((np.float32(weight), np.float32(rng.normal(0, 0.3, output_size))))
    return Policy(layers, dataset.scaling, activation, dataset.support)


def create_ring_obs(seed, row_count=4000, offset=0.0):
    """Two features on a circle, a third that follows the first, and a constant."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, row_count)
    obs = np.column_stack([np.cos(angle), np.sin(angle), 100 * np.cos(angle)]) + rng.normal(0, 0.02, (row_count, 3))
    obs = np.column_stack([obs + offset, np.full(row_count, 3.0)])
    return obs if offset else np.float32(obs)


def create_stream_dataset(obs, **settings):
    """One episode of these observations, with two random actions."""
    row_count = len(obs)
    action = np.float32(np.random.default_rng(0).uniform([0, -1], [9, 1], (row_count, 2)))
    transitions = Transitions(obs, action, action[:, 0], np.roll(obs, -1, axis=0), np.zeros(row_count, bool))
    return create_dataset(transitions, np.arange(row_count) == row_count - 1, **settings)
