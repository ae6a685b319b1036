"""Bias + activation, plain or gated, with the bias gradients summed in the backward kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import launcher, workspace_for
from mfuse.ops import _checks
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._fallback import lacks_kernels, plus
from mfuse.ops._layout import dtypes_of, empty_vector, even_rows, grad_dtypes, strided_rows, working_dtype
from mfuse.ops._own_activation import OwnActivation, is_stale
from mfuse.ops._split_backward import splittable

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}
CODES: dict[str, int] = {name: getattr(abi, name.upper()) for name in FUNCTIONS}
_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}

# Whether `x` holds both the gate and the value that it gates, as the halves of its last axis.
UNPACKED, GATE_FIRST, GATE_SECOND = range(3)

_FORWARD = kernels.ActivationForward(Label("activation", "mlp"))
_BACKWARD = kernels.ActivationBackward(Label("activation", "mlp"))


def _function_of(name: str) -> Callable[[Tensor], Tensor]:
    return name if isinstance(name, OwnActivation) else FUNCTIONS[name]


def halves(x: Tensor, up: Tensor | None, packing: int) -> tuple[Tensor, Tensor | None]:
    if packing == UNPACKED:
        return x, up
    first, second = x.tensor_split(2, -1)
    return (first, second) if packing == GATE_FIRST else (second, first)


def reference(
    x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, name: str, packing: int
) -> Tensor:
    dtype = working_dtype(x.dtype)
    gate, up = halves(x, up, packing)
    out = _function_of(name)(gate.to(dtype) if x_bias is None else gate.to(dtype) + x_bias)
    if up is not None:
        out = out * (up.to(dtype) if up_bias is None else up.to(dtype) + up_bias)
    return out.to(x.dtype)


def in_pytorch(
    x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, name: str, packing: int
) -> Tensor:
    if packing != UNPACKED:
        # The gradient of a split is one concatenation. That of two slices fills and adds two whole tensors.
        first, second = x.split_with_sizes([x.shape[-1] // 2] * 2, -1)
        x, up = (first, second) if packing == GATE_FIRST else (second, first)
    out = _function_of(name)(plus(x, x_bias)).to(x.dtype)  # autocast squares in fp32
    return out if up is None else out * plus(up, up_bias)


@launcher("(Tensor x, Tensor? x_bias, Tensor? up, Tensor? up_bias, int code, int packing) -> Tensor")
def activation_forward(
    x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, code: int, packing: int
) -> Tensor:
    gate, up = halves(even_rows(x), even_rows(up), packing)
    out = x.new_empty((*x.shape[:-1], gate.shape[-1]))
    x_bias, up_bias = strided_rows(x_bias), strided_rows(up_bias)
    _FORWARD(gate, x=gate, x_bias=x_bias, up=up, up_bias=up_bias, out=even_rows(out), activation=code)
    return out


@launcher(
    "(Tensor out_grad, Tensor x, Tensor? x_bias, Tensor? up, Tensor? up_bias, int code, int packing,"
    " ScalarType? x_bias_dtype, ScalarType? up_bias_dtype) -> (Tensor, Tensor?, Tensor?, Tensor?)"
)
def activation_backward(
    out_grad: Tensor,
    x: Tensor,
    x_bias: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    code: int,
    packing: int,
    x_bias_dtype: torch.dtype | None,
    up_bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    x_grad = x.new_empty(x.shape)
    up_grad = None if up is None else x.new_empty(x.shape)
    x_bias_grad, up_bias_grad = empty_vector(out_grad, x_bias_dtype), empty_vector(out_grad, up_bias_dtype)
    gate, up = halves(even_rows(x), even_rows(up), packing)
    gate_grad_rows, up_grad_rows = halves(even_rows(x_grad), even_rows(up_grad), packing)
    _BACKWARD(
        gate,
        x=gate,
        x_bias=strided_rows(x_bias),
        up=up,
        up_bias=strided_rows(up_bias),
        out_grad=even_rows(out_grad),
        x_grad=gate_grad_rows,
        x_bias_grad=x_bias_grad,
        up_grad=up_grad_rows,
        up_bias_grad=up_bias_grad,
        workspace=workspace_for(gate),
        activation=code,
    )
    return x_grad, x_bias_grad, up_grad, up_bias_grad


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = *ctx.saved_tensors, ctx.activation, ctx.packing
    return tuple(gradients_by_rerun(lambda *given: [reference(*given)], inputs, ctx.needs_input_grad, [out_grad]))


@splittable
class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, name: str, packing: int
    ) -> Tensor:
        ctx.save_for_backward(x, x_bias, up, up_bias)
        keep_none_grads(ctx)
        ctx.activation, ctx.packing = name, packing
        return activation_forward(x, x_bias, up, up_bias, CODES[name], packing)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch, also_if=lambda ctx: is_stale(ctx.activation))
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_bias, up, up_bias = ctx.saved_tensors
        _, x_bias_dtype, _, up_bias_dtype = grad_dtypes(ctx.needs_input_grad, dtypes_of(x, x_bias, up, up_bias))
        grads = activation_backward(
            out_grad, x, x_bias, up, up_bias, CODES[ctx.activation], ctx.packing, x_bias_dtype, up_bias_dtype
        )
        return *grads, None, None


_apply = fast_apply(_Activation)


def activate(
    x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None, name: str, packing: int
) -> tuple[Tensor, Choice]:
    """`name(x + x_bias) * (up + up_bias)` from checked arguments; `x` and `up` have one dtype."""
    run: Any = _apply
    choice = backend.choose_for("activation", x, x_bias, up, up_bias)
    if choice.backend != "cuda":
        run = in_pytorch if lacks_kernels(x) else reference
    return run(x, x_bias, up, up_bias, name, packing), choice


def bias_activation(x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`activation(x + bias)` in the dtype of `x`: gelu, gelu_tanh, quick_gelu, silu, relu or relu_squared."""
    _checks.floats("x", x)
    _checks.shaped("bias", bias, x.shape[-1:], x)
    _checks.one_of("activation", activation, FUNCTIONS)
    return activate(x, bias, None, None, activation, UNPACKED)[0]


