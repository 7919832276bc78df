"""A copied and edited script is scored and saved as the function that it trains, or is refused."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import ROOT, read_files, run_script, run_training, save_random_dataset
from matplotlib.figure import Figure
from scripts import create_fork, prepare_short_run, read_rows

from algorithms import pvp_td3
from envs import datasets
from envs.policy import ACTIVATIONS, Policy
from experiments.checkpoints import load_state

ACTOR_FEATURES = "features = apply_hidden_layers(self.args, obs, self.args.depth[0])"
CLIPPING_POLICY = """
class ClippingPolicy(Policy):
    def compute_scaled_action(self, network_obs):
        return super().compute_scaled_action(network_obs).clip(-0.1, 0.1)

    def __call__(self, obs):
        return self.scaling.unscale_action(self.compute_scaled_action(self.scaling.scale_obs(obs)))

    def save(self, path):
        SAVE


def export("""


def create_subclassing_fork(save_statement):
    return create_fork(
        "td3",
        ("return jnp.tanh(output.mean)", "return jnp.tanh(output.mean).clip(-0.1, 0.1)"),
        ("return Policy(", "return ClippingPolicy("),
        ("def export(", CLIPPING_POLICY.replace("SAVE", save_statement)),
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_policy_files_activations_are_jaxs(name):
    x = np.linspace(-200, 200, 4001, dtype=np.float32)
    np.testing.assert_allclose(ACTIVATIONS[name](x), getattr(jax.nn, name)(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("script", "old_text", "new_text"),
    [
        ("pvp_td3", "nn.relu(", "nn.leaky_relu("),
        ("pvp_td3", "return jnp.tanh(output.mean)", "return output.mean.clip(-1, 1)"),
        ("td3", "(self.args, obs, ", '(self.args, obs + self.param("shift", lambda _: jnp.zeros(3)), '),
        ("pvp_sac", ACTOR_FEATURES, ACTOR_FEATURES[:-1] + ", layer_norm=True)"),
        ("sac", ACTOR_FEATURES, ACTOR_FEATURES + "\n        features = jnp.hstack([obs, features])"),
        ("gp_pvp", "nn.relu(", "nn.gelu("),
    ],
)
def test_an_actor_that_cannot_be_saved_is_refused_before_training(script, old_text, new_text):
    fork = create_fork(script, (old_text, new_text))
    with pytest.raises(ValueError, match="cannot be saved.*Edit `export`"):
        run_training(fork, "--dataset", save_random_dataset(), "--hidden", 16, "--steps", 2, "--out", "run")
    assert not read_files("run")


def test_a_policy_subclass_whose_file_is_another_function_is_refused():
    fork = create_subclassing_fork("super().save(path)")
    with pytest.raises(ValueError, match="once reloaded, takes other actions.*Edit `export`"):
        run_training(fork, *prepare_short_run(fork))
    assert not read_files("run")


def test_a_policy_subclass_with_its_own_file_format_trains_on_the_maze():
    fork = create_subclassing_fork("path.write_bytes(self.layers[0][0].tobytes())")
    (run,) = run_training(fork, *prepare_short_run(fork), "--dataset", "toy-maze")["runs"]
    assert Path("run", run["policy"]).stat().st_size == 2 * 16 * 4
    assert Path("run/figure.png").exists()


def test_a_fork_saves_its_own_function_and_shares_no_run_with_the_stock_script():
    fork = create_fork("pvp_td3", ("nn.relu(", "nn.silu("), ('"relu"', '"silu"'))
    flags = prepare_short_run(pvp_td3)
    run_training(fork, *flags, "--out", "forked")
    run_training(pvp_td3, *flags, "--out", "stock")
    dataset = datasets.load("data.npz")
    obs = dataset.transitions.obs
    state = load_state(fork, fork.parse_args(["--out", "forked", "--resume"]), dataset)
    actor_action = fork.select_action(state.actor.apply_fn(state.policy, dataset.scaling.scale_obs(obs)))
    saved_action = Policy.load("forked/policy-0.safetensors")(obs)
    np.testing.assert_allclose(saved_action, dataset.scaling.unscale_action(actor_action), atol=1e-3)

    files = read_files(".")
    for module, directory in ((fork, "stock"), (pvp_td3, "forked")):
        with pytest.raises(ValueError, match="other code trained it"):
            run_training(module, "--out", directory, "--resume", "--steps", 60)
    assert read_files(".") == files
    assert files["forked/script.py"] == files["fork.py"]

    Path("fork.py").unlink()
    result = run_script(Path("forked/script.py").resolve(), "--out", "forked", "--resume", "--steps", 60)
    assert result.returncode == 0, result.stderr
    assert read_rows("forked")[-1]["step"] == 60


def test_a_forks_grid_flag_has_its_own_line_and_curve_and_its_metric_is_plotted(monkeypatch, capsys):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    fork = create_fork(
        "td3",
        ("    batch_size: int", "    bonus: Sweepable = 1.0\n    batch_size: int"),
        ("    seed: int\n", "    seed: int\n    bonus: float\n"),
        ('metrics = {"td_loss"', 'metrics = {"twice_bonus": 2 * state.hyperparameters.bonus, "td_loss"'),
    )
    run_training(fork, *prepare_short_run(fork), "--seed", 0, 1, "--bonus", 1, 5)
    assert re.findall(r"^(bonus \d): q .* \(std", capsys.readouterr().out, re.MULTILINE) == ["bonus 1", "bonus 5"]
    (panel,) = (axes for axes in figures[0].axes if axes.get_title() == "twice bonus")
    curves = {line.get_label(): list(line.get_ydata()) for line in panel.lines}
    assert curves == {"bonus 1": [2, 2], "bonus 5": [10, 10]}


def test_the_documented_fork_runs_from_another_directory_without_wandb(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    Path("algorithms").symlink_to(ROOT / "algorithms")
    errors = ""
    for language, code in re.findall(r"```(bash|diff)\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.DOTALL):
        if language == "bash":
            command = code.replace("--steps 2000", "--steps 200")
            errors += subprocess.run(["bash", "-ec", command], check=True, capture_output=True, text=True).stderr
        for old_text, new_text in re.findall(r"^-(.*)\n\+(.*)$", code, re.MULTILINE):
            source = Path("my_td3.py").read_text()
            assert old_text in source
            Path("my_td3.py").write_text(source.replace(old_text, new_text))
    assert "200/200" in errors
    assert "wandb" not in errors
    expected = {"config.json", "script.py", "metrics.jsonl", "figure.png", "policy-0.safetensors", "summary.json"}
    assert read_files("runs/mine").keys() == expected | {"checkpoints/latest.msgpack"}
    assert Policy.load("runs/mine/policy-0.safetensors").activation == "gelu"
