"""What a run leaves behind, and resuming it after interruptions and damage."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import build_command, read_files, run_script, run_training, save_random_dataset
from scripts import (
    ALL_SCRIPTS,
    SHORT_FLAGS,
    TRAINING_SCRIPTS,
    get_name,
    prepare_short_run,
    read_results,
    read_rows,
)

from algorithms import gp_pvp, pvp_td3, sac, td3
from envs import runs
from envs.policy import Policy


def truncate_file(path):
    os.truncate(path, Path(path).stat().st_size // 2)


def parse_advice(refusal):
    """The flags of the command that a refusal suggests."""
    command = str(refusal.value).split("To start from it: ")[1]
    return shlex.split(command)[2:]


def wait_for_rows(process, path, row_count):
    while process.poll() is None and not (path.exists() and path.read_text().count("\n") >= row_count):
        time.sleep(0.005)


@pytest.mark.parametrize("module", [pvp_td3, sac, gp_pvp], ids=get_name)
def test_an_extended_run_equals_an_uninterrupted_one(module):
    flags = [*prepare_short_run(module), "--seed", 0, 1]
    extended = "lr [3e-4] 100% #1?/extended"
    run_training(module, *flags, "--steps", 60, "--out", "reference")
    run_training(module, *flags, "--steps", 20, "--out", extended)
    with Path(extended, "metrics.jsonl").open("a") as file:
        file.write('{"run": 0, "step": 40}\n{"run": 1, "st')  # The checkpoint has the valid rows.
    summary = run_training(module, "--steps", 60, "--out", extended, "--resume")
    results = read_results("reference")
    assert read_results(extended) == results
    assert results["policy-0.safetensors"] != results["policy-1.safetensors"]
    assert summary["runs"][0]["return"] is None
    assert summary["runs"][0]["steps"] == 60


def test_signals_and_a_full_disk_lose_nothing():
    flags = ["--dataset", save_random_dataset(), *SHORT_FLAGS, "--steps", 400, "--seed", 0, 1]
    run_training(td3, *flags, "--out", "reference")
    command = build_command("algorithms/td3.py", *flags, "--out", "interrupted", "--resume")
    rng = random.Random(0)
    for row_count, stop_signal in ((2, signal.SIGKILL), (8, signal.SIGINT), (14, signal.SIGTERM)):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            wait_for_rows(process, Path("interrupted/metrics.jsonl"), row_count)
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(stop_signal)
    with_full_disk = subprocess.run(["sh", "-c", 'ulimit -f 16; exec "$@"', "sh", *command], capture_output=True)
    assert with_full_disk.returncode == 1
    assert not Path("interrupted/summary.json").exists()
    run_training(td3, *flags, "--out", "interrupted", "--resume")
    assert read_results("interrupted") == read_results("reference")


def test_identical_commands_on_named_columns_write_identical_bytes():
    """The second runs in another process, with another hash seed and with JAX's 64-bit mode on."""
    columns = ["obs_0", "obs_1", "action_0", "reward"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(64, 4)), columns=columns)
    frame.assign(timeout=np.arange(64) % 8 == 7).to_csv("logs.csv", index=False)
    flags = ["--dataset", "logs.csv", *SHORT_FLAGS, "--steps", 40, "--seed", 0, 1, 2]
    run_training(pvp_td3, *flags, "--out", "first")
    result = run_script("algorithms/pvp_td3.py", *flags, "--out", "second", PYTHONHASHSEED="1", JAX_ENABLE_X64="1")
    assert result.returncode == 0, result.stderr
    assert Policy.load("first/policy-0.safetensors").scaling.obs_names
    assert read_results("first") == read_results("second")
    assert read_files("first/checkpoints") == read_files("second/checkpoints")


@pytest.mark.parametrize("module", ALL_SCRIPTS, ids=get_name)
def test_jax_64_bit_mode_changes_nothing(module):
    flags = [*prepare_short_run(module), "--seed", 0, 1]
    run_training(module, *flags)
    jax.config.update("jax_enable_x64", True)  # As JAX_ENABLE_X64 does, for every thread.
    try:
        run_training(module, *flags, "--out", "x64")
    finally:
        jax.config.update("jax_enable_x64", False)
    assert read_results("x64") == read_results("run")


