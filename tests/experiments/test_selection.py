import json
from pathlib import Path

import gymnasium as gym
import numpy as np

from algorithms import policy_selection
from experiments import selection


def save_pendulum_suite():
    env = gym.make("Pendulum-v1")
    env.action_space.seed(0)
    rows = []
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        for _ in range(200):
            action = env.action_space.sample()
            next_obs, reward, terminal, timeout, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, terminal, timeout))
            obs = next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez("pendulum.npz", **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    Path("pendulum.json").write_text(json.dumps({"env": "Pendulum-v1", "ref": [-1224, -136], "score": 0}))


def test_a_later_round_trains_on_a_recorded_log_from_the_earlier_policy(monkeypatch):
    monkeypatch.setattr(policy_selection, "STAGES", policy_selection.STAGES[:1])
    monkeypatch.setattr(policy_selection.dynamics, "MODEL_STEP_COUNT", 200)
    save_pendulum_suite()
    selection.main(selection.Args(Path(), ("pendulum",), steps=1, rounds=2, noise=0.3, out=Path("out")))

    first_config, second_config = (
        json.loads(Path(f"out/pendulum-seed-0-round-{number}/config.json").read_text()) for number in (1, 2)
    )
    assert second_config["init"] == "out/pendulum-seed-0-round-1/pvp_td3/policy-0.safetensors"
    assert second_config["fingerprint"] != first_config["fingerprint"]
    result = json.loads(Path("out/pendulum-seed-0-round-2/result.json").read_text())
    assert result["transitions"] == 600
    expected_score = 100 * (result["candidates"][0]["return"] + 1224) / (1224 - 136)
    assert f"| {expected_score:.1f} |" in Path("out/table.md").read_text().splitlines()[-1]
