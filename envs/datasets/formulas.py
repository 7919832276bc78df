"""Formulas over a table's columns, in Python's expression syntax. They can read those columns and nothing else.

`simpleeval` evaluates them. Before that, `FormulaCompiler` refuses all syntax that it does not list, and rewrites what
Python applies only to scalars (`and`, `if`, chained comparisons) as calls that work on NumPy and JAX arrays.
"""

import ast
import re
from collections.abc import Callable, Mapping
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from simpleeval import SimpleEval

OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.UAdd: "positive",
    ast.USub: "negative",
}
COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
CONNECTIVES = {ast.And: "logical_and", ast.Or: "logical_or", ast.Not: "logical_not"}
UNARY_FUNCTIONS = ("abs", "sign", "sqrt", "exp", "log", "sin", "cos", "tanh")
ARGUMENT_COUNTS = {**dict.fromkeys(UNARY_FUNCTIONS, 1), "next": 1, "clip": 3}
VARIADIC_FUNCTIONS = {"min": "minimum", "max": "maximum"}
QUOTED_OR_COMMENT = re.compile(r"""`(?P<column>[^`]*)`|"[^"]*"|'[^']*'|#""")
PLACEHOLDER_PREFIX = "__column_"


class Variable(NamedTuple):
    """One input of a formula."""

    column: str
    text: str | None = None  # If set, the value is 1 where the column holds this text and 0 elsewhere.
    feature: int | None = None  # The index in a column that holds several numbers in each row.
    is_next: bool = False


class Formula(NamedTuple):
    text: str
    parsed: ast.expr  # As written, with each name resolved to a column.
    compiled: ast.expr  # What `simpleeval` runs. Each name is the `repr` of a variable.
    variables: tuple[Variable, ...]

    def evaluate(self, values: Mapping[Variable, Any], xp: ModuleType = np) -> Any:
        """Compute the formula with the array namespace `xp`, which is `numpy` or `jax.numpy`."""
        operators = {node: getattr(xp, name) for node, name in OPERATORS.items()}
        names = {repr(variable): value for variable, value in values.items()}
        evaluator = SimpleEval(operators, create_functions(xp), names)
        with np.errstate(all="ignore"):  # The caller refuses results that are not finite, and names their row.
            return evaluator.eval(self.text, previously_parsed=self.compiled)


def create_functions(xp: ModuleType) -> dict[str, Callable[..., Any]]:
    def return_floats(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: 1.0 * function(*arguments)  # Booleans cannot be negated or subtracted.

    names = (*UNARY_FUNCTIONS, *VARIADIC_FUNCTIONS.values(), *COMPARISONS.values(), *CONNECTIVES.values())
    return {name: return_floats(getattr(xp, name)) for name in (*names, "clip", "where")}


def create_call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name), list(arguments), [])


def fold_calls(name: str, arguments: list[ast.expr]) -> ast.expr:
    return reduce(lambda left, right: create_call(name, left, right), arguments)


