"""A fused block leaves to the caller what the unfused one leaves: unused weights, tensors to overwrite, its state."""

import ctypes
import functools
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from autograd_models import WIDTH, Adapted, PostNorm, PreNorm, Stack, assert_near, hidden_states, learned, twins
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mfuse
from mfuse.fusion.replay import saved_copies

pytestmark = pytest.mark.filterwarnings("error:mfuse")


@pytest.fixture(
    params=[
        "reference",
        "emulated",
        "emulated, op by op",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda, op by op")),
    ]
)
def any_device(request):
    torch.manual_seed(0)
    if "emulated" in request.param:
        request.getfixturevalue("emulator")
    if "op by op" in request.param:
        request.getfixturevalue("no_tapes")
    return "cuda" if "cuda" in request.param else "cpu"


def gradients(model, x, between=lambda *_: None):
    model.zero_grad()
    out = model(x)
    loss = (out.float() * x.detach().float()).sum()
    between(model, out)
    loss.backward()
    return [parameter.grad for parameter in learned(model) if parameter.grad is not None]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mean, self.spread = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        h = self.norm(x) * self.scale.detach()
        mean = self.mean(h)
        return mean.tanh(), mean + self.spread(h).exp() * 2


class TwoAdapters(Adapted):
    def forward(self, x):
        first, second = self.both(x)
        return first.tanh(), first + second.exp()


@pytest.mark.parametrize("block", [TwoHeads, TwoAdapters])
def test_an_unused_weight_gets_no_gradient_and_no_call_of_its_hooks(block, any_device):
    models, x = twins(block(), any_device), hidden_states(any_device)

    def outcome(model):
        called = set()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda grad, name=name: called.add(name) or grad * 2)
        model(x)[0].square().sum().backward()
        return called, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

    (called, grads), (expected_calls, expected) = map(outcome, models)

    assert called == expected_calls == grads.keys() == expected.keys()
    assert_near(grads.values(), expected.values())


class Branch(nn.Module):
    """PyTorch saves neither its input, nor the weight of its norm, nor a bias."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH) / 4)
        self.up, self.down, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        h = x - x.mean(-1, keepdim=True)
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)
        return self.out(self.down(F.gelu(self.up(h))))


class Residuals(Stack):
    in_place = True

    def layer(self, block, x):
        x = x * 1
        if not self.in_place:
            return (x + block(x)).sin()
        x += block(x)
        return x.sin()


@pytest.mark.parametrize("way", ["plain", "checkpoint", "hooks"])
def test_the_stream_is_overwritten_from_a_later_step_on(way, any_device):
    models, x = twins(Residuals(Branch, way=way), any_device), hidden_states(any_device)

    for in_place in (False, False, True, True):
        for model in models:
            model.in_place = in_place
        assert_near(*(gradients(model, x) for model in models))


def test_a_stream_that_is_left_alone_is_not_copied(kernel_device, taping, spy, monkeypatch):
    model, x = mfuse.fuse(Residuals(Branch).to(kernel_device)), hidden_states(kernel_device)
    model.in_place = False
    gradients(model, x)
    copied = spy(saved_copies, "real_copy")
    addresses, unpacked, unpack = [], [], saved_copies.Copy.unpack
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, __: addresses.append(torch._C._data_address(inputs[0])))
    monkeypatch.setattr(saved_copies.Copy, "unpack", lambda copy: unpacked.append(unpack(copy)) or unpacked[-1])

    gradients(model, x)

    assert {each.data_ptr() for each in unpacked if each.dim() > 1} == set(addresses)
    assert [each.dim() for each in copied] == ([] if taping else [1] * 4)


class IgnoresCopyOnWrite(TorchDispatchMode):
    """Gives a foreach op on the CPU the kernel that it has on a GPU, which writes to whatever memory it finds."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten._foreach_add_.List or not args[0][0].is_cpu:
            return func(*args, **kwargs or {})
        for total, term in zip(*args, strict=True):
            values = total + term
            ctypes.memmove(torch._C._data_address(total), values.data_ptr(), values.nbytes)
            torch.autograd.graph.increment_version(total)
        return None


