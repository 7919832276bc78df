"""The algorithm scripts that tests are parametrised over, and helpers that drive any of them.

A new script needs one entry in a list here, and its differences from its siblings in algorithms/test_siblings.py.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
from conftest import ROOT, TINY_FLAGS, save_random_dataset

from algorithms import gp_pvp, mb_pvp, policy_evaluation, pvp_sac, pvp_td3, sac, td3
from envs import datasets, runs
from envs.policy import Policy

PVP_SCRIPTS = [pvp_td3, pvp_sac]
DEEP_SCRIPTS = [td3, sac, *PVP_SCRIPTS]
TRAINING_SCRIPTS = [*DEEP_SCRIPTS, gp_pvp, mb_pvp]
ALL_SCRIPTS = [*TRAINING_SCRIPTS, policy_evaluation]  # All that write a run directory.

SHORT_FLAGS = [*TINY_FLAGS, "--eval-every", 20]


def get_name(module):
    """A script's test id."""
    return module.ALGORITHM


def prepare_short_run(module):
    """Writes a run's input files, and returns the flags of 40 steps in the directory `run`."""
    flags = ["--dataset", save_random_dataset(), "--hidden", 16, "--eval-every", 20, "--steps", 40, "--out", "run"]
    if module is policy_evaluation:
        Policy([(np.ones((3, 1)), np.zeros(1))], datasets.load("data.npz").scaling).save("given.safetensors")
        flags += ["--policy", "given.safetensors"]
    return flags if module is gp_pvp else flags + TINY_FLAGS


def create_state(module, args, dataset):
    """The resolved flags, and the first state of their grid's first run."""
    args = module.resolve_defaults(args, dataset)
    grid = runs.expand_grid(args, module.Hyperparameters._fields)
    return args, module.create_run_states(args, dataset, grid[:1], args.init)[0]


def read_rows(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def read_results(directory):
    """The bytes of the files that identical runs share."""
    paths = [*Path(directory).glob("policy-*"), Path(directory, "metrics.jsonl"), Path(directory, "summary.json")]
    return {path.name: path.read_bytes() for path in paths}


def import_script(path):
    spec = importlib.util.spec_from_file_location("fork", Path(path).resolve())
    module = importlib.util.module_from_spec(spec)
    sys.modules["fork"] = module
    spec.loader.exec_module(module)
    return module


def create_fork(script, *edits):
    """Imports fork.py, a copy of a script in which each edit's old text is replaced by its new text."""
    source = (ROOT / f"algorithms/{script}.py").read_text()
    for old_text, new_text in edits:
        assert old_text in source
        source = source.replace(old_text, new_text)
    Path("fork.py").write_text(source)
    return import_script("fork.py")
