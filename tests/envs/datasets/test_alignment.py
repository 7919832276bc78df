"""Episodes whose last row only holds the final observation."""

import numpy as np
import pandas as pd
import pytest
from plant import NEXT_OBS_COLUMNS, TIME_LIMIT, assert_has_transitions, create_log, to_arrays

from envs.datasets import load

LOG = create_log(episodes=30)


def append_filler_rows(action, reward):
    """LOG with one more row in each episode, which takes over the end flags."""
    last_rows = LOG[LOG.terminated | LOG.truncated]
    fillers = last_rows.assign(
        obs_0=last_rows.next_obs_0, obs_1=last_rows.next_obs_1, step=last_rows.step + 1, action_0=action, reward=reward
    )
    steps = LOG.assign(terminated=False, truncated=False)
    return pd.concat([steps, fillers]).sort_values(["episode", "step"], ignore_index=True)


@pytest.mark.parametrize("placeholder", [np.nan, 0.0])
@pytest.mark.parametrize("keys", [("episode",), ("truncated",)])
def test_a_blank_or_zero_last_row_is_a_final_observation(placeholder, keys):
    dataset = load(to_arrays(append_filler_rows(placeholder, placeholder), "terminated", *keys))
    assert_has_transitions(dataset, LOG)
    np.testing.assert_array_equal(dataset.transitions.next_obs, LOG[NEXT_OBS_COLUMNS].astype("f"))
    assert len(dataset.start_rows) == 30


def test_the_time_limit_does_not_count_the_filler_row():
    assert_has_transitions(load(to_arrays(append_filler_rows(0.0, 0.0), "done"), time_limit=TIME_LIMIT), LOG)


def test_a_blank_last_row_after_the_flag_is_no_step():
    log = append_filler_rows(np.nan, np.nan)
    log[["terminated", "truncated"]] = log[["terminated", "truncated"]].shift(-1, fill_value=False)
    assert_has_transitions(load(to_arrays(log, "terminated", "truncated", "episode")), LOG)


def test_a_last_row_that_repeats_the_action_is_ambiguous():
    arrays = to_arrays(append_filler_rows(LOG.action_0, LOG.reward), "terminated", "episode")
    with pytest.raises(ValueError, match="may not be steps.*filler_rows = true"):
        load(arrays)
    assert_has_transitions(load(arrays, filler_rows=True), LOG)
    assert load(arrays, filler_rows=False).row_count == len(LOG) + LOG.terminated.sum()


def test_rlds_flags_on_a_row_with_an_arbitrary_action_are_ambiguous():
    log = append_filler_rows(LOG.reward, 1.0)
    flags = {"is_first": log.step == 0, "is_last": log.terminated | log.truncated, "is_terminal": log.terminated}
    with pytest.raises(ValueError, match="filler_rows = true"):
        load(to_arrays(log) | flags)
    assert_has_transitions(load(to_arrays(log) | flags, filler_rows=True), LOG)


def test_a_reward_on_a_terminal_row_with_no_action_is_not_dropped_silently():
    log = append_filler_rows(np.nan, 0.0)
    arrays = to_arrays(log.assign(reward=log.reward.shift(1, fill_value=0)), "terminated", "episode")
    with pytest.raises(ValueError, match="have a reward but no action.*reward = 1"):
        load(arrays)
    assert_has_transitions(load(arrays, row_offsets={"reward": 1}), LOG)


def test_a_late_terminal_reward_is_taken_from_the_next_episodes_first_row():
    arrays = to_arrays(LOG.assign(reward=LOG.reward.shift(1, fill_value=0)), "terminated", "episode")
    with pytest.raises(ValueError, match="filler_rows"):
        load(arrays, row_offsets={"reward": 1})
    assert_has_transitions(load(arrays, row_offsets={"reward": 1}, filler_rows=False), LOG[~LOG.truncated])


def test_a_late_terminal_reward_that_was_never_logged_is_refused():
    late_rewards = LOG.groupby("episode").reward.shift(1, fill_value=0)
    arrays = to_arrays(LOG.assign(reward=late_rewards), "terminated", "episode")
    with pytest.raises(ValueError, match="never logged"):
        load(arrays, row_offsets={"reward": 1}, filler_rows=False)
