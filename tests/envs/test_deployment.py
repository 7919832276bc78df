import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from control_loop import (
    PIController,
    create_loop_dataset,
    create_random_policy,
    create_ring_obs,
    create_stream_dataset,
)

from envs.commands.onnx_model import create_onnx_model
from envs.deployment import FallbackController, OnnxController

INSIDE_OBS = [50, 50]
OUTSIDE_OBS = [90, 50]


def export(policy):
    Path("policy.onnx").write_bytes(create_onnx_model(policy).SerializeToString())
    return "policy.onnx"


def run_documented_code(page, keyword, namespace):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if keyword in block]
    exec(block, namespace)
    return namespace


@pytest.mark.parametrize("earlier_row_count", [0, 2, 9])
@pytest.mark.parametrize("history", [0, 4])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_onnx_controller_takes_the_policys_actions(offset, history, earlier_row_count):
    dataset = create_stream_dataset(create_ring_obs(0, 100, offset), history=history)
    policy = create_random_policy(dataset)
    obs, action, *_ = dataset.transitions
    earlier_rows = obs[:earlier_row_count], action[:earlier_row_count]
    onnx_controller = OnnxController(export(policy), *earlier_rows)
    numpy_controller = policy.create_controller(*earlier_rows)
    for step in range(10, 20):
        applied_action = action[step] if step % 2 else None
        expected = numpy_controller(obs[step], applied_action)
        np.testing.assert_allclose(onnx_controller(obs[step], applied_action), expected, atol=1e-3)
        assert not onnx_controller.is_outside


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_documented_onnx_call_works_in_either_precision(offset):
    dataset = create_stream_dataset(create_ring_obs(0, 100, offset), history=0)
    policy = create_random_policy(dataset)
    export(policy)
    obs = dataset.transitions.obs[0]
    namespace = run_documented_code("policies.md", "InferenceSession", {"obs": obs.tolist()})
    np.testing.assert_allclose(namespace["actions"][0], policy(obs), atol=1e-5)
    assert not namespace["outside"][0]


@pytest.fixture(params=[0, 4], ids=["no history", "history"])
def policy(request):
    return create_random_policy(create_loop_dataset(episode_length=500, history=request.param))


def test_transfer_is_bumpless_in_both_directions(policy):
    controller = FallbackController(OnnxController(export(policy)), lambda obs: [100], [5], max_action_change=3)
    actions = [5]
    is_fallback_active = []
    for obs in [INSIDE_OBS] * 30 + [OUTSIDE_OBS] * 40 + [INSIDE_OBS] * 50:
        actions.append(controller(obs).item())
        is_fallback_active.append(controller.is_fallback_active)
    assert is_fallback_active == [False] * 30 + [True] * 60 + [False] * 30
    assert np.abs(np.diff(actions)).max() == pytest.approx(3)
    assert actions[90] == 100
    assert actions[-1] < 95


def test_an_idle_pi_resumes_from_the_action_in_force(policy):
    old_controller = PIController()
    old_controller.integral = 0  # Stale.
    controller = FallbackController(OnnxController(export(policy)), old_controller, [70], max_action_change=100)
    action = controller(INSIDE_OBS)
    assert controller([np.nan, 50]) == action
    integral_step = old_controller.gain * (50 - 90) / old_controller.integral_time
    assert controller(OUTSIDE_OBS) == pytest.approx(action + integral_step)
    assert controller(OUTSIDE_OBS) == pytest.approx(action + 2 * integral_step)


def test_the_documented_fallback_runs(policy):
    export(policy)
    namespace = {"obs": OUTSIDE_OBS, "old_controller": lambda obs: [100], "valve_position": [40]}
    assert run_documented_code("policies.md", "FallbackController", namespace)["action"] == [46]


def test_a_fallback_needs_the_outside_flag(policy):
    with pytest.raises(ValueError, match="no record of its logs"):
        FallbackController(OnnxController(export(replace(policy, support=None))), PIController(), [50], 1)
