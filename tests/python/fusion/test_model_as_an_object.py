"""Copies, replicas, scripts and `del` treat a fused model as they treat the unfused one."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mfuse
from zoo import SPECIMENS, make_batch
from zoo.agreement import assert_tensors_agree

WIDTH = 16
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*nested tensors"
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.out = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.out(x)


def tokens(device):
    return torch.arange(2.0 * 4 * WIDTH, device=device).sin().view(2, 4, WIDTH)


def trained(device):
    model = mfuse.fuse(Model().to(device))
    model(tokens(device)).sum().backward()
    return model


class BrokenBlock(Block):
    def forward(self, x):
        x = self.norm(x)
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
def test_parameters_can_be_swapped_after_a_step(kernel_device):
    """A trace that fails sees them, and so do those of the pieces."""
    plain, x = Model(), tokens(kernel_device)
    plain.blocks = nn.ModuleList([BrokenBlock(), BrokenBlock()])
    fused = mfuse.fuse(copy.deepcopy(plain.to(kernel_device)))
    fused(x).sum().backward()

    for model in (fused, plain):
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() / 2))

    assert_tensors_agree(fused(x), plain(x))


def by_hand(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def replica(module):
    return module._replicate_for_data_parallel()


@pytest.mark.parametrize(
    ("duplicate", "method"),
    [(copy.copy, "__call__"), (copy.copy, "forward"), (replica, "forward"), (by_hand, "__call__")],
)
def test_a_shallow_copy_runs_its_own_children(duplicate, method, device):
    found = []
    for model in (mfuse.fuse(Model().to(device)), Model().to(device)):
        for module, child in ((model, "out"), (model.blocks[0], "up")):
            twin = duplicate(module)
            twin._modules = {**module._modules, child: nn.Tanh()}
            found.append(torch.stack([getattr(twin, method)(tokens(device)), module(tokens(device))]))

    assert_tensors_agree(torch.stack(found[:2]), torch.stack(found[2:]))


def test_a_replica_is_listed_and_the_original_stays_fused(device):
    model = mfuse.fuse(Model().to(device), strict=True)

    assert vars(replica(model)).keys() == vars(replica(Model())).keys()
    model(tokens(device))

    report = mfuse.explain(model)
    assert [each.source for each in report.graph_breaks] == ["nn.DataParallel"]
    assert report.coverage.captured == 2


@pytest.mark.gpu
def test_data_parallel_gives_the_unfused_gradients():
    fused, eager = trained("cuda"), Model().cuda()
    fused.zero_grad()
    for model in (fused, eager):
        nn.DataParallel(model, [0, torch.cuda.device_count() - 1])(tokens("cuda")).square().sum().backward()

    assert_tensors_agree(fused.blocks[0].up.weight.grad, eager.blocks[0].up.weight.grad)


def test_a_borrowed_forward_runs_the_lender(device):
    lender, borrower = mfuse.fuse(Model().to(device)), Block()
    borrower.forward = lender.forward

    assert_tensors_agree(borrower(tokens(device)), Model().to(device)(tokens(device)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_deep_copy_is_fused_and_can_be_copied_and_unfused(duplicate, device):
    twin = duplicate(mfuse.fuse(Model().to(device)))

    assert_tensors_agree(twin(tokens(device)), Model().to(device)(tokens(device)))
    assert mfuse.explain(twin).coverage.captured == 2
    assert vars(copy.copy(twin)).keys() == vars(mfuse.unfuse(twin)).keys() == vars(Model()).keys()


def plain_step(model, device):
    model(tokens(device)).sum().backward()


def checkpointed_step(model, device):
    checkpoint(model, tokens(device), use_reentrant=False).sum().backward()


def compiled_step(model, device):
    torch.compile(lambda module, x: module(x).sum(), backend="eager")(model, tokens(device)).backward()


def step_with_a_break(model, device):
    for block in model.blocks:
        block.gate.forward = torch.compiler.disable(torch.tanh)
    plain_step(model, device)


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_automatic_collection")
@pytest.mark.filterwarnings("ignore:mfuse could not capture any block")
@pytest.mark.parametrize("step", [plain_step, checkpointed_step, compiled_step, step_with_a_break])
def test_del_frees_the_weights_at_once(step, kernel_device):
    model = mfuse.fuse(Model().to(kernel_device))
    step(model, kernel_device)
    if step is compiled_step:
        gc.collect()  # of what the user's own torch.compile leaves
    weights = [weakref.ref(weight) for weight in model.parameters()]

    del model

    assert not any(weight() is not None for weight in weights)


@pytest.mark.usefixtures("no_automatic_collection")
def test_del_frees_a_language_model(device):
    llama = SPECIMENS["llama-sdpa"]
    model = mfuse.fuse(llama.build(device))
    llama.step(model, make_batch(device))["loss"].backward()
    weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}

    del model

    assert [name for name, weight in weights.items() if weight() is not None] == []


def test_a_forward_outlives_its_module(device):
    forward = mfuse.fuse(Model().to(device)).forward

    assert_tensors_agree(forward(tokens(device)), Model().to(device)(tokens(device)))
    assert isinstance(forward.__self__, Model)
    assert inspect.signature(forward) == inspect.signature(Model().forward)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(
            lambda model, _: torch.jit.script(model),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
        ),
        lambda model, _: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
    ids=["script", "fx", "export", "strict export"],
)
def test_a_converted_model_is_the_unfused_one_and_the_model_stays_fused(convert, device):
    model, x = trained(device), tokens(device)

    assert torch.equal(convert(model, x)(x), Model().to(device)(x))

    model(x)
    assert mfuse.explain(model).coverage.captured == 2
    assert not mfuse.explain(model).graph_breaks


def test_forward_mode_gives_the_unfused_tangent(device):
    x = tokens(device)
    with forward_ad.dual_level():
        found = [
            model(forward_ad.make_dual(x, x.cos())) for model in (mfuse.fuse(Model()).to(device), Model().to(device))
        ]
        assert torch.equal(*(forward_ad.unpack_dual(each).tangent for each in found))


class HoldsAnEncoder(Block):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x, **masks):
        return super().forward(self.encoder(x, **masks))


@pytest.mark.parametrize("around", [lambda encoder: encoder, HoldsAnEncoder])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_encoder_keeps_its_fast_path_for_inference(around, is_frozen, device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True), 2)
    eager = around(encoder).to(device).eval().requires_grad_(not is_frozen)
    padding = torch.arange(4, device=device) >= torch.tensor([[4], [2]], device=device)

    with torch.set_grad_enabled(is_frozen):
        found = [
            each(tokens(device), src_key_padding_mask=padding) for each in (mfuse.fuse(copy.deepcopy(eager)), eager)
        ]

    assert_tensors_agree(*found)
