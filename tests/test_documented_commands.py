"""Every command in a bash block of the docs runs through its entry point, on small inputs and for a few steps."""

import functools
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import tyro
from conftest import ROOT, TINY_FLAGS, run_training

from algorithms import pvp_td3

ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
TUTORIAL_PAGES = {"forking.md", "own-data.md"}  # Their commands depend on each other, so each page has its own test.
SETUP_PROGRAMS = {"make", "pip", "cp", "cd", "git", "wandb"}
DATA_SUFFIXES = (".csv", ".npz", ".hdf5", ".toml")
SMALL_SETTINGS = {"--steps": [4], "--eval-every": [2], "--hidden": [16], "--batch-size": [16], "--episodes": [2]}
SMALL_TABLE_SETTINGS = {"--seeds": [0], "--algorithms": [shlex.join(["td3", *TINY_FLAGS])]}


class ArgumentsParsed(Exception):
    """Stops an experiment once its flags have been accepted."""


def find_commands():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    commands = []
    for page in pages:
        blocks = [] if page.name in TUTORIAL_PAGES else re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL)
        for block in blocks:
            block = re.sub(r"^.*<<'?(\w+)'?\n(.*\n)*?\1$", "", block.replace("\\\n", ""), flags=re.MULTILINE)
            commands += [shlex.split(line, comments=True) for line in block.splitlines()]
    return sorted({shlex.join(words) for words in commands if words and words[0] not in SETUP_PROGRAMS})


COMMANDS = find_commands()
EXPERIMENT_COMMANDS = [command for command in COMMANDS if command.startswith("python -m experiments.")]
PRODUCT_COMMANDS = [command for command in COMMANDS if command not in EXPERIMENT_COMMANDS]


def write_logs(path):
    """Ten episodes of a linear system with Pendulum's sizes, in the format of the path's suffix."""
    rng = np.random.default_rng(0)
    action = rng.uniform(-2, 2, (10, 30, 1))
    obs = np.zeros((10, 31, 3))
    for step in range(30):
        obs[:, step + 1] = 0.8 * obs[:, step] + 0.1 * action[:, step] + rng.normal(0, 0.1, (10, 3))
    arrays = {
        "obs": obs[:, :-1].reshape(-1, 3),
        "next_obs": obs[:, 1:].reshape(-1, 3),
        "action": action.reshape(-1, 1),
        "reward": -np.abs(obs[:, 1:, 0]).ravel(),
        "timeout": np.arange(300) % 30 == 29,
    }
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".toml":
        write_logs(path.with_suffix(".csv"))
        path.write_text(f'file = "{path.stem}.csv"')
    else:
        frames = [pd.DataFrame(array).add_prefix(f"{name}_") for name, array in arrays.items() if array.ndim == 2]
        pd.concat(frames, axis=1).assign(reward=arrays["reward"], timeout=arrays["timeout"]).to_csv(path, index=False)


@pytest.fixture(scope="module")
def get_stored_run(tmp_path_factory):
    """Returns a short run of pvp_td3 on those logs or on the maze, training each once."""
    directory = tmp_path_factory.mktemp("stored")
    write_logs(directory / "logs.npz")

    @functools.cache
    def train_once(is_maze):
        dataset = "toy-maze" if is_maze else directory / "logs.npz"
        output_directory = directory / f"maze-{is_maze}"
        flags = ["--hidden", 16, "--batch-size", 16, "--steps", 2, "--eval-every", 2]
        run_training(pvp_td3, "--dataset", dataset, *flags, "--out", output_directory)
        return output_directory

    return train_once


def create_inputs(arguments, get_stored_run):
    """Creates every data file, run, policy and module that the arguments name."""
    is_maze = not any(argument.endswith(DATA_SUFFIXES) or argument == "--env" for argument in arguments)
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        path = Path(argument.partition("@")[0].replace("*", "0"))
        if path.suffix in DATA_SUFFIXES:
            write_logs(path)
        elif path.suffix == ".safetensors":
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(get_stored_run(is_maze) / "policy-0.safetensors", path)
        elif previous == "--init" or (previous == "--out" and "--resume" in arguments):
            shutil.copytree(get_stored_run(is_maze), path)
        elif re.fullmatch(r"\w+:\w+", argument):
            module_name, function_name = argument.split(":")
            Path(f"{module_name}.py").write_text(f"def {function_name}(obs):\n    return -obs[..., :1]\n")


def get_small_flags(name, main, capsys, monkeypatch):
    """Flags that shorten the command, as far as its help lists them."""
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    known_flags = re.findall(r"^\W*(--[\w-]+) [A-Z{\[]", capsys.readouterr().out, re.MULTILINE)
    settings = SMALL_SETTINGS | (SMALL_TABLE_SETTINGS if name == "run-table" else {})
    return [str(word) for flag, values in settings.items() if flag in known_flags for word in (flag, *values)]


@pytest.mark.parametrize("command", sorted({*PRODUCT_COMMANDS, "td3", "sac"}))
def test_a_documented_command_succeeds(command, get_stored_run, capsys, monkeypatch):
    name, *arguments = shlex.split(command)
    if name == "python":
        name = Path(arguments.pop(0)).stem.replace("_", "-")
    main = pkgutil.resolve_name(ENTRY_POINTS[name])
    create_inputs(arguments, get_stored_run)
    arguments = [argument.replace("*", "0") for argument in arguments]
    small_flags = get_small_flags(name, main, capsys, monkeypatch)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("algorithms.ope.dynamics.MODEL_STEP_COUNT", 200)  # policy-selection has no flag for it.
    monkeypatch.setattr("sys.argv", [name, *arguments, *small_flags])
    main()
    assert capsys.readouterr().out


def test_every_entry_point_is_run():
    programs = " ".join([*PRODUCT_COMMANDS, "td3", "sac"]).replace("_", "-")
    assert [name for name in ENTRY_POINTS if name not in programs] == []


@pytest.mark.parametrize("command", EXPERIMENT_COMMANDS)
def test_a_documented_experiment_accepts_its_flags(command, monkeypatch):
    """These take hours, or data that is not in the repository."""
    _, _, module_name, *arguments = shlex.split(command)
    parse = tyro.cli

    def parse_and_stop(target, **options):
        if inspect.isfunction(target):
            target = functools.wraps(target)(lambda *_, **__: None)
        parse(target, **options)
        raise ArgumentsParsed

    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    monkeypatch.setattr("sys.argv", [module_name, *arguments])
    monkeypatch.delitem(sys.modules, module_name, raising=False)
    with pytest.raises(ArgumentsParsed):
        runpy.run_module(module_name, run_name="__main__")
