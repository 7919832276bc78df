import numpy as np
import pandas as pd
import pytest
from plant import assert_has_transitions, create_log, create_stream, hide_successors

from envs.datasets import load

REWARDS = {
    "of the next observation": lambda log: -log.next_obs_0.abs(),
    "of the action": lambda log: -log.obs_0.abs() / 20 - log.action_0**2,
}


def create_rewarded_log(seed, reward_name):
    log = create_log(seed, episodes=20)
    return log.assign(reward=REWARDS[reward_name](log))


def simulate_loop(seed, dead_time, derivative_gain, dither):
    """A PID controller on a first-order plant with dead time, a drifting load and setpoint steps."""
    rng = np.random.default_rng(seed)
    level = previous_level = integral = load_flow = setpoint = 0.0
    delayed_actions = [0.0] * dead_time
    rows = []
    for step in range(1500):
        setpoint = rng.normal() if rng.random() < 0.02 else setpoint
        integral += 0.03 * (setpoint - level)
        action = (
            0.6 * (setpoint - level) + integral - derivative_gain * (level - previous_level) + rng.normal(0, dither)
        )
        delayed_actions.append(action)
        load_flow = 0.99 * load_flow + rng.normal(0, 0.05)
        next_level = level + (delayed_actions.pop(0) + load_flow - level) / 8 + rng.normal(0, 0.02)
        rows.append((step, level, setpoint, action, -abs(next_level - setpoint)))
        previous_level = level
        level = next_level
    return pd.DataFrame(rows, columns=["time", "obs_0", "obs_1", "action", "reward"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reward_name", REWARDS)
def test_observations_after_their_actions_are_refused_and_the_advice_reads_them(seed, reward_name):
    log = create_rewarded_log(seed, reward_name)
    table = hide_successors(log.assign(obs_0=log.next_obs_0, obs_1=log.next_obs_1))
    with pytest.raises(ValueError, match="explains the change into.*row_offsets = { observations = -1 }"):
        load(table)
    assert_has_transitions(load(table, row_offsets={"observations": -1}), log[log.step > 0])
    assert load(table, row_offsets={"observations": 0, "reward": 0}).row_count == np.sum(~log.truncated)


def test_a_reward_formula_follows_the_offset_of_the_actions():
    stream = create_stream()
    table = hide_successors(stream.assign(obs_0=stream.next_obs_0, obs_1=stream.next_obs_1))
    dataset = load(table, reward="next(obs_0) - action_0", row_offsets={"observations": -1})
    assert_has_transitions(dataset, stream.assign(reward=stream.next_obs_0 - stream.action_0)[1:])


def test_an_action_column_that_is_late_is_read_with_its_offset():
    stream = create_stream()
    table = hide_successors(stream.assign(action_0=stream.action_0.shift(1)))
    assert_has_transitions(load(table, row_offsets={"actions": 1}), stream[:-1])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("reward_name", "offset"), [("of the next observation", 1), ("of the action", 1), ("of the action", -1)]
)
def test_rewards_that_are_a_row_off_are_refused_and_the_advice_reads_them(seed, reward_name, offset):
    log = create_log(seed, episodes=20, trips=0)
    log["reward"] = REWARDS[reward_name](log)
    table = hide_successors(log).assign(reward=log.groupby("episode").reward.shift(offset, fill_value=0))
    with pytest.raises(ValueError, match=f"row_offsets = {{ reward = {offset} }}"):
        load(table)
    expected = log[~log.truncated & (log.step + offset >= 0)]
    assert_has_transitions(load(table, row_offsets={"reward": offset}), expected)


def test_episodes_that_start_on_target_may_earn_zero_at_first():
    log = create_log(trips=0)
    starts = log.groupby("episode").obs_0.transform("first")
    log[["obs_0", "next_obs_0"]] = log[["obs_0", "next_obs_0"]].sub(starts, axis=0)
    log[["obs_1", "next_obs_1"]] = 0.0
    log["reward"] = -log.obs_0.abs()
    assert_has_transitions(load(hide_successors(log)), log[~log.truncated])


@pytest.mark.parametrize("dead_time", [0, 5])
@pytest.mark.parametrize("derivative_gain", [0, 1])
@pytest.mark.parametrize("dither", [0, 0.3])
def test_a_feedback_controller_is_not_taken_for_an_offset(dead_time, derivative_gain, dither):
    table = simulate_loop(dead_time, dead_time, derivative_gain, dither)
    assert load(table, history=0).row_count == 1499
    assert load(table, history=0, reward="-abs(next(obs_0) - obs_1)").row_count == 1499
