import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from control_loop import Loop, PIController, create_loop_dataset


@pytest.fixture(scope="module")
def dataset():
    return create_loop_dataset(Loop(dither_std=0), episode_length=50, episode_count=2, history=0)


class Counter:
    def __init__(self):
        self.step_count = 0

    def __call__(self, obs):
        self.step_count += 1
        return self.step_count


@pytest.mark.parametrize("function", [lambda obs: obs[1] - obs[0], lambda obs: obs[:, 1:] - obs[:, :1]])
def test_a_function_may_take_one_observation_or_a_batch(dataset, function):
    obs = dataset.transitions.obs
    policy = dataset.load_policy(function)
    np.testing.assert_array_equal(policy(obs), obs[:, 1:] - obs[:, :1])
    assert policy.create_controller()([1, 3]) == [2]


def test_a_module_in_the_working_directory_is_found(dataset, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_module.py").write_text("def control(obs):\n    return 7\n")
    assert dataset.load_policy("user_module.py:control")([0, 0]) == [7]
    with pytest.raises(ValueError, match="cannot import user_module:absent"):
        dataset.load_policy("user_module:absent")


def test_each_controller_and_each_batch_member_is_a_new_instance(dataset):
    policy = dataset.load_policy(Counter)
    for _ in range(2):
        controller = policy.create_controller()
        for step in (1, 2):
            np.testing.assert_array_equal(controller(np.zeros((3, 2))), np.full((3, 1), step))
    with pytest.raises(ValueError, match="has state"):
        policy(np.zeros((3, 2)))


def test_reset_gets_the_earlier_rows_so_the_logging_pi_repeats_its_actions(dataset):
    policy = dataset.load_policy("control_loop:PIController")
    rows = np.flatnonzero(dataset.step_indices)
    expected = dataset.scaled.get_action(rows)
    np.testing.assert_allclose(dataset.compute_scaled_actions(policy, rows), expected, atol=1e-5)
    np.testing.assert_allclose(dataset.compute_scaled_actions(policy, rows - 1, at_next_obs=True), expected, atol=1e-5)
    assert np.isfinite(dataset.compute_scaled_actions(policy, dataset.start_rows)).all()


def test_the_documented_class_continues_from_the_last_logged_action(dataset):
    namespace = {}
    exec(re.search(r"class RetunedPI.*?(?=```)", (ROOT / "docs/history.md").read_text(), re.DOTALL)[0], namespace)
    controller = dataset.load_policy(namespace["RetunedPI"]).create_controller([[50, 55]], [[30]])
    assert controller([50, 55]) == pytest.approx(30 + 1.2 * 5 / 25)


def test_the_checksum_follows_the_tuning(dataset):
    class RetunedController(PIController):
        def __init__(self):
            super().__init__(integral_time=10)

    checksums = [
        dataset.load_policy(source).compute_checksum() for source in (PIController, PIController, RetunedController)
    ]
    assert checksums[0] == checksums[1] != checksums[2]


class SharedCounter:
    steps = itertools.count()

    def __call__(self, obs):
        return next(self.steps)


class NeedsArgument(Counter):
    def __init__(self, gain):
        super().__init__()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Counter(), "has memory or noise.*MODULE:CLASS"),
        (SharedCounter, "shares state between instances"),
        (NeedsArgument, "cannot create NeedsArgument with no arguments"),
        (lambda obs: obs, "must return 1 finite numbers"),
        (lambda obs: np.nan, "must return 1 finite numbers"),
        (lambda obs: obs[5], "failed on an observation of 2 numbers"),
    ],
)
def test_a_faulty_controller_is_refused_when_it_is_loaded(dataset, source, message):
    with pytest.raises(ValueError, match=message):
        dataset.load_policy(source)
