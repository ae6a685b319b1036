"""Reads mfuse's sources: only `_torch/` names anything private in PyTorch, and the probe knows who uses what."""

import ast
import re
from pathlib import Path

import pytest

import mfuse
from mfuse import _torch
from mfuse._torch import probe

PACKAGE = Path(mfuse.__file__).parent
SOURCES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text())
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.parent.name != "_torch"
}
PYTHONS = {"_replace", "_make", "_fields", "_type_", "_asdict", "_getframe", "_operator", "_exit"}
# Private names of other libraries.
FOREIGN = {
    "_ChunkedLogProbFunction",
    "_active_collector",
    "_attn_implementation_internal",
    "_experts_implementation_internal",
}
PART_BY_FOLDER = {
    "fusion/replay/": ["replay", "fusion"],  # only a fused block is replayed
    "fusion/": ["fusion", "distributed"],
    "optim/multi_tensor": ["adamw", "foreach"],
    "_runtime/launch": ["adamw"],
    "_runtime/annotation": ["adamw"],
    "_runtime/backend": ["kernels", "distributed"],
    "_runtime/dropout_seeds": ["kernels", "distributed"],
    "ops/": ["kernels", "distributed"],
    "meter/": ["meter"],
    "profiling/": ["profile"],
    "run/": ["run"],
}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def private_uses(tree, ours):
    """Another object's private attribute counts unless mfuse defines one of that name, and a private string too."""
    suffixes = {
        id(argument)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix")
        for argument in ast.walk(node)
    }
    pieces = {id(piece) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for piece in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names]
            yield from (".".join(path) for path in paths if path[0] == "torch" and any(map(is_private, path)))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if node.attr not in ours or re.match(r"(torch|aten|Tensor|nn|F|fx|dist)\.", ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in suffixes:
            is_name = is_private(node.value) and id(node) not in pieces and not node.value.startswith("_mfuse")
            if (is_name and node.value not in ours) or re.match(r"torch(\.\w+)*\._[A-Za-z]", node.value):
                yield node.value


def test_no_other_file_names_anything_private_in_pytorch():
    modules = {path.stem for path in PACKAGE.rglob("_*")}
    ours = {name for tree in SOURCES.values() for name in defined_in(tree)} | modules | PYTHONS | FOREIGN

    assert [f"{file}: {use}" for file, tree in SOURCES.items() for use in private_uses(tree, ours)] == []


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from torch import _C",
        "torch._C._is_tracing()",
        "aten._ours.default",
        "tensor._version",
        "getattr(module, '_orig_mod')",
        "sys.modules['torch._dynamo']",
    ],
)
def test_each_way_to_name_one_is_seen(line):
    assert list(private_uses(ast.parse(line), {"_ours"}))


def names_used_by(tree):
    """As `module.name`, each with whether it is imported by name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (found := re.fullmatch(r"_torch\.(\w+\.\w+)", ast.unparse(node))):
            yield found[1], False
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mfuse._torch."):
            yield from ((f"{node.module.rpartition('.')[2]}.{alias.name}", True) for alias in node.names)


def test_each_name_that_is_used_exists_and_none_is_looked_up_by_an_import():
    for file, tree in SOURCES.items():
        for use, is_imported in names_used_by(tree):
            module, name = use.split(".")
            if module in _torch.__all__:
                assert hasattr(getattr(_torch, module), name), f"{file}: {use}"
                assert not is_imported or name not in vars(getattr(_torch, module)).get("NAMES", ()), f"{file}: {use}"


def test_the_probe_checks_each_name_for_the_part_that_uses_it():
    listed, unchecked = probe.listed(), set()
    for file, tree in SOURCES.items():
        if parts := next((parts for folder, parts in PART_BY_FOLDER.items() if file.startswith(folder)), None):
            checked = set().union(*map(probe.names_of, parts))
            unchecked |= {(parts[0], name) for name, _ in names_used_by(tree) if name in listed.keys() - checked}

    assert unchecked == set(), "add these to their parts in _torch/probe.py"
