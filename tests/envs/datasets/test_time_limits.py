import numpy as np
import pytest
from conftest import save_arrays
from plant import TIME_LIMIT, assert_has_transitions, create_log, to_arrays

from envs.datasets import load

LOG = create_log(episodes=30)
USABLE = LOG[~LOG.truncated]


@pytest.mark.parametrize("trips", [0, 0.5])
@pytest.mark.parametrize("keys", [(), ("next_obs",), ("episode", "step")])
def test_done_at_the_longest_length_is_a_time_limit(trips, keys):
    log = create_log(episodes=20, trips=trips)
    assert_has_transitions(load(to_arrays(log, "done", *keys)), log if "next_obs" in keys else log[~log.truncated])


def test_a_missing_row_does_not_turn_the_time_limit_into_a_terminal():
    log = create_log(trips=0).drop([0, 25])
    assert not load(to_arrays(log, "done", "episode", "step")).transitions.terminal.any()


def test_a_terminal_at_one_step_of_every_episode_is_ambiguous():
    arrays = to_arrays(create_log(trips=0), "done")
    arrays["terminals"] = arrays.pop("done")
    with pytest.raises(ValueError, match=f"'terminals' is set at step {TIME_LIMIT}.*time_limit.*truncated = false"):
        load(arrays)
    assert load(arrays | {"truncated": 0 * arrays["terminals"]}).transitions.terminal.sum() == 12
    assert load(arrays, truncated=False).transitions.terminal.sum() == 12


@pytest.mark.parametrize("extra_arrays", [{}, {"pscore": LOG.reward}])
def test_scope_rls_terminal_is_not_taken_for_a_true_end(extra_arrays):
    arrays = to_arrays(LOG, "done") | {"terminal": LOG.truncated} | extra_arrays
    with pytest.raises(ValueError, match='truncated = "terminal"'):
        load(arrays)
    assert_has_transitions(load(arrays, truncated="terminal"), USABLE)


def test_a_true_terminal_beside_done_is_read():
    assert_has_transitions(load(to_arrays(LOG, "done") | {"terminal": LOG.terminated}), USABLE)


@pytest.mark.parametrize("is_flagged", [True, False])
def test_the_envs_time_limit_is_a_timeout_whether_called_terminal_or_left_out(is_flagged):
    rows = np.arange(400.0)
    done = is_flagged & (rows % 200 == 199)
    path = save_arrays(obs=np.column_stack([rows] * 3), action=rows / 400, reward=rows, done=done)
    transitions = load(path, "Pendulum-v1").transitions
    assert len(transitions.obs) == 398
    assert not transitions.terminal.any()
    assert 199 not in transitions.obs
