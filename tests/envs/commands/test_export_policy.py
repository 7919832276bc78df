import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import ROOT
from control_loop import create_random_policy, create_ring_obs, create_stream_dataset

from envs.commands.export_policy import Args, export_policy
from envs.datasets.dataset import apply_paper_scaling
from envs.policy import ACTIVATIONS, Policy


def create_session(policy):
    policy.save("policy.safetensors")
    export_policy(Args(Path("policy.safetensors"), Path("policy.onnx")))
    onnx.checker.check_model("policy.onnx", full_check=True)
    model = onnx.load("policy.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (9, 4)
    return onnxruntime.InferenceSession("policy.onnx")


@pytest.mark.parametrize(("activation", "offset"), [*((name, 0) for name in ACTIVATIONS), ("relu", 1e9)])
def test_onnx_gives_the_policys_actions_and_flags_at_any_batch_size(activation, offset):
    obs_names = ("x", "y", "Füllstand", "mode")
    dataset = create_stream_dataset(create_ring_obs(0, 500, offset), history=0, obs_names=obs_names)
    policy = create_random_policy(dataset, activation)
    session = create_session(policy)
    noise = np.random.default_rng(0).normal(0, [0.1, 0.1, 1, 0], (300, 4))
    obs = (create_ring_obs(1, 300, offset) + noise).astype(policy.dtype)
    obs[7, 1] = np.nan
    for batch in (obs[:1], obs):
        actions, outside = session.run(["actions", "outside"], {"observations": batch})
        is_finite = np.isfinite(batch).all(axis=1)
        np.testing.assert_allclose(actions[is_finite], policy(batch)[is_finite], atol=1e-5)
        np.testing.assert_array_equal(outside, policy.outside(batch))
    assert outside[7]
    assert 0.1 < outside.mean() < 0.9
    assert json.loads(session.get_modelmeta().custom_metadata_map["obs_names"]) == list(obs_names)


@pytest.mark.parametrize(
    ("settings", "offset", "paper"),
    [
        ({"history": 1}, 0, False),
        ({"history": 4}, 1e9, False),
        ({"history": 7, "max_action_change": [1, 0.1]}, 0, False),
        ({"history": 0, "max_action_change": 0.2}, 0, False),
        ({"history": 3, "max_action_change": 0.2}, 0, True),
    ],
)
def test_onnx_with_state_follows_the_numpy_controller_through_overrides_and_missing_samples(settings, offset, paper):
    dataset = create_stream_dataset(create_ring_obs(0, 300, offset), **settings)
    policy = create_random_policy(apply_paper_scaling(dataset) if paper else dataset)
    session = create_session(policy)
    rng = np.random.default_rng(0)
    observations = create_ring_obs(1, 20 * 5, offset).reshape(20, 5, 4)
    is_missing = rng.random(observations.shape) < 0.03
    observations[is_missing] = rng.choice([np.nan, np.inf], is_missing.sum())
    applied_actions = np.float32(rng.uniform([-1, -2], [10, 2], (20, 5, 2)))
    applied_actions[rng.random(applied_actions.shape) < 0.7] = np.nan

    controller = policy.create_controller()
    history = np.full((5, policy.lag_count, 6), np.nan, policy.dtype)
    for obs, applied_action in zip(observations, applied_actions, strict=True):
        inputs = {"observations": obs, "history": history, "applied_actions": applied_action}
        actions, history, outside = session.run(["actions", "next_history", "outside"], inputs)
        np.testing.assert_allclose(actions, controller(obs, applied_action), atol=1e-3)
        assert outside[~np.isfinite(obs).all(axis=1)].all()


def test_an_older_file_exports_without_the_flag():
    policy = Policy.load(ROOT / "tests/format-1/pvp_td3/policy-0.safetensors")
    obs = create_ring_obs(0, 10)[:, :2].copy()
    (actions,) = create_session(policy).run(None, {"observations": obs})
    np.testing.assert_allclose(actions, policy(obs), atol=1e-5)


def test_the_output_must_be_an_onnx_file():
    with pytest.raises(ValueError, match="must name an .onnx file"):
        export_policy(Args(Path("policy.safetensors"), Path("policy.safetensors")))
