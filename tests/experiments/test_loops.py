import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import signal

from algorithms.ope import dynamics
from experiments import loop_verdicts
from experiments.loops import Channel, FixedValvePolicy, Loop, PIPolicy, Plant, measure_true_gain


def test_a_channel_is_a_dead_time_and_two_first_order_lags():
    loop = Loop((Channel(1.5, 4, 10, 3),), (1.0,), 20, setpoint_range=0, load_std=0, sensor_std=0)
    trajectory = Plant(loop, 1, seed=0).run(FixedValvePolicy(52).create_controller(), 60)
    expected = 1.5 * 2 * (np.arange(60) > 4)
    for time_constant in (10, 3):
        expected = signal.lfilter([1 / time_constant], [1, 1 / time_constant - 1], expected)
    np.testing.assert_allclose(trajectory.obs[:, 0, 0], expected, atol=1e-12)
    np.testing.assert_allclose(trajectory.reward[:-1, 0], -expected[1:], atol=1e-12)


def test_the_logged_controller_gains_nothing_over_itself_and_a_frozen_valve_loses():
    loop = Loop((Channel(1.0, 2, 10),), (1.0,), 15, dither_std=0)
    frozen_gain = measure_true_gain(loop, PIPolicy(loop, gain_factor=0), gamma=0.98)
    assert abs(measure_true_gain(loop, PIPolicy(loop), gamma=0.98)) < -0.01 * frozen_gain


@pytest.mark.long_run
def test_the_experiment_finds_retuned_controllers_and_calls_no_worse_policy_better(monkeypatch):
    monkeypatch.setattr(loop_verdicts, "fit_ensemble", partial(dynamics.fit_ensemble, step_count=1000))
    monkeypatch.setattr(loop_verdicts, "GAIN_FACTORS", (0.5, 2.5))
    monkeypatch.setattr(loop_verdicts, "TIME_FACTORS", (1,))
    loop_verdicts.main(loop_verdicts.Args(("second-order",), (0,), (), row_count=9000, hidden=32, out=Path("out")))
    rows = json.loads(Path("out/second-order-0.json").read_text())
    assert [row["policy"] for row in rows if row["verdict"] == "better"] == ["pi-2.5-1"]
    assert [row["policy"] for row in rows if row["true_gain"] > 0] == ["pi-2.5-1"]
    assert "| All | 0 of 1 | 0 of" in Path("out/table.md").read_text()