@pytest.mark.parametrize("from_step", [0, 2])
def test_a_write_that_copy_on_write_would_miss(from_step, kernel_device, taping):
    class ByForeach(Stack):
        def layer(self, block, x):
            x = x * 1
            if step < from_step:
                return (x + block(x)).sin()
            branch = block(x)
            with IgnoresCopyOnWrite():
                torch._foreach_add_([x], [branch])
            return x.sin()

    models, x = twins(ByForeach(Branch), kernel_device), hidden_states(kernel_device)

    for step in range(from_step + 2):  # noqa: B007
        assert_near(*(gradients(model, x) for model in models))


@pytest.mark.parametrize("caller", ["the model", "the loop"])
def test_such_a_write_after_the_model_has_returned(caller, kernel_device, taping):
    models, x = twins(Stack(Branch), kernel_device), hidden_states(kernel_device)

    def step(model, writes):
        inputs = []
        hook = model.blocks[1].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
        model.zero_grad()
        out = model(x) if caller == "the model" else model.blocks[1](model.blocks[0](x))
        hook.remove()
        with torch.no_grad(), IgnoresCopyOnWrite():
            for each in inputs * writes:
                torch._foreach_add_([each], [x.sin()])
        (out * x.detach()).sum().backward()
        return [parameter.grad for parameter in learned(model)]

    for writes in (False, False, True):
        assert_near(*(step(model, writes) for model in models))


class OverwritesTheEarlierStream(Branch):
    writes = False

    def forward(self, x, earlier):
        if earlier is not None and self.writes:
            torch._foreach_add_([earlier], [x])
        return x + super().forward(x)


class HandsOnTheEarlierStream(Stack):
    def forward(self, x):
        x, earlier = x * 1, None
        for block in self.blocks:
            x, earlier = block(x, earlier), x
        return x + earlier


def test_such_a_write_in_a_later_blocks_graph(kernel_device, taping, spy):
    models, x = twins(HandsOnTheEarlierStream(OverwritesTheEarlierStream), kernel_device), hidden_states(kernel_device)

    for writes in (False, False, True):
        noticed = spy(saved_copies.Copy, "_take_memory")
        for block in (block for model in models for block in model.blocks):
            block.writes = writes
        assert_near(*(gradients(model, x) for model in models))
        assert len(noticed) == writes  # A CPU's foreach ops would not need it.


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_are_overwritten_before_the_backward_pass(autocast, any_device):
    models, x = twins(Stack(Branch), any_device), hidden_states(any_device)

    def overwrite(model, _):
        for parameter in model.parameters():
            if autocast or parameter.dim() == 1:
                parameter.detach().add_(1)

    def step(model):
        with torch.autocast(any_device, torch.bfloat16, enabled=autocast):
            return gradients(model, x, overwrite)

    assert_near(*map(step, models), 0.03 if autocast else 1e-4)


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("bias", torch.randn(6, 6))

    def forward(self, x):
        weights = (self.q(x) @ self.k(x).mT / 4 + self.bias).softmax(-1)
        return weights.square() @ self.v(x)


class Masked(Biased):
    def forward(self, x, visible):
        q, k, v = (layer(x)[:, None] for layer in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q, k, v, visible)[:, 0]


def test_a_mask_is_not_copied(kernel_device, taping, spy):
    model, copied = mfuse.fuse(Masked().to(kernel_device)), spy(saved_copies, "real_copy")

    model(hidden_states(kernel_device), torch.ones(6, 6, device=kernel_device).tril() > 0).sum().backward()

    assert copied == []


class ReturnsItsSum(Branch):
    def forward(self, x):
        x = x + self.down(x)
        return super().forward(x), x


