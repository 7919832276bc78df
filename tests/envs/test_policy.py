import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from conftest import ROOT, TINY_FLAGS, run_training, save_random_dataset
from control_loop import create_loop_dataset, create_random_policy, create_ring_obs, create_stream_dataset

from algorithms import td3
from envs.policy import ACTIVATIONS, Policy, check_export, get_dense_layers, read_metadata

SAMPLES = ROOT / "tests/policy-formats"  # Written by the first release of each format. Never regenerate them.


@pytest.fixture(scope="module")
def dataset():
    return create_loop_dataset(episode_length=300, history=0)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_those_of_jax(name):
    x = np.linspace(-6, 6, 50, dtype=np.float32)
    np.testing.assert_allclose(ACTIVATIONS[name](x), getattr(jax.nn, name)(x), atol=1e-6)


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_stored_file_of_each_format_takes_its_recorded_actions(version):
    path = SAMPLES / f"format-{version}.safetensors"
    expected = json.loads(path.with_suffix(".json").read_text())
    assert read_metadata(path)["format_version"] == version
    policy = Policy.load(path)
    controller = policy.create_controller()
    np.testing.assert_allclose([controller(obs) for obs in expected["observations"]], expected["actions"], atol=1e-3)
    assert policy.outside(expected["observations"]).tolist() == expected["outside"]
    assert policy.compute_checksum() == expected["checksum"]  # Stored runs hold it.


@pytest.mark.parametrize(
    ("activation", "settings", "version"),
    [
        ("relu", {"history": 0}, "1"),
        ("gelu", {"history": 0}, "2"),
        ("relu", {"history": 3}, "3"),
        ("relu", {"history": 0, "max_action_change": 1}, "3"),
    ],
)
def test_a_file_has_the_lowest_version_that_holds_it_and_reloads_exactly(activation, settings, version):
    policy = create_random_policy(create_loop_dataset(episode_length=100, **settings), activation)
    policy.save("policy.safetensors")
    reloaded = Policy.load("policy.safetensors")
    assert read_metadata("policy.safetensors")["format_version"] == version
    assert reloaded.compute_checksum() == policy.compute_checksum()
    assert (reloaded.scaling.obs_names, reloaded.scaling.action_names) == (("PV", "SP"), ("OP",))


def test_saving_a_policy_again_gives_the_same_bytes(dataset):
    scaling = dataset.scaling._replace(obs_names=('Füllstand "1"', "a\\b\n"))
    policy = replace(create_random_policy(dataset, "elu"), scaling=scaling)
    contents = set()
    for _ in range(20):  # The library shuffles the metadata at every call.
        policy.save("policy.safetensors")
        contents.add(Path("policy.safetensors").read_bytes())
    assert len(contents) == 1
    assert Policy.load("policy.safetensors").scaling.obs_names == scaling.obs_names


@pytest.mark.parametrize("fault", ["missing", "truncated", "newer version", "missing tensor", "NaN weight"])
def test_an_unusable_file_is_named(dataset, fault):
    path = Path("policy.safetensors")
    create_random_policy(dataset).save(path)
    tensors = safetensors.numpy.load_file(path)
    if fault == "missing tensor":
        del tensors["bias_1"]
    if fault == "NaN weight":
        tensors["weight_0"] = np.full_like(tensors["weight_0"], np.nan)
    safetensors.numpy.save_file(tensors, path, {"format_version": "4" if fault == "newer version" else "1"})
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-10])
    if fault == "missing":
        path.unlink()
    with pytest.raises(ValueError, match="policy.safetensors is not a usable policy file"):
        Policy.load(path)


def test_the_documented_numpy_function_takes_the_policys_actions(dataset):
    policy = create_random_policy(dataset)
    policy.save("policy.safetensors")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/policies.md").read_text(), re.DOTALL)[1], namespace)
    obs = dataset.transitions.obs
    np.testing.assert_allclose(
        namespace["act"](namespace["load_file"]("policy.safetensors"), obs), policy(obs), atol=1e-4
    )


def test_running_a_policy_imports_neither_jax_nor_a_simulator():
    code = (
        "import sys; from envs.policy import Policy; "
        "Policy.load(sys.argv[1]).create_controller()([0, 0]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, SAMPLES / "format-3.safetensors"], text=True).split()
    assert "envs.policy" in modules
    assert not {"jax", "mujoco", "gymnasium", "scipy"} & set(modules)


def test_a_trained_policy_knows_its_logs_and_an_older_file_says_that_it_does_not():
    flags = ["--dataset", save_random_dataset(), *TINY_FLAGS, "--steps", 20, "--eval-every", 20, "--out", "run"]
    run_training(td3, *flags)
    policy = Policy.load("run/policy-0.safetensors")
    obs = np.load("data.npz")["observations"]
    assert not policy.outside(obs).any()
    assert policy.outside(obs + 9).all()
    assert replace(policy, support=None).compute_checksum() == policy.compute_checksum()
    with pytest.raises(ValueError, match="no record of its logs"):
        Policy.load(ROOT / "tests/format-1/pvp_td3/policy-0.safetensors").outside(obs[:, :2])


def test_dense_layers_come_in_order_of_creation():
    layers = {f"Dense_{index}": {"kernel": index, "bias": -index} for index in (10, 2, 0)}
    params = {"params": layers | {"head": {"kernel": 7, "bias": 8}}}
    assert get_dense_layers(params) == [(0, 0), (2, -2), (10, -10)]
    assert get_dense_layers(params, "head") == [(7, 8)]


class MirroredPolicy(Policy):
    """A fork's policy, whose function the standard file cannot hold."""

    def __call__(self, obs):
        return 100 - super().__call__(obs)

    def save(self, path):
        super().save(path)


class NpzPolicy(MirroredPolicy):
    def save(self, path):
        with path.open("wb") as file:
            np.savez(file, *(array for layer in self.layers for array in layer))


class FaultyNpzPolicy(NpzPolicy):
    @classmethod
    def load(cls, path):
        return Policy.load(SAMPLES / "format-1.safetensors")


@pytest.mark.parametrize("settings", [{"history": 0}, {"history": 5}, {"history": 5, "max_action_change": 2}])
def test_the_export_check_accepts_the_actor_and_refuses_another_function(settings):
    dataset = create_loop_dataset(episode_length=20, episode_count=10, **settings)
    policy = create_random_policy(dataset)
    check_export(lambda: policy, dataset, policy.compute_scaled_action)
    with pytest.raises(ValueError, match="actions differ.*Edit `export`"):
        check_export(lambda: replace(policy, activation="tanh"), dataset, policy.compute_scaled_action)
    with pytest.raises(ValueError, match="Edit `export`"):
        check_export(lambda: replace(policy, layers=policy.layers[1:]), dataset, policy.compute_scaled_action)


def test_the_export_check_accepts_float64_observations():
    dataset = create_stream_dataset(create_ring_obs(0, 100, offset=1e9), history=2)
    policy = create_random_policy(dataset)
    assert policy.dtype == np.float64
    check_export(lambda: policy, dataset, policy.compute_scaled_action)


def test_the_export_check_reloads_the_saved_file(dataset):
    policy = create_random_policy(dataset)

    def check_subclass(subclass):
        fork = subclass(policy.layers, policy.scaling)
        check_export(lambda: fork, dataset, lambda obs: -policy.compute_scaled_action(obs))

    check_subclass(NpzPolicy)  # No reader of ours can mistake its file for a standard one.
    for subclass in (MirroredPolicy, FaultyNpzPolicy):
        with pytest.raises(ValueError, match="once reloaded, takes other actions"):
            check_subclass(subclass)
