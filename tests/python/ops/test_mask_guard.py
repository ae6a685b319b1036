"""The check of an attention mask, and the repair that follows where it fails."""

import ctypes
import math

import pytest
import torch

from mfuse.ops.attention import flash, mask_guard
from mfuse.ops.attention.dropout_mask import dropout_keeps
from mfuse.ops.attention.mask_guard import Assumption, Form, Masking
from mfuse.ops.attention.masks import KeyRanges
from mfuse.ops.attention.sm90 import Settings

LENGTH = 21
query_at, key_at = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL = key_at <= query_at
PACKED = torch.stack([CAUSAL & ((query_at >= border) == (key_at >= border)) for border in (5, 16)])[:, None]
VISIBLE = {
    "causal": CAUSAL,
    "one more key": CAUSAL | ((query_at == 19) & (key_at == 20)),
    "packed": PACKED,
    "a gap": CAUSAL & ((key_at != 9) | (query_at != 20)),
    "heads that differ": PACKED.transpose(0, 1),
    "an empty row": CAUSAL & (query_at != 7),
}


def operands(device, width=16, value_width=16, key_heads=2, dtype=torch.float32, length=LENGTH):
    torch.manual_seed(0)
    shapes = (2, width), (key_heads, width), (key_heads, value_width)
    return [torch.randn(2, heads, length, size).to(device, dtype).requires_grad_() for heads, size in shapes]


def written_out(q, k, v, hidden, bias, masking, how, keeps=None, sinks=None):
    q, k, v = (flash.repeat_heads(each.double(), 2) for each in (q, k, v))
    scores = q @ k.mT * how.scale
    scores = (scores / how.cap).tanh() * how.cap if how.cap else scores
    scores = scores if hidden is None else scores.masked_fill(hidden, masking.fill)
    scores = scores if bias is None else scores + bias
    weights = scores.softmax(-1) if sinks is None else torch.cat((scores, sinks), -1).softmax(-1)[..., :-1]
    weights = weights.masked_fill(hidden, 0) if masking.zeroes_hidden else weights
    return (weights if keeps is None else weights * keeps / (1 - how.dropout_p)) @ v


def run(inputs, hidden, bias, form, masking, how=None, bounds_scores=False, sinks=None):
    """The result, the spans that the attention was given, and whether the alarm was set."""
    how, alarm, given = how or Settings(0.0, True, 0, 0.25, 0.0, False), mask_guard.new_alarm(inputs[0].device), []

    def attend(q, k, v, sinks, spans, seed):
        given.append(spans)
        return flash.attend(
            q, k, v, KeyRanges(how.causal, how.window, spans), how.dropout_p, how.scale, how.cap, seed=seed, sinks=sinks
        )

    assumption = Assumption(form, bounds_scores, ctypes.addressof(alarm))
    out, _ = mask_guard.guarded(attend, (*inputs, sinks), hidden, bias, assumption, masking, how)
    out.sum().item()
    return out, given[0], bool(alarm.value)


def assert_same(out, expected, inputs, tolerance=2e-4):
    out_grad = torch.randn_like(out)
    found, wanted = ([each, *torch.autograd.grad(each, inputs, out_grad.to(each.dtype))] for each in (out, expected))
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.double() - theirs).norm() <= tolerance * theirs.double().norm()


@pytest.mark.parametrize("additive", [False, True], ids=["fill", "add"])
@pytest.mark.parametrize("name", VISIBLE)
@pytest.mark.parametrize(
    ("form", "holding"), [(Form.BAND, ["causal"]), (Form.SPANS, ["causal", "packed"])], ids=["band", "spans"]
)
def test_the_result_is_right_whether_the_form_holds_or_not(form, holding, name, additive, kernel_device):
    inputs, visible, masking = operands(kernel_device), VISIBLE[name].to(kernel_device), Masking(-2e30)
    hidden, bias = (None, torch.where(visible, 0, masking.fill)) if additive else (~visible, None)

    out, _, alarm = run(inputs, hidden, bias, form, masking)

    assert alarm == (name not in holding)
    assert_same(out, written_out(*inputs, hidden, bias, masking, Settings(0, True, 0, 0.25, 0, False)), inputs)


