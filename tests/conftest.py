"""Fixtures that isolate every test, and the helpers that most test files import."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
TINY_FLAGS = ["--hidden", "16", "--depth", "1", "--batch-size", "16"]

if jax.__version_info__ < (0, 11):  # Its older code generator compiles in half the time; later versions lack it.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"

needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the external data is not beside this checkout")


@pytest.fixture(scope="session", autouse=True)
def share_compilation_cache(tmp_path_factory):
    """Compiling is most of the suite's time, and many tests run the same program."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(base_directory / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def disable_optimisations(request, monkeypatch):
    """Unless a test is marked long_run, optimising its programs costs more than it saves."""
    is_short = not request.node.get_closest_marker("long_run")
    jax.config.update("jax_disable_most_optimizations", is_short)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_short))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Each test runs in an empty directory, with no downloaded datasets. Its subprocesses import this checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def build_command(script, *flags):
    return [sys.executable, str(ROOT / script), *map(str, flags)]


def run_script(script, *flags, **variables):
    """Runs a script in a subprocess, with these extra environment variables."""
    return subprocess.run(build_command(script, *flags), capture_output=True, text=True, env=os.environ | variables)


def run_training(module, *flags):
    """Calls a script's `train` with these command-line flags, and returns its summary."""
    return module.train(module.parse_args(list(map(str, flags))))


def read_files(directory):
    """Every file's bytes by relative path, except for locks and Python's caches."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in paths
        if path.name != ".lock" and path.suffix != ".pyc"
    }


def save_arrays(name="data.npz", **columns):
    np.savez(name, **columns)
    return name


def save_random_dataset(rows=64, obs_size=3, action_size=1, seed=0, **columns):
    """Writes independent random transitions in D4RL's layout to data.npz. `columns` replaces any of its arrays."""
    rng = np.random.default_rng(seed)
    defaults = {
        "observations": rng.normal(size=(rows, obs_size)),
        "actions": rng.uniform(-1, 1, (rows, action_size)),
        "rewards": rng.normal(size=rows),
        "next_observations": rng.normal(size=(rows, obs_size)),
        "terminals": rng.random(rows) < 0.2,
        "timeouts": np.zeros(rows),
    }
    return save_arrays(**defaults | columns)