def gated_activation(
    gate: Tensor, up: Tensor | None, activation: str, *, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
) -> Tensor:
    """`activation(gate + gate_bias) * (up + up_bias)`. Without `up`, the two are the halves of `gate`'s last axis."""
    _checks.floats("gate", gate)
    _checks.shaped("up", up, gate.shape, gate)
    _checks.one_of("activation", activation, FUNCTIONS)
    width = gate.shape[-1]
    if up is not None:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    elif width % 2:
        raise ValueError(f"gate must have an even width when up is not given, not {width}")
    else:
        width //= 2
    _checks.shaped("gate_bias", gate_bias, (width,), gate)
    _checks.shaped("up_bias", up_bias, (width,), gate)
    return activate(gate, gate_bias, up, up_bias, activation, GATE_FIRST if up is None else UNPACKED)[0]


def _gelu_form(approximate: str) -> str:
    _checks.one_of("approximate", approximate, _GELU_FORMS)
    return _GELU_FORMS[approximate]


def bias_gelu(x: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    """`gelu(x + bias, approximate)`."""
    return bias_activation(x, bias, _gelu_form(approximate))


def swiglu(
    gate: Tensor, up: Tensor | None = None, *, gate_bias: Tensor | None = None, up_bias: Tensor | None = None
) -> Tensor:
    """`gated_activation` with SiLU."""
    return gated_activation(gate, up, "silu", gate_bias=gate_bias, up_bias=up_bias)


def geglu(
    gate: Tensor,
    up: Tensor | None = None,
    approximate: str = "none",
    *,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """`gated_activation` with GELU."""
    return gated_activation(gate, up, _gelu_form(approximate), gate_bias=gate_bias, up_bias=up_bias)
