"""Dispatch modes, torch function modes, autocast, and the transforms that act like a mode."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .names import Attribute, MissingName, Reads, Table, find, on_first_use

OLD_VMAP_KEY = "VmapMode"  # on during a backward pass with `is_grads_batched`
_DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"

NAMES: Table = {
    "dispatch_depth": "torch._C:_len_torch_dispatch_stack",
    "dispatch_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "has_dispatch_mode": "torch.utils._python_dispatch:any_torch_dispatch_mode_on_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "push_dispatch_mode": "torch.utils._python_dispatch:_push_mode",
    "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "FAKE": "torch._C:_TorchDispatchModeKey.FAKE",
    "function_depth": "torch._C:_len_torch_function_stack",
    "function_mode_at": "torch._C:_get_function_stack_at",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "without_torch_function": "torch._C:DisableTorchFunction",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "without_python_dispatch": "torch._C:_DisableTorchDispatch",
    "PYTHON_SUBCLASS_KEY": "torch._C:DispatchKey.PythonTLSSnapshot",  # the first that such a tensor's ops meet
    "without_functorch": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "without_autocast": "torch._C:_DisableAutocast",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",  # how a captured graph spells `with autocast`
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "is_autocast_on": Attribute("torch:autocast", "_enabled", lambda autocast: autocast("cpu")),
    "is_under_functorch": "torch._C:_are_functorch_transforms_active",
    "dispatch_key": "torch._C:_parse_dispatch_key",
    "is_key_included": "torch._C:_dispatch_tls_is_dispatch_key_included",
    "KeySet": "torch._C:DispatchKeySet",
    "without_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "is_fx_tracing": "torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    "is_jit_tracing": "torch._C:_is_tracing",
}
READS: Reads = {
    "DispatchModeBase": [_DISPATCH_MODE],
}
__getattr__ = on_first_use(globals(), NAMES)
without_autocast: Callable[[], AbstractContextManager[None]]

# Our modes' classes are made at import, which must not fail.
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

    DispatchModeBase = TorchDispatchMode
else:
    try:
        DispatchModeBase = find(_DISPATCH_MODE)
    except MissingName:
        DispatchModeBase = object
