import http.server
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import save_random_dataset
from plant import (
    write_text,
)

from envs.datasets import load
from envs.datasets.readers import d4rl
from envs.rollout import Simulator

USER_ENV_MODULE = """
import gymnasium
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

gymnasium.register("Runner-v0", "runner:HalfCheetahEnv")
"""


@pytest.fixture
def handler(monkeypatch):
    """The request handler of a local server that stands in for D4RL's."""
    with h5py.File("served.hdf5", "w") as file:
        file.update(np.load(save_random_dataset(obs_size=17, action_size=6)))

    class Handler(http.server.BaseHTTPRequestHandler):
        body = Path("served.hdf5").read_bytes()
        status = 200
        missing_byte_count = 0
        requested_paths = []

        def do_GET(self):
            self.requested_paths.append(self.path)
            self.send_response(self.status)
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()
            self.wfile.write(self.body[: len(self.body) - self.missing_byte_count])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setattr(d4rl, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Handler
        server.shutdown()


def run_python(*lines):
    code = "\n".join(["from envs.rollout import Simulator", *lines])
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_a_file_is_downloaded_once_into_d4rls_cache(handler):
    load("halfcheetah-medium-replay-v2")
    dataset = load("halfcheetah-medium-replay-v2")
    assert handler.requested_paths == ["/halfcheetah_medium_replay-v2.hdf5"]
    assert [path.name for path in Path("d4rl").iterdir()] == ["halfcheetah_medium_replay-v2.hdf5"]
    assert dataset.row_count == 64
    assert dataset.simulator.compute_score(12135) == 100


@pytest.mark.parametrize(("attribute", "value"), [("status", 404), ("missing_byte_count", 100), ("body", b"<html>")])
def test_a_failed_download_leaves_nothing(handler, attribute, value):
    setattr(handler, attribute, value)
    with pytest.raises(ValueError, match="download of .* failed"):
        load("halfcheetah-medium-v2")
    assert not list(Path("d4rl").iterdir())


def test_the_envs_match_d4rls():
    simulators = {task: Simulator(*env) for task, env in d4rl.ENVS.items()}
    assert [simulator.sizes for simulator in simulators.values()] == [(17, 6), (11, 3), (17, 6), (111, 8)]
    assert simulators["halfcheetah"].envs[0].unwrapped.model.body_mass.sum() == pytest.approx(14)
    assert not Path("MUJOCO_LOG.TXT").exists()


def test_a_users_own_mujoco_env_leaves_no_log_file():
    write_text(USER_ENV_MODULE, "runner.py")
    assert run_python("print(Simulator('runner:Runner-v0').sizes)").stdout == "(17, 6)\n"
    assert not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.parametrize("has_contact_forces", [False, True])
def test_ants_contact_forces_are_zero_if_the_datas_are(has_contact_forces):
    Path("d4rl").mkdir()
    with h5py.File("d4rl/ant_medium-v2.hdf5", "w") as file:
        file.update(np.load(save_random_dataset(obs_size=111, action_size=8)))
        file["observations"][:, 27:] *= has_contact_forces
    simulator = load("ant-medium-v2", time_limit=40).simulator
    (episode,) = simulator.rollout(lambda obs: np.zeros((1, 8)), 1)
    assert episode.obs[:, 27:].any() == has_contact_forces
    assert simulator.compute_score(3879.7) == 100


@pytest.mark.parametrize(
    ("name", "successor"),
    [
        ("antmaze-umaze-v2", "D4RL/antmaze/umaze-v1"),
        ("antmaze-large-play-v0", "D4RL/antmaze/large-play-v1"),
        ("pen-human-v1", "D4RL/pen/human-v2"),
        ("maze2d-large-dense-v1", "D4RL/pointmaze/large-dense-v2"),
        ("kitchen-mixed-v0", "D4RL/kitchen/mixed-v2"),
        ("hopper-medium-replay-v0", "hopper-medium-replay-v2"),
    ],
)
def test_other_d4rl_names_point_to_their_successors(name, successor):
    with pytest.raises(ValueError, match=f"--dataset {successor}$"):
        load(name)


def test_the_kitchen_runs_with_no_notice_about_other_envs():
    result = run_python(
        "(episode,) = Simulator('FrankaKitchen-v1', time_limit=2).rollout(lambda obs: 0 * obs[:, :9], 1)",
        "print(len(episode.reward))",
    )
    assert (result.stdout, result.stderr) == ("2\n", "")
