"""Finds the runs of statements that may be a loop over experts with its preparation."""

import ast
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.delta_rule.source import definition_of_code

_MOST_BEFORE = 6  # statements before the loop
_WRITES = ("index_add", "index_add_", "index_put_")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _walk(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def stored_names(statements: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _walk(statements) if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}


class Run(NamedTuple):
    statements: Sequence[ast.stmt]  # the loop comes last

    @property
    def header(self) -> range:
        """The lines of the loop's."""
        loop: Any = self.statements[-1]
        return range(loop.lineno, loop.iter.end_lineno + 1)

    def as_function(self, names: Sequence[str], result: str, file: str, space: dict[str, Any]) -> Callable[..., Any]:
        """Of the variables with these names."""
        tree: Any = ast.parse(f"def loop({', '.join(names)}): return {result}")
        tree.body[0].body[:0] = self.statements
        code = compile(tree, file, "exec", dont_inherit=True)
        return types.FunctionType(next(each for each in code.co_consts if isinstance(each, types.CodeType)), space)


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """An error in a `try` block may be caught, so those are left out."""
    for block in (getattr(node, "body", []), getattr(node, "orelse", [])):
        yield block
        for statement in block:
            if not isinstance(statement, (*_SCOPES, ast.Try)):
                yield from _blocks(statement)


def _writes(loop: ast.For) -> bool:
    return any(
        (isinstance(node, ast.Attribute) and node.attr in _WRITES)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        for node in _walk(loop.body)
    )


def _selects(statements: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(node, ast.Eq) or getattr(node, "attr", getattr(node, "id", None)) in ("one_hot", "eq")
        for node in _walk(statements)
    )


def _runs(definition: ast.FunctionDef) -> Iterator[Run]:
    for block in _blocks(definition):
        for at, loop in enumerate(block):
            if not isinstance(loop, ast.For) or loop.orelse or not _writes(loop):
                continue
            if not any(isinstance(node, ast.comprehension) for node in ast.walk(loop.iter)):
                starts = range(max(0, at - _MOST_BEFORE), at + 1)
                yield from (Run(block[start : at + 1]) for start in starts if _selects(block[start : at + 1]))


def _is_in(instruction: Any, statement: Any) -> bool:
    line, _, column, _ = instruction.positions
    start, end = (statement.lineno, statement.col_offset), (statement.end_lineno, statement.end_col_offset)
    return line is not None and column is not None and start <= (line, column) < end


@functools.lru_cache(maxsize=4096)
def _may_have_a_loop(code: types.CodeType) -> bool:
    """Reading the source takes far longer than this."""
    names = {each.opname for each in dis.get_instructions(code)}
    writes = "STORE_SUBSCR" in names or not set(_WRITES).isdisjoint(code.co_names)
    return writes and "FOR_ITER" in names and sys.version_info >= (3, 11)  # which gives instructions their columns


_known: dict[tuple[types.CodeType, str], dict[tuple[str, Any], Run]] = {}


def _find(code: types.CodeType, space: dict[str, Any]) -> dict[tuple[str, Any], Run]:
    try:
        definition = definition_of_code(code, space)
    except Unproved:
        return {}
    instructions: list[Any] = list(dis.get_instructions(code))
    keys, found = [(each.opname, each.positions) for each in instructions], dict[tuple[str, Any], Run]()
    for run in _runs(definition) if isinstance(definition, ast.FunctionDef) else ():
        first = next((at for at, each in enumerate(instructions) if _is_in(each, run.statements[0])), None)
        if first is not None and keys.count(keys[first]) == 1:
            found.setdefault(keys[first], run)
    return found


def runs_in(code: types.CodeType, space: dict[str, Any]) -> dict[tuple[str, Any], Run]:
    """By the name and the positions of their first instructions. `space` has the function's globals."""
    if not _may_have_a_loop(code) or str(space.get("__name__")).partition(".")[0] in ("torch", "mfuse"):
        return {}
    key = code, code.co_filename
    if key not in _known:
        _known[key] = _find(code, space)
    return _known[key]
