"""The verdict's command, with fitted models, on plants whose true gains are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_FLAGS, read_files, run_training, save_arrays, save_random_dataset
from integrator import (
    DITHER_STD,
    GAMMA,
    LOGGED_GAIN,
    compute_true_value,
    convert_columns,
    create_linear_policy,
    create_log,
    simulate_columns,
)

from algorithms import policy_evaluation, pvp_td3
from algorithms.ope import evaluator
from algorithms.ope.report import ASSUMPTION
from envs import datasets
from envs.datasets.dataset import add_history
from envs.policy import Policy
from experiments import loops

SMALL = {"gamma": GAMMA, "hidden": 32, "depth": 2, "steps": 1200, "batch_size": 128}
TINY = {"hidden": 16, "depth": 1, "steps": 20, "batch_size": 16}


def evaluate(dataset, *policies, **flags):
    return policy_evaluation.train(policy_evaluation.Args(policy=policies, **SMALL | flags), dataset)


@pytest.mark.long_run
def test_gains_intervals_and_verdicts_match_closed_forms(capsys, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_REPLAY_COUNT", 60)
    dataset = create_log()
    gains = [0.5, 0.25, 0.0]
    summary = evaluate(dataset, *map(create_linear_policy, gains), lambda obs: 40 + 0 * obs, out="run")
    behaviour_value = compute_true_value(dataset, LOGGED_GAIN, DITHER_STD)
    assert summary["behaviour_value"] == pytest.approx(behaviour_value, rel=0.1)
    *near_runs, far_run = summary["runs"]
    for run, gain in zip(near_runs, gains, strict=True):
        true_value = compute_true_value(dataset, gain)
        low, high = run["gain_interval"]
        assert low < true_value - behaviour_value < high
        assert run["value"] == pytest.approx(true_value, rel=0.2)
        assert run["gain"] == pytest.approx(true_value - behaviour_value, rel=0.4)
    assert [run["verdict"] for run in summary["runs"]] == ["better", "better", "worse", "unknown"]
    # With no bounds given, the last policy is not clipped to the logged range, so it is seen to leave the data.
    assert far_run["outside"] == 1 and "leaves the data" in far_run["reason"]
    assert [entry["policy"] for entry in summary["ranking"]] == [run["policy"] for run in summary["runs"]]

    output = capsys.readouterr().out
    assert "<lambda> is BETTER than the logged controller" in output
    assert output.count(ASSUMPTION) == 2
    assert f"({summary['behaviour_evidence']['actions']['action[0]']['travel']:.4g})" in output
    assert json.loads(Path("run/summary.json").read_text()) == summary
    assert Path("run/figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long_run
def test_a_constant_cost_rewards_finishing_soon_and_the_prior_lowers_only_the_lower_end():
    dataset = create_log(compute_reward=lambda x, action: -0.1, terminal_level=2, gain=0, dither_std=0.5)
    policies = [lambda obs: 0.6 + 0 * obs, create_linear_policy(0.3), lambda obs: np.where(obs < -1, 3.0, 0.6)]
    runs = evaluate(dataset, *policies, alpha=(0, 7e-3))
    _, finishes, _, stays, without_prior, with_prior = runs["runs"]
    assert finishes["verdict"] == "better"
    assert finishes["value"] > stays["value"] == pytest.approx(-0.5, abs=0.03)
    assert finishes["termination_rate"] > 0.9 > runs["behaviour_termination_rate"] > 0.1 > stays["termination_rate"]
    assert with_prior["outside"] > 0.01
    assert with_prior["value"] == without_prior["value"]
    assert with_prior["gain_interval"][1] == without_prior["gain_interval"][1]
    assert with_prior["gain_interval"][0] < without_prior["gain_interval"][0]


@pytest.mark.long_run
def test_a_load_is_found_under_a_controller_that_needs_no_history():
    loop = loops.Loop((loops.Channel(1.0, 0, 15),), (1.5,), np.inf, setpoint_range=0, load_std=8, valve_cost=0.2)
    dataset = add_history(loops.create_log(loop, 9000, seed=0), lag_count=0)
    (run,) = evaluate(dataset, lambda obs: 50 - 2.25 * obs[0], gamma=0.97)["runs"]
    low, high = run["gain_interval"]
    assert 0 < low < loops.measure_true_gain(loop, loops.PIPolicy(loop, 1.5), gamma=0.97) < high


@pytest.mark.long_run
def test_a_slow_load_does_not_make_a_closed_valve_look_free():
    """A fixed setpoint and a cost on the valve: a model of levels sees no effect of the valve, and would close it."""
    loop = loops.Loop((loops.Channel(1.0, 4, 15),), (1.2,), 18, setpoint_range=0, load_std=9, valve_cost=0.2)

    class SluggishPI:
        integral = 50.0

        def reset(self, observations, actions):
            self.integral = actions[-8:].mean()

        def __call__(self, obs):
            error = obs[1] - obs[0]
            self.integral += 0.3 * error / 18
            return self.integral + 0.3 * error

    dataset = loops.create_log(loop, 12_000, seed=0)
    summary = evaluate(dataset, lambda obs: 42.0, SluggishPI, gamma=0.97)
    for run, policy in zip(summary["runs"], [loops.FixedValvePolicy(42), loops.PIPolicy(loop, 0.25)], strict=True):
        true_gain = loops.measure_true_gain(loop, policy, gamma=0.97)
        low, high = run["gain_interval"]
        assert low < true_gain < min(high, 0)
        assert run["gain"] < 0 and run["verdict"] != "better"


@pytest.mark.long_run
@pytest.mark.parametrize("load_persistence", [0, 0.95])
def test_an_action_that_cancels_an_unlogged_load_gives_no_verdict(load_persistence):
    """u = -d - 0.3 x and x' = 0.9 x + u + d, so the logs show no effect of u, and only its cost."""
    rng = np.random.default_rng(0)
    x = load = 0.0
    rows = []
    for _ in range(6000):
        load = load_persistence * load + np.sqrt(1 - load_persistence**2) * rng.normal()
        action = -load - 0.3 * x
        next_x = 0.9 * x + action + load + 0.1 * rng.normal()
        rows.append((x, action, -(x**2) - action**2, next_x, False))
        x = next_x
    columns = dict(zip(("obs", "action", "reward", "next_obs", "terminal"), np.array(rows).T, strict=True))
    (run,) = evaluate(datasets.load(columns), create_linear_policy(0.3))["runs"]
    assert run["gain"] > 0  # The models are misled.
    assert run["verdict"] == "unknown" and "no visible effect" in run["reason"]


