from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plant import (
    create_log,
    to_arrays,
)

from envs.datasets import load
from envs.datasets.formulas import Variable, parse_formula

X = np.array([-2.0, 0.0, 0.5, 3.0])
Y = np.array([1.0, 2.0, 0.5, -1.0])
TABLE = pd.DataFrame({"obs": [1.0, 2.0, 4.0], "action": [0.1, 0.2, 0.3], "Mode": ["Auto", " AUTO ", "manual"]})


@pytest.mark.parametrize(
    "text",
    [
        "-abs(x - y) / 2 + x**2 % 3",
        "max(x, y, 0.75) - min(x, 0)",
        "-(x > y) + (x == y) - (x != 0)",
        "-1 < x <= y",
        "(x > 0 and y > 0) + 2 * (x < 0 or y < 0) + 4 * (not x)",
        "10 if x > y else -x // 2",
    ],
)
def test_a_formula_on_arrays_equals_python_on_each_row(text):
    actual = parse_formula(text, str).evaluate({Variable("x"): X, Variable("y"): Y})
    expected = [eval(text, {"x": x, "y": y}) for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
    np.testing.assert_array_equal(actual, expected)


def test_the_functions_equal_numpys():
    formula = parse_formula("sqrt(exp(x)) + log(2) * sin(x) - cos(x) * tanh(x) + clip(x, -1, 1) * sign(x)", str)
    expected = np.exp(X / 2) + np.log(2) * np.sin(X) - np.cos(X) * np.tanh(X) + np.minimum(np.abs(X), 1)
    np.testing.assert_allclose(formula.evaluate({Variable("x"): X}), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('created', 'w')", "'open' is not a function"),
        ("obs.tofile('created')", "not supported"),
        ("obs.real", "not supported"),
        ("[obs for obs in action]", "not supported"),
        ("obs ^ 2", r"not supported; use .*\*\*"),
        ("obs #2", "comment"),
        ("obs; action", "backticks"),
        ("'obs' * 2", "backticks"),
        ("abs(obs, action)", "takes 1 argument"),
        ("next(next(obs))", "nested"),
        ("obs - target", "no columns are named 'target'; the file has obs, action, Mode"),
        ("9**9**9**9", "inf in row 0"),
        ("1 / (obs - 2)", "inf in row 1.*filter"),
        pytest.param("+".join(["obs"] * 5000), "nested too deeply", id="long"),
    ],
)
def test_a_formula_reads_the_table_and_nothing_else(text, message):
    with pytest.raises(ValueError, match=message):
        load(TABLE, reward=text)
    assert not Path("created").exists()


@pytest.mark.parametrize("name", ["obs - action", "open('created', 'w')", "T [°C] #2", 'it\'s "hot"', "next", "2"])
def test_a_columns_name_stays_text(name):
    table = TABLE.assign(**{name: [7.0, 8.0, 9.0]})
    assert load(table, reward=name).transitions.reward.tolist() == [7, 8]
    assert load(table, reward=f"next(`{name}`) - obs").transitions.reward.tolist() == [7, 7]


def test_text_is_compared_in_any_letter_case():
    assert load(TABLE, reward="(Mode == 'auto') + 2 * next('AUTO' != mode)").transitions.reward.tolist() == [1, 3]


def test_an_observation_may_be_a_formula_but_not_of_the_next_row():
    dataset = load(TABLE, observations=["obs", "10 - obs"], reward="obs")
    assert dataset.transitions.next_obs.tolist() == [[2, 8], [4, 6]]
    assert dataset.scaling.obs_names == ("obs", "10 - obs")
    with pytest.raises(ValueError, match="only the reward may"):
        load(TABLE, observations="next(obs)", reward="obs")


def test_a_formula_indexes_an_array_of_features():
    log = create_log()
    arrays = to_arrays(log, "next_obs", "terminated", "truncated")
    np.testing.assert_allclose(load(arrays, reward="next(obs[1])").transitions.reward, log.next_obs_1, rtol=1e-6)
    with pytest.raises(ValueError, match=r"from obs\[0\] to obs\[1\]"):
        load(arrays, reward="-obs")
