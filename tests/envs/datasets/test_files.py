import json
from pathlib import Path

import h5py
import pytest
from conftest import SHARED, needs_shared, save_arrays
from plant import (
    assert_has_transitions,
    create_log,
    hide_successors,
    to_arrays,
    write_text,
)

from envs.datasets import load

LOG = create_log()
USABLE = LOG[~LOG.truncated]


def write_episode_files(directory="logs [2026]"):
    """One file for each episode, which nothing but its file sets apart."""
    Path(directory).mkdir()
    paths = [f"{directory}/batch-{episode}.csv" for episode in range(12)]
    for path, (_, episode) in zip(paths, hide_successors(LOG).groupby("episode"), strict=True):
        episode.drop(columns=["episode", "step"]).to_csv(path, index=False)
    return paths


def test_a_list_a_glob_and_a_directory_give_each_file_its_own_episodes():
    paths = write_episode_files()
    write_text("About these logs", "logs [2026]/README.txt")
    write_text("", "logs [2026]/~$batch-0.xlsx")
    glob_toml = write_text('file = "batch-*.csv"', "logs [2026]/glob.toml")
    list_toml = write_text(f"file = {json.dumps(paths + paths[:1])}", "list.toml")
    for source in (paths, "logs [2026]", "logs*/*.csv", glob_toml, list_toml):
        dataset = load(source)
        assert_has_transitions(dataset, USABLE)
        assert len(dataset.start_rows) == 12


def test_files_may_reuse_episode_ids_and_differ_in_format_and_column_order():
    LOG[LOG.episode < 6].to_parquet("first.parquet")
    second = LOG[LOG.episode >= 6].assign(episode=LOG.episode - 6)
    second[second.columns[::-1]].rename(columns=str.upper).to_csv("second.csv")
    assert_has_transitions(load(["first.parquet", "second.csv"]), LOG)


def test_files_of_arrays_need_no_flags():
    log = create_log(trips=0)
    paths = [save_arrays(f"{episode}.npz", **to_arrays(rows)) for episode, rows in log.groupby("episode")]
    assert_has_transitions(load(paths), log[~log.truncated])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs_0,obs_1,action_0,reward\n1,2,0.5,1\n", "batch-3.csv and batch-0.csv differ in the columns terminated"),
        ("obs_0,obs_1,action_0,reward,terminated\n1,?,0.5,1,0\n", r"batch-3.csv: 'obs_1' has '\?' in line 2"),
        ("obs_0,obs_1,action_0,reward,terminated\n1,-9999,0.5,1,0\n", "-9999 in line 2 of batch-3.csv"),
    ],
)
def test_a_faulty_file_among_several_is_named(text, message):
    paths = write_episode_files()
    write_text(text, paths[3])
    with pytest.raises(ValueError, match=message):
        load(paths)


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.h5", "no such file"), ("*.csv", "names no data files"), ("data.pkl", "expected toy-maze"), ([], "paths")],
)
def test_a_source_that_names_no_data_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        load(source)


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5", "log.xlsx", "log.csv.gz"])
def test_files_that_are_not_data_are_named(name):
    save_arrays("log.npz", **to_arrays(LOG, "done"))
    with h5py.File("log.hdf5", "w") as file:
        file.update(to_arrays(LOG, "done"))
    LOG.to_excel("log.xlsx")
    LOG.to_csv("log.csv.gz")
    messages_by_content = {
        Path(name).read_bytes()[:-99]: "cut off",
        b"": "cut off|no rows",
        b"\n<!DOCTYPE html>": "HTML",
        b"version https://git-lfs.github.com/spec/v1\n": "LFS",
    }
    for content, message in messages_by_content.items():
        Path(name).write_bytes(content)
        with pytest.raises(ValueError, match=f"^{name}: .*({message})"):
            load(name)


@needs_shared
def test_public_plant_exports():
    penicillin = load(
        SHARED / "plants/penicillin",
        time="Time Step",
        observations=["pH", "Temperature", "Base flow rate", "Vessel Weight"],
        actions=["Sugar feed rate", "Discharge rate"],
        reward="Yield Per Step",
    )
    assert (penicillin.row_count, len(penicillin.start_rows)) == (2 * 1149, 2)
    boiler = load(
        SHARED / "plants/boiler.csv",
        time="Date",
        time_format="%d-%b-%y %I:%M:%S %p %Z",
        observations=["Boiler_SysHWS_value_f", "Boiler_P1A_Status_value"],
        actions="Boiler1_FireRate_value",
        reward="-abs(next(Boiler_SysHWS_value_f) - 150)",
        action_low=0,
        action_high=100,
    )
    assert (boiler.row_count, len(boiler.start_rows)) == (31 * 96 - 1, 1)
