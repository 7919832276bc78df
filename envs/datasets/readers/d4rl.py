"""D4RL's names: its locomotion files, from its cache directory or downloaded, and their envs."""

import http.client
import os
import re
import shutil
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from envs.files import open_atomic
from envs.rollout import Simulator

URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
DOWNLOAD_TIMEOUT = 30  # Seconds without a response.
NAME = re.compile(
    r"(halfcheetah|hopper|walker2d|ant)-(random|medium|expert|medium-replay|medium-expert|full-replay)-v2"
)
ENVS: dict[str, tuple[str, dict[str, Any]]] = {
    "halfcheetah": ("HalfCheetah-v5", {}),
    "hopper": ("Hopper-v5", {}),
    "walker2d": ("Walker2d-v4", {}),  # v5 changed a foot's friction.
    "ant": ("Ant-v4", {"use_contact_forces": True}),  # D4RL's 111 observations.
}
SUCCESSORS = {  # Of the names that are not read from D4RL's own files.
    r"antmaze-(umaze|umaze-diverse|(?:medium|large)-(?:play|diverse))-v\d": r"D4RL/antmaze/\1-v1",
    r"maze2d-((?:open|umaze|medium|large)(?:-dense)?)-v\d": r"D4RL/pointmaze/\1-v2",
    r"(pen|door|hammer|relocate)-(human|cloned|expert)-v\d": r"D4RL/\1/\2-v2",
    r"(kitchen)-(complete|partial|mixed)-v\d": r"D4RL/\1/\2-v2",
    NAME.pattern.replace("-v2", "-v[01]"): r"\1-\2-v2",
}
ANT_OBS_SIZE = 111
ANT_BODY_SIZE = 27  # The observations before the contact forces.


def get_env(name: str) -> tuple[str, dict[str, Any]]:
    """The id and the arguments of the env in which a D4RL dataset is evaluated."""
    return ENVS[name.partition("-")[0]]


def check_not_renamed(name: str) -> None:
    """Point to the successor instead of loading it, as its rows and its env differ from the original's."""
    for pattern, successor in SUCCESSORS.items():
        if match := re.fullmatch(pattern, name):
            raise ValueError(f"this D4RL name is not read; use its successor, --dataset {match.expand(successor)}")


def match_contact_forces(simulator: Simulator, obs: np.ndarray) -> Simulator:
    """MuJoCo 2.0 left Ant's contact forces at zero, so for data logged there the env's are held at zero too."""
    if simulator.env_id != "Ant-v4" or obs.shape[1] != ANT_OBS_SIZE or obs[:, ANT_BODY_SIZE:].any():
        return simulator
    kwargs = simulator.kwargs | {"use_contact_forces": True, "contact_force_range": (0.0, 0.0)}
    return Simulator(simulator.env_id, kwargs, simulator.time_limit, simulator.wrappers)


def download_file(url: str, path: Path) -> None:
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response, open_atomic(path) as file:
        with tqdm.wrapattr(file, "write", total=response.length, desc=path.name) as file_with_progress:
            shutil.copyfileobj(response, file_with_progress)
        file.flush()
        h5py.File(file.name).close()  # An error page or a cut-off file must not enter the cache.


def fetch_file(name: str) -> Path:
    task, quality = NAME.findall(name)[0]
    cache_directory = Path(os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")).expanduser()
    path = cache_directory / f"{task}_{quality.replace('-', '_')}-v2.hdf5"
    if not path.exists():
        url = f"{URL}/{path.name}"
        try:
            download_file(url, path)
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"the download of {url} failed ({error}); you can put the file at {path}") from error
    return path
