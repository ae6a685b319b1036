"""An MLP with LoRA adapters, whose products go into the accumulators of our GEMMs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accuracy_rule import assert_accurate
from op_target import BF16, FP16, FP32, MLP
from torch import nn

import mfuse
from mfuse.ops import lora_mlp
from mfuse.ops._adapters import Spec
from mfuse.ops.activation import GATE_FIRST, GATE_SECOND, UNPACKED

pytestmark = pytest.mark.usefixtures("epilogues_at_any_size", "nothing_held_back")
SCALE = 1.5
FORMS = {"pair": (2, GATE_FIRST), "plain": (1, UNPACKED), "packed": (1, GATE_FIRST), "up first": (1, GATE_SECOND)}


class Case:
    def __init__(self, target, form="pair", dtype=BF16, rank=8, biases=False, transposed=False, p=0.0):
        (count, self.packing), depth, width = FORMS[form], 40, 72
        self.spec = lora_mlp.Spec(Spec(dtype, SCALE, p), "silu", self.packing)
        self.inputs, self.frozen = {"x": target.leaf((2, target.rows(9), depth), dtype)}, []
        height = 2 * width if count == 1 and self.packing != UNPACKED else width
        for index, (rows, columns) in enumerate([(height, depth)] * count + [(depth + 8, width)]):
            weight = target.normal((rows, columns), dtype, std=columns**-0.5)
            bias = target.normal((rows,), dtype) if biases else None
            self.frozen.append((weight.t().contiguous().t() if transposed else weight, bias))
            self.inputs[f"down{index}"] = target.leaf((rank, columns), FP32, std=columns**-0.5)
            self.inputs[f"up{index}"] = target.leaf((rows, rank), FP32, std=rank**-0.5)

    def parameters(self, adapters):
        layers = ((*each, adapters[f"down{at}"], adapters[f"up{at}"]) for at, each in enumerate(self.frozen))
        return [parameter for layer in layers for parameter in layer]

    def fused(self, x, **adapters):
        return lora_mlp.adapted_mlp(x, self.spec, *self.parameters(adapters))[0]

    def plain(self, x, **adapters):
        def layer(x, weight, bias, down, up):
            return F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * SCALE

        cast = [None if each is None else each.to(x.dtype) for each in self.parameters(adapters)]
        joined = torch.cat([layer(x, *cast[at : at + 4]) for at in range(0, len(cast) - 4, 4)], -1)
        if self.packing == UNPACKED:
            return layer(F.silu(joined), *cast[-4:])
        gate, up = joined.chunk(2, -1)[:: 1 if self.packing == GATE_FIRST else -1]
        return layer(F.silu(gate) * up, *cast[-4:])


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [{}, {"biases": True, "dtype": FP16}, {"transposed": True, "rank": 40}, {"rank": 72}],
    ids=["rank 8", "biases in fp16", "transposed", "rank 72"],
)
def test_every_form(kernels, form, options):
    case = Case(kernels, form, **options)

    assert_accurate(kernels, MLP, case.fused, case.plain, case.inputs)


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("form", ["pair", "up first"])
def test_both_derivatives_and_the_masks_are_those_of_the_separate_ops(kernels, form, p, monkeypatch):
    case = Case(kernels, form, biases=True, p=p)
    inputs, out_grad = list(case.inputs.values()), kernels.normal((2, kernels.rows(9), 48), BF16)

    def derivatives():
        torch.manual_seed(0)
        out = case.fused(**case.inputs)
        first = torch.autograd.grad(out, inputs, out_grad, retain_graph=True)
        again = torch.autograd.grad(out, inputs, out_grad, create_graph=True)
        return out, *first, *again, *torch.autograd.grad(again[0].float().square().sum(), inputs)

    with kernels.launching(MLP[:1]):
        found = derivatives()
    monkeypatch.setattr("mfuse.ops.linear.mlp_epilogue.is_faster", lambda *sizes: False)

    assert_near(found, derivatives())


class Adapted(nn.Linear):
    def __init__(self, columns, rows, rank):
        super().__init__(columns, rows, bias=False)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(columns, rank, bias=False), nn.Linear(rank, rows, bias=False)

    def forward(self, x):
        return F.linear(x, self.weight) + self.up(self.down(x)) * SCALE


class Block(nn.Module):
    def __init__(self, ranks, reuses_gate):
        super().__init__()
        self.up, self.gate, self.down = (Adapted(16, 16, rank) for rank in ranks)
        self.reuses_gate = reuses_gate

    def forward(self, x):
        up, gate = self.up(x), self.gate(x)
        return (gate if self.reuses_gate else x) + self.down(F.silu(gate) * up)


@pytest.mark.parametrize(
    ("ranks", "reuses_gate", "is_taken"),
    [((8, 8, 16), False, True), ((8, 16, 8), False, False), ((4, 4, 4), False, False), ((8, 8, 8), True, False)],
    ids=["taken", "uneven ranks", "rank 4", "a second use"],
)
def test_fuse_finds_it(kernel_device, ranks, reuses_gate, is_taken):
    torch.manual_seed(0)
    eager = nn.Sequential(Block(ranks, reuses_gate), Block(ranks, reuses_gate)).to(kernel_device, BF16)
    fused, x = mfuse.fuse(copy.deepcopy(eager)), torch.randn(2, 9, 16).to(kernel_device, BF16).requires_grad_()

    def step(model):
        out = model(x)
        return out, *torch.autograd.grad(out, [x, *(each for each in model.parameters() if each.requires_grad)], x)

    assert_near(step(fused), step(eager))
    report = mfuse.explain(fused)
    assert any("epilogue" in record.detail for record in report.fused) == is_taken
    assert report.coverage.replayed == 2
