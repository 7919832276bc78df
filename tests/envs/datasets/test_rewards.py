import jax
import numpy as np
import pytest
from plant import assert_has_transitions, create_log, create_stream, hide_successors, to_arrays

from envs.datasets import load

LOG = create_log(episodes=20, trips=1)
COSTS = LOG.assign(reward=-LOG.reward)
STREAM = create_stream()
TABLE = hide_successors(STREAM).drop(columns="reward")


def test_a_formula_reads_this_row_and_the_next():
    dataset = load(TABLE, reward="-abs(next(obs_0) - obs_1) - 0.1 * action_0**2")
    expected = STREAM.assign(reward=-(STREAM.next_obs_0 - STREAM.obs_1).abs() - 0.1 * STREAM.action_0**2)
    assert_has_transitions(dataset, expected[:-1])


def test_next_never_reads_another_episode():
    log = create_log()
    dataset = load(hide_successors(log), reward="next(obs_0)")
    expected = log.assign(reward=log.next_obs_0.where(~log.terminated, log.obs_0))
    assert_has_transitions(dataset, expected[~log.truncated])


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": "-abs(next(obs_0) - obs_1) - (action_0 > 0.5) * max(obs_0, 0)"},
        {"observations": ["obs_1 - obs_0", "obs_1"], "reward": "-next((obs_1-obs_0) ** 2) if obs_1 > 0 else 1"},
        {"reward": "1"},
    ],
)
def test_the_reward_function_gives_the_logged_rewards_in_numpy_and_under_jit(settings):
    dataset = load(TABLE, **settings)
    obs, action, reward, next_obs, _ = dataset.transitions
    for function in (dataset.reward_function, jax.jit(dataset.reward_function)):
        np.testing.assert_allclose(function(obs, action, next_obs), reward, atol=1e-5)


@pytest.mark.parametrize("reward", ["price", "price * obs_0", "next(action_0)"])
def test_a_reward_that_needs_other_values_has_no_function(reward):
    assert load(TABLE.assign(price=1.0), reward=reward).reward_function is None


@pytest.mark.parametrize(
    ("table", "message"),
    [(TABLE, "none of the keys rewards.*formula"), (TABLE.assign(reward=0.0), "every reward is 0")],
)
def test_a_log_with_no_rewards_loads_only_for_inspection(table, message):
    with pytest.raises(ValueError, match=message):
        load(table)
    dataset = load(table, require_rewards=False)
    assert_has_transitions(dataset, STREAM.assign(reward=0.0)[:-1])
    with pytest.raises(ValueError, match="every reward is 0"):
        load(dataset)


def test_done_is_ambiguous_where_ending_pays():
    arrays = to_arrays(COSTS, "done", "next_obs")
    with pytest.raises(ValueError, match='all rewards are costs.*truncated = "done".*terminated = "done"'):
        load(arrays)
    assert_has_transitions(load(arrays, terminated="done"), COSTS)
    assert_has_transitions(load(arrays, truncated="done"), COSTS.assign(terminated=False))


@pytest.mark.parametrize("log", [LOG, COSTS.assign(reward=COSTS.reward - 50 * COSTS.terminated)])
def test_done_is_terminal_where_steps_earn_or_the_end_has_its_own_reward(log):
    assert_has_transitions(load(to_arrays(log, "done")), log)
