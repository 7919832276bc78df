"""Runs that earlier releases stored.

Never regenerate tests/format-*: every later release must read those directories as they are. They omit figure.png,
and every script.py but that of format-3/pvp_td3, which stands for a user's fork of 0.6.0.
"""

import json
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import ROOT, read_files, run_training
from flax import serialization
from scripts import create_fork, create_state, import_script, prepare_short_run, read_results, read_rows

from algorithms import gp_pvp, mb_pvp, pvp_sac, pvp_td3, sac, td3
from envs import datasets, runs
from envs.commands import score_policy
from envs.policy import Policy, get_dense_layers
from envs.runs import checkpoint

FORMAT_1 = {"0.1.0": ROOT / "tests/format-1", "40af941": ROOT / "tests/format-1/40af941"}
FORMAT_2 = ROOT / "tests/format-2"
MAZE_SAMPLES = {"td3": td3, "sac": sac, "pvp_td3": pvp_td3, "pvp_sac": pvp_sac, "gp_pvp": gp_pvp}
FORMAT_3 = ROOT / "tests/format-3"
FORMAT_3_SAMPLES = MAZE_SAMPLES | {"mb_pvp": mb_pvp}
FORMAT_2_SAMPLES = MAZE_SAMPLES | {"paper": pvp_td3, "loop": pvp_td3}


def copy_samples(directory):
    shutil.copytree(directory, ".", dirs_exist_ok=True)


def read_raw_checkpoint(directory):
    return serialization.msgpack_restore(Path(directory, checkpoint.FILE_NAME).read_bytes())


def edit_config(directory, **entries):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("release", FORMAT_1)
@pytest.mark.parametrize("name", MAZE_SAMPLES)
def test_a_format_1_run_is_scored_and_starts_a_new_run(name, release):
    copy_samples(FORMAT_1[release])
    module = MAZE_SAMPLES[name]
    files = read_files(name)
    with pytest.raises(ValueError, match="other code trained it") as refusal:
        run_training(module, "--out", name, "--resume", "--steps", 400)
    _, script, *flags = shlex.split(str(refusal.value).split("To start from it: ")[1])
    maze = datasets.load("toy-maze")
    _, state = create_state(module, module.parse_args(flags), maze)
    assert script == module.__file__
    assert read_files(name) == files

    (stored,) = json.loads(Path(name, "summary.json").read_text())["runs"]
    policy_path = Path(name, stored["policy"])
    metrics = score_policy.score_policy(score_policy.Args(policy_path, dataset="toy-maze"))
    assert metrics["return"] == pytest.approx(stored["return"], abs=0.011)
    obs = maze.transitions.obs
    np.testing.assert_allclose(module.export(maze, state.actor.params)(obs), Policy.load(policy_path)(obs), atol=1e-5)


@pytest.mark.parametrize("release", FORMAT_1)
def test_a_format_1_checkpoint_holds_the_stored_policy_and_gives_its_critics(release):
    directory = FORMAT_1[release] / "pvp_td3"
    stored = checkpoint.read_format_1_state(directory, 0)
    policy = Policy.load(directory / "policy-0.safetensors")
    jax.tree.map(np.testing.assert_array_equal, get_dense_layers(stored["policy"]), policy.layers)
    _, state = create_state(pvp_td3, pvp_td3.parse_args(["--init", str(directory)]), datasets.load("toy-maze"))
    last_weight, _ = get_dense_layers(state.critics.params)[-1]
    stored_weight, _ = get_dense_layers(stored["critics"]["params"])[-1]
    np.testing.assert_array_equal(last_weight, stored_weight)


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*"])
def test_a_damaged_format_1_checkpoint_is_named_and_the_policy_stays_usable(pattern, capsys):
    copy_samples(FORMAT_1["0.1.0"])
    for path in Path("td3/checkpoints/200/default").glob(pattern):
        path.write_bytes(path.read_bytes()[:20])
    maze = datasets.load("toy-maze")
    _, state = create_state(td3, td3.parse_args(["--init", "td3"]), maze)
    assert "checkpoints/200/default is damaged" in capsys.readouterr().err
    obs = maze.transitions.obs
    expected = Policy.load("td3/policy-0.safetensors")(obs)
    np.testing.assert_allclose(td3.export(maze, state.policy)(obs), expected, atol=1e-5)


