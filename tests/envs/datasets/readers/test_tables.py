"""DataFrames, Parquet, JSON Lines and Excel."""

import json
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plant import (
    assert_has_transitions,
    create_log,
    hide_successors,
    replace_steps_with_times,
    to_arrays,
    write_text,
)

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]
TIMED_TABLE = hide_successors(replace_steps_with_times(LOG))


def test_list_columns_pandas_indexes_and_uuids():
    lists = {name: list(values) for name, values in to_arrays(LOG, "terminated", "episode").items()}
    assert_has_transitions(load(pa.table(lists)), USABLE)
    assert_has_transitions(load(TIMED_TABLE.set_index(["episode", "timestamp"])[::-1]), USABLE)
    assert_has_transitions(load(TIMED_TABLE.set_index("timestamp").rename_axis(None)[::-1]), USABLE)
    assert_has_transitions(load(LOG.assign(episode=[UUID(int=episode) for episode in LOG.episode])), LOG)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (LOG.assign(reward=LOG.reward.astype(object).where(LOG.index != 3, "?")), r"'reward' has '\?' in row 3"),
        (LOG.assign(terminated=np.where(LOG.index == 3, "maybe", "no")), "'terminated' has 'maybe' in row 3"),
        (LOG[:0], "no rows"),
        (LOG.assign(episode=[[1]] * len(LOG)), "'episode' holds list"),
    ],
)
def test_a_faulty_frame_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        load(table)


def test_json_lines_with_lists_nested_objects_and_a_null():
    records = [
        {"episode": row.episode, "obs": [row.obs_0, row.obs_1], "action": None if row.truncated else [row.action_0]}
        | {"next": {"reward": row.reward, "terminated": row.terminated}}
        for row in LOG.itertuples()
    ]
    assert_has_transitions(load(write_text("\n".join(map(json.dumps, records)), "log.jsonl")), USABLE)


def test_json_lines_with_a_nan_or_a_faulty_line():
    lines = [json.dumps(record) for record in LOG.assign(reward=LOG.reward.where(LOG.index != 3)).to_dict("records")]
    assert_has_transitions(load(write_text("\n".join(lines), "log.jsonl")), LOG.drop(3))
    with pytest.raises(ValueError, match="line 3 is not JSON"):
        load(write_text(f"{lines[0]}\n\n{lines[1][:-9]}", "log.jsonl"))


def test_a_workbook_with_a_title_and_a_sheet_of_notes():
    with pd.ExcelWriter("log.xlsx") as workbook:
        pd.DataFrame({"Author": ["operator"], "Site": ["north"]}).to_excel(workbook, sheet_name="Notes")
        TIMED_TABLE[::-1].to_excel(workbook, sheet_name="Log", startrow=2, startcol=1, index=False)
        workbook.sheets["Log"]["A1"] = "Trend export"
    assert_has_transitions(load("log.xlsx"), USABLE)


def test_a_workbook_with_two_logs_needs_its_sheet_named():
    faulty = LOG.assign(reward=LOG.reward.astype(object).where(LOG.index != 3, "?"))
    with pd.ExcelWriter("log.xlsx") as workbook:
        faulty.to_excel(workbook, sheet_name="Raw", startrow=2)
        LOG.to_excel(workbook, sheet_name="Clean")
    with pytest.raises(ValueError, match="Raw, Clean could each hold the log; set `sheet`"):
        load("log.xlsx")
    with pytest.raises(ValueError, match=r"'reward' has '\?' in row 7"):
        load("log.xlsx", sheet="Raw")
    assert_has_transitions(load("log.xlsx", sheet="Clean"), LOG)


def test_settings_in_a_parquet_file_are_defaults_and_never_name_an_env():
    stored = {
        "observations": ["level", "obs_1"],
        "action_low": -1,
        "action_high": 1,
        "history": 2,
        "env": "absent:A-v0",
    }
    table = pa.table(hide_successors(LOG).rename(columns={"obs_0": "level"}))
    pq.write_table(table.replace_schema_metadata({"pvp_offline_rl.settings": json.dumps(stored)}), "log.parquet")
    dataset = load("log.parquet")
    assert_has_transitions(dataset, USABLE)
    assert (dataset.lag_count, dataset.simulator) == (2, None)
    assert load("log.parquet", obs="level", history=0).obs_size == 1
