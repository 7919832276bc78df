"""--init: a new run starts from the functions that a stored run learnt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_FLAGS, run_training, save_random_dataset
from scripts import SHORT_FLAGS, create_state, get_name, prepare_short_run

from algorithms import gp_pvp, policy_evaluation, pvp_sac, pvp_td3
from envs import datasets
from envs.policy import Policy, get_dense_layers
from experiments.checkpoints import load_state

RANDOM_CRITICS = "The critics are initialised at random"


def predict_raw_values(module, state, dataset, obs, action):
    """The critics' values at inputs in the data's units."""
    inputs = dataset.scaling.scale_obs(obs), dataset.scaling.scale_action(action)
    return module.predict_values(state, state.critics.params, *inputs)


def test_the_policy_and_the_critics_are_kept_on_data_of_another_scale():
    run_training(pvp_td3, *prepare_short_run(pvp_td3), "--alpha", 0, 0.1)
    old_dataset = datasets.load("data.npz")
    old_state = load_state(pvp_td3, pvp_td3.parse_args(["--out", "run", "--resume"]), old_dataset, 1)
    obs, action, reward, next_obs, terminal = old_dataset.transitions
    columns = {"obs": 3 * obs + 2, "action": action, "reward": 2 * reward + 1, "next_obs": next_obs}
    dataset = datasets.load(columns | {"terminal": terminal})
    _, state = create_state(pvp_sac, pvp_sac.parse_args(["--init", "run/policy-1.safetensors"]), dataset)

    old_policy = Policy.load("run/policy-1.safetensors")
    np.testing.assert_allclose(pvp_sac.export(dataset, state.policy)(obs), old_policy(obs), atol=1e-3)
    old_values = predict_raw_values(pvp_td3, old_state, old_dataset, obs, action)
    values = predict_raw_values(pvp_sac, state, dataset, obs, action)
    np.testing.assert_allclose(values, old_values, atol=0.02 * np.ptp(old_values))


def test_the_behaviour_model_starts_at_the_stored_policy():
    run_training(pvp_td3, *prepare_short_run(pvp_td3))
    dataset = datasets.load("data.npz")
    _, state = create_state(pvp_td3, pvp_td3.parse_args(["--init", "run"]), dataset)
    output = state.actor.apply_fn(state.actor.params, dataset.scaling.scale_obs(dataset.transitions.obs))
    expected = dataset.scaling.scale_action(Policy.load("run/policy-0.safetensors")(dataset.transitions.obs))
    np.testing.assert_allclose(output.behaviour_mean, expected, atol=1e-5)


def test_a_new_run_needs_the_stored_shape_and_outlives_the_stored_run():
    run_training(pvp_td3, *prepare_short_run(pvp_td3))
    with pytest.raises(ValueError, match="needs --hidden 16 and a depth of 1"):
        run_training(pvp_td3, "--init", "run", "--hidden", 8, "--out", "new")
    run_training(pvp_td3, "--init", "run", *SHORT_FLAGS, "--steps", 20, "--out", "new")
    shutil.rmtree("run")
    assert run_training(pvp_td3, "--out", "new", "--resume", "--steps", 40)["runs"][0]["steps"] == 40
    with pytest.raises(ValueError, match="--init needs a run directory"):
        run_training(pvp_td3, "--init", "run")


@pytest.mark.parametrize(("depth", "critic_depth"), [(3, 3), ([3, 1], 1)])
def test_the_depths_are_kept_whether_one_is_stored_or_two(depth, critic_depth, capsys):
    run_training(pvp_td3, *TINY_FLAGS, "--depth", *np.ravel(depth), "--steps", 20, "--out", "run")
    path = Path("run/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"depth": depth}))
    maze = datasets.load("toy-maze")
    _, state = create_state(pvp_td3, pvp_td3.parse_args(["--init", "run", "--seed", "1"]), maze)
    assert len(get_dense_layers(state.policy)) == 4
    assert RANDOM_CRITICS not in capsys.readouterr().err

    stored_state = load_state(pvp_td3, pvp_td3.parse_args(["--out", "run", "--resume"]), maze)
    layers = get_dense_layers(state.critics.params)
    assert len(layers) == 2 * (critic_depth + 1)
    for (weight, _), (stored_weight, _) in zip(layers, get_dense_layers(stored_state.critics.params), strict=True):
        np.testing.assert_allclose(weight, stored_weight, atol=1e-6)
    assert policy_evaluation.parse_args(["--init", "run"]).depth == critic_depth


def test_critics_that_do_not_fit_are_replaced_with_the_reason(capsys):
    run_training(pvp_td3, *prepare_short_run(pvp_td3))
    create_state(pvp_td3, pvp_td3.parse_args(["--init", "run", "--depth", "1", "2"]), datasets.load("data.npz"))
    assert f"{RANDOM_CRITICS}: run has critics of another shape" in capsys.readouterr().err
    save_random_dataset(rewards=1000 * np.random.default_rng(0).normal(size=64))
    create_state(pvp_td3, pvp_td3.parse_args(["--init", "run"]), datasets.load("data.npz"))
    assert f"{RANDOM_CRITICS}: run was trained on rewards of another scale" in capsys.readouterr().err


@pytest.mark.parametrize(("source", "module"), [(pvp_td3, gp_pvp), (gp_pvp, pvp_td3)], ids=get_name)
def test_a_script_starts_from_another_scripts_run_in_another_directory(source, module, monkeypatch):
    flags = ["--dataset", save_random_dataset(), "--hidden", 16, "--steps", 2, "--out", "run"]
    run_training(source, *flags)  # At its default depth.
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    args = module.parse_args(["--init", "../run"])
    dataset = datasets.load(args.dataset)
    _, state = create_state(module, args, dataset)
    obs = dataset.transitions.obs
    expected = Policy.load("../run/policy-0.safetensors")(obs)
    np.testing.assert_allclose(module.export(dataset, state.actor.params)(obs), expected, atol=1e-5)
