"""The syntax tree of a function, if its file still has the code that runs."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from mfuse.fusion.delta_rule.refusal import Unproved

Definition = ast.FunctionDef | ast.Lambda


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _start(node: Definition) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> tuple[ast.Module, list[CodeType]]:
    with warnings.catch_warnings():  # they were given at the import
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        return tree, list(_codes_in(compile(tree, "", "exec", dont_inherit=True)))


@functools.lru_cache(maxsize=64)
def _definition(text: str, code: CodeType) -> Definition | None:
    try:
        tree, codes = _parsed(text)
    except SyntaxError:
        return None
    line = code.co_firstlineno
    around = next((each for each in tree.body if (each.end_lineno or 0) >= line), tree)
    found = [each for each in ast.walk(around) if isinstance(each, Definition) and _start(each) == (code.co_name, line)]
    return found[0] if len(found) == 1 and code in codes else None


def definition_of(function: FunctionType) -> Definition:
    return definition_of_code(function.__code__, function.__globals__)


def definition_of_code(code: CodeType, space: dict[str, Any]) -> Definition:
    """`space` has its globals."""
    found = _definition("".join(linecache.getlines(code.co_filename, space)), code)
    if found is None:
        raise Unproved(f"the source of {code.co_name} is missing, or is not what was imported")
    return found
