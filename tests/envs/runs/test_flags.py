"""Flags are checked before training, from the command line and from Python."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import ROOT
from scripts import ALL_SCRIPTS, get_name

from algorithms import policy_evaluation, pvp_sac, pvp_td3
from envs import runs


def test_python_callers_may_give_one_value_or_any_sequence():
    expected = pvp_td3.parse_args(["--seed=1"])
    assert pvp_td3.Args(alpha=1e-3, seed=1) == expected
    assert pvp_td3.Args(alpha=[1e-3], seed=(1,), hidden=128.0, lookahead=np.int64(2)) == expected
    assert pvp_td3.Args(seed=range(2), tau=np.array([0.5, 1])) == pvp_td3.Args(seed=(0, 1), tau=(0.5, 1.0))
    assert policy_evaluation.Args(policy="given.safetensors").policy == ("given.safetensors",)


@pytest.mark.parametrize(
    "flag", ["--alpha=-1", "--gamma=1.5", "--batch-size=0", "--alpha=nan", "--prior-mean=inf", "--steps=0", "--seed=-1"]
)
def test_a_flag_out_of_range_gives_a_short_message(flag, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["pvp_td3.py", flag])
    with pytest.raises(SystemExit, match="2"):
        pvp_td3.main()
    assert f"{flag.split('=')[0]} must be" in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize("module", ALL_SCRIPTS, ids=get_name)
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("hidden", 1.5, "must be a whole number"),
        ("seed", [0, 0.5], "must be a whole number"),
        ("steps", "100", "must be a finite number"),
        ("hidden", None, "must be a finite number"),
        ("hidden", [16, 32], "takes one value"),
        ("seed", [], "must have at least one value"),
        ("resume", "no", "must be True or False"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(module, name, value, message):
    with pytest.raises(ValueError, match=f"--{name} {message}"):
        module.Args(**{name: value})


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="--precision must be one of bfloat16, float32"):
        pvp_td3.Args(precision="float16")


def test_the_last_flag_of_a_grid_varies_fastest():
    grid = runs.expand_grid(pvp_td3.Args(seed=(0, 1), tau=(0.1, 0.2)), ["seed", "alpha", "tau"])
    assert [tuple(values.values()) for values in grid] == [(seed, 1e-3, tau) for seed in (0, 1) for tau in (0.1, 0.2)]


def test_paper_settings_and_overrides():
    shared = {"hidden": 256, "batch_size": 256, "tau": 0.005, "critic_lr": 3e-4, "pseudo_actions": 10, "lookahead": 1}
    shared |= {"plain": True, "precision": "float32", "average_rate": 1, "alpha": 1e-3}
    td3_settings = {"depth": (2,), "actor_lr": 3e-4, "actor_every": 2, "pseudo_noise": 0.2, "target_noise": 0.01}
    sac_settings = {"depth": (3,), "actor_lr": 3e-5, "actor_every": 1, "target_entropy": -1}
    assert vars(pvp_td3.parse_args(["--paper"])).items() >= (shared | td3_settings).items()
    overridden = pvp_sac.parse_args(["--paper", "--hidden", "128"])  # The default, which is not the paper's.
    assert vars(overridden).items() >= (shared | sac_settings | {"hidden": 128}).items()
    assert pvp_sac.parse_args(["--paper", "--dataset", "halfcheetah-medium-v2"]).alpha == 1e-4


def test_paper_is_a_field_for_python_callers():
    args = pvp_td3.Args(paper=True, hidden=32)
    expected = pvp_td3.parse_args(["--paper", "--hidden", "32"])
    assert runs.apply_preset(args, pvp_td3.paper_args(args.dataset)) == expected


def test_the_sweep_config_parses_as_an_agent_passes_it():
    sweep = yaml.safe_load((ROOT / "experiments/sweep.yaml").read_text())
    values = {name: entry.get("values", [entry.get("value")])[-1] for name, entry in sweep["parameters"].items()}
    args = pvp_td3.parse_args([f"--{name}={value}" for name, value in values.items()])
    assert args.track
    assert not args.plain
    assert args.alpha == values["alpha"]
    assert pvp_td3.parse_args(["--paper=True"]) == pvp_td3.parse_args(["--paper"])
    assert pvp_td3.parse_args(["--paper=False"]) == pvp_td3.Args()


@pytest.mark.parametrize("module", ALL_SCRIPTS, ids=get_name)
def test_the_help_lists_every_flag_and_prints_on_any_console(module, capsys):
    with pytest.raises(SystemExit, match="0"):
        module.parse_args(["--help"])
    text = capsys.readouterr().out
    assert all("--" + field.name.replace("_", "-") in text for field in fields(module.Args))
    assert re.sub("[\u2500-\u257f]", "", text).isascii()  # tyro draws boxes only where it can.