def test_a_bias_buffer_is_overwritten_before_the_backward_pass(any_device):
    models, x = twins(Stack(Biased), any_device), hidden_states(any_device)

    assert_near(*(gradients(model, x, lambda model, _: model.blocks[0].bias.neg_()) for model in models))


class ScalesTheSum(Stack):
    def layer(self, block, x):
        branch, total = block(x)
        total *= 3
        return (total + branch).sin()


@pytest.mark.parametrize("way", ["plain", "checkpoint", "hooks"])
def test_a_result_is_overwritten(way, kernel_device):
    models, x = twins(ScalesTheSum(ReturnsItsSum, way=way), kernel_device), hidden_states(kernel_device)

    assert_near(*(gradients(model, x) for model in models))


def test_no_input_outlives_its_use(kernel_device):
    """Neither the trial's autograd graph nor the edge for a second derivative may hold one."""
    model, x, storages = mfuse.fuse(Stack(PostNorm).to(kernel_device)), hidden_states(kernel_device), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage())))

    with torch.autocast(kernel_device, torch.bfloat16):
        out = model(x * 1)

    assert out.requires_grad
    assert [storage() for storage in storages] == [None, None]


class WithStatistics(PostNorm):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.variance = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def forward(self, x):
        return F.batch_norm(super().forward(x).flatten(0, 1), self.mean, self.variance, training=True).view_as(x)


@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_trial_runs_update_no_statistics_though_the_write_be_unknown(way, kernel_device, monkeypatch):
    for module in ("mfuse.fusion.replay", "mfuse.fusion.rewrite"):
        monkeypatch.setattr(f"{module}.obstacle_in", lambda _: None)
    models, x = twins(Stack(WithStatistics, way=way), kernel_device), hidden_states(kernel_device)

    for model in models:
        gradients(model, x)

    assert_near(*(model.state_dict().values() for model in models))


class WithGenerator(PostNorm):
    def forward(self, x):
        return super().forward(x + torch.rand(x.shape, generator=self.generator, device=x.device))


def test_trial_runs_do_not_draw_from_the_models_own_generator(kernel_device):
    warnings.filterwarnings("ignore", "mfuse could not capture")
    models, x = twins(Stack(WithGenerator), kernel_device), hidden_states(kernel_device)
    for model in models:
        model.blocks[0].generator = model.blocks[1].generator = torch.Generator(kernel_device).manual_seed(3)

    for _ in range(2):
        assert_near(*(gradients(model, x) for model in models))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("block", [PreNorm, Adapted])
def test_the_split_backward_pass_of_zero_bubble_schedules(block, kernel_device, taping, replays):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    def split(model):
        x = hidden_states(kernel_device)
        for _ in range(2):
            _, groups = stage_backward_input([model(x).sin().sum()], None, [x], iter(learned(model)))
            stage_backward_weight(iter(learned(model)), groups)
        return [x.grad, *(parameter.grad for parameter in learned(model))]

    assert_near(*map(split, twins(Stack(block), kernel_device)))
    assert len(replays) == 5 * taping  # one is the self-check: the second half runs no block again


def test_a_selective_checkpoint_may_overwrite_the_stream(kernel_device):
    class Selective(Residuals):
        def layer(self, block, x):
            contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
            return checkpoint(super().layer, block, x, use_reentrant=False, context_fn=contexts)

    models, x = twins(Selective(Branch), kernel_device), hidden_states(kernel_device)

    assert_near(*(gradients(model, x) for model in models))


class OneHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return x + (self.query(h) @ self.key(h).mT / 8).softmax(-1) @ self.value(h)


@pytest.mark.parametrize("shape", [(0, 6, WIDTH), (2, 0, WIDTH)])
def test_an_empty_batch_gives_gradients_of_zero(shape, device):
    models = twins(Stack(OneHead), device)
    assert_near(*(gradients(model, hidden_states(device)) for model in models))

    torch.testing.assert_close(*(gradients(model, torch.ones(shape, device=device)) for model in models))
