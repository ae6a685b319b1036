"""Tensors that have a shape, a dtype and a gradient function, and get their memory only when something reads them.

A lazy tensor is the tensor itself, as autograd sees it: its views, hooks and version are PyTorch's own. The first read
gives it real memory in place. From then on every op runs on that memory, and all results but views are plain tensors.
There are four ways to a tensor's values, and each is met before it gets there:

Python code                                `__torch_function__` computes for all but a short list of functions
C++ that calls ops                         `__torch_dispatch__` does the same
C++ that takes the address (DLPack)        asks for the device first, which also comes to `__torch_dispatch__`
`other.data = lazy`                        asks one op whether the two are compatible: see `_meet_data_assignments`
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mfuse import _torch
from mfuse.fusion.logits import lazy_uses
from mfuse.fusion.logits.lazy_group import LazyGroup, LazyValues, undisturbed
from mfuse.fusion.logits.requested_class import requested_class

_DEVICE_OP = torch.ops.prim.device.default
_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_DEVICE = Tensor.device.__get__


def lazy_among(items: Iterable[Any]) -> list["LazyTensor"]:
    """Also in lists and tuples, the only containers that PyTorch's functions look into. A pytree is much slower."""
    found = []
    for item in items:
        if isinstance(item, LazyTensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += lazy_among(item)
    return found


def _replaced(tree: Any, replacement: Callable[["LazyTensor"], Any]) -> tuple[Any, dict[int, tuple["LazyTensor", Any]]]:
    """Also gives each lazy tensor with what stands for it, by the id of the latter."""
    pairs: dict[int, tuple[LazyTensor, Any]] = {}

    def replace(lazy: LazyTensor) -> Any:
        if id(lazy) not in pairs:
            pairs[id(lazy)] = lazy, replacement(lazy)
        return pairs[id(lazy)][1]

    tree = _torch.pytree.map_only(LazyTensor, replace, tree)
    return tree, {id(pair[1]): pair for pair in pairs.values()}


def _restored(result: Any, pairs: dict[int, tuple["LazyTensor", Any]]) -> Any:
    """An op that returns its argument must return the lazy tensor, and not what stood for it."""
    if type(result) in (tuple, list):
        return type(result)(_restored(each, pairs) for each in result)
    return pairs[id(result)][0] if id(result) in pairs else result


@functools.cache
def _meet_data_assignments() -> torch.library.Library:
    """Only subclasses with a `__torch_dispatch__` come to this kernel, and it changes no answer."""
    compatible, key = _torch.aten.is_compatible_data, _torch.modes.PYTHON_SUBCLASS_KEY

    def compute_first(keys: Any, tensor: Tensor, data: Tensor) -> Any:
        if isinstance(data, LazyTensor):
            data.computed(compatible)
        with _torch.modes.without_torch_function():
            return compatible.redispatch(keys.remove(key), tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(compatible, compute_first, key.name, with_keyset=True)
    return library


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, lazy: "LazyTensor") -> Tensor:
        with _torch.modes.without_python_dispatch():
            return lazy.detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


class LazyTensor(Tensor):
    """A subclass annotates its attributes, as any other attribute is the user's and is pickled with the tensor."""

    # The functions that are left to the dispatcher, where `follow` may keep their results lazy.
    FOLLOWED: ClassVar[frozenset[Any]] = frozenset()

    _group: LazyGroup
    _lazy_values: LazyValues
    _is_used: bool  # by an op or a hook
    _parameter: Tensor  # that it is about to become

    @classmethod
    def _shaped(
        cls,
        like: Tensor,
        device: torch.device,
        compute: Callable[[], Tensor] | None,
        group: LazyGroup | None = None,
        *,
        is_view: bool = False,
    ) -> Any:
        """`compute` runs without gradients or autocast, and may use the values of older members of the group."""
        _meet_data_assignments()
        self = _torch.tensors.make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device, dispatch_device=True
        )
        self._group, self._is_used = group or LazyGroup(device), False
        self._lazy_values = LazyValues(compute, 0 if is_view else like.nbytes)
        self._group.add(self, self._lazy_values)
        return self

    def gradient_is_wanted(self) -> None:
        """For a subclass: someone has hooked this tensor or asks for its gradient, possibly after it was used."""

    def cannot_be_lazy(self) -> None:
        """For a subclass: this tensor goes to `torch.compile`, which would compile again for each that is like it."""

    def follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LazyTensor | list[Any] | None":
        """For a subclass: the ATen op's results for `(self, *args)`, as lazy tensors of the same group."""
        return None

    def memory(self) -> Tensor:
        """A plain alias outside autograd, once it has been read."""
        with _torch.modes.without_torch_function(), _torch.modes.without_python_dispatch():
            return self.data

    def _set_memory(self, values: Tensor) -> None:
        with _torch.modes.without_torch_function(), _torch.modes.without_python_dispatch():
            self.data = values

    def _read(self, reader: Any) -> None:
        self._group.compute(reader)
        if (values := self._lazy_values.take()) is not None:
            with undisturbed(), torch.no_grad():
                self._set_memory(values)

    def computed(self, reader: Any = None) -> Tensor:
        """The values, outside autograd. `reader` is the function that needs them."""
        self._read(reader)
        return self.memory()

    def plain(self, reader: Any = None) -> Tensor:
        """An ordinary tensor that is a view of this one."""
        self._read(reader)
        with undisturbed(), torch.enable_grad(), _torch.modes.without_python_dispatch():
            return torch.ops.aten.alias.default(self)  # type: ignore[no-any-return]

    @staticmethod
    def replace_all(tree: Any) -> Any:
        return _replaced(tree, LazyTensor.plain)[0]

    def _attributes(self, *, users: bool) -> dict[str, Any]:
        ours = {name for kind in type(self).__mro__ for name in vars(kind).get("__annotations__", ())}
        return {name: value for name, value in vars(self).items() if (name not in ours) == users}

    def _lazy_view(self, view: Tensor) -> "LazyTensor":
        """A view of the computed memory, whose uses still come to this class."""
        lazy_view: LazyTensor = self._shaped(view, self._group.device, None, self._group, is_view=True)
        lazy_view.__dict__ = self._attributes(users=False) | vars(lazy_view)
        lazy_view._set_memory(view)
        return lazy_view

    def _take_over(self, other: Tensor) -> None:
        """Makes this object stand for `other`'s tensor, and `other` for this one's."""
        retains_grad = self.retains_grad
        _torch.tensors.swap_impl(self, other)
        self.__dict__, other.__dict__ = vars(other) | self._attributes(users=True), self.__dict__
        self.__class__, other.__class__ = type(other), type(self)  # type: ignore[assignment]
        if retains_grad:
            self.retain_grad()

    def _shares_with_a_view(self) -> bool:
        """Autograd would repeat the view's op to find its place in the base, so neither may change its shape."""
        return _torch.tensors.base(self) is not None or _torch.tensors.use_count(self) > 1

    def _twin(self, reader: Any = None) -> Tensor:
        """A plain tensor that is a leaf if this is, and has the user's attributes."""
        self._read(reader)
        with undisturbed():
            if self.is_leaf:
                twin = self.memory().requires_grad_(self.requires_grad)
                twin.grad = self.grad
            elif self._is_used or _torch.tensors.base(self) is not None:
                twin = self.plain()
            else:
                with torch.enable_grad():
                    twin = _Unwrap.apply(self)
        vars(twin).update(self._attributes(users=True))
        return twin

    def become_plain(self, reader: Any = None) -> None:
        """Turns this very object into a plain tensor. A hook that is added to it then sees only its later uses."""
        self._take_over(self._twin(reader))

    def _on_its_way_to(self, kind: type) -> "LazyTensor":
        """nn.Parameter insists that a subclass's `detach` keep the type. It marks the result after that check."""
        values = self.plain(kind).detach()
        result = self._lazy_view(values)
        result._parameter = values.as_subclass(kind)
        return result

    def _is_marked(self) -> Any:
        return vars(self).get(_torch.tensors.PARAMETER_MARK, False)

    def _mark(self, mark: Any) -> None:
        if (parameter := vars(self).pop("_parameter", None)) is None:
            vars(self)[_torch.tensors.PARAMETER_MARK] = mark
        else:
            self._take_over(parameter.requires_grad_(self.requires_grad))

    def as_subclass(self, cls: Any) -> Any:
        return self.plain(Tensor.as_subclass).as_subclass(cls)

    def __getattr__(self, name: str) -> Any:
        """Dynamo asks for the two methods of a subclass that it can trace, and is handed a plain tensor instead.

        Where it may break the graph, it is left to do so, and its code meets the lazy tensor as written.
        """
        if name not in _torch.dynamo.SUBCLASS_PROTOCOL or not lazy_uses.is_asked_by_a_whole_trace(sys._getframe(1)):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        if name == _torch.dynamo.SUBCLASS_PROTOCOL[-1]:
            self.cannot_be_lazy()
            self.become_plain(torch.compile)
        return NotImplemented

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in lazy_uses.METADATA:
            with _torch.modes.without_subclass_functions():
                return args[0]._group.device if func == _DEVICE else func(*args, **kwargs)
        for tensor in lazy_uses.gradients_asked_for(func, args, kwargs):
            if isinstance(tensor, LazyTensor):
                tensor._is_used = True
                tensor.gradient_is_wanted()
        return cls.call(func, types, args, kwargs)

    @classmethod
    def call(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Any function that is not `METADATA`. A subclass may extend this."""
        if func in lazy_uses.BACKWARD_PASSES and not kwargs.get("materialize_grads"):
            return _run_backward(func, args, kwargs)
        if func in lazy_uses.COPIES and isinstance(args[0], LazyTensor):
            return func(args[0]._twin(func), *args[1:], **kwargs)
        if func in lazy_uses.FACTORIES and isinstance(args[0], LazyTensor):
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        has_other_subclass = not all(kind is Tensor or issubclass(kind, LazyTensor) for kind in types)
        if func in lazy_uses.NEED_A_PLAIN_TENSOR or has_other_subclass:
            (args, kwargs), pairs = _replaced((args, kwargs), lambda lazy: lazy.plain(func))
            if pairs:
                return _restored(func(*args, **kwargs), pairs)
        is_followed = func in cls.FOLLOWED or isinstance(func, _torch.aten.OpOverload)
        if not (is_followed or func in lazy_uses.HOOKS or func == lazy_uses.GRAD_FN):
            for lazy in lazy_among((*args, *kwargs.values())):
                lazy._read(func)
        kind = lazy_uses.parameter_being_made() if func is Tensor.detach else None
        with _torch.modes.without_subclass_functions():
            return _run_function(func, args, kwargs) if kind is None else args[0]._on_its_way_to(kind)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        caller = sys._getframe().f_back
        is_native = lazy_uses.is_from_native_code(caller)
        if func is _DEVICE_OP:
            if is_native:
                args[0]._read(lazy_uses.NATIVE_CODE)
            return args[0]._group.device
        kwargs = kwargs or {}
        involved = lazy_among((*args, *kwargs.values()))
        for lazy in involved:
            lazy._is_used = True
        with _torch.modes.without_subclass_functions():
            if is_native and caller and func in _ALIASES and (kind := requested_class(caller, LazyTensor)):
                return args[0].computed(func).as_subclass(kind)
            if len(involved) == 1 and args and involved[0] is args[0] and not is_native:
                may_follow = not args[0]._group.is_computed and not torch.is_inference_mode_enabled()
                if may_follow and (result := args[0].follow(func, args[1:], kwargs)) is not None:
                    return result
            return _run_on_memory(func, args, kwargs)


setattr(LazyTensor, _torch.tensors.PARAMETER_MARK, property(LazyTensor._is_marked, LazyTensor._mark))


def _run_function(func: Any, args: Any, kwargs: Any) -> Any:
    first = args[0] if args else None
    may_reshape = func in lazy_uses.RESHAPES_IN_PLACE or (func in lazy_uses.MAY_RESHAPE and kwargs.get("inplace"))
    if not (may_reshape and isinstance(first, LazyTensor) and torch.is_grad_enabled() and first._shares_with_a_view()):
        return func(*args, **kwargs)
    if func in lazy_uses.MAY_RESHAPE:
        return first.copy_(func(first.clone(), *args[1:], **kwargs))
    first._take_over(lazy_uses.RESHAPES_IN_PLACE[func](*args, **kwargs))
    return first


def _written_in_lists(op: Any, args: Any, kwargs: Any) -> list[LazyTensor]:
    """A foreach op counts its writes in its kernel, which sees only the memory and not the lazy tensor."""
    parameters = _torch.aten.schema(op).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    written = (given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write)
    return lazy_among(each for each in written if isinstance(each, list | tuple))


def _run_on_memory(func: Any, args: Any, kwargs: Any) -> Any:
    (values, keywords), pairs = _replaced((args, kwargs), lambda lazy: lazy.computed(func))
    result = func(*values, **keywords)
    if _torch.aten.schema(func).is_mutable:  # it may have changed a shape, or replaced the memory
        for lazy, memory in pairs.values():
            lazy._set_memory(memory)
        torch.autograd.graph.increment_version(_written_in_lists(func, args, kwargs))
    elif func.is_view and isinstance(args[0], LazyTensor):
        # A plain view would not catch up with the replay of a CUDA graph, or know of `_shares_with_a_view`.
        is_tracked = torch.is_grad_enabled() and func is not torch.ops.aten.detach.default
        if is_tracked or args[0]._group.follows_replays:
            return _torch.pytree.map_only(Tensor, args[0]._lazy_view, result)
    return _restored(result, pairs)


def _run_backward(func: Any, args: Any, kwargs: Any) -> Any:
    """Turning `__torch_function__` off for this call would turn it off for all that runs in the backward pass."""

    def edge(lazy: LazyTensor) -> Any:
        with _torch.modes.without_subclass_functions():
            if lazy.grad_fn is not None:  # get_gradient_edge would take a view, which may be a read
                return GradientEdge(lazy.grad_fn, lazy.output_nr)
            return get_gradient_edge(lazy) if lazy.requires_grad else lazy.plain(func)

    if func is not torch.autograd.grad and kwargs.get("inputs") is not None:
        inputs = _torch.pytree.leaves(kwargs["inputs"])
        for lazy in lazy_among(inputs):
            lazy.retain_grad()
        kwargs = {**kwargs, "inputs": _replaced(inputs, edge)[0]}
    args = args if func is Tensor.backward else _replaced(args, edge)[0]
    args, kwargs = LazyTensor.replace_all((args, kwargs))
    return func(*args, **kwargs)
