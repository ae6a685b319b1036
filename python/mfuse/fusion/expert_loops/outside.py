"""What the statements read from before them: variables, and the attributes of modules. Each read becomes a guard."""

import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime.fused_lookup import is_fused_forward
from mfuse._torch.statements import Position
from mfuse._torch.tracing import UNKNOWN
from mfuse.fusion.capture.assumptions import is_literal
from mfuse.fusion.delta_rule.reads import Getter, Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops.values import Given, Path
from mfuse.fusion.graph import nodes

LISTS = (nn.ModuleList, nn.Sequential)


class Operand(NamedTuple):
    position: int  # among the node's


class Outline(NamedTuple):
    """As much of a module as was read. Layers share a graph, so it holds none of them."""

    kind: type
    attributes: dict[str, Any]  # literals, functions, outlines and operands


def filled(value: Any, operands: Sequence[Any]) -> Any:
    """For an outline, a module that computes with these operands."""
    if type(value) is not Outline:
        return operands[value.position] if type(value) is Operand else value
    module: nn.Module = object.__new__(value.kind)
    nn.Module.__init__(module)
    for name, each in value.attributes.items():
        is_child = type(each) is Outline or (value.kind in LISTS and each is None)
        (_torch.modules.children(module) if is_child else vars(module))[name] = filled(each, operands)
    return module


def _plain_forward(module: nn.Module) -> Any:
    """What a call of the module runs, if that is only its class's `forward`."""
    own = vars(module).get("forward")
    is_wrapped = own is not None and not (is_fused_forward(own) and own.previous is None)
    if is_wrapped or _torch.modules.hook_tables(module) or type(module).__call__ is not nn.Module.__call__:
        return None
    return type(module).forward


def _names_of_children(module: nn.Module) -> tuple[str, ...]:
    return tuple(_torch.modules.children(module))


def _getter(owner: Any, name: str) -> Getter:
    """`Module.__getattr__` would take most of a guard's time."""
    if isinstance(owner, nn.Module) and name in _torch.modules.children(owner):
        return lambda each: _torch.modules.children(each)[name]
    return lambda each: getattr(each, name)


class Outside(Reads, Mapping[str, Any]):
    """As a mapping, the variables. As `Reads`, it has a root for each of them, and one for the globals."""

    def __init__(self, position: Position) -> None:
        self._position, code = position, position.code
        self._names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        empty = compile("", code.co_filename, "exec")
        self.function = types.FunctionType(empty, position.globals)  # it has the statements' globals and file
        self.fake_mode = position.fake_mode
        self.of_globals = Reads(self.function)
        self.roots: dict[str, tuple[Any, Reads]] = {}  # the trace's variable for each object, and its reads
        self.operands: dict[Path, Any] = {}  # the trace's variables for tensors and sizes
        self.outlines: dict[str, Any] = {}  # of each variable that was read
        self._found: dict[Path, Any] = {}
        self._modules: dict[int, tuple[Path, Outline]] = {}

    def _reads_of(self, value: Any) -> Reads | None:
        every = (*(reads for _, reads in self.roots.values()), self.of_globals)
        return next((each for each in every if each.knows(value)), None)

    def knows(self, value: Any) -> bool:
        return self._reads_of(value) is not None

    def read(self, owner: Any, name: str, get: Getter) -> Any:
        reads = self._reads_of(owner)
        changed = owner.__globals__ if type(owner) is types.FunctionType and name[0] != "." else owner
        if reads is None or self._position.has_changed(changed, name.lstrip(".")):
            raise Unproved(f"it reads {name.lstrip('.')}, which the same call has set")
        return reads.read(owner, name, get)

    def seal(self) -> None:
        for reads in (*(reads for _, reads in self.roots.values()), self.of_globals):
            reads.seal()

    def _outline(self, path: Path, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return value
        first, outline = self._modules.setdefault(id(value), (path, Outline(type(value), {})))
        if first[0] != path[0]:
            raise Unproved(f"it reaches one module through both {first[0]} and {path[0]}")
        return outline

    def _operand(self, path: Path, variable: Any) -> Any:
        example = nodes.value(self._position.node_of(variable))
        is_plain = type(example) is _torch.fake.FakeTensor and example.layout == torch.strided and not example.is_nested
        if not is_plain and not isinstance(example, torch.SymInt):
            raise Unproved(f"{path[-1]} is a {type(example).__name__}, and mfuse takes only plain tensors")
        self.operands[path] = variable
        self._found[path] = Given(path, example, example) if is_plain else example
        return Operand(len(self.operands) - 1)

    def node_of(self, path: Path) -> Node | None:
        return self._position.node_of(self.operands[path]) if path in self.operands else None

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Any:
        if (path := (name,)) in self._found:
            return self._found[path]
        if (variable := self._position.variable(name)) is None:
            raise Unproved(f"{name} has no value before the loop")
        if self._position.node_of(variable) is not None:
            self.outlines[name] = self._operand(path, variable)
        elif isinstance(value := self._position.object_behind(variable), nn.Module | types.FunctionType):
            self.roots[name] = variable, Reads(value)
            self._found[path], self.outlines[name] = value, self._outline(path, value)
        elif (value := self._position.constant(variable)) is not UNKNOWN and is_literal(value, (tuple, torch.Size)):
            self._found[path] = self.outlines[name] = value
        else:
            raise Unproved(f"it reads {name}, which is no tensor, number or module")
        return self._found[path]

    def of_module(self, module: nn.Module, name: str) -> Any:
        path, outline = self._modules.get(id(module), (None, None))
        on_class = inspect.getattr_static(type(module), name, None)
        if hasattr(on_class, "__get__") and not isinstance(on_class, types.FunctionType | staticmethod):
            raise Unproved(f"{name} is computed at each use, as under a parametrization")
        if path is None or outline is None:
            return self.attribute(module, name)
        if (path := (*path, name)) in self._found:
            return self._found[path]
        if isinstance(getattr(module, name), Tensor):
            variable = self._position.attribute(self.roots[path[0]][0], path[1:])
            outline.attributes[name] = self._operand(path, variable)
            return self._found[path]
        value = self.read(module, f".{name}", _getter(module, name))
        if name in vars(module) or on_class is None:
            outline.attributes[name] = self._outline(path, value)
        return value

    def members(self, modules: nn.Module) -> list[Any]:
        """Of one of `LISTS`."""
        return [self.of_module(modules, name) for name in self.read(modules, "names", _names_of_children)]

    def forward_of(self, module: nn.Module) -> Any:
        if (forward := self.read(module, "()", _plain_forward)) is None:
            raise Unproved("one of their modules has a hook or a wrapper")
        return forward