def test_a_late_divergence_keeps_the_last_finite_policy(monkeypatch):
    flags = prepare_short_run(td3)
    run_training(td3, *flags, "--steps", 20)
    finite_policy = Path("run/policy-0.safetensors").read_bytes()
    run_train_steps = td3.run_train_steps

    def run_diverging_steps(*arguments):
        return jax.tree.map(lambda leaf: leaf * np.nan, run_train_steps(*arguments))

    monkeypatch.setattr(td3, "run_train_steps", run_diverging_steps)
    summary = run_training(td3, *flags, "--steps", 60, "--resume")
    (run,) = summary["runs"]
    assert run["diverged"]
    assert run["steps"] == 20
    assert Path("run", run["policy"]).read_bytes() == finite_policy
    with pytest.raises(ValueError, match=r"runs \[0\] went non-finite"):
        runs.check_convergence(summary)

    Path("run/policy-0.safetensors").unlink()
    run_training(td3, "--out", "run", "--resume")
    assert Path("run/policy-0.safetensors").read_bytes() == finite_policy


def test_a_run_is_never_overwritten_or_resumed_as_another():
    flags = prepare_short_run(td3)
    run_training(td3, *flags)
    files = read_files("run")
    for extra_flags, message in [
        ([], "not empty"),
        (["--resume", "--tau", 0.5], "tau was .*, now 0.5"),
        (["--resume", "--seed", 0, 1], r"seed was \[0\], now \[0, 1\]"),
        (["--resume", "--steps", 20], "already run 40"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_training(td3, *flags, *extra_flags)
    with pytest.raises(ValueError, match="other code trained it"):
        run_training(pvp_td3, *flags, "--resume")
    save_random_dataset(seed=1)
    with pytest.raises(ValueError, match="fingerprint was"):
        run_training(td3, *flags, "--resume")
    assert read_files("run") == files


def test_evaluating_a_policy_does_not_replace_a_training_run():
    run_training(gp_pvp, *prepare_short_run(gp_pvp))
    files = read_files("run")
    with pytest.raises(ValueError, match="policy was None"):
        run_training(gp_pvp, "--out", "run", "--resume", "--policy", "run/policy-0.safetensors")
    assert read_files("run") == files


@pytest.mark.parametrize("preset", [[], ["--paper"]])
def test_the_advice_in_a_refusal_keeps_every_setting(preset):
    settings = ["--alpha", 0.1, 0.3, "--seed", 4, "--gamma", 0.8, "--prior-mean=-1e-05", "--lookahead", 3, *preset]
    save_random_dataset()
    dataset = Path("data.npz").rename("the plant's $logs.npz")
    run_training(pvp_td3, "--dataset", dataset, *SHORT_FLAGS, *settings, "--steps", 20, "--out", "a run")
    with pytest.raises(ValueError, match="tau was") as refusal:
        run_training(pvp_td3, "--out", "a run", "--resume", "--tau", 0.5)
    advised = vars(pvp_td3.parse_args(parse_advice(refusal)))
    stored = vars(pvp_td3.parse_args(["--out", "a run", "--resume"]))
    assert advised == stored | {"tau": 0.5, "init": "a run", "out": None, "resume": False}
    assert (advised["alpha"], advised["batch_size"]) == ((0.1, 0.3), 16)


def test_the_advice_for_other_data_drops_the_old_prior_mean():
    run_training(pvp_td3, *prepare_short_run(pvp_td3))
    save_random_dataset(seed=1)
    with pytest.raises(ValueError, match="fingerprint was") as refusal:
        run_training(pvp_td3, "--out", "run", "--resume")
    assert pvp_td3.parse_args(parse_advice(refusal)).prior_mean is None


@pytest.mark.parametrize("module", ALL_SCRIPTS, ids=get_name)
def test_no_missing_file_or_second_command_damages_a_run(module, monkeypatch):
    flags = prepare_short_run(module)
    save_checkpoint = runs.RunDirectory.save_checkpoint
    refusals = []

    def start_second_command(run, states):
        monkeypatch.setattr("sys.argv", ["script", "--out", "run", "--resume"])
        with pytest.raises(SystemExit, match="another command") as refusal:
            module.main()
        refusals.append(refusal)
        save_checkpoint(run, states)

    with monkeypatch.context() as patch:
        patch.setattr(runs.RunDirectory, "save_checkpoint", start_second_command)
        summary = run_training(module, *flags, "--resume")  # As a job that was killed before its first write restarts.
    assert refusals
    files = read_files("run")

    Path("run/metrics.jsonl").unlink()
    assert run_training(module, "--out", "run", "--resume") == summary
    assert read_files("run") == files

    shutil.rmtree("run/checkpoints")
    del files["checkpoints/latest.msgpack"]
    with pytest.raises(ValueError, match="checkpoint is gone.*--init run"):
        run_training(module, "--out", "run", "--resume")
    with pytest.raises(ValueError, match="finds no run in --out rnu"):
        run_training(module, "--out", "rnu", "--resume", "--steps", 80)
    assert read_files("run") == files
    assert not Path("rnu").exists()


@pytest.mark.parametrize("module", TRAINING_SCRIPTS, ids=get_name)
def test_resuming_rebuilds_deleted_and_truncated_files_from_the_checkpoint(module):
    run_training(module, *prepare_short_run(module), "--seed", 0, 1)
    results = read_results("run")
    Path("run/policy-0.safetensors").unlink()
    Path("run/figure.png").unlink()
    for name in ("policy-1.safetensors", "summary.json", "metrics.jsonl"):
        truncate_file(Path("run", name))
    run_training(module, "--out", "run", "--resume")
    assert read_results("run") == results
    assert Path("run/figure.png").exists()


@pytest.mark.parametrize("name", ["checkpoints/latest.msgpack", "config.json"])
def test_a_truncated_file_is_named_and_the_policy_stays_usable(name, capsys):
    flags = prepare_short_run(pvp_td3)
    run_training(pvp_td3, *flags)
    path = Path("run", name)
    content = path.read_bytes()
    for length in (0, 1, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        files = read_files("run")
        with pytest.raises(ValueError, match=f"run/{name} is damaged.*--init run"):
            run_training(pvp_td3, "--out", "run", "--resume")
        assert read_files("run") == files

    new_flags = ["--dataset", "data.npz", "--batch-size", 16, "--steps", 20, "--actor-lr", 1e-30, "--out", "new"]
    run_training(pvp_td3, "--init", "run", *new_flags)
    assert f"run/{name} is damaged" in capsys.readouterr().err
    obs = np.random.default_rng(0).normal(size=(20, 3))
    expected = Policy.load("run/policy-0.safetensors")(obs)
    np.testing.assert_allclose(Policy.load("new/policy-0.safetensors")(obs), expected, atol=1e-5)


@pytest.mark.parametrize("module", ALL_SCRIPTS, ids=get_name)
def test_a_run_resumes_from_other_directories(module, monkeypatch):
    flags = prepare_short_run(module)
    expected = run_training(module, *flags, "--steps", 60, "--out", "reference")["runs"][0]
    run_training(module, *flags, "--steps", 20)
    Path("a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    save_random_dataset(seed=1)  # Another file of the same name.
    run_training(module, "--out", "../../run", "--resume", "--steps", 40)
    monkeypatch.chdir("../../run")
    (run,) = run_training(module, "--out", ".", "--resume", "--steps", 60)["runs"]
    assert run | {"policy": None} == expected | {"policy": None}


def test_a_run_resumes_after_its_project_is_moved(monkeypatch):
    Path("project").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("project")
        run_training(td3, *prepare_short_run(td3), "--steps", 20)
    Path("project").rename("moved")
    run_training(td3, "--out", "moved/run", "--resume", "--steps", 40)
    assert [row["step"] for row in read_rows("moved/run")] == [20, 40]


def test_a_directory_named_like_the_maze_is_not_taken_for_its_data(monkeypatch):
    run_training(td3, *SHORT_FLAGS, "--steps", 20, "--out", "toy-maze")
    monkeypatch.chdir("toy-maze")
    assert td3.parse_args(["--out", ".", "--resume"]).dataset == "toy-maze"


def test_paper_with_resume_keeps_the_stored_settings():
    run_training(pvp_td3, "--paper", *prepare_short_run(pvp_td3), "--steps", 20, "--alpha", 0.5)
    (run,) = run_training(pvp_td3, "--paper", "--out", "run", "--resume", "--steps", 40)["runs"]
    assert (run["steps"], run["alpha"]) == (40, 0.5)


def test_a_later_format_is_refused():
    run_training(td3, *prepare_short_run(td3))
    path = Path("run/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="config.json has format version 99"):
        run_training(td3, "--out", "run", "--resume")
