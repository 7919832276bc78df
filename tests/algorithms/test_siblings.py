"""The algorithm files repeat each other exactly, and import only the documented modules."""

import ast
import difflib
from typing import NamedTuple

import pytest
from conftest import ROOT
from scripts import ALL_SCRIPTS, TRAINING_SCRIPTS, get_name

STABLE_MODULES = {"envs.datasets", "envs.policy", "envs.runs"}


class Relation(NamedTuple):
    """How a file's top-level definitions relate to those of a reference script."""

    reference: str
    different: set  # Names that both define, each in its own way. Any other common name has the same source.
    omitted: set = frozenset()  # The reference's names that the file lacks.
    copied: set | None = None  # For a file that takes only a few definitions: those, in place of `omitted`.


SETTINGS = {"ALGORITHM", "Args", "FLAG_RANGES", "Hyperparameters", "paper_args"}
NETWORKS = {"Actor", "AgentState", "actor_loss", "create_run_states"}
PRIOR = (
    SETTINGS | NETWORKS | {"resolve_defaults", "ActorOutput", "critic_loss", "compute_q", "update_critics", "export"}
)
SAC = SETTINGS | NETWORKS | {"ActorOutput", "Critics", "compute_td_errors", "update_actor", "update", "create_networks"}
SAC |= {"resolve_defaults"}
TD3_ONLY = {"TARGET_NOISE_CLIP", "ACTOR_LR_RANGE", "MIN_ACTOR_LR_SUM"}
GP = SETTINGS | NETWORKS | {"STEP_RANGE", "resolve_defaults", "ReplayBuffer", "build_replay_buffer", "select_action"}
GP |= {"compute_q", "update_actor", "update", "run_train_steps", "export", "check_actor_export", "evaluate", "train"}
MODEL_BASED = SETTINGS | NETWORKS | {"resolve_defaults", "ReplayBuffer", "Batch", "build_replay_buffer", "gather_batch"}
MODEL_BASED |= {"ActorOutput", "critic_loss", "compute_q", "update_actor", "update", "create_networks"}
MODEL_BASED |= {"COMPILER_OPTIONS", "train", "parse_args"}
MODEL_FREE = TD3_ONLY | {"paper_args", "CRITIC_COUNT", "sample_batches", "Critics", "predict_values"}
MODEL_FREE |= {"compute_td_errors", "sample_pseudo_actions", "compute_prior_loss", "update_critics"}
COMMAND_FUNCTIONS = {"start_tracking", "main"}
STATISTICS = {"choose_discount", "compute_least_return", "compute_value_scaling", "estimate_state_density"}

RELATIONS = [
    ("pvp_td3", Relation("td3", PRIOR)),
    ("pvp_sac", Relation("sac", PRIOR)),
    ("sac", Relation("td3", SAC, omitted=TD3_ONLY)),
    ("pvp_sac", Relation("pvp_td3", SAC | {"sample_pseudo_actions"}, omitted=TD3_ONLY)),
    (
        "gp_pvp",
        Relation(
            "pvp_td3",
            GP,
            copied=COMMAND_FUNCTIONS
            | {
                "split_steps",
                "train_in_threads",
                "compute_least_return",
                "apply_dense",
                "apply_gradients",
                "parse_args",
            },
        ),
    ),
    (
        "policy_evaluation",
        Relation("pvp_td3", SETTINGS | {"resolve_defaults", "train", "parse_args"}, copied=COMMAND_FUNCTIONS),
    ),
    ("mb_pvp", Relation("pvp_td3", MODEL_BASED, omitted=MODEL_FREE)),
    ("ope/statistics", Relation("pvp_td3", set(), copied=STATISTICS)),
    ("ope/training", Relation("pvp_td3", {"run_train_steps"}, copied={"apply_dense"})),
]


def read_source(name):
    return (ROOT / f"algorithms/{name}.py").read_text()


def find_definitions(source):
    """Each top-level function and class with its decorators and comments, and each constant's value."""
    lines = source.splitlines()
    definitions = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            definitions[node.name] = lines[first_line - 1 : node.end_lineno]
        elif isinstance(node, ast.Assign):
            definitions[ast.unparse(node.targets[0])] = ast.unparse(node.value)
        elif isinstance(node, ast.AnnAssign):
            definitions[ast.unparse(node.target)] = ast.unparse(node.value)
    return definitions


def find_mismatches(source, relation):
    definitions = find_definitions(source)
    reference = find_definitions(read_source(relation.reference))
    required_names = reference.keys() - relation.omitted if relation.copied is None else relation.copied
    common_names = definitions.keys() & reference.keys()
    mismatches = dict.fromkeys(required_names - common_names, "missing")
    for name in common_names - relation.different:
        if definitions[name] != reference[name]:
            mismatches[name] = "different"
    return mismatches


def read_code_lines(name):
    """A script's lines, without its docstrings."""
    source = read_source(name)
    docstring_lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            docstring_lines.update(range(node.lineno, node.end_lineno + 1))
    return [line for number, line in enumerate(source.splitlines(), 1) if number not in docstring_lines]


def find_project_imports(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "envs":
            modules.update(f"envs.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add("algorithms" if node.level else node.module)
    return {module for module in modules if module.split(".")[0] in ("algorithms", "envs", "experiments")}


@pytest.mark.parametrize(("name", "relation"), RELATIONS, ids=lambda value: getattr(value, "reference", value))
def test_shared_definitions_match(name, relation):
    assert find_mismatches(read_source(name), relation) == {}


@pytest.mark.parametrize("name", ["sac", "gp_pvp"])
@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("may_alias=False", "may_alias=True", {"train_in_threads": "different"}),
        ("MAZE_DISCOUNT = ", "MAZE_DISCOUNT = 0.5 * ", {"MAZE_DISCOUNT": "different"}),
        ("def main(", "@cache\ndef main(", {"main": "different"}),
        ("def train_in_threads(", "def train_threaded(", {"train_in_threads": "missing"}),
    ],
)
def test_the_comparison_finds_a_changed_or_renamed_definition(name, old_text, new_text, expected):
    source = read_source(name).replace(old_text, new_text)
    assert find_mismatches(source, dict(RELATIONS)[name]) == expected


def test_every_script_is_compared_with_another():
    compared_names = {name for name, _ in RELATIONS} | {relation.reference for _, relation in RELATIONS}
    script_names = {path.stem for path in (ROOT / "algorithms").glob("[a-z]*.py")}
    assert script_names - compared_names <= {"policy_selection"}  # It imports the scripts, and copies nothing.
    assert script_names - set(map(get_name, ALL_SCRIPTS)) <= {"policy_selection"}


@pytest.mark.parametrize("base", ["td3", "sac"])
def test_the_prior_only_adds_lines_to_its_base(base):
    differences = difflib.unified_diff(read_code_lines(base), read_code_lines(f"pvp_{base}"), n=0)
    removed_lines = [line for line in differences if line.startswith("-") and not line.startswith("---")]
    assert removed_lines == [f'-ALGORITHM = "{base}"']


@pytest.mark.parametrize("module", TRAINING_SCRIPTS, ids=get_name)
def test_a_training_script_imports_only_the_documented_modules(module):
    assert find_project_imports(read_source(module.ALGORITHM)) == STABLE_MODULES


@pytest.mark.parametrize(
    ("package", "forbidden"), [("envs", ("algorithms", "experiments")), ("algorithms", "experiments")]
)
def test_imports_point_one_way(package, forbidden):
    for path in (ROOT / package).rglob("*.py"):
        assert not [module for module in find_project_imports(path.read_text()) if module.startswith(forbidden)], path
