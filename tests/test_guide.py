"""Runs every code block of docs/own-data.md, in order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from envs.policy import Policy

CODE_BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/own-data.md").read_text(), re.DOTALL)
SHORTER_COMMANDS = {  # One candidate and fewer steps, so that the test stays quick.
    "--alpha 1e-3 1e-4 1e-5": "--alpha 1e-5 --steps 5000 --hidden 64",
    "--out runs/verdict": "--steps 1500 --out runs/verdict",
}


def run_block(language, code):
    for command, shorter_command in SHORTER_COMMANDS.items():
        code = code.replace(command, shorter_command)
    return subprocess.run(
        [sys.executable if language == "python" else language, "-c", code], capture_output=True, text=True
    )


@pytest.mark.long_run
def test_the_guide_goes_from_a_csv_to_an_onnx_controller_that_beats_the_pi(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    output = ""
    for language, code in CODE_BLOCKS:
        result = run_block(language, code)
        assert result.returncode == 0, result.stderr
        output += result.stdout
    assert (
        "14,896 transitions in 3 episodes" in output
    )  # 101 rows are dropped, and each episode's last has no successor.
    policy = Policy.load("chosen.safetensors")
    assert (policy.scaling.obs_names, policy.scaling.action_names) == (("Outlet Temp", "Setpoint"), ("Valve",))
    assert policy.lag_count > 3
    pi_error, policy_error = map(float, re.search(r"Mean error: PI (.*), policy (.*)", output).groups())
    assert policy_error < pi_error
    assert re.search(r"^return -\d", output, re.MULTILINE)


def test_the_guide_deploys_nothing_without_a_better_verdict():
    Path("runs/verdict").mkdir(parents=True)
    Path("runs/verdict/summary.json").write_text('{"ranking": [{"verdict": "unknown"}, {"verdict": "worse"}]}')
    (block,) = [block for block in CODE_BLOCKS if "summary.json" in block[1]]
    assert "Keep the current controller" in run_block(*block).stderr
    assert not Path("chosen.safetensors").exists()
