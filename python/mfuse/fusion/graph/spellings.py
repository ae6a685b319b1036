"""One name and one argument list for each op, however the model spells it.

`a @ b`, `torch.matmul(a, b)` and `a.matmul(b)` all read as `matmul` with `x=a, other=b`. An op that is not listed, or
that has an argument that is not listed, reads as unknown, and no pattern takes it.
"""

import operator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mfuse import _torch

_FACTORY = {"dtype": None, "device": None, "layout": None, "requires_grad": False, "memory_format": None}
_REDUCTION = {"dim": None, "keepdim": False, "dtype": None}
_REQUIRED = object()


def _takes(names: str, **defaults: Any) -> dict[str, Any]:
    return {**dict.fromkeys(names.split(), _REQUIRED), **defaults}


_UNARY = (
    "neg tanh sigmoid erf erfc exp log sqrt rsqrt square reciprocal abs sin cos invert logical_not detach t T mT"
    " view_as_complex view_as_real real imag floor exposed"
)
_BINARY = (
    "mul pow matmul eq ne lt le gt ge and or xor logical_and logical_or maximum minimum floordiv mod view_as type_as"
    " expand_as outer"
)
_PARAMETERS: dict[str, dict[str, Any]] = {
    **{name: _takes("x") for name in _UNARY.split()},
    **{name: _takes("x other") for name in _BINARY.split()},
    **{name: _takes("x other", alpha=1) for name in ("add", "sub")},
    **{name: _takes("x", **_REDUCTION) for name in ("mean", "sum", "max", "amax", "any", "all", "logsumexp")},
    **{
        name: _takes("x", dim=None, unbiased=None, keepdim=False, correction=None)
        for name in ("var", "std", "var_mean", "std_mean")
    },
    **{name: _takes("x", inplace=False) for name in ("relu", "silu")},
    **{name: _takes("x", dim=None, dtype=None, _stacklevel=3) for name in ("softmax", "log_softmax")},
    **{name: _takes("x", diagonal=0) for name in ("tril", "triu")},
    **{name: _takes("x", memory_format=None) for name in ("contiguous", "clone")},
    **{name: _takes("parts", dim=0) for name in ("cat", "stack")},
    **{name: _takes("x", **_FACTORY) for name in ("zeros_like", "ones_like", "empty_like")},
    "div": _takes("x other"),
    "addcmul": _takes("x tensor1 tensor2", value=1),
    "norm": _takes("x", p=2, dim=None, keepdim=False),
    "normalize": _takes("x", p=2, dim=1, eps=1e-12),
    "clamp": _takes("x", min=None, max=None),
    "clamp_min": _takes("x min"),
    "gelu": _takes("x", approximate="none"),
    "softplus": _takes("x", beta=1, threshold=20),
    "dropout": _takes("x", p=0.5, training=True, inplace=False),
    "layer_norm": _takes("x shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True),
    "rms_norm": _takes("x shape", weight=None, eps=None),
    "linear": _takes("x weight", bias=None),
    "addmm": _takes("bias x other", beta=1, alpha=1),
    "baddbmm": _takes("bias x other", beta=1, alpha=1),
    "masked_fill": _takes("x mask value"),
    "where": _takes("condition x other"),
    "scaled_dot_product_attention": _takes(
        "query key value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    ),
    "getitem": _takes("x index"),
    "assign": _takes("x index value"),
    "transpose": _takes("x dim0 dim1"),
    "flatten": _takes("x", start_dim=0, end_dim=-1),
    "unflatten": _takes("x dim sizes"),
    "unsqueeze": _takes("x dim"),
    "squeeze": _takes("x", dim=None),
    "narrow": _takes("x dim start length"),
    "select": _takes("x dim index"),
    "split": _takes("x sizes", dim=0),
    "tensor_split": _takes("x sections", dim=0),
    "chunk": _takes("x chunks", dim=0),
    "unbind": _takes("x", dim=0),
    "roll": _takes("x shifts", dims=None),
    "repeat_interleave": _takes("x repeats", dim=None),
    "index_select": _takes("x dim index"),
    "gather": _takes("x dim index"),
    "complex": _takes("x other"),
    "full": _takes("size value", **_FACTORY),
    "full_like": _takes("x value", **_FACTORY),
    "tensor": _takes("value", **_FACTORY),
}
# Their arguments come in too many forms to list, so patterns read the result's shape or dtype, or `rest`.
_OPEN_ENDED = frozenset(
    [
        "view",
        "reshape",
        "permute",
        "expand",
        "repeat",
        "flip",
        "to",
        "einsum",
        "zeros",
        "ones",
        "new_zeros",
        "new_empty",
        "arange",
        "eye",
        "cross_entropy",
        "nll_loss",
    ]
)
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("bmm", "mm"), "matmul"),
    **dict.fromkeys(("float", "half", "bfloat16", "double", "bool", "long", "int", "type"), "to"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    **dict.fromkeys(("as_tensor", "scalar_tensor"), "tensor"),
    **{"multiply": "mul", "subtract": "sub", "negative": "neg", "expit": "sigmoid", "clip": "clamp"},
    **{"vector_norm": "norm", "split_with_sizes": "split", "reshape_as": "view_as", "bitwise_not": "invert"},
    **{"and_": "and", "or_": "or", "__and__": "and", "__or__": "or", "__eq__": "eq", "__invert__": "invert"},
}
_KEYWORDS = {
    **dict.fromkeys(("input", "self"), "x"),
    **dict.fromkeys(("exponent", "mat2", "batch2"), "other"),
    **dict.fromkeys(("split_size", "split_size_or_sections"), "sizes"),
    **{"axis": "dim", "keepdims": "keepdim", "tensors": "parts", "ord": "p", "train": "training", "batch1": "x"},
    **{"normalized_shape": "shape", "fill_value": "value"},
}

RESHAPES = frozenset(["view", "reshape", "view_as", "flatten", "unflatten", "unsqueeze", "squeeze"])
PERMUTATIONS = frozenset(["transpose", "permute", "t", "T", "mT"])
# Attention's matmuls may be spelled with the first; a layer's, with any. Autocast narrows all their operands.
BATCHED_MATMULS = frozenset(("matmul", "einsum", "baddbmm"))
MATMULS = BATCHED_MATMULS | {"linear", "addmm"}
COPIES = frozenset(("contiguous", "clone"))
SPLITS = frozenset(("split", "chunk", "unbind"))
# Ops whose result holds the elements of `x`, only arranged differently.
REARRANGEMENTS = (
    RESHAPES | PERMUTATIONS | COPIES | SPLITS | {"getitem", "narrow", "select", "expand", "repeat", "repeat_interleave"}
)


def assign(x: Tensor, index: Any, value: Tensor) -> Tensor:
    """`x[index] = value`, on a copy."""
    result = x.clone()
    result[index] = value
    return result


def exposed(x: Tensor) -> Tensor:
    """Marks a tensor that is both returned and used. No pattern looks through it; see `exposure.py`."""
    return x


_FUNCTIONS: dict[Any, str] = {
    function: name
    for name in (*_PARAMETERS, *_OPEN_ENDED, *_SYNONYMS)
    for home in (operator, torch, Tensor, F, torch.special, torch.linalg)
    if callable(function := getattr(home, name, None)) and not isinstance(function, type)
} | {
    assign: "assign",
    exposed: "exposed",
    # Newer releases of Dynamo write these attributes as operators.
    torch.ops.aten.numpy_T: "T",
    torch.ops.aten.mT: "mT",
    torch.ops.aten.real: "real",
    torch.ops.aten.imag: "imag",
}


class Op(SimpleNamespace):
    """An op's name, and its arguments as attributes."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        super().__init__(name=name, **arguments)

    name: str


UNKNOWN = Op("", {})


def _spelled_name(node: Node) -> str | None:
    if node.op == "call_method" or node.target is getattr:
        return str(node.target if node.op == "call_method" else node.args[1])
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None


def read(node: Node) -> Op:
    spelled = _spelled_name(node)
    if spelled is None:
        return UNKNOWN
    name = _SYNONYMS.get(spelled, spelled)
    args = node.args[:1] if node.target is getattr else node.args
    if name in _OPEN_ENDED:
        first = args[0] if args else node.kwargs.get("input")
        return UNKNOWN if "out" in node.kwargs else Op(name, {"x": first, "rest": args[1:], "keywords": node.kwargs})
    if name not in _PARAMETERS or len(args) > len(_PARAMETERS[name]):
        return UNKNOWN
    names = list(_PARAMETERS[name])
    if name == "where" and node.target in ("where", Tensor.where):
        names = ["x", "condition", "other"]
    elif node.target in (F.softmax, F.log_softmax):
        names = ["x", *_torch.aten.SOFTMAX_PARAMETERS]
    arguments = {**_PARAMETERS[name], **dict(zip(names, args, strict=False))}
    for keyword, value in node.kwargs.items():
        known = keyword if keyword in arguments else _KEYWORDS.get(keyword)
        if known is not None and known in arguments:
            arguments[known] = value
        elif value is not None:
            return UNKNOWN
    if any(value is _REQUIRED for value in arguments.values()) or arguments.get("inplace"):
        return UNKNOWN
    return Op(name, arguments)


def linear_einsum(equation: object) -> bool | None:
    """Whether the matrix is laid out [in, out], for an einsum that is a linear layer; else None."""
    if not isinstance(equation, str) or equation.count("->") != 1 or equation.count(",") != 1:
        return None
    rows, matrix, result = equation.replace(" ", "").replace("->", ",").split(",")
    letters = rows.replace("...", "") + result[-1:]
    if not result or rows[:-1] != result[:-1] or len(set(letters)) != len(letters):
        return None
    return {rows[-1] + result[-1]: True, result[-1] + rows[-1]: False}.get(matrix)
