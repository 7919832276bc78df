"""Sorting by ids and clocks, and the gaps that clocks show."""

import numpy as np
import pandas as pd
import pytest
from conftest import save_arrays
from plant import (
    assert_has_transitions,
    create_log,
    create_stream,
    hide_successors,
    replace_steps_with_times,
    to_arrays,
)

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]
BARE_LOG = hide_successors(LOG)


def create_autumn_stream(period, row_count):
    """A stream over the night in which the clocks go back from 03:00 to 02:00, in local time with no zone."""
    start = pd.Timestamp("2026-10-24 22:00", tz="Europe/Berlin")
    stream = create_stream(row_count, start=start, period=period)
    return stream.assign(time=stream.time.dt.tz_localize(None))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", None])
def test_rows_in_any_order_give_the_true_transitions(seed, suffix):
    log = create_log(seed)
    reordered = [log.sample(frac=1, random_state=seed), log[::-1], log.sort_values("step"), log][seed]
    for table, expected in (
        (replace_steps_with_times(reordered), log),
        (hide_successors(reordered), log[~log.truncated]),
    ):
        if suffix == ".parquet":
            table.to_parquet("log.parquet")
        elif suffix:
            table.to_csv(f"log{suffix}", sep="\t" if suffix == ".tsv" else ",")
        dataset = load(f"log{suffix}" if suffix else table)
        assert_has_transitions(dataset, expected)
        assert len(dataset.start_rows) == 12
        assert dataset.name == (f"log{suffix}" if suffix else "<memory>")


def test_arrays_keep_their_episodes_in_the_files_order():
    ids = np.array([f"run {-episode}" for episode in LOG.episode])
    dataset = load(save_arrays(**to_arrays(LOG, "terminated"), episode_id=ids, step=np.array(7), env_id="Plant-v0"))
    assert_has_transitions(dataset, USABLE)
    assert len(dataset.start_rows) == 12
    interleaved = to_arrays(LOG.sort_values("step"), "terminated", "episode")
    assert_has_transitions(load(interleaved), USABLE, in_order=False)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([LOG, LOG[5:6]]), f"row 5 and row {len(LOG)} have the same 'episode' and the same 'step'"),
        (hide_successors(replace_steps_with_times(LOG)).rename(columns={"timestamp": "when"}), "'when' may be the"),
        (BARE_LOG.drop(columns="step")[::-1], "newest row comes first"),
        (BARE_LOG.drop(columns="episode").sort_values("step"), "'step' does not rise"),
    ],
)
def test_a_table_with_no_clear_order_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        load(table)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("convert_clock", [pd.DataFrame.copy, replace_steps_with_times])
def test_no_transition_spans_a_gap(seed, convert_clock):
    kept = LOG.sample(frac=0.8, random_state=seed)
    is_complete = USABLE.index.isin(kept.index) & (USABLE.terminated | (USABLE.index + 1).isin(kept.index))
    assert_has_transitions(load(hide_successors(convert_clock(kept))), USABLE[is_complete])


def test_jitter_is_no_gap():
    times = LOG.step + np.random.default_rng(0).uniform(-0.2, 0.2, len(LOG))
    assert_has_transitions(load(BARE_LOG.drop(columns="step").assign(time=times)), USABLE)


def test_irregular_times_need_max_gap():
    times = np.random.default_rng(0).exponential(size=len(LOG)).cumsum()
    table = BARE_LOG.drop(columns="step").assign(time=times)
    with pytest.raises(ValueError, match="'time' is irregular.*max_gap"):
        load(table)
    assert_has_transitions(load(table, max_gap=50), USABLE)


def test_pauses_or_steps_alone_separate_the_episodes():
    timed = hide_successors(replace_steps_with_times(LOG)).drop(columns="episode")
    assert_has_transitions(load(timed.sample(frac=1, random_state=0)), USABLE)
    assert_has_transitions(load(BARE_LOG.drop(columns="episode")), USABLE)


@pytest.mark.parametrize("dropped_columns", [[], ["step"]])
def test_recordings_that_each_count_episodes_from_zero_stay_apart(dropped_columns):
    dataset = load(BARE_LOG.assign(episode=LOG.episode % 6).drop(columns=dropped_columns))
    assert_has_transitions(dataset, USABLE)
    assert len(dataset.start_rows) == 12


@pytest.mark.parametrize(("period", "row_count"), [("1min", 400), ("7min", 100), ("10min", 100), ("1h", 40)])
@pytest.mark.parametrize("ids", [{}, {"episode": "A"}])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_hour_that_repeats_in_autumn_keeps_the_files_order(period, row_count, ids, direction):
    stream = create_autumn_stream(period, row_count)
    dataset = load(hide_successors(stream).assign(**ids)[::direction])
    assert_has_transitions(dataset, stream[:-1])
    assert len(dataset.start_rows) == 1


def test_a_repeated_hour_that_was_sorted_by_local_time_gives_no_false_transition():
    stream = create_autumn_stream("10min", 100)
    dataset = load(hide_successors(stream).sort_values("time", kind="stable"))
    assert_has_transitions(dataset, stream.drop([*range(24, 35), 99]))


def test_exports_that_overlap_by_an_hour_are_not_taken_for_daylight_saving():
    stream = create_stream(start="2026-10-24 22:00")
    overlapping = pd.concat([stream[:300], stream[240:]])
    assert_has_transitions(load(hide_successors(overlapping)), pd.concat([stream[:299], stream[240:399]]))


def test_a_clock_that_is_set_back_cuts_the_episode():
    stream = create_stream()
    times = stream.time - pd.to_timedelta(np.where(stream.index >= 200, 1230, 0), "s")
    assert_has_transitions(load(hide_successors(stream).assign(time=times)), stream.drop([199, 399]))


def test_rows_that_were_written_late_are_sorted_back():
    stream = create_stream()
    late_rows = [50, 51, 200]
    table = pd.concat([stream.drop(late_rows), stream.loc[late_rows]])
    assert_has_transitions(load(hide_successors(table)), stream[:-1])
