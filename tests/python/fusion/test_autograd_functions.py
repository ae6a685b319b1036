"""A model's own `autograd.Function` gives the same derivatives fused, of the first order and of the second."""

import copy
import functools
import math
import sys
import types

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion.graph.linearity import is_linear
from mfuse.ops import output_gate

WIDTH = 16


def function_of(forward, backward):
    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    own = type("Own", (torch.autograd.Function,), passes)
    return lambda x: own.apply(x)  # Dynamo 2.11 cannot trace a kept `apply`.


def cube(ctx, x):
    ctx.save_for_backward(x)
    return x**3


def cube_in_fp32(ctx, x):
    ctx.save_for_backward(x)
    return (x.float() ** 3).to(x.dtype)


def cube_grad(ctx, grad):
    return 3 * ctx.saved_tensors[0] ** 2 * grad


def cube_grad_with_constant_slope(ctx, grad):
    with torch.no_grad():
        slope = 3 * ctx.saved_tensors[0] ** 2
    return slope * grad


def cube_grad_by_mode(ctx, grad):
    (x,) = ctx.saved_tensors
    return 3 * (x if torch.is_grad_enabled() else x.detach()) ** 2 * grad


def tanh_saving_its_result(ctx, x):
    y = x.tanh()
    ctx.save_for_backward(y)
    return y.contiguous()


def tanh_saving_an_intermediate(ctx, x):
    y = x.tanh()
    ctx.save_for_backward(y)
    return 1 * y


def tanh_grad(ctx, grad):
    return (1 - ctx.saved_tensors[0] ** 2) * grad


def cube_and_square(ctx, x):
    ctx.save_for_backward(x)
    return (x**3).to(x.dtype), x**2


def cube_and_square_grad(ctx, first, second):
    (x,) = ctx.saved_tensors
    return 3 * x**2 * first + 2 * x * second


def times_its_gram(ctx, x):
    ctx.save_for_backward(x)
    return (x @ x.mT @ x / WIDTH**2).to(x.dtype)


def times_its_gram_grad(ctx, grad):
    (x,) = ctx.saved_tensors
    return (grad @ x.mT @ x + x @ grad.mT @ x + x @ x.mT @ grad) / x.shape[-1] ** 2


def tanh_in_place(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x.tanh_())
    return x


def powers_taking_none(ctx, x):
    ctx.set_materialize_grads(False)
    return cube_and_square(ctx, x)


def halved_with_the_square(ctx, first, second):
    return cube_grad(ctx, first) / (1 if second is None else 2)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


class AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, _loss):
        return x

    @staticmethod
    def backward(_ctx, grad):
        return grad, torch.ones((), device=grad.device)


def with_hooks(x):
    y = x.sin()
    y.register_hook(lambda grad: 3 * grad)
    y.register_hook(lambda grad: grad + grad**2)
    return y


reverse_grad = function_of(lambda ctx, x: x.clone(), lambda ctx, grad: -grad)
optional_square = function_of(powers_taking_none, halved_with_the_square)
both_powers = function_of(cube_and_square, cube_and_square_grad)
cast_cube = function_of(cube_in_fp32, cube_grad)

WHOLE = {
    "plain": function_of(cube, cube_grad),
    "a cast that does nothing": cast_cube,
    "a saved result": function_of(tanh_saving_its_result, tanh_grad),
    "a saved intermediate": function_of(tanh_saving_an_intermediate, tanh_grad),
    "GEMMs, which no region takes": function_of(times_its_gram, times_its_gram_grad),
    "an unused result": lambda x: both_powers(x)[0],
    "an auxiliary loss": lambda x: AuxiliaryLoss.apply(x, x.softmax(-1).square().mean()).sin(),
    "a normalised gradient": function_of(cube, lambda ctx, grad: cube_grad(ctx, grad / grad.norm())),
    "a gradient with an offset": function_of(cube, lambda ctx, grad: cube_grad(ctx, grad + 1e-3)),
    "called twice": lambda x: cast_cube(x) + cast_cube(x / 2),
    "checkpointed": lambda x: checkpoint(lambda y: cast_cube(y), x, use_reentrant=False),
}
BROKEN = {
    "hooks": with_hooks,
    "one tensor twice": lambda x: Product.apply(x, x),
    "in place": function_of(tanh_in_place, tanh_grad),
    "a gradient of None": lambda x: optional_square(x)[0],
    "another in its backward pass": function_of(cube, lambda ctx, grad: reverse_grad(cube_grad(ctx, grad))),
    "a block without gradients": function_of(cube, cube_grad_with_constant_slope),
    "a pass without gradients": function_of(cube, torch.no_grad()(cube_grad)),
    "a branch on the mode": function_of(cube, cube_grad_by_mode),
}


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.linear, self.function = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), function

    def forward(self, x):
        return x + self.function(self.linear(self.norm(x)))


