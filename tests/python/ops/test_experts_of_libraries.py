"""Other libraries' experts map onto the ops, with their own parameters and no copy of them."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from accuracy_rule import assert_accurate, assert_all_within_rule, both_passes, widened
from op_target import BF16, Target, both_sizes

from mfuse import ops

EXPERTS, TOP_K, TOKENS, WIDTH, HIDDEN = 6, 2, 40, 32, 24


def gated(module, routed, gate_up_proj, down_proj):
    return ops.experts(*routed, gate_up_proj, down_proj, "silu", packing="halves", limit=getattr(module, "limit", None))


def gpt_oss(module, routed, gate_up_proj, gate_up_proj_bias, down_proj, down_proj_bias):
    options = {"packing": "interleaved", "limit": module.limit, "alpha": module.alpha, "up_offset": 1}
    biases = {"bias": gate_up_proj_bias, "down_bias": down_proj_bias}
    return ops.experts(*routed, gate_up_proj.mT, down_proj.mT, "silu", **biases, **options)


def ungated(_module, routed, up_proj, down_proj):
    return ops.experts(*routed, up_proj, down_proj, "relu_squared")


FAMILIES = {
    "qwen3_moe": ("Qwen3MoeExperts", gated),
    "mixtral": ("MixtralExperts", gated),
    "deepseek_v3": ("DeepseekV3Experts", gated),
    "deepseek_v4": ("DeepseekV4Experts", gated),
    "gpt_oss": ("GptOssExperts", gpt_oss),
    "nemotron_h": ("NemotronHExperts", ungated),
}


def build(family):
    config = transformers.AutoConfig.for_model(family)
    sizes = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)
    sizes |= {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "moe_intermediate_size": HIDDEN}
    config.update({name: size for name, size in sizes.items() if hasattr(config, name)})
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(modeling, FAMILIES[family][0])(config)


@both_sizes
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers(device, family, implementation, dtype):
    on, module = Target(device, runs_kernels=False), build(family)
    # Large enough for the clamps to bite.
    inputs = {name: on.leaf(each.shape, dtype, std=1.0) for name, each in module.named_parameters()}
    scores, ids = on.normal((TOKENS, EXPERTS - 1), dtype).softmax(-1).topk(TOP_K)
    inputs |= {"x": on.leaf((TOKENS, WIDTH), dtype), "scores": scores.requires_grad_()}
    out_grad = on.normal((TOKENS, WIDTH), dtype)

    def theirs(implementation, x, scores, **parameters):
        module.config._experts_implementation = implementation
        return torch.func.functional_call(module, parameters, (x, ids, scores))

    def ours(x, scores, **parameters):
        return FAMILIES[family][1](module, (x, ids, scores), **parameters)

    wide = {name: widened(each) for name, each in inputs.items()}
    exact = both_passes(partial(theirs, "eager"), wide, lambda _: [out_grad.double()])
    results = [both_passes(each, inputs, lambda _: [out_grad]) for each in (ours, partial(theirs, implementation))]
    assert_all_within_rule(*results, exact)


def test_torchtitan(device):
    """It has three separate weights, and hands its grouped GEMMs sorted rows with the number of each expert's."""
    on, counts = Target(device, runs_kernels=device == "cuda"), torch.tensor([8, 0, 19, 1, 12, 0], device=device)
    shapes = {"w1": (HIDDEN, WIDTH), "w2": (WIDTH, HIDDEN), "w3": (HIDDEN, WIDTH)}
    inputs = {name: on.leaf((EXPERTS, *shape), BF16, std=0.2) for name, shape in shapes.items()}

    def project(rows, weight):
        if rows.dtype == BF16:
            return F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
        return torch.einsum("ri,roi->ro", rows, weight.repeat_interleave(counts, 0))

    assert_accurate(
        on,
        (),
        lambda x, w1, w2, w3: ops.sorted_experts(x, counts, w1, w2, "silu", up_weight=w3),
        lambda x, w1, w2, w3: project(F.silu(project(x, w1)) * project(x, w3), w2),
        inputs | {"x": on.leaf((TOKENS, WIDTH), BF16)},
    )
