"""pyproject.toml declares what the code imports, and nothing else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
INDIRECT_DEPENDENCIES = {"ml-dtypes", "pillow", "python-calamine"}  # pyproject.toml says why each is listed.
OTHER_ENVIRONMENT_FILES = {"peer_worker.py", "deployment.py"}  # They run beside d3rlpy, and on a plant.


def normalise_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def get_declared(*extras):
    requirements = list(PROJECT["dependencies"])
    for extra in extras:
        requirements += PROJECT["optional-dependencies"][extra]
    return set(map(normalise_name, requirements))


def find_imported_packages(*directories):
    """The top-level names that the directories' files import from outside the project and the standard library."""
    paths = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    modules = set()
    for path in paths:
        for node in ast.walk(ast.parse("" if path.name in OTHER_ENVIRONMENT_FILES else path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    own_names = {"algorithms", "envs", "experiments"} | {path.stem for path in ROOT.glob("tests/*.py")}
    return {module.split(".")[0] for module in modules} - own_names - sys.stdlib_module_names


@pytest.fixture(scope="module")
def distributions():
    """The distributions that provide each installed package."""
    return {package: set(map(normalise_name, names)) for package, names in packages_distributions().items()}


@pytest.mark.parametrize(
    ("directories", "extras"),
    [(["algorithms", "envs"], ["sim", "slurm"]), (["experiments", "tests"], ["sim", "dev"])],
    ids=["product", "development"],
)
def test_every_import_is_declared(directories, extras, distributions):
    declared = get_declared(*extras)
    packages = find_imported_packages(*directories)
    assert {package for package in packages if not distributions.get(package, set()) & declared} == set()


def test_every_dependency_is_imported(distributions):
    imported = set().union(*(distributions[package] for package in find_imported_packages("algorithms", "envs")))
    assert get_declared() - imported - INDIRECT_DEPENDENCIES == set()
