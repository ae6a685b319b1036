"""Records the matmuls of a shadow's forward pass, and what the backward pass will add to each."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse._runtime.limits import DELTA_FLOPS_PER_ELEMENT
from mfuse.meter.delta_rule import RuleFinder
from mfuse.meter.values import Values, tensors_in

# Where the left operand is among the arguments. The right one follows it.
_LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", *_torch.aten.GEMM_NAMES), 0),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv"), 1),
}
_LOOKUPS = ("embedding", "index", "index_select", "gather")
_WINDOW_NAMES = ("sliding_window", "sliding_window_size", "window_size", "window", "attention_window")


class Matmul(NamedTuple):
    flops: float  # forward and backward, with no window
    dtype: torch.dtype
    rows: int  # the tokens that pass through a weight, or the queries of one sequence
    keys: int | None = None  # of one sequence; only in attention
    window: int | None = None
    sizes: frozenset[int] | None = None  # of its three axes, if neither operand is a weight


class _Origin(enum.IntFlag):
    """What has gone into a tensor. Autograd cannot say, as checkpoints and custom functions switch it off."""

    NOTHING = 0
    WEIGHT = enum.auto()
    TRAINED_WEIGHT = enum.auto()
    MATMUL = enum.auto()
    SCORES = enum.auto()  # its latest matmul was of queries and keys


class MatmulRecorder(_torch.modes.DispatchModeBase):
    supports_higher_order_operators = True

    def __init__(self, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tokens = tokens
        self.matmuls: list[Matmul] = []
        self.values = Values()
        self._origins: dict[torch.UntypedStorage, _Origin] = {}  # by storage, so that a write through a view counts
        self._modules: list[nn.Module] = []
        self._finder = RuleFinder()

    def add_weight(self, weight: Tensor) -> None:
        trained = _Origin.TRAINED_WEIGHT if weight.requires_grad else _Origin.NOTHING
        self._origins[weight.untyped_storage()] = _Origin.WEIGHT | trained

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._modules.append(module)
        outer, self._finder, first = self._finder, RuleFinder(), len(self.matmuls)
        try:
            return module.forward(*args, **kwargs)
        finally:
            for rule in self._finder.rules():
                self.matmuls[first:] = [
                    each for each in self.matmuls[first:] if each.sizes is None or not each.sizes <= rule.sizes
                ]
                self._delta_rule(rule.flops, rule.operands[0].dtype, self._origin(rule.operands))
            self._finder = outer
            self._modules.pop()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args)
        name = op.__name__.partition(".")[0]
        result = self.values.run(op, args, kwargs)
        outputs = tensors_in(result)
        origin = self._origin(args[0] if name in _LOOKUPS else (args, kwargs))

        if name.startswith(_torch.aten.SDPA_PREFIX) or name == "flex_attention":
            origin = self._attention(*args[:3])
        elif name in _LEFT_OPERAND:
            left, right = args[_LEFT_OPERAND[name] :][:2]
            origin = (origin & ~_Origin.SCORES) | self._matmul(left, right, result, left.shape[-1])
        elif name == "convolution" and not _is_short_convolution(args[1], groups=args[-1]):
            origin |= self._matmul(args[0], args[1], result, args[1].numel() // args[1].shape[0])
        elif name == "gated_delta_rule" and op.namespace == "mfuse":
            self._delta_rule(DELTA_FLOPS_PER_ELEMENT * args[2].numel() * args[1].shape[-1], args[0].dtype, origin)
        elif name == "constant_pad_nd":
            self._finder.padded(args[0], result)
        elif name == "linalg_solve_triangular" and kwargs.get("unitriangular") and _Origin.MATMUL in origin:
            self._finder.solved(*args)
        elif self._hides_matmuls(op, name, tensors_in((args, kwargs))):
            raise NotImplementedError(f"the FLOPs of {op} are not known")

        for output in outputs:
            self._origins[output.untyped_storage()] = self._origin(output) | origin
        return result

    def _origin(self, value: Any) -> _Origin:
        origin = _Origin.NOTHING
        for tensor in tensors_in(value):
            if tensor.untyped_storage() not in self._origins and isinstance(tensor, nn.Parameter):
                self.add_weight(tensor)  # one of the real model's, which a closure has held on to
            origin |= self._origins.get(tensor.untyped_storage(), _Origin.NOTHING)
        return origin

    def _hides_matmuls(self, op: Any, name: str, inputs: list[Tensor]) -> bool:
        if "attn" in name or "attention" in name or "rnn" in name:
            return True
        is_foreign = getattr(op, "namespace", "") not in ("aten", "prim", "prims")
        return is_foreign and any(isinstance(tensor, nn.Parameter) and tensor.dim() > 1 for tensor in inputs)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor) -> _Origin:
        origin = self._origin((query, key, value))
        keys, queries = key.shape[-2], query.shape[:-1].numel()
        passes = 3 if _Origin.TRAINED_WEIGHT in origin else 1
        flops = passes * 2 * queries * keys * (query.shape[-1] + value.shape[-1])
        self.matmuls.append(Matmul(flops, query.dtype, query.shape[-2], keys, self._window()))
        return origin

    def _delta_rule(self, forward_flops: int, dtype: torch.dtype, origin: _Origin) -> None:
        passes = 3 if _Origin.TRAINED_WEIGHT in origin else 1
        self.matmuls.append(Matmul(passes * forward_flops, dtype, self._tokens))

    def _matmul(self, left: Tensor, right: Tensor, result: Tensor, inner: int) -> _Origin:
        first, second = self._origin(left), self._origin(right)
        if _Origin.WEIGHT not in first | second:  # a table, such as RoPE's angles
            return _Origin.NOTHING
        passes = 1 + sum(_Origin.TRAINED_WEIGHT in origin for origin in (first, second))
        flops = passes * 2 * result.numel() * inner
        has_weight = any(_Origin.WEIGHT in origin and _Origin.MATMUL not in origin for origin in (first, second))
        sizes = None if has_weight else frozenset((*result.shape[-2:], inner))
        if _Origin.MATMUL not in first & second or result.dim() < 2:
            rows = result.shape[:-1].numel()
            self.matmuls.append(Matmul(flops * self._active_share(result), left.dtype, rows, sizes=sizes))
            return _Origin.MATMUL
        mixes_values = _Origin.SCORES in first | second
        queries = result.shape[-1 if _Origin.SCORES in second else -2]
        keys = inner if mixes_values else result.shape[-1]
        self.matmuls.append(Matmul(flops, left.dtype, queries, keys, self._window(), sizes))
        return _Origin.MATMUL if mixes_values else _Origin.MATMUL | _Origin.SCORES

    def _active_share(self, result: Tensor) -> float:
        """Below 1 where a mixture runs every token through every expert, and keeps `top_k` of the results."""
        for module in self._modules:
            active, experts = _size(vars(module).get("top_k")), _size(vars(module).get("num_experts"))
            if active and experts and result.shape[:-1] == (experts, self._tokens):
                return active / experts
        return 1

    def _window(self) -> int | None:
        """As the running layer declares it. A mask is data, which a shadow does not have."""
        for module in reversed(self._modules):
            if any(isinstance(child, nn.ModuleList) for child in module.children()):
                break  # it owns all the layers, and its window may be for only some
            state = vars(module)
            if state.get("attention_type") == "local":  # GPT-Neo
                return _size(getattr(state.get("config"), "window_size", None))
            if "layer_idx" in state and hasattr(state.get("config"), "model_type"):
                return _transformers_window(state["config"], state["layer_idx"])
            for name in _WINDOW_NAMES:
                if name in state:
                    return _size(state[name])
        return None


def _is_short_convolution(weight: Tensor, groups: int) -> bool:
    """Along the sequence, and of each channel alone. It is no GEMM, so `mfuse mfu` leaves it out too."""
    return weight.dim() == 3 and weight.shape[1] == 1 and groups > 1


def _size(window: object) -> int | None:
    return window if type(window) is int and window > 0 else None


def _transformers_window(config: Any, layer: int | None) -> int | None:
    name = "sliding_window"
    if layer is not None and (kinds := getattr(config, "layer_types", None)):
        name = {"sliding_attention": name, "chunked_attention": "attention_chunk_size"}.get(kinds[layer], "")
    return _size(getattr(config, name, None))
