"""Under checkpointing, the recomputation and the backward pass skip padded rows, and no gradient changes."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from autograd_models import assert_near, learned
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from training_runs import MODES, adapt

import mfuse
from families import watch_families
from mfuse.fusion.padding import live_rows
from mfuse.fusion.replay.padding_skipper import PaddingSkipper
from zoo import SPECIMENS

pytestmark = [pytest.mark.usefixtures("nothing_held_back"), pytest.mark.filterwarnings("error:mfuse")]
WIDTH, LAYERS = 16, 3


@pytest.fixture
def packed_rows(monkeypatch):
    """How many rows each packed backward pass took."""
    counts, find = [], PaddingSkipper._packed_program

    def spied(skipper, shapes, inputs, packing):
        program = find(skipper, shapes, inputs, packing)
        counts.extend([packing.places.shape[1]] * (program is not None))
        return program

    monkeypatch.setattr(PaddingSkipper, "_packed_program", spied)
    monkeypatch.setattr(live_rows, "ROW_MULTIPLE", 2)
    return counts


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.second = middle, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.middle(self.second(x)))))


class Model(nn.Module):
    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.blocks = nn.ModuleList(Block(middle) for _ in range(LAYERS))

    def forward(self, x, masks, between=lambda x: x, run=checkpoint):
        for index, block in enumerate(self.blocks):
            x = between(run(block, x, masks[index % len(masks)], use_reentrant=False))
        return x


def twins(device, *arguments):
    torch.manual_seed(0)
    eager = Model(*arguments).to(device)
    return mfuse.fuse(copy.deepcopy(eager)), eager


def real_rows(device, lengths=(8, 2, 3), left=False):
    is_real = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
    return is_real.flip(1) if left else is_real


def mask_of(is_real):
    length = is_real.shape[1]
    return is_real[:, None, None, :].expand(-1, 1, length, length).clone()


def gradients(model, is_real, is_read=None, masks=None, order=1, **options):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(*is_real.shape, WIDTH, generator=generator).to(is_real.device).requires_grad_()
    inputs, is_read = [x, *learned(model)], is_real if is_read is None else is_read
    value = model(x, masks or [mask_of(is_real)], **options)[is_read].sin().sum()
    if order == 2:
        value = sum(grad.square().sum() for grad in torch.autograd.grad(value, inputs, create_graph=True))
    return torch.autograd.grad(value, inputs, materialize_grads=True)


def test_whatever_is_padded_and_whatever_is_read(kernel_device, packed_rows):
    fused, eager = twins(kernel_device)
    right, left = real_rows(kernel_device), real_rows(kernel_device, left=True)
    on_padding = right.clone()
    on_padding[1, 5:] = True

    def rows_in(is_real, is_read=None, **options):
        packed_rows.clear()
        with sdpa_kernel(SDPBackend.MATH):  # which has a second derivative
            expected = gradients(eager, is_real, is_read, **options)
        assert_near(gradients(fused, is_real, is_read, **options), expected)
        return packed_rows.copy()

    assert rows_in(right) == rows_in(left) == [14] * (LAYERS - 1)
    assert rows_in(right, right & left) == [14, 14]  # the keys of rows that nothing reads still get gradients
    assert rows_in(right, on_padding) == [18, 18]
    assert rows_in(right, masks=[mask_of(right), mask_of(on_padding)]) == [18]
    assert rows_in(right, between=lambda x: x + x.roll(1, 1)) == []
    assert rows_in(right, order=2) == []
    assert not any(grad.any() for grad in gradients(fused, right, right & ~right))

    def with_a_loss_of_its_own(x):
        x.register_hook(lambda grad: grad.add_(0.5))
        return x

    assert rows_in(right, between=with_a_loss_of_its_own) == []
    assert rows_in(right, torch.ones_like(right)) == []
    assert [rows_in(right), rows_in(right)] == [[], [14, 14]]  # it has paused for a pass


def test_a_batched_gradient_and_a_second_pass(kernel_device, packed_rows):
    is_real = real_rows(kernel_device)
    x = torch.randn(*is_real.shape, WIDTH, device=kernel_device, requires_grad=True)
    grads = torch.randn(2, *x.shape, device=kernel_device) * is_real[..., None]

    def results(model):
        out = model(x, [mask_of(is_real)])
        one_by_one = [torch.autograd.grad(out, x, grad, retain_graph=True)[0] for grad in grads]
        return *one_by_one, *torch.autograd.grad(out, x, grads, is_grads_batched=True)

    assert_near(*map(results, twins(kernel_device)))
    assert len(packed_rows) == 2 * (LAYERS - 1)


@pytest.mark.parametrize(
    "middle",
    [lambda x: x.roll(1, 1), lambda x: x.reshape(8, 3, WIDTH).transpose(0, 1), lambda x: x - x.mean(1, keepdim=True)],
    ids=["a shift", "a reshape", "a mean"],
)
def test_a_block_that_mixes_rows_skips_none(middle, kernel_device, packed_rows):
    assert_near(*(gradients(model, real_rows(kernel_device)) for model in twins(kernel_device, middle)))
    assert not packed_rows


def test_dropout_keeps_its_masks(kernel_device, packed_rows):
    fused, _ = twins(kernel_device, lambda x: F.dropout(x, 0.3))

    def seeded(**options):
        torch.manual_seed(0)
        return gradients(fused, real_rows(kernel_device), **options)

    assert_near(seeded(), seeded(run=lambda block, x, mask, **_: block(x, mask)))


def test_a_checkpoint_that_goes_on_after_the_block(kernel_device, packed_rows):
    fused, eager = twins(kernel_device)

    def with_more(block, x, mask, **options):
        return checkpoint(lambda x: block(x * 2, mask).sin(), x, **options)

    def to_its_end(*given, **options):
        with set_checkpoint_early_stop(False):
            return checkpoint(*given, **options)

    for run in (with_more, with_more, to_its_end):
        assert_near(*(gradients(model, real_rows(kernel_device), run=run) for model in (fused, eager)))


def test_inputs_that_come_back_from_offloading_in_another_layout(kernel_device, packed_rows):
    is_real = real_rows(kernel_device)
    masks = [is_real[:, None, None, :].expand(-1, 1, 8, 8)]

    def offloaded(*given, **options):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
            return checkpoint(*given, **options)

    assert_near(*(gradients(model, is_real, masks=masks, run=offloaded) for model in twins(kernel_device)))


def test_a_linear_layer_with_a_bias_for_each_position_keeps_its_rows_in_place(kernel_device, packed_rows):
    weight, bias = (torch.randn(rows, WIDTH, device=kernel_device) / 4 for rows in (WIDTH, 8))
    models = twins(kernel_device, lambda x: F.linear(x, weight, bias))

    assert_near(*(gradients(model, real_rows(kernel_device)) for model in models))
    assert packed_rows


def test_a_marked_gradient_can_be_saved(kernel_device):
    grad, file = torch.ones(2, 3, WIDTH, device=kernel_device), io.BytesIO()
    live_rows.LiveRows.found(grad, mask_of(real_rows(kernel_device, (3, 1)))).mark(grad)

    torch.save(grad, file)
    file.seek(0)

    for again in torch.load(file, weights_only=True), copy.deepcopy(grad):
        assert torch.equal(again, grad) and live_rows.LiveRows.of(again) is None


def test_lora_on_transformers_with_a_new_length_in_each_step(kernel_device, packed_rows, monkeypatch):
    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = SPECIMENS["qwen3-sdpa"].build(kernel_device, head_dim=16, **sizes).bfloat16()
        model.gradient_checkpointing_enable(MODES["non-reentrant"])
        return adapt(model)

    def step(model, lengths, in_bf16=True):
        is_real = real_rows(kernel_device, lengths)
        tokens = torch.arange(is_real.numel(), device=kernel_device).view_as(is_real)
        with torch.autocast(kernel_device, torch.bfloat16, enabled=in_bf16):
            loss = model(tokens, attention_mask=is_real.long(), labels=tokens.masked_fill(~is_real, -100)).loss
        return torch.autograd.grad(loss, learned(model))

    fused, served = mfuse.fuse(build()), watch_families(monkeypatch)
    for lengths in (5, 1, 2), (6, 1, 1), (7, 1, 2), (9, 1, 3), (8, 5, 2), (10, 1, 2), (11, 2, 2):
        step(fused, lengths)
    packed_rows.clear(), served.clear()

    assert_near(step(fused, (12, 3, 2)), step(build().float(), (12, 3, 2), in_bf16=False), 0.03)
    assert packed_rows == [18] and any(program.tape.inputs[-1].dtype == torch.int64 for program in served)
