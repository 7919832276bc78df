"""The selection rule on given intervals, and the whole command on a plant with a known optimum."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from conftest import read_files, run_training, save_arrays

from algorithms import mb_pvp, policy_selection, pvp_td3
from algorithms.policy_selection import Stage
from envs.policy import Policy

DEFAULT_STAGE, FINE_TUNING_STAGE, _ = policy_selection.STAGES


@pytest.fixture
def use_small_candidates(monkeypatch):
    monkeypatch.setattr(policy_selection, "STAGES", (DEFAULT_STAGE, Stage("mb_pvp", mb_pvp, (1e-6,))))
    monkeypatch.setattr(policy_selection.dynamics, "MODEL_STEP_COUNT", 500)


def save_integrator_logs(dither_std):
    """x' = x + 0.5 u under a sluggish proportional controller, at a cost of |x'|."""
    rng = np.random.default_rng(0)
    obs = [rng.uniform(-2, 2, 100)]
    actions = []
    for _ in range(20):
        actions.append(np.clip(-0.1 * obs[-1] + dither_std * rng.standard_normal(100), -1, 1))
        obs.append(obs[-1] + 0.5 * actions[-1])
    obs = np.transpose(obs)
    return save_arrays(
        obs=obs[:, :-1].ravel(),
        action=np.transpose(actions).ravel(),
        reward=-np.abs(obs[:, 1:]).ravel(),
        next_obs=obs[:, 1:].ravel(),
        episode=np.arange(100).repeat(20),
    )


@pytest.mark.parametrize(
    ("intervals", "verdicts", "expected"),
    [
        ([[-1, 500], [-0.1, 9]], ["better"] * 3, 0),  # A high estimate is not evidence.
        ([[1, 500], [3, 9]], ["better"] * 3, 2),
        ([[1, 5], [3, 9]], ["unknown", "better", "unknown"], 1),
        ([[1, 5], [-3, 9]], ["unknown"] * 3, 0),  # The default is left only for a policy that also beats the logs.
        ([[-1, 5], [-3, 9]], ["unknown", "better", "better"], 0),
    ],
)
def test_the_default_is_left_only_on_evidence(intervals, verdicts, expected):
    entries = [
        {"gain_over_default_interval": interval, "verdict": verdict}
        for interval, verdict in zip([[0, 0], *intervals], verdicts, strict=True)
    ]
    assert policy_selection.choose_best_guess(entries) == expected


def test_the_corrected_interval_covers_the_best_of_several_estimates():
    from scipy.special import ndtri

    best_errors = np.random.default_rng(0).standard_normal((20_000, 6)).max(axis=1)
    half_width = ndtri((1 + policy_selection.correct_confidence(6)) / 2)
    assert np.mean(np.abs(best_errors) < half_width) >= 0.9 > np.mean(np.abs(best_errors) < ndtri(0.95))


@pytest.mark.long_run
def test_a_better_policy_is_selected_and_exported_and_a_resumed_run_repeats_it(use_small_candidates):
    flags = ["--dataset", save_integrator_logs(dither_std=0.4), "--gamma", 0.8, "--steps", 1000, "--out", "run"]
    summary = run_training(policy_selection, *flags)
    assert summary == json.loads(Path("run/summary.json").read_text())
    (entry,) = [entry for entry in summary["candidates"] if entry["policy"] == summary["selected"]]

    policy = Policy.load(Path("run", summary["selected"]))
    obs = np.linspace(-2, 2, 101, dtype=np.float32)[:, None]
    (exported,) = onnxruntime.InferenceSession("run/policy.onnx").run(["actions"], {"observations": obs})
    np.testing.assert_allclose(exported, policy(obs), atol=1e-5)
    true_value = 0
    for step in range(60):
        obs = obs + 0.5 * policy(obs)
        true_value -= 0.8**step * np.abs(obs).mean()
    low, high = entry["gain_interval"]
    assert 0 < low < true_value - summary["behaviour_value"] < high

    files = read_files("run")
    assert run_training(policy_selection, "--out", "run", "--resume") == summary
    assert read_files("run")["policy.onnx"] == files["policy.onnx"]
    assert policy_selection.locate_init("run") == str(Path("run", summary["best_guess"]))


def test_deterministic_logs_keep_the_current_controller(use_small_candidates, capsys):
    flags = ["--dataset", save_integrator_logs(dither_std=0), "--gamma", 0.8, "--steps", 10, "--out", "run"]
    summary = run_training(policy_selection, *flags)
    assert summary["selected"] is None
    assert summary["best_guess"] == "pvp_td3/policy-0.safetensors"
    assert "dither of std" in summary["advice"]
    assert "Keep the current controller" in capsys.readouterr().out
    assert not Path("run/policy.onnx").exists()


def test_a_run_with_other_stages_keeps_them_and_gains_a_fine_tuning_stage(use_small_candidates, monkeypatch):
    monkeypatch.setattr(policy_selection, "STAGES", (Stage("pvp_td3", pvp_td3, (1e-3, 1e-5)),))
    flags = ["--dataset", save_integrator_logs(dither_std=0.4), "--gamma", 0.8, "--steps", 2, "--out", "run"]
    run_training(policy_selection, *flags)
    stored_policy = Path("run/pvp_td3/policy-1.safetensors").read_bytes()

    monkeypatch.setattr(policy_selection, "STAGES", (DEFAULT_STAGE, FINE_TUNING_STAGE))
    entries = run_training(policy_selection, "--out", "run", "--resume")["candidates"]
    assert [entry["alpha"] for entry in entries] == [1e-3, 1e-5, *FINE_TUNING_STAGE.alphas]
    assert Path("run/pvp_td3/policy-1.safetensors").read_bytes() == stored_policy
    config = json.loads(Path("run", FINE_TUNING_STAGE.directory_name, "config.json").read_text())
    assert config["init"] == "run/pvp_td3/policy-0.safetensors"
