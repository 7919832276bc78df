"""Rows of different episodes, envs or machines that follow each other in a file."""

import numpy as np
import pandas as pd
import pytest
from plant import TIME_LIMIT, assert_has_transitions, create_log, create_stream, hide_successors, to_arrays

from envs.datasets import load

MACHINE_A = create_stream(seed=1).assign(rig="A")
MACHINE_B = create_stream(seed=2, start="2026-03-01 00:00:30").assign(rig="B")
BOTH_MACHINES = pd.concat([MACHINE_A, MACHINE_B])
TRUE_TRANSITIONS = pd.concat([MACHINE_A[:-1], MACHINE_B[:-1]])


@pytest.mark.parametrize("seed", range(5))
def test_unmarked_time_limits_are_refused_until_the_limit_is_given(seed):
    log = create_log(seed)
    with pytest.raises(ValueError, match="jumps after row .* time_limit"):
        load(to_arrays(log, "terminated"))
    assert_has_transitions(load(to_arrays(log, "terminated"), time_limit=TIME_LIMIT), log[~log.truncated])


@pytest.mark.parametrize("seed", range(5))
def test_episodes_that_all_terminate_need_no_limit(seed):
    log = create_log(seed, trips=1)
    assert_has_transitions(load(to_arrays(log, "terminated")), log)


def test_resets_that_barely_show_are_refused_too():
    walks = np.random.default_rng(0).normal(size=(100, 10)).cumsum(axis=1).ravel()
    obs = 5 * (np.arange(1000) // 10 % 2) + walks
    with pytest.raises(ValueError, match="jumps after row 9 "):
        load({"obs": obs, "act": walks, "rew": walks, "terminal": 0 * walks})


def test_a_long_log_with_only_terminals_is_refused_until_it_is_confirmed():
    noise = np.random.default_rng(0).normal(size=2000)
    arrays = {"obs": noise, "act": noise, "rew": noise, "terminal": 0 * noise}
    with pytest.raises(ValueError, match="2,000 rows pass without a terminal.*truncated = false"):
        load(arrays)
    assert load(arrays, truncated=False).row_count == 1999


def test_regular_resets_are_refused_under_a_running_clock():
    table = hide_successors(create_log(trips=0)).drop(columns=["episode", "step", "terminated"])
    with pytest.raises(ValueError, match="jumps after row 19 "):
        load(table.assign(time=table.index))


def test_a_plants_scheduled_steps_are_not_resets():
    stream = create_stream(row_count=1000)
    schedule = 50 * (np.arange(1001) // 100 % 2)
    stream["obs_1"] += schedule[:-1]
    stream["next_obs_1"] += schedule[1:]
    assert_has_transitions(load(hide_successors(stream)), stream[:-1])


def test_envs_that_take_turns_with_nothing_to_sort_them_by_are_refused():
    with pytest.raises(ValueError, match="as if 12 envs took turns"):
        load(to_arrays(create_log(trips=0).sort_values("step", kind="stable"), "truncated"))
    noise = np.random.default_rng(0).normal(size=400)
    with pytest.raises(ValueError, match="as if 4 envs took turns"):
        load({"obs": noise, "act": noise, "rew": noise, "truncated": np.arange(400) // 4 % 25 == 24})


def test_machines_with_staggered_times_stay_apart_if_the_file_keeps_them_apart():
    assert_has_transitions(load(hide_successors(BOTH_MACHINES)), TRUE_TRANSITIONS)


def test_machines_that_take_turns_are_refused_until_their_column_is_named():
    table = hide_successors(BOTH_MACHINES).sort_values("time")
    with pytest.raises(ValueError, match='set env_index = "rig"'):
        load(table)
    assert_has_transitions(load(table, env_index="rig"), TRUE_TRANSITIONS)


def test_machines_that_take_turns_with_no_column_are_refused():
    distant_machine = create_stream(seed=2, start="2026-03-01 00:00:30", level=10)
    table = hide_successors(pd.concat([MACHINE_A, distant_machine])).sort_values("time").drop(columns="rig")
    with pytest.raises(ValueError, match="as if 2 envs took turns"):
        load(table)


def test_a_status_that_keeps_changing_is_not_a_machine():
    status = np.random.default_rng(0).choice(["idle", "busy"], len(MACHINE_A))
    assert_has_transitions(load(hide_successors(MACHINE_A).assign(rig=status)), MACHINE_A[:-1])
