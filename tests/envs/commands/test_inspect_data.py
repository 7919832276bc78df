import re
from pathlib import Path

import numpy as np
import pandas as pd
from control_loop import Loop, create_loop_dataset
from plant import create_log

from envs.commands.inspect_data import Args, inspect_data


def test_the_report_gives_the_logs_own_figures():
    frame = create_log(episodes=40).assign(obs_2=7.0, next_obs_2=7.0)
    frame.loc[3, "reward"] = -20
    frame["$_$"] = 2 * frame.obs_0
    frame.to_csv("log.csv")
    Path("$^$.toml").write_text('file = "log.csv"\nactions = "$_$"')
    report = inspect_data(Args("$^$.toml"))
    assert f"{len(frame)} transitions in 40 episodes: {frame.terminated.sum()} end in a terminal" in report
    printed_returns = re.search(r"^return +(.*)", report, re.MULTILINE)[1].split()
    expected_returns = frame.groupby("episode").reward.sum().quantile([0, 0.5, 1])
    np.testing.assert_allclose(np.float64(printed_returns), expected_returns, rtol=1e-3)
    assert re.search(r"obs_2 +7 +7 +7 +constant", report)
    assert re.search(r"reward +-20 .*outliers: 1\n", report)
    assert "cannot support an improvement" in " ".join(report.split())
    assert Path("data-report.png").read_bytes().startswith(b"\x89PNG")


def test_a_deterministic_pi_with_no_reward_is_reported_as_such():
    obs, action, *_ = create_loop_dataset(Loop(dither_std=0), history=0).transitions
    pd.DataFrame({"PV": obs[:, 0], "SP": obs[:, 1], "OP": action[:, 0]}).to_csv("log.csv", index=False)
    Path("log.toml").write_text('file = "log.csv"\nobservations = ["PV", "SP"]\nactions = "OP"')
    report = inspect_data(Args("log.toml"))
    assert "There is no reward" in report
    assert re.search(r"\(history = \d+\)", report)
    largest_step = np.abs(np.diff(action[:-1, 0])).max()
    assert re.search(rf"^OP +{largest_step:.3g} .* 0% +fixed by the state", report, re.MULTILINE)
