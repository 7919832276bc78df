"""config.json: what it records, and the flags that --resume and --init take from it."""

import json
import os
import re
import sys
import zlib
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

from envs import toy_maze
from envs.policy import Policy

Config = dict[str, Any]

FILE_NAME = "config.json"
FORMAT_VERSION = 3
PACKAGE = "pvp-offline-rl"
LIBRARIES = (PACKAGE, "jax", "flax", "optax", "numpy", "gymnasium", "mujoco", "minari")
STOCK_SCRIPT_DIRECTORY = Path(__file__).resolve().parents[2] / "algorithms"
LIST_FLAGS = ("seed", "alpha")  # Stored as lists even when they have one value.
PATH_FLAGS = ("dataset", "policy", "init")
INIT_FLAGS = ("dataset", "env", "gamma", "hidden", "depth")
RESUME_FLAGS = {"--out", "--resume", "--steps", "--track", "--paper"}  # None of these says what to train.


def create_config(algorithm: str, script: Path, args: Any, inputs: Config) -> Config:
    """The entries that identify a run: its code, its inputs and its flags."""
    flags = {name: value for name, value in vars(args).items() if name != "paper"}
    for name in LIST_FLAGS:
        if name in flags and not isinstance(flags[name], tuple):
            flags[name] = [flags[name]]
    config = {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "script": zlib.crc32(script.read_bytes()),
        "is_stock_script": script.resolve() == STOCK_SCRIPT_DIRECTORY / f"{algorithm}.py",
        "versions": {name: package.version for name in LIBRARIES for package in distributions(name=name)},
    }
    return json.loads(json.dumps(config | inputs | flags, default=str))


def read_config(directory: Path) -> Config:
    path = directory / FILE_NAME
    try:
        config = json.loads(path.read_bytes())
        version = int(config["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error})") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}")
    return config


def get_working_directory(config: Config, directory: Path) -> Path:
    """Where the run's command was given. Formats 1 and 2 record only the relative path of --out."""
    if "working_directory" in config:
        return directory.resolve() / config["working_directory"]
    out = config.get("out") or "runs/NAME"
    return Path.cwd() if os.path.isabs(out) else directory.resolve() / os.path.relpath(".", out)  # noqa: PTH117


def rebase_path(name: str, working_directory: Path) -> str:
    """A stored relative path as seen from the current directory. Other names are unchanged."""
    path = (working_directory / name).resolve()
    is_moved = name != toy_maze.NAME and path.exists() and path != Path(name).resolve()
    return os.path.relpath(path) if is_moved else name


def select_flags(args: Any, config: Config, directory: Path) -> Config:
    """The entries of `config` that are fields of `args`."""
    flags = {name: value for name, value in config.items() if name in vars(args)}
    working_directory = get_working_directory(config, directory)
    for name in PATH_FLAGS:
        if isinstance(flags.get(name), str):
            flags[name] = rebase_path(flags[name], working_directory)
        elif flags.get(name):
            flags[name] = tuple(rebase_path(path, working_directory) for path in flags[name])
    return flags


def locate_policy(source: str) -> tuple[Path, int]:
    """The run directory and the index in its grid that --init names: the first, unless it names a policy file."""
    path = Path(source)
    match = re.fullmatch(r"policy-(\d+)\.safetensors", path.name)
    directory = path.parent if match else path
    if not ((directory / FILE_NAME).is_file() or any(directory.glob("policy-*.safetensors"))):
        raise ValueError(f"--init needs a run directory, or a policy file in one, and {directory} has no {FILE_NAME}")
    return directory, int(match[1]) if match else 0


def read_policy_shape(args: Any, path: Path) -> Config:
    """The flags that give an actor this policy's shape, and leave the critics' depth as it is."""
    layers = Policy.load(path).layers
    critic_depths = np.ravel(getattr(args, "depth", ()))[1:].tolist()
    return {"hidden": len(layers[0][1]), "depth": [len(layers) - 1, *critic_depths]}


def read_init_flags(args: Any) -> Config:
    """What a run keeps from the one that it starts from, unless flags override it."""
    directory, index = locate_policy(args.init)
    try:
        config = read_config(directory)
    except (ValueError, FileNotFoundError) as error:
        print(f"{error}, so only the policy's shape is kept: give --dataset and other flags again.", file=sys.stderr)
        config = {}
    if "depth" not in config:
        config |= read_policy_shape(args, directory / f"policy-{index}.safetensors")
    if isinstance(config.get("gamma"), list):
        del config["gamma"]  # The stored grid has several.
    kept = INIT_FLAGS + (("policy", "method") if "method" in config and "method" in vars(args) else ())
    return {name: value for name, value in select_flags(args, config, directory).items() if name in kept}


def read_stored_flags(args: Any, argv: Sequence[str]) -> Config:
    """The defaults that --resume or --init takes from a stored run; `args` is `argv` parsed without them."""
    if args.resume and args.out and Path(args.out, FILE_NAME).exists():
        try:
            return select_flags(args, read_config(Path(args.out)), Path(args.out))
        except ValueError as error:
            raise ValueError(f"cannot resume: {error}. --init {args.out} starts a new run from its policy") from error
    given_flags = {argument.partition("=")[0] for argument in argv if argument.startswith("--")}
    if args.resume and not (args.out and given_flags - RESUME_FLAGS):
        raise ValueError(f"--resume finds no run in --out {args.out}; to start one there, add --dataset")
    return read_init_flags(args) if args.init else {}
