"""A run learns the same alone, in a thread of a grid, and in a vectorised grid that is split over devices."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import run_script, run_training, save_random_dataset
from scripts import SHORT_FLAGS, TRAINING_SCRIPTS, get_name, prepare_short_run, read_rows

from algorithms import gp_pvp, pvp_sac, pvp_td3, td3
from envs import datasets, runs
from envs.policy import Policy

OBS = np.random.default_rng(0).normal(size=(20, 3))

# Runs a script with every implicit transfer forbidden in its training loop, and prints what the loop does. On a CPU the
# guard does not see transfers to the host, as they copy nothing, so reads of an array's value are recorded too.
GUARDED_SCRIPT = """
import importlib, json, sys
import jax

module = importlib.import_module(sys.argv[1])
loop_name = "train_vectorised" if jax.local_device_count() > 1 else "train_in_threads"
train_runs = getattr(module, loop_name)
array_type = type(jax.numpy.zeros(1))
read_value = array_type._value.fget
run_grid_steps = getattr(module, "run_grid_steps", None)
events = []
device_ids = set()

def record_read(array):
    events.append("read")
    return read_value(array)

def record_devices(args, buffer, states, steps):
    states, metrics = run_grid_steps(args, buffer, states, steps)
    device_ids.update(device.id for device in metrics["td_loss"].devices())
    return states, metrics

def train_guarded(args, buffer, states, chunks, on_chunk):
    jax.config.update("jax_transfer_guard", "disallow")
    array_type._value = property(record_read)
    results = train_runs(args, buffer, states, chunks, lambda _: events.append("chunk"))
    array_type._value = property(read_value)
    jax.config.update("jax_transfer_guard", "allow")
    return results

setattr(module, loop_name, train_guarded)
module.run_grid_steps = record_devices
module.STEP_CHUNK = 10
module.train(module.parse_args(sys.argv[2:]))
print(json.dumps([events, sorted(device_ids)]))
"""


def get_xla_flags(device_count):
    return os.environ.get("XLA_FLAGS", "") + f" --xla_force_host_platform_device_count={device_count}"


def compute_actions(directory, index):
    return Policy.load(f"{directory}/policy-{index}.safetensors")(OBS)


@pytest.mark.parametrize("module", TRAINING_SCRIPTS, ids=get_name)
def test_every_float_flag_takes_several_values(module):
    names = [name for name, annotation in module.Args.__annotations__.items() if "float," in str(annotation)]
    float_names = [name for name, annotation in module.Args.__annotations__.items() if "float" in str(annotation)]
    assert set(float_names) - set(names) <= {"precision"}
    assert {"seed", *names} == set(module.Hyperparameters._fields)
    for name in names:
        args = module.parse_args(["--" + name.replace("_", "-"), "0.25", "0.5"])
        assert [values[name] for values in runs.expand_grid(args, module.Hyperparameters._fields)] == [0.25, 0.5]


def test_every_grid_flag_reaches_its_own_run(monkeypatch):
    """With the paper's settings every flag has an effect."""
    names = [name for name in pvp_td3.Hyperparameters._fields if name != "seed"]
    expand_grid = runs.expand_grid

    def vary_one_flag_at_a_time(args, fields):
        first_values = expand_grid(args, fields)[0]
        return [first_values, *(first_values | {name: 0.05} for name in names)]

    monkeypatch.setattr(runs, "expand_grid", vary_one_flag_at_a_time)
    run_training(
        pvp_td3, *prepare_short_run(pvp_td3), "--paper", "--alpha", 0.1, "--prior-mean", -9, "--gamma", 0.9, 0.05
    )
    for index, name in enumerate(names, 1):
        assert (compute_actions("run", index) != compute_actions("run", 0)).any(), name


def test_a_grid_over_the_discount_and_a_rate_equals_single_runs():
    flags = prepare_short_run(pvp_td3)
    summary = run_training(pvp_td3, *flags, "--gamma", 0.5, 0.9, "--tau", 0.02, 0.5, "--steps", 20)
    assert [(run["gamma"], run["tau"]) for run in summary["runs"]] == [(0.5, 0.02), (0.5, 0.5), (0.9, 0.02), (0.9, 0.5)]
    run_training(pvp_td3, "--out", "run", "--resume", "--steps", 40)
    run_training(pvp_td3, *flags, "--gamma", 0.9, "--tau", 0.5, "--out", "single")
    np.testing.assert_array_equal(compute_actions("run", 3), compute_actions("single", 0))
    assert len({compute_actions("run", index).tobytes() for index in range(4)}) == 4