@pytest.mark.long_run
def test_two_large_fines_at_high_actions_are_counted(capsys):
    columns = simulate_columns(gain=0.5, compute_reward=lambda x, action: action - 0.1 * x**2)
    high_rows = np.flatnonzero(columns["action"] > np.quantile(columns["action"], 0.95))
    columns["reward"][high_rows[[20, 200]]] = -100_000
    (run,) = evaluate(datasets.load(columns, keep_outliers="reward"), lambda obs: 0.8 - 0.4 * obs, alpha=0)["runs"]
    assert run["gain"] < 0 and run["verdict"] != "better"
    assert "cannot predict 2 of the rewards; the largest error is on -100000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"episode_count": 30, "dither_std": 0}, "too little variation"),
        ({"episode_count": 30, "length": 1}, "single transitions"),
        ({"episode_count": 2, "length": 9}, "too few"),
    ],
)
def test_logs_that_cannot_show_a_gain_give_no_verdict(options, reason):
    (run,) = evaluate(create_log(**options), create_linear_policy(0.25), **TINY)["runs"]
    assert run["verdict"] == "unknown" and reason in run["reason"]
    assert run["gain_interval"][0] <= 0 <= run["gain_interval"][1]


def test_the_discount_and_the_prior_mean_are_those_of_training():
    """Every episode terminates after 400 steps, so training looks further ahead than 0.99 does."""
    columns = simulate_columns(episode_count=5, length=400)
    dataset = convert_columns(columns | {"terminal": columns["timeout"], "timeout": columns["terminal"]})
    training_args = pvp_td3.resolve_defaults(pvp_td3.Args(), dataset)
    summary = evaluate(dataset, create_linear_policy(0.25), **TINY, gamma=None, out="run")
    config = json.loads(Path("run/config.json").read_text())
    assert summary["gamma"] == config["gamma"] == training_args.gamma == 0.997
    assert config["prior_mean"] == training_args.prior_mean
    rewards = dataset.transitions.reward.reshape(5, 400)
    assert summary["behaviour_value"] == pytest.approx((rewards @ 0.997 ** np.arange(400)).mean())


