import numpy as np
import pytest
from plant import assert_has_transitions, create_log, create_stream, hide_successors

from envs.datasets import load

STREAM = hide_successors(create_stream(row_count=2000, level=60))
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=2000)
UNIFORM = RNG.random(2000)


@pytest.mark.parametrize("code", [-9999, -999.9, 32767, 1e30, 123456])
@pytest.mark.parametrize("column", ["obs_0", "action_0", "reward"])
def test_a_code_is_refused_with_its_cell_until_it_is_listed(column, code):
    table = STREAM.copy()
    table.loc[700, column] = code
    with pytest.raises(ValueError, match=f"'{column}' has .* in row 700, far from.*missing_values.*keep_outliers"):
        load(table, history=0)
    assert load(table, history=0, missing_values=[code]).row_count == 1999 - (2 if column == "obs_0" else 1)


def test_a_frequent_code_is_refused_too():
    with pytest.raises(ValueError, match="'obs_1' has -9999 in row 0, .* and 795 more"):
        load(STREAM.assign(obs_1=STREAM.obs_1.where(STREAM.index >= 800, -9999)))


def test_a_negative_code_among_large_positive_values_is_refused():
    with pytest.raises(ValueError, match="'obs_1' has -999 in row 9"):
        load(STREAM.assign(obs_1=np.where(STREAM.index == 9, -999, 50_000 * UNIFORM)))


def test_a_code_in_a_formulas_input_is_refused():
    table = STREAM.assign(price=np.where(STREAM.index == 9, -9999, UNIFORM))
    with pytest.raises(ValueError, match="'price' has -9999 in row 9"):
        load(table, reward="-price * action_0")


def test_real_fines_are_refused_with_their_rows_and_then_kept_unchanged():
    table = STREAM.copy()
    table.loc[[300, 1500], "reward"] = -100_000
    with pytest.raises(ValueError, match=r"-100000 in row 300, row 1500, far.*keep_outliers = \[\"reward\"\]"):
        load(table)
    rewards = load(table, keep_outliers="reward").transitions.reward
    np.testing.assert_array_equal(rewards, table.reward[:-1].astype("f"))


@pytest.mark.parametrize(
    "rewards",
    [
        pytest.param(10_000.0 * (UNIFORM < 0.002), id="sparse"),
        pytest.param(1000 * (UNIFORM < 0.002) - 0.01 * NOISE**2, id="bonus among small costs"),
        pytest.param(-np.exp(3 * NOISE), id="heavy tail"),
    ],
)
def test_ordinary_rewards_are_read(rewards):
    np.testing.assert_array_equal(load(STREAM.assign(reward=rewards)).transitions.reward, rewards[:-1].astype("f"))


@pytest.mark.parametrize("cost", [-999, -100_000])
def test_a_terminal_cost_is_read(cost):
    log = create_log()
    log["reward"] = log.reward.where(~log.terminated, cost)
    assert_has_transitions(load(log), log)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(np.where(STREAM.index < 500, 0, 3000 + NOISE), id="0 while off"),
        pytest.param(np.where(UNIFORM < 0.01, 4000 * np.abs(NOISE), 0), id="rare discharge"),
        pytest.param(np.arange(2000.0), id="a counter that passes 999"),
    ],
)
def test_ordinary_observations_are_read(values):
    np.testing.assert_allclose(load(STREAM.assign(obs_1=values)).transitions.obs[:, 1], values[:-1], rtol=1e-7)