def models_of(function, device, block=Block):
    torch.manual_seed(0)
    model = nn.Sequential(block(function), block(function)).to(device)
    return model, mfuse.fuse(copy.deepcopy(model))


def gradients(model, *, with_penalty, seed=0):
    x = torch.randn(2, 9, WIDTH, generator=torch.Generator().manual_seed(seed)).to(model[0].norm.weight.device)
    loss = model(x.requires_grad_()).square().mean()
    if with_penalty:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    model.zero_grad()
    # On a GPU, PyTorch itself would free the node of a write to a view before the second derivative has read it.
    loss.backward(retain_graph=with_penalty and x.is_cuda)
    return [parameter.grad for parameter in model.parameters()]


def assert_same_gradients(model, fused, **step):
    expected = gradients(model, **step)
    assert expected[2].abs().max() > 1e-4
    torch.testing.assert_close(gradients(fused, **step), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", WHOLE | BROKEN)
def test_both_orders_agree(kernel_device, name):
    model, fused = models_of((WHOLE | BROKEN)[name], kernel_device)
    for seed, with_penalty in enumerate((False, True, False, True)):  # The later steps are replayed.
        assert_same_gradients(model, fused, with_penalty=with_penalty, seed=seed)
    assert bool(mfuse.explain(fused).to_dict()["graph_breaks"]) == (name in BROKEN)


@pytest.mark.parametrize(
    ("backward", "expected"),
    [
        (lambda g, x: (g.float() * x.cos() - g.sum(-1, keepdim=True) / 4).type_as(g), True),
        (lambda g, x: torch.where(x > 0, g, torch.zeros_like(g)) + g.masked_fill(x > 1, 0), True),
        (lambda g, x: torch.cat([-g[:, 2:], g.chunk(2, -1)[0]], dim=-1) @ x.mT, True),
        (lambda g, x: g * g, False),
        (lambda g, x: x / g, False),
        (lambda g, x: g + x, False),
        (lambda g, x: g * (g > 0), False),
        (lambda g, x: g.where(x > 0, 1.0), False),
        (lambda g, x: torch.cat([g, x]), False),
        (lambda g, x: g.div(2, rounding_mode="floor"), False),
        (lambda g, x: g.to(torch.float8_e4m3fn).float(), False),
        (lambda g, x: torch.ones_like(g), False),
    ],
)
def test_only_a_linear_backward_pass_may_be_run_on_parts_of_its_gradient(backward, expected):
    module = torch.fx.symbolic_trace(backward)
    run = torch.fx.Interpreter(module, garbage_collect_values=False)
    run.run(torch.ones(4, 4), torch.ones(4, 4))
    for node, value in run.env.items():
        node.meta["example_value"] = value
    graph = module.graph

    assert is_linear(graph, graph.find_nodes(op="placeholder")[:1], graph.output_node().args) == expected


def test_once_differentiable_raises_as_it_does_unfused(kernel_device):
    models = models_of(function_of(cube_in_fp32, once_differentiable(cube_grad)), kernel_device)
    assert_same_gradients(*models, with_penalty=False)
    for model in models:
        with pytest.raises(RuntimeError, match="once_differentiable"):
            gradients(model, with_penalty=True)
    assert not mfuse.explain(models[1]).to_dict()["graph_breaks"]


def labels_of(x):
    return torch.arange(x.shape[1], device=x.device).expand(len(x), -1)


def by_the_delta_rule(x):
    heads = x[:, :, None]
    return mfuse.ops.gated_delta_rule(heads, heads, heads, -x[..., :1].exp(), x[..., 1:2].sigmoid())[0][:, :, 0]


OUR_OPS = {
    "one result": lambda x: mfuse.ops.bias_gelu(x, None, approximate="tanh"),
    "two results": lambda x: torch.mul(*mfuse.ops.rms_norm(x, x[0, 0], residual=x.sin(), prenorm=True)),
    "named results": lambda x: x * mfuse.ops.linear_log_probs(x, x[0], labels_of(x)).entropy[..., None],
    "a result of None": by_the_delta_rule,
    "a number from a size": lambda x: 9 * mfuse.ops.softmax(x, scale=x.shape[-1] ** -0.5),
    "checkpointed": lambda x: checkpoint(lambda y: mfuse.ops.swiglu(y, y.cos()), x, use_reentrant=False),
    "given to a checkpoint": lambda x: checkpoint(mfuse.ops.swiglu, x, x.cos(), use_reentrant=False),
    "a partial": functools.partial(mfuse.ops.bias_gelu, bias=None, approximate="tanh"),
}


def in_a_loop_with_a_break(x):
    """Dynamo gives up on this frame, and is then offered the op's."""
    for _ in range(2):
        torch._dynamo.graph_break()
        x = x + mfuse.ops.swiglu(x, x.cos())
    return x


def through_experts(x):
    ids, weights = labels_of(x)[..., None] % 2, x.new_tensor(range(2 * WIDTH**2)).sin().view(2, WIDTH, WIDTH) / 4
    for _ in range(1):
        torch._dynamo.graph_break()
        x = mfuse.ops.experts(x, ids, x[..., :1], weights, weights.mT, "silu")
    return x


OUR_OPS_AS_WRITTEN = {
    "in a loop with a break": in_a_loop_with_a_break,
    "experts": through_experts,
    "below the public ones": lambda x: output_gate.gate_output(x, x.cos())[0],
}


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
@pytest.mark.parametrize("name", OUR_OPS | OUR_OPS_AS_WRITTEN)
def test_our_own_ops_have_both_orders(kernel_device, name):
    model, fused = models_of((OUR_OPS | OUR_OPS_AS_WRITTEN)[name], kernel_device)
    for with_penalty in (False, True):
        assert_same_gradients(model, fused, with_penalty=with_penalty)
    assert bool(mfuse.explain(fused).graph_breaks) == (name in OUR_OPS_AS_WRITTEN)


def test_our_own_op_keeps_both_gradients_of_a_tensor_that_it_is_given_twice(kernel_device):
    assert_same_gradients(*models_of(lambda x: mfuse.ops.dropout_add(x, x), kernel_device), with_penalty=False)


FACTOR, OPTIONS, SETTINGS = 1.0, {"factor": 1.0}, types.SimpleNamespace(factor=1.0)
VECTOR, this_module = None, sys.modules[__name__]


def enclosing(factor):
    return lambda _: factor


ENCLOSED = enclosing(1.0)


def set_factor(model, value):
    this_module.FACTOR = OPTIONS["factor"] = SETTINGS.factor = value
    this_module.VECTOR = torch.full_like(model[0].count, value)
    ENCLOSED.__closure__[0].cell_contents = value
    for block in model:
        block.count.fill_(value)


class WithBuffer(Block):
    def __init__(self, function):
        super().__init__(function)
        self.register_buffer("count", torch.ones(WIDTH))

    def forward(self, x):
        return x + self.function(self, self.linear(self.norm(x)))


def scaled_by(read):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * read(ctx), None

    return lambda block, x: Scale.apply(x, block.count)


def counting(block, x):
    block.count.add_((x > 0).sum((0, 1)))
    return x.sin()


def by_mode(x):
    return x.sin() if torch.is_grad_enabled() else x.cos()


# Each with whether the block stays one graph.
WITH_STATE = {
    "a library's constant": (scaled_by(lambda _: math.sqrt(2 / math.pi)), True),
    "a global": (scaled_by(lambda _: FACTOR), True),
    "a global tensor": (scaled_by(lambda _: VECTOR), False),
    "a module's global": (scaled_by(lambda _: this_module.FACTOR), True),
    "a global by its name": (scaled_by(lambda _, name="FACTOR": getattr(this_module, name)), False),
    "a closure's variable": (scaled_by(ENCLOSED), True),
    "a default argument": (scaled_by(lambda _, options=OPTIONS: options["factor"]), False),
    "an item": (scaled_by(lambda _: OPTIONS["factor"]), False),
    "an attribute": (scaled_by(lambda _: SETTINGS.factor), True),
    "a buffer": (scaled_by(lambda ctx: ctx.count), True),
    "a checkpointed counter": (lambda block, x: checkpoint(counting, block, x, use_reentrant=False), True),
    "a reentrant counter": (lambda block, x: checkpoint(counting, block, x, use_reentrant=True), True),
    "a reentrant branch": (lambda _, x: checkpoint(by_mode, x, use_reentrant=True), False),
    "a frozen reentrant input": (lambda block, x: x + checkpoint(block.linear, x.detach(), use_reentrant=True), False),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", WITH_STATE)
def test_the_backward_pass_sees_the_state_of_its_own_time(kernel_device, name):
    function, is_whole = WITH_STATE[name]
    models, results = models_of(function, kernel_device, WithBuffer), []
    x = torch.randn(2, 9, WIDTH, device=kernel_device)
    for model in models:
        for _ in range(2):
            set_factor(model, 1.0)
            out = model(x)
            set_factor(model, 2.0)
            out.square().mean().backward()
        results.append([out, *(each.grad for each in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert bool(mfuse.explain(models[1]).to_dict()["graph_breaks"]) != is_whole