@pytest.mark.parametrize(
    ("name", "lowest", "holds"),
    [("packed", 0.0, True), ("a gap", 0.0, False), ("an empty row", 0.0, True), ("an empty row", -math.inf, False)],
)
def test_sinks(name, lowest, holds, kernel_device):
    inputs, hidden, masking = operands(kernel_device), ~VISIBLE[name].to(kernel_device), Masking(-2e30)
    sinks = torch.randn(2, 2, LENGTH, 1, device=kernel_device)
    sinks[1, 1, 7] = lowest

    out, _, alarm = run(inputs, hidden, None, Form.SPANS, masking, sinks=sinks.requires_grad_())

    assert alarm != holds
    how = Settings(0, True, 0, 0.25, 0, False)
    assert_same(out, written_out(*inputs, hidden, None, masking, how, sinks=sinks.double()), [*inputs, sinks])


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_spans_of_long_rows_that_start_anywhere(dtype, start, kernel_device):
    keys, how = 4600, Settings(0.0, False, 0, 0.25, 0.0, False)
    spans = torch.tensor([[0, keys], [1, 2], [7, 4097], [4095, 4600], [4599, 4600]], device=kernel_device)
    columns = torch.arange(-start, keys + 24 - start, device=kernel_device)
    visible = (columns >= spans[:, :1]) & (columns < spans[:, 1:])
    wide = visible if dtype == torch.bool else torch.where(visible, 0, -math.inf).to(dtype)
    parts = [wide[:, start : start + keys], None][:: 1 if dtype == torch.bool else -1]
    q, k, v = operands(kernel_device, length=keys)

    _, found, alarm = run([q[:, :, :5], k, v], *parts, Form.SPANS, Masking(-math.inf, mask_shows=True), how)

    assert found[0].tolist() == spans.tolist()
    assert not alarm


@pytest.mark.parametrize(("gain", "is_repaired"), [(1, False), (100, True)])
@pytest.mark.parametrize("additive", [False, True], ids=["fill", "add"])
def test_scores_that_outweigh_a_finite_mask(additive, gain, is_repaired, kernel_device):
    inputs, future, masking = operands(kernel_device), ~CAUSAL.to(kernel_device), Masking(-1e4)
    large = [inputs[0] * gain, inputs[1] * gain, inputs[2]]
    hidden, bias = (None, future * masking.fill) if additive else (future, None)

    out, _, alarm = run(large, hidden, bias, Form.BAND, masking, bounds_scores=True)

    assert alarm == is_repaired
    expected = written_out(*large, hidden, bias, masking, Settings(0, True, 0, 0.25, 0, False))
    assert_same(out, expected, inputs[2:], tolerance=1e-3)


@pytest.mark.parametrize(
    ("sizes", "cap", "zeroes_hidden"),
    [({"key_heads": 1}, 0, False), ({"width": 5, "value_width": 70}, 0, False), ({}, 2.0, False), ({}, 0, True)],
    ids=["grouped heads", "odd widths", "soft cap", "mask after the softmax"],
)
def test_the_repair_of_a_mask_with_a_bias(sizes, cap, zeroes_hidden, kernel_device):
    inputs, hidden = operands(kernel_device, **sizes), ~VISIBLE["an empty row"].to(kernel_device)
    bias, masking = torch.randn(2, 1, LENGTH, device=kernel_device), Masking(-20.0, zeroes_hidden=zeroes_hidden)
    how = Settings(0.0, True, 0, 0.25, cap, False)

    out, _, alarm = run(inputs, hidden, bias, Form.BAND, masking, how)

    assert alarm
    assert_same(out, written_out(*inputs, hidden, bias, masking, how), inputs)


def test_a_query_that_sees_nothing_gives_zeros_where_sdpa_would(kernel_device):
    inputs, visible = operands(kernel_device), (VISIBLE["an empty row"] & VISIBLE["a gap"]).to(kernel_device)

    out, _, alarm = run(inputs, visible, None, Form.SPANS, Masking(-math.inf, mask_shows=True, blind_is_zero=True))

    assert alarm
    assert_same(out, torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=0.25), inputs)


def test_the_repair_draws_our_kernels_dropout_mask(kernel_device, our_attention):
    inputs, hidden = operands(kernel_device, 64, 64, 1, torch.bfloat16), ~PACKED.to(kernel_device)
    how, masking = Settings(0.5, True, 0, 0.125, 0.0, False), Masking(-math.inf)
    torch.manual_seed(1)
    keeps = dropout_keeps(lambda *each: flash.attend(*each, KeyRanges(True), 0.5, 0.125)[0], *inputs)

    torch.manual_seed(1)
    out, _, alarm = run(inputs, hidden, None, Form.BAND, masking, how)

    assert alarm
    assert_same(out, written_out(*inputs, hidden, None, masking, how, keeps), inputs, tolerance=0.005)


@pytest.mark.parametrize("name", ["causal", "packed"])
def test_a_second_derivative_follows_the_repair(name, kernel_device, our_attention):
    inputs, hidden = operands(kernel_device, 64, 64, 1, torch.float16), ~VISIBLE[name].to(kernel_device)
    how, masking = Settings(0.5, True, 0, 0.125, 0.0, False), Masking(-math.inf)
    keeps = dropout_keeps(lambda *each: flash.attend(*each, KeyRanges(True), 0.5, 0.125)[0], *inputs)

    def first_derivative(out):
        return torch.autograd.grad(out.float().square().sum(), inputs[0], create_graph=True)[0]

    out, _, alarm = run(inputs, hidden, None, Form.BAND, masking, how)

    assert alarm == (name == "packed")
    expected = written_out(*inputs, hidden, None, masking, how, keeps)
    assert_same(first_derivative(out), first_derivative(expected).double(), inputs, tolerance=0.005)