class FormulaCompiler:
    """Rewrites a parsed formula for arrays, and collects its variables."""

    def __init__(self, known_formulas: Mapping[str, str]) -> None:
        self.known_formulas = known_formulas  # By `ast.dump`: subexpressions to read as a column of this name.
        self.variables: list[Variable] = []
        self.is_next = False

    def create_variable(self, column: str, text: str | None = None, feature: int | None = None) -> ast.expr:
        variable = Variable(column, text, feature, self.is_next)
        if variable not in self.variables:
            self.variables.append(variable)
        return ast.Name(repr(variable))

    def compile(self, node: ast.expr) -> ast.expr:
        if self.known_formulas and ast.dump(node) in self.known_formulas:
            return self.create_variable(self.known_formulas[ast.dump(node)])
        match node:
            case ast.Constant(int() | float() as number):
                return ast.Constant(float(number))  # Floats overflow at once, where 9**9**9 as an integer would hang.
            case ast.Constant(str()):
                raise ValueError("text can only be compared with a column; put a column's name in `backticks`")
            case ast.Name(column):
                return self.create_variable(column)
            case ast.Subscript(ast.Name(column), ast.Constant(int() as feature)):
                return self.create_variable(column, feature=int(feature))
            case ast.UnaryOp(ast.Not(), operand):
                return create_call(CONNECTIVES[ast.Not], self.compile(operand))
            case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
                return ast.UnaryOp(operator, self.compile(operand))
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return ast.BinOp(self.compile(left), operator, self.compile(right))
            case ast.BoolOp(connective, operands):
                return fold_calls(CONNECTIVES[type(connective)], [self.compile(operand) for operand in operands])
            case ast.IfExp(condition, if_true, if_false):
                return create_call("where", *map(self.compile, (condition, if_true, if_false)))
            case ast.Compare(left, operators, operands) if all(type(each) in COMPARISONS for each in operators):
                comparisons = map(self.compile_comparison, [left, *operands], operators, operands)
                return fold_calls(CONNECTIVES[ast.And], list(comparisons))
            case ast.Call(ast.Name(name), arguments, []):
                return self.compile_call(name, arguments)
        raise ValueError(
            f"'{ast.unparse(node)}' is not supported; use numbers, columns, + - * / ** %, comparisons, and, or, not"
        )

    def compile_comparison(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> ast.expr:
        match left, operator, right:
            case (ast.Name(column), ast.Eq() | ast.NotEq(), ast.Constant(str() as text)) | (
                ast.Constant(str() as text),
                ast.Eq() | ast.NotEq(),
                ast.Name(column),
            ):
                return create_call(COMPARISONS[type(operator)], self.create_variable(column, text), ast.Constant(1.0))
        return create_call(COMPARISONS[type(operator)], self.compile(left), self.compile(right))

    def compile_call(self, name: str, arguments: list[ast.expr]) -> ast.expr:
        if name in VARIADIC_FUNCTIONS:
            if len(arguments) < 2:
                raise ValueError(f"{name}() takes two or more arguments")
            return fold_calls(VARIADIC_FUNCTIONS[name], [self.compile(argument) for argument in arguments])
        if name not in ARGUMENT_COUNTS:
            raise ValueError(
                f"'{name}' is not a function; they are {', '.join([*ARGUMENT_COUNTS, *VARIADIC_FUNCTIONS])}"
            )
        if len(arguments) != ARGUMENT_COUNTS[name]:
            raise ValueError(f"{name}() takes {ARGUMENT_COUNTS[name]} argument(s), not {len(arguments)}")
        if name != "next":
            return create_call(name, *map(self.compile, arguments))
        if self.is_next:
            raise ValueError("next() cannot be nested")
        self.is_next = True
        compiled = self.compile(arguments[0])
        self.is_next = False
        return compiled


def parse_expression(text: str, find_column: Callable[[str], str]) -> ast.expr:
    """The syntax tree. A name in backticks never reaches Python's parser, so it stays text."""
    quoted_names: dict[str, str] = {}

    def replace_quoted_name(match: re.Match[str]) -> str:
        if match[0] == "#":
            raise SyntaxError("'#' would start a comment")
        if match["column"] is None:
            return match[0]
        placeholder = f"{PLACEHOLDER_PREFIX}{len(quoted_names)}"
        quoted_names[placeholder] = match["column"]
        return f" {placeholder} "

    source = QUOTED_OR_COMMENT.sub(replace_quoted_name, text)
    tree = ast.parse(source.replace("\n", " ").strip(), mode="eval").body
    function_names = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node not in function_names:
            node.id = find_column(quoted_names.get(node.id, node.id))
    return tree


def compile_formula(text: str, parsed: ast.expr, known_formulas: Mapping[str, str]) -> Formula:
    compiler = FormulaCompiler(known_formulas)
    compiled = compiler.compile(parsed)
    return Formula(text, parsed, compiled, tuple(compiler.variables))


def parse_formula(text: str, find_column: Callable[[str], str]) -> Formula:
    """`find_column` returns the file's spelling of a name, or raises ValueError."""
    try:
        formula = compile_formula(text, parse_expression(text, find_column), known_formulas={})
        formula.evaluate(dict.fromkeys(formula.variables, 1.0))  # Excessive nesting fails here, not during training.
    except SyntaxError as error:
        raise ValueError(f"{error.msg}; a name with spaces or signs goes in `backticks`") from error
    except (RecursionError, MemoryError, OverflowError) as error:
        raise ValueError("it is nested too deeply, or holds too large a number") from error
    return formula


def substitute_formulas(formula: Formula, columns: list[Formula]) -> Formula:
    """The formula with each subexpression that equals one of `columns` read as a column, named by its text."""
    known_formulas = {ast.dump(column.parsed): column.text for column in columns}
    return compile_formula(formula.text, formula.parsed, known_formulas)
