"""What must be as it was, for ops that run a second time to take the same kernels and draw the same dropout masks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mfuse import _torch
from mfuse._runtime import dropout_seeds
from mfuse.fusion.checkpointing.non_reentrant import hooks_put_aside

Result = TypeVar("Result")
_SDPA_KERNELS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def can_be_kept(device: torch.device) -> bool:
    """A generator cannot be read while a CUDA graph is being captured."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())


class RecomputeState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        is_gpu = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
        self._state = self._generator.get_state()
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._allowed = (
            _torch.cuda.is_cudnn_sdpa_enabled(),
            _torch.cuda.is_flash_sdpa_enabled(),
            _torch.cuda.is_efficient_sdpa_enabled(),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Leaves the generator, and any checkpoint that is under way, as it finds them."""
        kernels = [kernel for kernel, is_allowed in zip(_SDPA_KERNELS, self._allowed, strict=True) if is_allowed]
        state, is_deterministic = self._generator.get_state(), torch.are_deterministic_algorithms_enabled()
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        with (
            torch.cuda.device(self._device.index if self._device.type == "cuda" else -1),
            torch.inference_mode(False),
            torch.set_grad_enabled(self._has_gradients),
            torch.autocast(self._device.type, *self._autocast, cache_enabled=False),
            sdpa_kernel([*kernels, SDPBackend.MATH]),
            hooks_put_aside(),
            dropout_seeds.logged(),
            contextlib.ExitStack() as afterwards,
        ):
            afterwards.callback(self._generator.set_state, state)
            self._generator.set_state(self._state)
            if is_deterministic != self._is_deterministic:
                afterwards.callback(torch.use_deterministic_algorithms, is_deterministic, warn_only=only_warns)
                torch.use_deterministic_algorithms(self._is_deterministic, warn_only=True)
            yield

    def run_apart(self, function: Callable[[], Result]) -> Result:
        """Calls it in this state, where the caller's vmap or forward mode does not reach."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

        def run() -> Result:
            with self.restored(), torch.cuda.stream(stream):
                return function()

        return _torch.autograd.outside_transforms(run)