@pytest.mark.parametrize("name", FORMAT_2_SAMPLES)
def test_a_run_of_0_5_0_resumes_with_its_state_and_says_what_changes(name, capsys, monkeypatch):
    copy_samples(FORMAT_2)
    module = FORMAT_2_SAMPLES[name]
    stored_states = read_raw_checkpoint(name)["0"]
    stored_rows = read_rows(name)
    stored_checksum = Policy.load(f"{name}/policy-0.safetensors").compute_checksum()
    train_in_threads = module.train_in_threads
    restored_states = []

    def record_states(args, buffer, states, *arguments):
        restored_states.extend(map(serialization.to_state_dict, states))
        return train_in_threads(args, buffer, states, *arguments)

    run_training(module, "--out", name, "--resume")
    assert "Migrating a run of release 0.5.0" in capsys.readouterr().err
    assert Policy.load(f"{name}/policy-0.safetensors").compute_checksum() == stored_checksum

    monkeypatch.setattr(module, "train_in_threads", record_states)
    summary = run_training(module, "--out", name, "--resume", "--steps", 300)
    assert "Migrating" not in capsys.readouterr().err
    assert {(run["steps"], run["diverged"]) for run in summary["runs"]} == {(300, False)}
    assert read_rows(name)[: len(stored_rows)] == stored_rows
    for stored, restored in zip(stored_states.values(), restored_states, strict=True):
        scalars = stored.pop("run")
        jax.tree.map(np.testing.assert_array_equal, stored, {field: restored[field] for field in stored})
        for old_name, new_name in {"centre": "value_offset", "unit": "value_scale", "td_error": "td_error"}.items():
            assert restored.get(new_name) == scalars.get(old_name)


def test_a_run_of_0_5_0_keeps_its_inputs_on_logs_that_now_get_history(capsys, monkeypatch):
    copy_samples(FORMAT_2)
    lag_count = datasets.load("loop.csv").lag_count
    assert lag_count > 0
    monkeypatch.chdir("td3")  # Format 2 records no working directory.
    run_training(pvp_td3, "--out", "../loop", "--resume", "--steps", 300)
    assert "keeps history = 0" in capsys.readouterr().err
    run_training(pvp_td3, "--out", "../loop", "--resume", "--steps", 400)
    assert Policy.load("../loop/policy-0.safetensors").lag_count == 0

    dataset = datasets.load("../loop.csv")
    _, state = create_state(pvp_td3, pvp_td3.parse_args(["--init", "../loop"]), dataset)
    rows = np.arange(0, dataset.row_count, 50)
    actions = dataset.compute_scaled_actions(pvp_td3.export(dataset, state.policy), rows)
    expected = dataset.compute_scaled_actions(Policy.load("../loop/policy-0.safetensors"), rows)
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_migrating_keeps_the_last_finite_policy_of_a_diverged_run():
    """Format 2 stores the non-finite state."""
    copy_samples(FORMAT_2)
    content = read_raw_checkpoint("pvp_td3")
    diverged_state = content["0"]["1"]
    diverged_state["policy"] = jax.tree.map(lambda leaf: leaf * np.nan, diverged_state["policy"])
    diverged_state["actor"]["params"] = diverged_state["policy"]
    rows = read_rows("pvp_td3")
    rows[-1] = {"run": 1, "alpha": 0.1, "seed": 0, "step": 200, "diverged": True}
    content["1"] = checkpoint.format_rows(rows)
    Path("pvp_td3", checkpoint.FILE_NAME).write_bytes(serialization.msgpack_serialize(content))
    finite_policy = Path("pvp_td3/policy-1.safetensors").read_bytes()
    for steps in (300, 400):
        summary = run_training(pvp_td3, "--out", "pvp_td3", "--resume", "--steps", steps)
        assert [run["steps"] for run in summary["runs"]] == [steps, 100]
        assert Path("pvp_td3/policy-1.safetensors").read_bytes() == finite_policy