def test_a_grid_on_several_devices_survives_a_divergence():
    flags = [*prepare_short_run(pvp_td3), "--seed", 0, 1, "--alpha", 1e38, 0.01]
    result = run_script("algorithms/pvp_td3.py", *flags, XLA_FLAGS=get_xla_flags(3))
    assert result.returncode == 1
    assert "runs [0, 2] went non-finite" in result.stderr
    assert "Traceback" not in result.stderr
    summary = json.loads(Path("run/summary.json").read_text())
    results = [(run["seed"], run["alpha"], run["steps"]) for run in summary["runs"]]
    assert results == [(0, 1e38, 0), (0, 0.01, 40), (1, 1e38, 0), (1, 0.01, 40)]
    run_training(pvp_td3, *flags, "--seed", 1, "--alpha", 0.01, "--out", "single")
    np.testing.assert_allclose(compute_actions("run", 3), compute_actions("single", 0), atol=1e-5)


@pytest.mark.parametrize(("module", "device_count"), [(td3, 1), (pvp_sac, 3), (gp_pvp, 1)])
def test_a_grid_stays_on_its_devices_between_evaluations_and_equals_single_runs(module, device_count):
    flags = [*prepare_short_run(module), "--eval-every", 40]
    grid_flags = ["--seed", 0, 1, "--actor-lr", 1e-3, 3e-3]
    command = [sys.executable, "-c", GUARDED_SCRIPT, module.__name__, *map(str, flags + grid_flags)]
    variables = os.environ | {"XLA_FLAGS": get_xla_flags(device_count)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    events, device_ids = json.loads(result.stdout.splitlines()[-1])
    assert events[:4] == ["chunk"] * 4
    if device_count > 1:  # An array on one CPU device is read through the buffer protocol.
        assert set(events[4:]) == {"read"}
        assert device_ids == list(range(device_count))

    run_training(module, *flags, "--seed", 1, "--actor-lr", 3e-3, "--out", "single")
    np.testing.assert_allclose(compute_actions("run", 3), compute_actions("single", 0), atol=1e-5)
    assert read_rows("run")[3]["q"] == pytest.approx(read_rows("single")[0]["q"], rel=1e-4)


def test_tracking_logs_one_grouped_run_for_each_run_of_a_grid(monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(Path.cwd())}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    log = wandb.Run.log
    groups = set()
    logged = []

    def record_and_log(run, row, step):
        groups.add(run.group)
        logged.append((run.config["seed"], step))
        log(run, row, step)

    monkeypatch.setattr(wandb.Run, "log", record_and_log)
    flags = ["--dataset", save_random_dataset(), *SHORT_FLAGS, "--steps", 40, "--seed", 0, 1]
    run_training(td3, *flags, "--track", "--out", "run")
    wandb.teardown()
    assert logged == [(0, 20), (1, 20), (0, 40), (1, 40)]
    assert len(groups) == 1
    assert len(list(Path("run/wandb").glob("offline-run-*/*.wandb"))) == 2


@pytest.mark.parametrize(
    ("step_count", "expected_lengths"),
    [(1, {1}), (99, {99}), (150, {75}), (625, {25}), (2500, {100}), (211, {100, 11})],
)
def test_chunks_hold_every_step_once_in_as_few_lengths_as_possible(step_count, expected_lengths):
    chunks = td3.split_steps(8, 7 + step_count)
    assert np.concatenate(chunks).tolist() == list(range(8, 8 + step_count))
    assert set(map(len, chunks)) == expected_lengths


@pytest.mark.parametrize("module", [td3, gp_pvp], ids=get_name)
@pytest.mark.parametrize("row_count", [64, 137, 301, 1234])
def test_a_default_run_compiles_one_length_of_chunk(module, row_count):
    rng = np.random.default_rng(row_count)
    columns = {name: rng.normal(size=row_count) for name in ("obs", "action", "reward")}
    args = module.resolve_defaults(module.Args(), datasets.load(columns | {"terminal": np.ones(row_count)}))
    assert args.steps % args.eval_every == 0
    assert len(set(map(len, module.split_steps(1, args.eval_every)))) == 1
