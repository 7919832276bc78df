"""Missing samples and the row filter."""

import numpy as np
import pandas as pd
import pytest
from plant import assert_has_transitions, create_log, create_stream, hide_successors, to_arrays

from envs.datasets import load

LOG = create_log(episodes=20)
STREAM = create_stream()


def select_true_transitions(is_start, is_successor):
    """The transitions of LOG that start at a row in `is_start` and lead to a row in `is_successor`."""
    return LOG[is_start & (LOG.terminated | ~LOG.truncated & np.roll(is_successor, -1))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_random_blanks_cut_episodes_and_are_counted(seed, suffix):
    has_obs, has_action, has_reward = np.random.default_rng(seed).random((3, len(LOG))) > 0.05
    table = hide_successors(LOG).assign(
        obs_1=LOG.obs_1.where(has_obs), action_0=LOG.action_0.where(has_action), reward=LOG.reward.where(has_reward)
    )
    (table.to_csv if suffix == ".csv" else table.to_parquet)(f"log{suffix}")
    dataset = load(f"log{suffix}")
    expected = select_true_transitions(has_obs & has_action & has_reward, has_obs)
    assert_has_transitions(dataset, expected)
    assert len(dataset.start_rows) == np.sum((expected.index.diff() != 1) | (expected.step == 0))
    assert f"missing values: {np.sum(~has_obs)} in obs_1, {np.sum(~has_action)} in action_0" in dataset.notes[0]


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "#N/A", "-9999", "-9999.0", "Bad Input"])
def test_each_spelling_of_a_missing_sample_cuts_the_episode(cell):
    table = hide_successors(STREAM).astype({"obs_0": object})
    table.loc[100, "obs_0"] = cell
    table.to_csv("log.csv")
    assert_has_transitions(load("log.csv", missing_values=[-9999, "bad input"]), STREAM.drop([99, 100, 399]))


def test_a_code_may_apply_to_one_column():
    stream = create_stream(level=60)
    stream.loc[50, "action_0"] = 0.0
    table = hide_successors(stream).assign(obs_1=stream.obs_1.where(stream.index != 200, 0))
    assert_has_transitions(load(table, missing_values={"OBS_1": 0}), stream.drop([199, 200, 399]))


def test_nan_in_arrays_cuts_the_episode():
    arrays = to_arrays(LOG, "next_obs", "terminated", "truncated")
    assert_has_transitions(load(arrays | {"reward": LOG.reward.where(LOG.index != 5)}), LOG.drop(5))


@pytest.mark.parametrize("column", ["episode", "terminated"])
def test_no_transition_passes_a_row_with_a_blank_id_or_flag(column):
    table = hide_successors(LOG).drop(columns="step")
    table[column] = table[column].astype(float).where(table.index != 3)
    lost_rows = [2, 3] if column == "episode" else [3]
    assert_has_transitions(load(table), LOG[~LOG.truncated].drop(lost_rows))


def test_no_transition_passes_a_row_with_a_blank_time():
    table = hide_successors(STREAM).assign(time=STREAM.time.where(STREAM.index != 7))
    table.to_csv("log.csv")
    assert_has_transitions(load("log.csv", max_gap=600), STREAM.drop([6, 7, 399]))


def test_a_row_of_totals_has_no_time_and_is_left_out():
    table = hide_successors(create_stream(level=60))
    with_totals = pd.concat([table, table.drop(columns=["time", "terminated"]).sum().to_frame().T], ignore_index=True)
    with_totals.to_csv("log.csv", index=False)
    assert_has_transitions(load("log.csv"), create_stream(level=60)[:-1])


def test_an_id_that_is_always_blank_is_named():
    with pytest.raises(ValueError, match="'episode' is blank in every row"):
        load(LOG.assign(episode=""))


def test_a_column_that_leaves_little_is_named_and_the_advice_reads_the_rest():
    table = hide_successors(STREAM).assign(obs_1=STREAM.obs_1.where(STREAM.index >= 350))
    with pytest.raises(ValueError, match="'obs_1' is missing in 350 of 400 rows.*filter = \"`obs_1` != ''\""):
        load(table)
    assert_has_transitions(load(table, filter="`obs_1` != ''"), STREAM[350:399])


def test_a_filtered_stretch_cuts_the_episode_and_its_values_are_not_checked():
    is_auto = ~STREAM.index.isin([*range(100, 150), 300])
    table = hide_successors(STREAM).assign(mode=np.where(is_auto, "AUTO", "MAN"), fan="ON")
    table.loc[~is_auto, ["obs_0", "action_0", "reward"]] = [-9999, np.inf, np.nan]
    dataset = load(table, filter="mode == 'auto' and fan")
    assert_has_transitions(dataset, STREAM[is_auto & np.append(is_auto[1:], False)])
    assert len(dataset.start_rows) == 3
    assert dataset.notes == ("rows filtered out: 51",)


def test_a_filter_that_keeps_nothing_is_refused():
    with pytest.raises(ValueError, match='no row passes filter = "obs_0 > 99"'):
        load(STREAM, filter="obs_0 > 99")
