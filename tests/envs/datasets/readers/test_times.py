import numpy as np
import pandas as pd
import pytest
from plant import assert_has_transitions, create_stream, hide_successors

from envs.datasets import load

STREAM = create_stream(row_count=200, start="2026-01-31 08:30")
TABLE = hide_successors(STREAM)


def assert_is_one_episode(dataset):
    assert_has_transitions(dataset, STREAM[:-1])
    assert len(dataset.start_rows) == 1


def test_dates_that_are_not_iso_need_their_format():
    TABLE[::-1].to_csv("log.csv", date_format="%d/%m/%y %H:%M:%S")
    with pytest.raises(ValueError, match="'time' has '31/01/26.*line 2.*time_format"):
        load("log.csv")
    assert_is_one_episode(load("log.csv", time_format="%d/%m/%y %H:%M:%S"))


@pytest.mark.parametrize("zone", ["CST", "CEST"])
def test_times_with_a_zone_abbreviation(zone):
    TABLE[::-1].to_csv("log.csv", date_format=f"%d-%b-%y %I:%M:%S %p {zone}")
    assert_is_one_episode(load("log.csv", time_format="%d-%b-%y %I:%M:%S %p %Z"))


def test_times_whose_utc_offset_changes():
    stream = create_stream(row_count=200, start=pd.Timestamp("2026-03-29 01:00", tz="Europe/Berlin"))
    hide_successors(stream).to_csv("log.csv")
    assert_has_transitions(load("log.csv"), stream[:-1])


def test_a_date_and_a_time_in_two_columns():
    table = TABLE.assign(date=TABLE.time.dt.strftime("%d.%m.%Y"), time=TABLE.time.dt.strftime("%H:%M"))
    assert_is_one_episode(load(table[::-1], time=["date", "time"], time_format="%d.%m.%Y %H:%M"))


@pytest.mark.parametrize("time_format", ["%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S", "%H%M%S", "%H%M"])
@pytest.mark.parametrize("is_given", [True, False])
def test_times_that_are_packed_as_integers(time_format, is_given):
    table = TABLE.assign(time=TABLE.time.dt.strftime(time_format).astype(int))
    settings = {"time_format": time_format} if is_given else {}
    table.to_csv("log.csv")
    assert_is_one_episode(load("log.csv", **settings))
    assert_is_one_episode(load(table, **settings))


@pytest.mark.parametrize(("start", "period"), [(0, 1), (0, 100), (1_800_000_000, 60), (1_800_000_000 * 10**9, 10**6)])
def test_integers_that_count_time_are_not_unpacked(start, period):
    table = TABLE.assign(time=start + period * np.arange(200)).drop(100)
    assert_has_transitions(load(table), STREAM.drop([99, 100, 199]))
