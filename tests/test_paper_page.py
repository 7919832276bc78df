"""Every function, test and figure that docs/paper.md names exists."""

import ast
import re

import pytest
from conftest import ROOT

PAGE = (ROOT / "docs/paper.md").read_text()
DEFINITION_LINKS = sorted(set(re.findall(r"\[`(\w+)`\]\(\.\./([\w/]+\.py)\)", PAGE)))


@pytest.mark.parametrize(("name", "path"), DEFINITION_LINKS)
def test_a_linked_function_is_defined_in_that_file(name, path):
    module = ast.parse((ROOT / path).read_text())
    assert name in {node.name for node in module.body if isinstance(node, ast.FunctionDef)}


def test_every_name_in_a_table_is_such_a_link():
    table_text = "\n".join(line for line in PAGE.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", table_text)) == {name for name, _ in DEFINITION_LINKS}


def test_every_equation_and_algorithm_has_a_row():
    row_labels = " ".join(re.findall(r"^\| ([^|]+)\|", PAGE, re.MULTILINE))
    equation_numbers = {number for pair in re.findall(r"Eqs?\. (\d)(?: and (\d))?", row_labels) for number in pair}
    assert equation_numbers >= set("123456789")
    assert set(re.findall(r"Algorithm (\d)", row_labels)) == {"1", "2"}


def test_every_figure_is_shown():
    paths = re.findall(r"!\[[^\]]+\]\(([^)]+)\)", PAGE)
    assert paths == ["figures/figure1.png", "figures/figure2.png", "figures/figure3.png"]
    assert all((ROOT / "docs" / path).is_file() for path in paths)
