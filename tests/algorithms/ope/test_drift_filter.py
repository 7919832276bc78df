"""The drift filter recovers a plant's step response from closed-loop logs with an unlogged load."""

import numpy as np
import pytest

from algorithms.ope.drift_filter import compute_signals, fit_drift_filter
from algorithms.ope.dynamics import MEMBER_COUNT
from algorithms.ope.replay import DriftResponse
from experiments.loops import Channel, Loop, PIPolicy, Plant

ROW_COUNT = 9000
MEASUREMENT, SETPOINT, VALVE = range(3)


def fit_filter(loop, seed):
    """In the loop's own units, with no neural signal."""
    trajectory = Plant(loop, 1, seed).run(PIPolicy(loop, dither_seed=seed + 1).create_controller(), ROW_COUNT + 1)
    obs = trajectory.obs[:, 0]
    columns = np.hstack([obs, trajectory.action[:, 0] - 50])[:-1]
    rows = np.arange(ROW_COUNT)
    change = np.diff(obs, axis=0)
    return fit_drift_filter(columns, change, 0 * change, rows, rows < 0, rows // 300 % MEMBER_COUNT, MEMBER_COUNT)


def compute_step_response(drift_filter, step_size, step_count):
    """Each member's measurement after the valve steps from its nominal position, as (steps, members)."""
    columns = np.zeros((MEMBER_COUNT, 1, 3))
    at_rest = np.zeros((MEMBER_COUNT, 1, drift_filter.weights.shape[2]))
    response = DriftResponse(drift_filter, at_rest)
    columns[..., VALVE] = step_size
    measurements = []
    for _ in range(step_count):
        signals = compute_signals(columns, np.zeros((MEMBER_COUNT, 1, 2)), drift_filter.square_limit)
        columns[..., :VALVE] += response.advance(signals, at_rest, np.array([False]))
        measurements.append(columns[:, 0, MEASUREMENT].copy())
    return np.array(measurements)


@pytest.mark.parametrize(("seed", "dead_time"), [(0, 0), (1, 7), (2, 22)])
def test_the_step_response_is_the_plants_despite_the_load(seed, dead_time):
    loop = Loop((Channel(1.5, dead_time, 12),), (0.3,), 30, dither_std=8, load_std=10)
    drift_filter = fit_filter(loop, seed)
    expected = 1.5 * (1 - (1 - 1 / 12) ** np.maximum(np.arange(1, 151) - dead_time, 0))
    np.testing.assert_allclose(compute_step_response(drift_filter, 1, 150).mean(axis=1), expected, atol=0.15)
    assert drift_filter.is_column_used[VALVE]
    assert not drift_filter.weights[:, :, [MEASUREMENT, VALVE], SETPOINT].any()


def test_a_curved_valve_has_another_gain_in_each_direction():
    loop = Loop((Channel(1.0, 3, 10),), (0.5,), 20, dither_std=5, load_std=8, valve_curvature=0.015)
    drift_filter = fit_filter(loop, seed=0)
    final_values = [compute_step_response(drift_filter, size, 100)[-1].mean() for size in (-10, 10)]
    assert final_values == pytest.approx([-8.5, 11.5], rel=0.1)


def test_a_valve_with_no_effect_is_left_out():
    loop = Loop((Channel(0.0, 3, 10),), (0.5,), np.inf, dither_std=2)
    assert not fit_filter(loop, seed=0).is_column_used[VALVE]
