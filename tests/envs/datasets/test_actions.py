import numpy as np
import pytest
from conftest import save_random_dataset
from plant import assert_has_transitions, create_log

from envs.datasets import load

LOG = create_log(episodes=20)


@pytest.mark.parametrize("bounds", [{}, {"action_low": 0, "action_high": 100}])
@pytest.mark.parametrize("values", [(0, 1), (0.0, 100.0), ("OFF", "ON")])
def test_an_action_with_two_values_is_refused(bounds, values):
    table = LOG.assign(action_1=np.where(LOG.action_0 > 0.9, *values))
    with pytest.raises(ValueError, match="'action_1' holds discrete actions: it is only ever 0 or 1"):
        load(table, **bounds)


def test_whole_number_actions_are_read_once_they_have_bounds():
    LOG.assign(action_0=10 * LOG.step).to_csv("log.csv")
    with pytest.raises(ValueError, match="'action_0' holds discrete.*action_low and action_high"):
        load("log.csv")
    dataset = load("log.csv", action_low=0, action_high=200)
    np.testing.assert_allclose(dataset.scaled.get_action(np.arange(2))[:, 0], [-1, -0.9])


def test_whole_number_actions_with_a_blank_are_refused_too():
    with pytest.raises(ValueError, match="set-points in whole numbers"):
        load(LOG.assign(action_0=(LOG.step % 3).where(LOG.index != 7)))


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 100), (-0.4, 0.4)])
def test_actions_that_fill_the_unit_interval_under_other_bounds_must_be_explained(low, high):
    bounds = {"action_low": low, "action_high": high}
    with pytest.raises(ValueError, match=r"'action_0' lies in \[-1, 1\].*normalized_actions = true"):
        load(LOG, **bounds)
    rescaled = load(LOG, normalized_actions=True, **bounds).transitions.action[:, 0]
    np.testing.assert_allclose(rescaled, np.interp(LOG.action_0, [-1, 1], [low, high]), atol=1e-5)
    assert_has_transitions(load(LOG, normalized_actions=False, **bounds), LOG)


def test_normalized_actions_take_the_envs_bounds():
    path = save_random_dataset(rows=400)
    with pytest.raises(ValueError, match="its bounds are -2 to 2"):
        load(path, "Pendulum-v1")
    rescaled = load(path, "Pendulum-v1", normalized_actions=True).transitions.action
    np.testing.assert_allclose(rescaled, 2 * np.load(path)["actions"], atol=1e-6)
    with pytest.raises(ValueError, match="normalized_actions needs finite bounds"):
        load(path, normalized_actions=True)


def test_actions_that_use_part_of_their_range_are_read():
    log = LOG.assign(action_0=0.8 * LOG.action_0)
    assert_has_transitions(load(log, action_low=-2, action_high=2), log)
