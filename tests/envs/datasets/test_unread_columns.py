import pytest
from plant import assert_has_transitions, create_log, hide_successors, to_arrays

from envs.datasets import load

LOG = create_log(episodes=30)
USABLE = LOG[~LOG.truncated]
MASKS = 1.0 - LOG.terminated


@pytest.mark.parametrize(
    ("extra_arrays", "key"),
    [
        ({"terminals": LOG.terminated | LOG.truncated, "masks": MASKS, "timeouts": 0 * LOG.step}, "masks"),
        ({"episode": LOG.episode, "wasTerminated": LOG.terminated}, "wasTerminated"),
        ({"episode": LOG.episode, "info": {"terminated": LOG.terminated}}, "info/terminated"),
        ({"terminated": LOG.terminated, "traj_lengths": LOG.groupby("episode").size()}, "traj_lengths"),
        ({"terminated": LOG.terminated, "run_id": LOG.episode}, "run_id"),
    ],
)
def test_an_unread_array_that_could_change_the_meaning_is_refused(extra_arrays, key):
    with pytest.raises(ValueError, match=f"'{key}' may"):
        load(to_arrays(LOG) | extra_arrays)


def test_an_unread_column_of_ids_is_refused_and_the_advice_reads_it():
    table = hide_successors(LOG).rename(columns={"episode": "run_id"}).drop(columns="step")
    with pytest.raises(ValueError, match="'run_id' may say where.*episode = \"run_id\""):
        load(table)
    assert_has_transitions(load(table, episode="run_id"), USABLE)


def test_a_flag_under_any_name_is_refused_and_the_advice_reads_it():
    table = hide_successors(LOG).rename(columns={"terminated": "Tripped"})
    with pytest.raises(ValueError, match='terminated = "Tripped"'):
        load(table)
    assert_has_transitions(load(table, terminated="Tripped"), USABLE)


def test_a_mask_is_refused_and_the_advice_reads_it():
    arrays = to_arrays(LOG, "truncated") | {"masks": MASKS, "episode": LOG.episode}
    with pytest.raises(ValueError, match='terminated = "not `masks`"'):
        load(arrays)
    assert_has_transitions(load(arrays, terminated="not `masks`"), USABLE)


def test_ignoring_the_only_record_of_terminals_must_be_confirmed():
    arrays = to_arrays(LOG, "next_obs") | {"masks": MASKS, "terminals": LOG.terminated | LOG.truncated}
    with pytest.raises(ValueError, match="'masks' is ignored, and no other column marks terminals"):
        load(arrays, truncated="terminals", ignore="masks")
    assert not load(arrays, truncated="terminals", ignore="masks", terminated=False).transitions.terminal.any()


def test_an_unread_array_that_agrees_or_is_ignored_does_no_harm():
    arrays = to_arrays(LOG, "terminated", "truncated")
    assert_has_transitions(load(arrays | {"masks": MASKS, "run_id": LOG.episode, "info": {"a": 1}}), USABLE)
    assert_has_transitions(load(arrays | {"masks": LOG.step % 2}, ignore="masks"), USABLE)
