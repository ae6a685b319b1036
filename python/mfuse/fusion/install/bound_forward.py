"""A `forward` that is set on a module instance, and behaves like one that the module has from its class.

A method is bound at each access. An instance's attribute is bound once, which would have two effects:

- It would refer back to its module, and `del model` would free nothing before the next garbage collection. So it holds
  the module weakly. Whoever keeps `module.forward` still keeps the module's state, as with a method.
- A shallow copy would run the original. So `copy.copy` and `nn.DataParallel` get the module's state without it.
"""

import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from mfuse import _torch
from mfuse.integrations import _trl

_REDUCE = "__reduce_ex__"  # `copy` and `pickle` look it up on the instance
_COPIERS = _REDUCE, _torch.modules.REPLICATE


class _ShallowState(dict[str, Any]):
    """`copy.copy` takes these items, while `copy.deepcopy` and `pickle` make a plain dict of `deep`."""

    deep: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.deep.items())


class _Copier:
    """Stands in front of one of the methods by which a module is copied."""

    def __init__(self, forward: "BoundForward", name: str) -> None:
        self.forward, self._name = forward, name

    def __call__(self, *args: Any) -> Any:
        module = self.forward.module
        made = getattr(type(module), self._name)(module, *args)
        if isinstance(made, nn.Module):
            self.forward.take_out_of(vars(made))
            self.forward.on_replica()
            return made
        if len(made) < 3 or type(made[2]) is not dict:
            return made
        state = _ShallowState(made[2])
        self.forward.take_out_of(state)
        kept = made[2] if self.forward.is_copied() else state
        state.deep = {name: value for name, value in kept.items() if name not in _COPIERS}
        return *made[:2], state, *made[3:]


class _Unbound:
    """The forward as a function of its module. Accelerate wraps that, and binds it again when it unwraps."""

    __name__ = "forward"

    def __init__(self, forward: "BoundForward") -> None:
        self.fused = forward
        self.__signature__ = inspect.signature(type(forward.module).forward)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self.fused.module:
            return self.fused(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)


class BoundForward:
    previous: Callable[..., Any] | None  # the instance's own forward, which this one has replaced
    __call__: Callable[..., Any]

    def bind(self, module: nn.Module) -> None:
        self._class, self._state = type(module), vars(module)
        self._module: Callable[[], nn.Module | None] = weakref.ref(module, self._on_death)

    def guard_copies(self) -> None:
        self._state.update({name: _Copier(self, name) for name in _COPIERS})

    def _on_death(self, _module: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, this file's globals may be gone
            self._release()

    def _release(self) -> None:
        """The module is gone. Unless the script holds this forward, it goes too, and the module's state with it."""
        self.take_out_of(self._state)

    def is_copied(self) -> bool:
        """Whether a deep copy or a pickle of the module gets one too."""
        return True

    def on_replica(self) -> None:
        """`nn.DataParallel` has made a replica of the module."""

    def _is_in(self, state: dict[str, Any], name: str) -> bool:
        return isinstance(copier := state.get(name), _Copier) and copier.forward is self

    def take_out_of(self, state: dict[str, Any]) -> None:
        """Makes a module's attributes what they would be without this forward."""
        for name in _COPIERS:
            if self._is_in(state, name):
                del state[name]
        if state.get("forward") is self:
            del state["forward"]
            if self.previous is not None:
                state["forward"] = self.previous

    def copy_that_calls(self, caller: types.FrameType) -> nn.Module | None:
        """A module that was given a copy of our module's `__dict__`, if that is what is being called."""
        if sys.getrefcount(self._state.get(_REDUCE)) <= 2:  # no other `__dict__` has it, and frames are slow to read
            return None
        other = _torch.modules.called_in(caller)
        if other is None or other is self._module():
            return None
        return other if vars(other).get("forward") is self and self._is_in(vars(other), _REDUCE) else None

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:  # as in `make_model().forward(x)`
            heir = module = object.__new__(self._class)
            heir.__dict__ = self._state
            self._module = lambda: heir
        return module

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that the module had. Trainers read its signature."""
        return self.previous or types.MethodType(type(self.module).forward, self.module)

    @property
    def __func__(self) -> _Unbound:
        return _Unbound(self)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> types.CodeType:
        code: types.CodeType = inspect.unwrap(self).__code__
        return code

    def __getattr__(self, name: str) -> Any:
        """Such as the globals and the marks that TorchScript reads.

        Dynamo's marks would make it pass us by, and the function's signature has `self` in it.
        """
        if "_module" not in vars(self) or name == "__signature__" or _torch.dynamo.is_mark(name):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript asks `inspect` for a forward's file, which it names only for a function."""
        asker = sys._getframe(1).f_back
        return types.FunctionType if asker is not None and asker.f_code.co_name == "getfile" else type(self)


def inside(forward: Any) -> Any:
    """What a wrapper around a forward wraps."""
    forward = forward.__func__ if isinstance(forward, types.MethodType) else forward
    if isinstance(forward, _Unbound):
        return forward.fused
    return _trl.forward_under(forward) or getattr(forward, "__wrapped__", None)


_torch.dynamo.never_compile(_Unbound.__call__.__code__)
