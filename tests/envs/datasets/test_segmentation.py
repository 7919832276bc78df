import numpy as np
import pytest
from conftest import save_arrays
from plant import assert_has_transitions, create_log, to_arrays

from envs.datasets import load

FOUR_ROWS = {"observations": [0.0, 1, 10, 11], "actions": [0.1, 0.2, 0.3, 0.4], "rewards": [1, 2, 3, 4]}


def list_steps(dataset):
    obs, _, _, next_obs, terminal = dataset.transitions
    return list(zip(obs[:, 0], next_obs[:, 0], terminal, strict=True))


def list_start_obs(dataset):
    return dataset.transitions.obs[dataset.start_rows, 0].tolist()


def test_no_transition_crosses_a_timeout():
    dataset = load(save_arrays(**FOUR_ROWS, terminals=[0] * 4, timeouts=[0, 1, 0, 1]))
    assert list_steps(dataset) == [(0, 1, False), (10, 11, False)]


def test_next_observations_keep_every_row():
    dataset = load(save_arrays(**FOUR_ROWS, terminals=[0] * 4, timeouts=[0, 1, 0, 1], next_observations=[1, 2, 11, 12]))
    assert list_steps(dataset) == [(0, 1, False), (1, 2, False), (10, 11, False), (11, 12, False)]
    assert list_start_obs(dataset) == [0, 10]


def test_a_rewarded_terminal_row_is_kept():
    transitions = load(FOUR_ROWS | {"rewards": [0, 0, 0, 1], "terminals": [0, 0, 0, 1]}).transitions
    assert transitions.reward.tolist() == [0, 0, 0, 1]
    assert transitions.terminal.tolist() == [0, 0, 0, 1]


def test_consecutive_terminals_and_a_last_episode_with_no_flag():
    rows = np.arange(5.0)
    transitions = load({"obs": rows, "action": rows, "reward": rows, "terminal": [0, 1, 1, 1, 0]}).transitions
    assert transitions.reward.tolist() == [0, 1, 2, 3]
    assert transitions.terminal.tolist() == [0, 1, 1, 1]


def test_done_includes_timeouts():
    dataset = load(FOUR_ROWS | {"dones": [0, 1, 0, 1], "truncated": [0, 1, 0, 0]})
    assert dataset.transitions.terminal.tolist() == [0, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_random_episodes_match_a_plain_loop(seed):
    terminal, timeout = np.random.default_rng(seed).random((2, 40)) < 0.25
    expected_steps = []
    for row in range(40):
        if terminal[row]:
            expected_steps.append((row, row, True))
        elif not timeout[row] and row < 39:
            expected_steps.append((row, row + 1, False))
    expected_starts = [row for row, _, _ in expected_steps if row == 0 or terminal[row - 1] or timeout[row - 1]]

    rows = np.arange(40.0)
    dataset = load({"obs": rows, "action": rows, "reward": rows, "terminals": terminal, "timeouts": timeout})
    assert list_steps(dataset) == expected_steps
    assert list_start_obs(dataset) == expected_starts


def test_arrays_with_nothing_to_mark_episodes_are_refused_until_confirmed():
    with pytest.raises(ValueError, match="nothing marks the episodes.*truncated = false"):
        load(FOUR_ROWS)
    assert load(FOUR_ROWS, truncated=False).row_count == 3


def test_next_observations_that_equal_the_observations_are_refused_and_the_advice_reads_them():
    log = create_log()
    arrays = to_arrays(log, "next_obs", "terminated", "truncated")
    arrays["obs"] = arrays["next_obs"]
    with pytest.raises(ValueError, match="'next_obs' equals 'obs'.*observations = -1"):
        load(arrays)
    assert_has_transitions(load(arrays, ignore="next_obs", row_offsets={"observations": -1}), log[log.step > 0])
