"""LoRA on a stack of experts' weights runs without W + BA being formed."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.patterns.experts.call import Call
from mfuse.ops.experts import lora
from mfuse.ops.experts.activation import Activation
from zoo.agreement import assert_steps_agree
from zoo.bf16_rule import bf16_rule_violations
from zoo.mixtures import (
    EXPERTS,
    HIDDEN,
    LAYERS,
    WIDTH,
    Experts,
    Mixture,
    assert_agree_in_bf16,
    assert_wholly_fused,
    grouped,
    of_transformers,
    pair,
    step,
)
from zoo.specimen import build_randomised

peft = pytest.importorskip("peft")

QWEN = functools.partial(of_transformers, "qwen3_moe", "Qwen3MoeExperts")
GPT_OSS = functools.partial(
    of_transformers, "gpt_oss", "GptOssExperts", limit=99.0
)  # rounding would move values over it
TOKENS, RANK = 200, 4


@pytest.fixture(autouse=True)
def _without_regions(monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")


def adapted(make, device="cpu", dtype=torch.float32):
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=6,
        target_parameters=["gate_up_proj", "down_proj"],
        target_modules=[],
        init_lora_weights=False,
    )
    model = peft.inject_adapter_in_model(config, build_randomised(lambda: Mixture(make), device)).to(dtype)
    return model, mfuse.fuse(copy.deepcopy(model))


@pytest.mark.parametrize("make", [QWEN, GPT_OSS])
def test_pefts_target_parameters(make, kernel_device, spy):
    model, fused = adapted(make, kernel_device, torch.bfloat16)
    fused.run_block = functools.partial(checkpoint, use_reentrant=False) if make is QWEN else fused.run_block
    calls = spy(lora, "_backward")

    for seed in range(2):
        assert_agree_in_bf16(step(fused, seed=seed), step(model, seed=seed))

    explanation = mfuse.explain(fused)
    assert [each.detail.endswith("+ LoRA") for each in explanation.fused if each.kind == "experts"] == [True] * LAYERS
    assert calls and explanation.coverage.replayed == LAYERS
    assert_wholly_fused(fused)


def test_adapters_can_be_turned_off_and_merged():
    model, fused = adapted(QWEN)
    assert_steps_agree(step(fused), step(model))

    for switch in (lambda each: each.enable_adapters(False), lambda each: (each.enable_adapters(True), each.merge())):
        for each in (*model.modules(), *fused.modules()):
            if isinstance(each, peft.tuners.lora.ParamWrapper):
                switch(each)
        assert_steps_agree(step(fused), step(model))

    assert all(type(each) is nn.Parameter for each in fused.parameters())
    assert fused.state_dict().keys() == model.state_dict().keys()


def _summed(s):
    return grouped(s.hidden, s.own.down + 8 * (s.own.square[..., :RANK] @ s.own.up[:, :RANK, :HIDDEN]), s.ends)


def test_a_sum_that_the_model_forms_itself_is_checked_at_the_first_call(monkeypatch):
    model, fused = pair(lambda: Experts(outs=_summed))
    assert_agree_in_bf16(step(fused), step(model))
    assert_wholly_fused(fused, "gated silu + LoRA")

    monkeypatch.setattr(lora, "run", lambda *given, real=lora.run: real(*given[:-1], {}))
    _, fused = pair(lambda: Experts(outs=_summed))
    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert_agree_in_bf16(step(fused), step(model))


class _Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.made.add(result.numel())
        return result


def _formed(tensors, ids, names):
    """Each slot's weights are gathered from W + BA."""

    def project(rows, name):
        weight = tensors[name] + tensors[name, "b"] @ tensors[name, "a"] if name in names else tensors[name]
        return (weight[ids.clamp(max=EXPERTS - 1)] @ rows[..., None])[..., 0]

    rows = tensors["x"][:, None]
    outs = project(F.silu(project(rows, "weight")) * project(rows, "up_weight"), "down_weight")
    return (outs * (tensors["scores"] * (ids < EXPERTS))[..., None]).sum(1)


def _apart(tensors, ids, names):
    weights = {name: tensors[name] for name in ("weight", "up_weight", "down_weight")}
    adapters = {name: lora.Adapter(tensors[name, "a"], tensors[name, "b"]) for name in names}
    call = Call(Site("experts", "", ""), torch.bfloat16, Activation("silu", None, None, 1, 0), weights, adapters)
    return call.routed(tensors["x"], ids, tensors["scores"])


@pytest.mark.parametrize(
    ("names", "frozen"),
    [
        (("weight", "up_weight", "down_weight"), ()),
        (("up_weight",), ("x", "scores", "weight", "up_weight", "down_weight")),
        (("down_weight",), ("x", "weight", "up_weight", "down_weight")),
    ],
)
def test_the_op_keeps_the_accuracy_rule_and_makes_nothing_as_large_as_a_frozen_weight(names, frozen, kernel_device):
    torch.manual_seed(0)
    hidden = 24
    shapes = {"x": (TOKENS, WIDTH), "scores": (TOKENS, 2), "down_weight": (EXPERTS, WIDTH, hidden)}
    shapes |= dict.fromkeys(("weight", "up_weight"), (EXPERTS, hidden, WIDTH))
    for name in names:
        shapes |= {(name, "a"): (EXPERTS, RANK, shapes[name][2]), (name, "b"): (*shapes[name][:2], RANK)}
    values = {name: (0.4 * torch.randn(shape)).bfloat16().to(kernel_device) for name, shape in shapes.items()}
    ids = torch.randint(1, EXPERTS + 1, (TOKENS, 2)).to(kernel_device)  # one expert is idle, and one another rank's

    def results(compute, dtype):
        tensors = {name: each.to(dtype).detach().requires_grad_(name not in frozen) for name, each in values.items()}
        out = compute(tensors, ids, names)
        out.backward(values["x"].flip(0).to(dtype))
        return {"out": out.detach()} | {name: each.grad for name, each in tensors.items() if name not in frozen}

    with _Shapes() as shapes_seen:
        actual = results(_apart, torch.bfloat16)

    assert bf16_rule_violations(actual, results(_formed, torch.bfloat16), results(_formed, torch.float64)) == {}
    assert (values["weight"].numel() in shapes_seen.made) == (not frozen)
