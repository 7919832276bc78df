import pytest
from plant import write_text

from envs.datasets import load


def read_rewards(cells, delimiter=";", **settings):
    """The numbers that the cells of a CSV column spell, in a file whose other columns show no decimal mark."""
    lines = [delimiter.join([str(row), "1", f'"{cell}"']) for row, cell in enumerate([*cells, cells[0]])]
    path = write_text("\n".join([delimiter.join(["obs", "action", "reward"]), *lines]))
    return load(path, action_low=0, action_high=2, **settings).transitions.reward.tolist()


@pytest.mark.parametrize(
    "cells", [("ON", "OFF"), ("Y", "N"), ("True", "False"), ("yes", "no"), ("on", "0"), ("TRUE", " false ")]
)
def test_words_are_one_and_zero(cells):
    assert read_rewards(cells) == [1, 0]


@pytest.mark.parametrize(
    "cells",
    [
        ("1,234.5", "-12,345", "0.25"),
        ("1.234,5", "-12.345", "0,25"),
        ("1 234,5", "\N{MINUS SIGN}12\xa0345", ",25"),
        ("1'234.5", "-12'345", "+2.5E-1"),
    ],
)
def test_thousands_separators(cells):
    assert read_rewards(cells) == [1234.5, -12345, 0.25]


def test_two_separators_in_a_number_show_that_they_group_thousands():
    assert read_rewards(["1,234,567", "2,500"]) == [1234567, 2500]


@pytest.mark.parametrize(("cell", "other_mark"), [("1,250", "."), ("1.250", ",")])
def test_a_mark_that_could_be_either_needs_the_setting(cell, other_mark):
    with pytest.raises(ValueError, match=f"'reward' has '{cell}' in line 2.*set decimal"):
        read_rewards([cell, "3"])
    assert read_rewards([cell, "3"], decimal=cell[1]) == [1.25, 3]
    assert read_rewards([cell, "3"], decimal=other_mark) == [1250, 3]


def test_a_point_between_commas_is_decimal():
    assert read_rewards(["1.250", "3"], delimiter=",") == [1.25, 3]
