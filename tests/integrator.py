"""The plant x' = x + a + noise, whose values under linear policies have closed forms, and exact models of it."""

from unittest import mock

import numpy as np

from algorithms.ope.dynamics import Ensemble, Prediction, build_regression
from algorithms.ope.evaluator import Evaluator
from envs.datasets import Transitions
from envs.datasets.dataset import create_dataset

GAMMA = 0.8
NOISE_STD = 0.1
LOGGED_GAIN = 0.2
DITHER_STD = 0.4


def compute_quadratic_reward(x, action):
    return -(x**2)


def simulate_columns(
    episode_count=200,
    length=30,
    gain=LOGGED_GAIN,
    dither_std=DITHER_STD,
    compute_reward=compute_quadratic_reward,
    terminal_level=np.inf,
    seed=0,
):
    """Episodes from N(0, 1) under a = -gain x + dither. One terminates when x exceeds `terminal_level`."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(episode_count):
        x = rng.normal()
        for step in range(length):
            action = -gain * x + dither_std * rng.normal()
            next_x = x + action + NOISE_STD * rng.normal()
            terminal = next_x > terminal_level
            rows.append((x, action, compute_reward(x, action), next_x, terminal, step == length - 1 and not terminal))
            x = next_x
            if terminal:
                break
    return dict(zip(("obs", "action", "reward", "next_obs", "terminal", "timeout"), np.array(rows).T, strict=True))


def convert_columns(columns, **settings):
    """A dataset of exactly these rows, with no history unless `settings` asks for it."""
    obs, action, reward, next_obs, terminal, timeout = (np.float32(values) for values in columns.values())
    transitions = Transitions(obs[:, None], action[:, None], reward, next_obs[:, None], terminal == 1)
    return create_dataset(transitions, terminal + timeout > 0, **{"history": 0} | settings)


def create_log(settings=None, **options):
    return convert_columns(simulate_columns(**options), **(settings or {}))


def create_linear_policy(gain):
    return lambda obs: -gain * obs


def compute_true_value(dataset, gain, dither_std=0.0):
    """The discounted sum of -x^2 from the logged starts."""
    start_variance = np.mean(dataset.transitions.obs[dataset.start_rows] ** 2)
    noise_variance = (NOISE_STD**2 + dither_std**2) * GAMMA / (1 - GAMMA)
    return -(start_variance + noise_variance) / (1 - GAMMA * (1 - gain) ** 2)


def create_evaluator(dataset, compute_reward=compute_quadratic_reward, action_effects=(1, 1, 1, 1)):
    """An evaluator whose member m predicts x' = x + action_effects[m] a, and the given reward."""
    regression = build_regression(dataset, GAMMA)
    scaling = dataset.scaling

    def predict(inputs):
        columns = inputs * regression.input_units.std + regression.input_units.mean
        x = columns[..., 0] * scaling.obs_std + scaling.obs_mean
        action = scaling.action_low + (columns[..., 1] + 1) / 2 * (scaling.action_high - scaling.action_low)
        change = np.array(action_effects)[:, None] * action / scaling.obs_std
        reward = compute_reward(x, action) + np.zeros_like(x)
        mean, std = regression.target_units
        targets = (np.stack([change, reward, reward], axis=-1) - mean) / np.where(std > 0, std, np.inf)
        return Prediction(targets, np.ones_like(targets), np.zeros_like(x))

    ensemble = Ensemble(regression, predict)
    if dataset.scaling.obs_lag_count:
        return Evaluator(dataset, GAMMA, ensemble)
    # Otherwise the drift filter would take the place of a model that is wrong on purpose.
    with mock.patch("algorithms.ope.evaluator.select_drift_filter", return_value=None):
        return Evaluator(dataset, GAMMA, ensemble)