def test_functions_and_classes_are_named_on_the_command_line():
    Path("my_controllers.py").write_text(
        "def one_row(obs): return -0.5 * obs[0]\n"
        "def many_rows(obs): return -0.5 * obs[:, :1]\n"
        "class Stateless:\n"
        "    def __call__(self, obs): return -0.5 * obs\n"
    )
    names = ["my_controllers:one_row", "my_controllers.py:many_rows", "my_controllers:Stateless"]
    flags = ["--dataset", save_arrays(**simulate_columns(episode_count=9)), "--gamma", GAMMA, "--steps", 20]
    runs = run_training(policy_evaluation, *flags, *TINY_FLAGS, "--policy", *names)["runs"]
    assert [run["policy"] for run in runs] == names
    assert runs[0]["value"] == runs[1]["value"] == runs[2]["value"]


def save_linear_policy(path, weight):
    Policy([(np.full((3, 1), weight), np.zeros(1))], datasets.load("data.npz").scaling).save(path)


def test_a_policy_is_read_once_while_it_is_evaluated(monkeypatch):
    flags = ["--dataset", save_random_dataset(), *TINY_FLAGS, "--steps", 20, "--policy", "p.safetensors"]
    save_linear_policy("p.safetensors", 1.0)
    expected = run_training(policy_evaluation, *flags)
    train_networks = policy_evaluation.train_networks

    def overwrite_and_train(*arguments):
        save_linear_policy("p.safetensors", -1.0)
        return train_networks(*arguments)

    monkeypatch.setattr(policy_evaluation, "train_networks", overwrite_and_train)
    assert run_training(policy_evaluation, *flags, "--out", "run") == expected
    with pytest.raises(ValueError, match="policy_checksums was"):
        run_training(policy_evaluation, *flags, "--out", "run", "--resume")


@pytest.mark.parametrize("method", ["model", "pvp"])
def test_a_resumed_run_equals_an_unbroken_one(method):
    flags = ["--dataset", save_random_dataset(), *TINY_FLAGS, "--eval-every", 20, "--policy", "p.safetensors"]
    save_linear_policy("p.safetensors", 1.0)
    run_training(policy_evaluation, *flags, "--method", method, "--steps", 40, "--out", "whole")
    run_training(policy_evaluation, *flags, "--method", method, "--steps", 20, "--out", "parts")
    for _ in range(2):  # The second time, the run has already finished.
        run_training(policy_evaluation, "--out", "parts", "--resume", "--steps", 40)
        for name in ("summary.json", "metrics.jsonl", "figure.png"):
            assert read_files("parts")[name] == read_files("whole")[name]


def test_python_callers_may_give_one_policy_but_not_none():
    assert policy_evaluation.Args(policy="p.safetensors").policy == ("p.safetensors",)
    with pytest.raises(ValueError, match="--policy must have at least one value"):
        run_training(policy_evaluation)
