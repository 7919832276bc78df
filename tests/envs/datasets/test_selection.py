import numpy as np
import pandas as pd
import pytest
from conftest import save_random_dataset
from plant import assert_has_transitions, create_log, hide_successors, to_arrays, write_text

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]


@pytest.mark.parametrize(
    ("obs_key", "next_key"),
    [("observations", "next_states"), ("obs", "obs2"), ("state", "next_obs"), ("obs", "new_obs")],
)
def test_next_observations_are_used_under_any_pair_of_names(obs_key, next_key):
    shuffled = LOG.sample(frac=1, random_state=0)
    arrays = to_arrays(shuffled, "next_obs", "terminated")
    arrays[next_key] = arrays.pop("next_obs")
    arrays[obs_key] = arrays.pop("obs")
    assert_has_transitions(load(arrays), shuffled)


@pytest.mark.parametrize(
    ("terminal_key", "timeout_key"),
    [("terminateds", "truncateds"), ("is_terminal", "is_truncated"), ("isTerminated", "Timeout flag")],
)
def test_plural_and_prefixed_flags_are_read(terminal_key, timeout_key):
    arrays = to_arrays(LOG) | {terminal_key: LOG.terminated, timeout_key: LOG.truncated}
    assert_has_transitions(load(arrays), USABLE)


def test_a_usual_spelling_outranks_a_prefixed_one():
    assert_has_transitions(load(LOG.assign(is_terminal=LOG.terminated | LOG.truncated)), LOG)


def test_a_simulators_states_are_not_taken_for_observations(capsys):
    states = {"states": np.ones((len(LOG), 2)), "next_states": np.ones((len(LOG), 2))}
    assert_has_transitions(load(to_arrays(LOG, "terminated", "truncated") | states), USABLE)
    assert "not read: states, next_states" in capsys.readouterr().err


def test_numbered_columns_are_ordered_by_number():
    columns = {f"Obs {number}": [float(number)] * 2 for number in sorted(range(12), key=str)}
    dataset = load(pd.DataFrame(columns | {"act": 0.5, "rew": 1}))
    assert dataset.transitions.obs.tolist() == [list(range(12))]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LOG.rename(columns={"obs_1": "obs_2"}), "missing between 'obs_0' and 'obs_2'"),
        (hide_successors(LOG).assign(obs_0_next=1.0), "'obs_0_next' may hold the next observations"),
        (to_arrays(LOG, "done") | {"obs_tp1": np.zeros((len(LOG), 2))}, "'obs_tp1' may hold the next observations"),
        (to_arrays(LOG, "done") | {"observations": LOG.step}, "both 'obs' and 'observations'"),
        ({"obs": [0.0], "action": [0.0], "gain": [0.0]}, "none of the keys rewards.*the file has obs, action, gain"),
        ({"obs": [0.0], "reward": [0.0]}, "none of the keys actions.*the file has obs, reward"),
    ],
)
def test_ambiguous_or_absent_names_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        load(source)


def test_too_many_columns_are_refused_from_the_header():
    titles = [f"obs_{index}" for index in range(4097)]
    text = ",".join([*titles, "action", "reward"]) + "\nthe,rows,are,never,parsed\n"
    with pytest.raises(ValueError, match="observations have 4,097 features, and the limit is 4,096"):
        load(write_text(text))


def test_the_widest_allowed_data_is_read():
    assert load(save_random_dataset(rows=8, obs_size=4096)).transitions.obs.shape == (8, 4096)
    with pytest.raises(ValueError, match="4,097 features"):
        load(save_random_dataset(rows=8, obs_size=4097))
