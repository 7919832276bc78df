from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plant import (
    assert_has_transitions,
    create_stream,
)

from envs.datasets import load

STREAM = create_stream(row_count=100)
SETTINGS = {"sample_period": 60, "observations": ["level", "flow"], "actions": "valve", "reward": "-abs(next(level))"}


def write_tag(name, times, values, date_format=None):
    Path("tags").mkdir(exist_ok=True)
    table = pd.DataFrame({"Times": times, "Value (%)": values, "Quality": "Good"})
    table.to_csv(f"tags/{name}.csv", index=False, date_format=date_format)


def write_tags(stream=STREAM):
    for name, column in (("level", "obs_0"), ("flow", "obs_1"), ("valve", "action_0")):
        write_tag(name, stream.time, stream[column])


def test_tags_with_other_formats_spans_and_orders_are_joined_over_their_common_span():
    write_tag("level", STREAM.time[5:], STREAM.obs_0[5:], "%m/%d/%Y %H:%M")
    write_tag("flow", STREAM.time[:90][::-1], STREAM.obs_1[:90][::-1], "%d-%b-%y %I:%M:%S %p CST")
    write_tag("valve", STREAM.time, STREAM.action_0)
    write_tag("unused", STREAM.time[:3], 0)
    dataset = load("tags", time_format=["%m/%d/%Y %H:%M", "%d-%b-%y %I:%M:%S %p %Z"], **SETTINGS)
    assert_has_transitions(dataset, STREAM[5:89])
    assert dataset.scaling.obs_names == ("level", "flow")


def test_a_table_of_files_names_the_tags():
    write_tags()
    files = {"level": "tags/level.csv", "flow": "tags/flow.csv", "u": "tags/valve.csv"}
    dataset = load(files, **SETTINGS | {"actions": "u", "filter": "`u.Quality` == 'good'"})
    assert_has_transitions(dataset, STREAM[:-1])


@pytest.mark.parametrize("seed", range(3))
def test_each_row_holds_the_latest_sample_that_is_not_later(seed):
    write_tags()
    rng = np.random.default_rng(seed)
    times = STREAM.time[0] + pd.to_timedelta(rng.integers(5, 40, 400).cumsum() - 60, "s")
    flow = pd.Series(rng.normal(size=400).round(3), times)
    write_tag("flow", times, flow.to_numpy())
    expected = flow.asof(STREAM.time).to_numpy("f")
    np.testing.assert_array_equal(load("tags", **SETTINGS).transitions.obs[:, 1], expected[:-1])


def test_an_outage_cuts_the_episode_unless_max_gap_holds_the_value():
    write_tags()
    flow = STREAM.drop([40, 41, 70])
    write_tag("flow", flow.time, flow.obs_1)
    assert_has_transitions(load("tags", **SETTINGS), STREAM.drop([39, 40, 41, 69, 70, 99]))
    held_flow = load("tags", max_gap=120, **SETTINGS).transitions.obs[:, 1]
    np.testing.assert_array_equal(held_flow, flow.obs_1.reindex(range(99)).ffill().astype("f"))


def test_the_hour_that_repeats_in_autumn_is_left_out():
    stream = create_stream(row_count=300, start=pd.Timestamp("2026-10-25 00:00", tz="Europe/Berlin"))
    write_tags(stream.assign(time=stream.time.dt.tz_localize(None)))
    assert_has_transitions(load("tags", **SETTINGS), stream.drop([*range(119, 240), 299]))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (STREAM.time + pd.Timedelta(days=1), "ends before flow"),
        (STREAM.time.dt.tz_localize("UTC"), "UTC offset"),
        (STREAM.time.dt.strftime("%d/%m/%Y %H:%M"), "flow: 'Times' has '01/03/2026 00:00' in line 2"),
    ],
)
def test_tags_whose_times_do_not_match_are_refused(times, message):
    write_tags()
    write_tag("flow", times, STREAM.obs_1)
    with pytest.raises(ValueError, match=message):
        load("tags", **SETTINGS)


def test_a_sample_period_that_would_exhaust_memory_is_refused():
    write_tags()
    with pytest.raises(ValueError, match="'sample_period' declares so much data"):
        load("tags", **SETTINGS | {"sample_period": 1e-9})
