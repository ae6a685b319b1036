"""Swaps single calls in the code around the blocks: the embedding, the final norm, and the output head."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mfuse import _torch
from mfuse._runtime import backend, exception_origin, sharding
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import tied_embedding, trl_head
from mfuse.fusion.calls.fused_graph import is_ours
from mfuse.fusion.explain import op_costs
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.explain.source_lines import calling_line
from mfuse.fusion.graph.evaluate import default_rms_eps
from mfuse.fusion.graph.spellings import linear_einsum
from mfuse.fusion.logits import deferred, policy
from mfuse.fusion.logits.fused_loss import REPLACEMENT
from mfuse.fusion.patterns.unfused import experts
from mfuse.fusion.replay import saved_copies
from mfuse.integrations import _trl
from mfuse.ops import norm
from mfuse.ops._layout import gemm_dtype

if TYPE_CHECKING:
    from mfuse.fusion.capture.dynamo_capture import Call

_INLINE_NORM = "it is written out between the blocks; as a module of its own it would be fused"
_NOT_CAPTURED = (
    "it is called from code that mfuse does not capture: between the blocks, or in a block captured in parts"
)
_EXPERTS = experts.site_of_layer("")
_ACTIVATIONS = (F.gelu, F.silu, F.relu, torch.relu, Tensor.relu, F.leaky_relu, F.elu, F.mish, F.prelu, F.hardswish)


@functools.cache
def _site(kind: str, detail: str, source: str) -> Site:
    return Site(kind, "", source, detail)


def _here(kind: str, detail: str = "") -> Site:
    return _site(kind, detail, calling_line())


def _list_experts(reason: str) -> None:
    _EXPERTS.skip(f"{reason} ({calling_line()})")


def _a_head_has_said_why() -> bool:
    """Its reason names what read the logits, so a second record of the same loss would add nothing."""
    records = () if this_thread.scope is None else this_thread.scope.fusion_log.skipped.values()
    return any(REPLACEMENT in each.reason and deferred.NO_HEAD not in each.reason for each in records)


def _takes(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _saved_tensor_hooks() -> Any:
    return _torch.autograd.top_saved_tensors_hooks(True)


def _is_one_of_a_stack(weight: Any) -> bool:
    base = _torch.tensors.base(weight) if type(weight) is Tensor else None
    return isinstance(base, torch.nn.Parameter) and base.dim() == 3 and weight.numel() < base.numel()


def _sharded_norm(kind: int, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor | None:
    """Under sequence parallelism, each rank normalises its own tokens."""
    from torch.distributed.tensor import DTensor

    is_split = sharding.shard_axis(x) not in (None, -1)
    fits = all(v is None or (sharding.is_replicated(v) and v.device_mesh == x.device_mesh) for v in (weight, bias))
    if not fits or not (is_split or sharding.is_replicated(x)):
        _here("norm").skip("its input is sharded along the normalised axis, or its weights are not replicated")
        return None
    weight, bias = (None if v is None else sharding.to_local(v, partial_grad=is_split) for v in (weight, bias))
    out = _norm(kind, sharding.to_local(x), shape, weight, bias, eps)
    if out is None:
        return None
    stride = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(out.contiguous(), x.device_mesh, x.placements, shape=x.shape, stride=stride)


def _norm(kind: int, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Tensor | None:
    if sharding.is_dtensor(x):
        return _sharded_norm(kind, x, shape, weight, bias, eps)
    x, vectors = sharding.arrived(x), [vector for vector in (weight, bias) if vector is not None]
    fits = all(v.shape == x.shape[-1:] and v.device == x.device for v in vectors)
    if type(x) not in PLAIN_TYPES or not x.is_floating_point() or tuple(shape) != x.shape[-1:] or not fits:
        return None
    dtype = _norm_dtype(
        kind, x.device, x.dtype, tuple(v.dtype for v in vectors), torch.is_autocast_enabled(x.device.type)
    )
    # Where autocast widens them, PyTorch saves copies, and the caller is free to overwrite its own.
    x = x if x.dtype == dtype else x.clone()
    weight = weight if weight is None or weight.dtype.itemsize >= dtype.itemsize else weight.clone()
    spec = norm.Spec(norm.Formula(kind, eps), 0.0, x.dtype, dtype, False)
    out, _, choice = norm.add_norm(x, None, None, weight, bias, spec)
    _here("norm", "LayerNorm" if kind == norm.LAYER_NORM else "RMSNorm").ran(choice)
    return out


@functools.cache
def _norm_dtype(kind: int, device: torch.device, dtype: torch.dtype, vectors: Any, _autocast: bool) -> torch.dtype:
    """Asks PyTorch, whose autocast rules for norms differ between devices and releases."""
    function: Any = F.layer_norm if kind == norm.LAYER_NORM else F.rms_norm
    ones = [torch.ones(8, dtype=each, device=device) for each in (dtype, *vectors)]
    result: torch.dtype = function(ones[0], (8,), *ones[1:]).dtype
    return result


class Watcher(TorchFunctionMode):
    """Active while one watched module's forward runs."""

    def __init__(self, vocab_sizes: frozenset[int] | None, *, swaps: bool = True) -> None:
        super().__init__()
        self._vocab_sizes, self._swaps = vocab_sizes, swaps
        self._hooks = _saved_tensor_hooks()
        self._costs = op_costs.new_tally()
        self._foreach_writes = _torch.aten.foreach_writes()

    def _swapped(self, func: Any, args: Any, kwargs: Any) -> Any:
        # A checkpoint opened inside this forward is replayed without us, and must save the same tensors then.
        if _saved_tensor_hooks() != self._hooks:
            return None
        first = next((each for each in (*args, *kwargs.values()) if type(each) in PLAIN_TYPES), None)
        if first is not None and backend.device_choice(first.device).fallback_reason:
            return None
        try:
            return _HANDLERS[func](self, *args, **kwargs)
        except Exception as error:
            if isinstance(error, TypeError) and not _takes(_HANDLERS[func], self, *args, **kwargs):
                return None  # a spelling that only PyTorch knows
            # A checkpoint ends its recomputation with an exception, and counts the tensors that were saved.
            scope = this_thread.scope
            if scope is None or scope.fusion_log.rescue is not None or self._hooks is not None or not is_ours(error):
                raise
            cause = exception_origin.headline(error)
        result = func(*args, **kwargs)  # if this fails too, the fault was the model's
        scope.note_failure(cause)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in self._foreach_writes:
            saved_copies.before_an_unseen_write(args[0] if args else kwargs)
        swapped = self._swapped(func, args, kwargs) if self._swaps and func in _HANDLERS else None
        result = func(*args, **kwargs) if swapped is None else swapped
        if self._costs is not None and not _torch.modes.is_under_functorch():  # whose tensors have no storage
            op_costs.tally(
                self._costs, getattr(func, "__name__", ""), (args, kwargs), result, is_ours=swapped is not None
            )
        return result

    def layer_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        return _norm(norm.LAYER_NORM, input, normalized_shape, weight, bias, eps)

    def rms_norm(self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return _norm(
            norm.RMS_NORM, input, normalized_shape, weight, None, default_rms_eps(input.dtype) if eps is None else eps
        )

    def embedding(self, input: Any, weight: Any, padding_idx: Any = None, *others: Any, **options: Any) -> Any:
        is_usual = not others and not any(options.get(name) for name in ("scale_grad_by_freq", "sparse"))
        if self._vocab_sizes is None or not is_usual or options.get("max_norm") is not None:
            return None
        return tied_embedding.look_up(weight, input, padding_idx)

    def linear(self, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
        vocab_sizes, is_sharded = self._vocab_sizes, sharding.is_dtensor(input)
        if vocab_sizes is None and _is_one_of_a_stack(weight):
            _list_experts(experts.ONE_BY_ONE)
        if vocab_sizes is None or not (type(input) in PLAIN_TYPES or is_sharded) or not isinstance(weight, Tensor):
            return None
        if weight.dim() != 2 or input.dim() < 2 or not policy.is_head(weight.shape, vocab_sizes):
            return None
        dtype = gemm_dtype(input)
        operands = [input, weight] if bias is None else [input, weight, bias]
        valid = input.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
        if not valid or any(
            not t.is_floating_point() or gemm_dtype(t) != dtype or t.device != input.device for t in operands
        ):
            return None  # PyTorch has the error message
        site = _here("loss", deferred.DETAIL)
        if not is_sharded:
            return deferred.defer(input, weight, bias, dtype, site, vocab_sizes)
        from mfuse.fusion.logits import vocab_parallel  # only now, as it imports DTensor

        if not vocab_parallel.is_split_by_class(input, weight, bias):
            return None
        defer_local = functools.partial(deferred.defer, dtype=dtype, site=site, vocab_sizes=vocab_sizes, is_shard=True)
        return vocab_parallel.defer(input, weight, bias, defer_local)

    def matmul(self, input: Any, other: Any, *, out: Any = None) -> Tensor | None:
        is_matrix = out is None and type(other) in PLAIN_TYPES and other.dim() == 2
        base = _torch.tensors.base(other) if is_matrix else None
        is_weight = is_matrix and isinstance(other if base is None else base, torch.nn.Parameter)
        return self.linear(input, other.t()) if is_weight else None

    def einsum(self, equation: Any, *operands: Any) -> Tensor | None:
        operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
        transposed = linear_einsum(equation) if len(operands) == 2 and type(operands[1]) in PLAIN_TYPES else None
        return None if transposed is None else self.matmul(operands[0], operands[1] if transposed else operands[1].t())

    def cross_entropy(self, input: Any, *_args: Any, **_kwargs: Any) -> None:
        if (
            type(input) is Tensor
            and input.requires_grad
            and input.dim() > 1
            and input.shape[1] in (self._vocab_sizes or ())
            and not _a_head_has_said_why()
        ):
            _here("loss").skip(deferred.NO_HEAD)

    def rsqrt(self, input: Any, **_kwargs: Any) -> None:
        if type(input) is Tensor and input.requires_grad and input.dim() == 3 and input.shape[-1] == 1:
            _here("norm").skip(_INLINE_NORM)

    def attention(self, *_args: Any, **_kwargs: Any) -> None:
        _here("attention").skip(_NOT_CAPTURED)

    def activation(self, *_args: Any, **_kwargs: Any) -> None:
        if self._vocab_sizes is None:  # beside the blocks, it serves a stem or the conditioning
            _here("mlp").skip(_NOT_CAPTURED)

    def grouped_mm(self, *_args: Any, **_kwargs: Any) -> None:
        _list_experts(f"{experts.GROUPED}: mfuse does not capture the code that calls them")


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.layer_norm: Watcher.layer_norm,
    F.rms_norm: Watcher.rms_norm,
    torch.rms_norm: Watcher.rms_norm,
    F.embedding: Watcher.embedding,
    F.linear: Watcher.linear,
    torch.einsum: Watcher.einsum,
    F.cross_entropy: Watcher.cross_entropy,
    F.scaled_dot_product_attention: Watcher.attention,
    **dict.fromkeys(_ACTIVATIONS, Watcher.activation),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), Watcher.matmul),
    **dict.fromkeys((F.grouped_mm, getattr(_torch.aten, "grouped_mm", None)), Watcher.grouped_mm),
    **dict.fromkeys((torch.rsqrt, Tensor.rsqrt), Watcher.rsqrt),
}


def watch(call: "Call", vocab_sizes: frozenset[int] | None, *, swaps: bool = True) -> Any:
    if not swaps and not op_costs.is_untallied():  # a mode adds microseconds to each op
        return call.run()
    with Watcher(vocab_sizes, swaps=swaps):
        result = call.run()
    if vocab_sizes is not None and _trl.is_loaded():
        trl_head.notice(result)
    return result


def suspend() -> Watcher | None:
    """Takes the caller's watcher, if it is the innermost mode, off the stack."""
    count = _torch.modes.function_depth()
    if count and isinstance(_torch.modes.function_mode_at(count - 1), Watcher):
        watcher: Watcher = _torch.modes.pop_function_mode()
        return watcher
    return None


def resume(watcher: Watcher | None) -> None:
    if watcher is not None:
        _torch.modes.push_function_mode(watcher)
