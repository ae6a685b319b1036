"""A batched or dual gradient brings its transform into the recomputation, whose first pass ran without one."""

import contextlib
from collections.abc import Iterator

from mfuse import _torch


def are_active() -> bool:
    if _torch.autograd.ignores_forward_mode.get():  # they have been put aside
        return False
    modes = _torch.modes
    is_batched = modes.is_under_functorch() or modes.is_key_included(modes.dispatch_key(modes.OLD_VMAP_KEY))
    return bool(is_batched) or _torch.autograd.in_forward_mode()


@contextlib.contextmanager
def put_aside() -> Iterator[None]:
    """For code whose tensors they have not touched."""
    modes, ignores = _torch.modes, _torch.autograd.ignores_forward_mode
    before = ignores.set(True)
    try:
        with modes.without_functorch(), modes.without_keys(modes.KeySet(modes.dispatch_key(modes.OLD_VMAP_KEY))):
            yield
    finally:
        ignores.reset(before)