def test_no_fork_is_migrated_and_no_fork_migrates_a_run():
    copy_samples(FORMAT_2)
    edit_config("sac", script=12345)
    with pytest.raises(ValueError, match="other code trained it"):
        run_training(sac, "--out", "sac", "--resume")
    fork = create_fork("td3", ("TARGET_NOISE_CLIP = 0.5", "TARGET_NOISE_CLIP = 0.4"))
    with pytest.raises(ValueError, match="other code trained it"):
        run_training(fork, "--out", "td3", "--resume")


def test_an_upgrade_is_announced_and_keeps_the_earlier_script(capsys):
    flags = prepare_short_run(td3)
    run_training(td3, *flags, "--out", "reference")
    run_training(td3, *flags, "--steps", 20)
    edit_config("run", script=12345)
    with pytest.raises(ValueError, match="other code trained it"):  # Within one release, that is an edit.
        run_training(td3, *flags, "--resume")

    edit_config("run", versions={"pvp-offline-rl": "0.0.1"})
    Path("run/script.py").write_text("# The earlier release's script.")
    run_training(td3, *flags, "--resume")
    assert "Release 0.0.1 began this run" in capsys.readouterr().err
    assert Path("run/script-until-step-20.py").read_text() == "# The earlier release's script."
    assert read_results("run") == read_results("reference")


def test_a_fork_is_told_when_another_release_runs_it(capsys):
    fork = create_fork("td3")
    run_training(fork, *prepare_short_run(td3), "--steps", 20)
    edit_config("run", versions={"pvp-offline-rl": "0.0.1"})
    run_training(fork, "--out", "run", "--resume", "--steps", 40)
    assert "may differ from an uninterrupted run" in capsys.readouterr().err


@pytest.mark.parametrize("name", FORMAT_3_SAMPLES)
def test_a_format_3_run_resumes_after_an_upgrade(name):
    copy_samples(FORMAT_3)
    edit_config(name, versions={"pvp-offline-rl": "0.0.1"})  # Another release than the installed one.
    stored_rows = read_rows(name)
    policy_path = Path(name, "policy-0.safetensors")
    stored_checksum = Policy.load(policy_path).compute_checksum()
    policy_path.unlink()
    run_training(FORMAT_3_SAMPLES[name], "--out", name, "--resume")
    assert Policy.load(policy_path).compute_checksum() == stored_checksum
    (run,) = run_training(FORMAT_3_SAMPLES[name], "--out", name, "--resume", "--steps", 40)["runs"]
    assert (run["steps"], run["diverged"]) == (40, False)
    assert read_rows(name)[:-1] == stored_rows


def test_a_stored_script_of_0_6_0_still_resumes_and_starts_runs(monkeypatch):
    """It fails if a change to envs.datasets, envs.policy or envs.runs would break users' forks."""
    copy_samples(FORMAT_3)
    script = import_script("pvp_td3/script.py")
    monkeypatch.setattr("sys.argv", ["script.py", "--out", "pvp_td3", "--resume", "--steps", "40"])
    script.main()
    assert [(row["step"], row["diverged"]) for row in read_rows("pvp_td3")] == [(20, False), (40, False)]

    run_training(script, "--init", "pvp_td3", "--batch-size", 8, "--steps", 20, "--actor-lr", 1e-30, "--out", "new")
    obs = datasets.load("toy-maze").transitions.obs
    expected = Policy.load("pvp_td3/policy-0.safetensors")(obs)
    np.testing.assert_allclose(Policy.load("new/policy-0.safetensors")(obs), expected, atol=1e-5)


@pytest.mark.parametrize("module", [datasets, runs], ids=lambda module: module.__name__)
def test_every_exported_name_is_documented(module):
    section = (ROOT / "docs/runs.md").read_text().split(f"### `{module.__name__}`")[1].split("###")[0]
    assert [name for name in module.__all__ if f"`{name}" not in section] == []
