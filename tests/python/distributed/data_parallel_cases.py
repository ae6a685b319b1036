"""DDP, FSDP1 and FSDP2, and their checkpoints."""

import functools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_models import Attention, Block, Mlp, decoder, token_loss
from rank_training import (
    BF16,
    BLOCK_KINDS,
    FP32,
    KERNELS,
    assert_histories_agree,
    backward_in_loop,
    backward_in_model,
    compare,
    kernels_run,
    local,
    optimizer_for,
    train,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import delta_models
import mfuse
from mfuse.fusion.patterns import fp8
from zoo.records import kinds_within


def fsdp1(rank, model, units=(Block,), **options):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy(units), device_id=rank.device, **options)


def fsdp2(mesh, model, head_apart=True, **options):
    for unit in (*model.blocks.values(), *([model.head] if head_apart else []), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def checkpointed(model):
    for name, block in model.blocks.items():
        model.blocks[name] = checkpoint_wrapper(block)
    return model


def ddp_with_accumulation_and_masks_that_differ_by_rank(rank):
    def backward(model, step):
        tokens, labels = rank.batch(step)
        is_padding = torch.zeros_like(tokens, dtype=torch.bool)
        is_padding[0, -4:] = step == rank.index  # so the ranks' attention and tapes differ from step to step
        with model.no_sync():
            model(tokens, labels, is_padding)["loss"].backward()
        return backward_in_model(rank)(model, step + 7)

    wrap = functools.partial(DistributedDataParallel, bucket_cap_mb=0.001, gradient_as_bucket_view=True)
    compare(rank, lambda: decoder(rank.device, tied=True), wrap, backward, fuse_first=False)


def ddp_that_looks_at_the_outputs(rank):
    def make():
        model = decoder(rank.device)
        model.unused = nn.Parameter(torch.ones(3, device=rank.device))
        return model

    wrap = functools.partial(DistributedDataParallel, find_unused_parameters=True)
    model = compare(rank, make, wrap, backward_in_loop(rank), fuse_first=True).module

    # A static graph's first all-reduce is started by a node on the outputs. The model's captures are reused.
    plain = make()
    plain.load_state_dict(model.state_dict())
    wrapped = [DistributedDataParallel(each, static_graph=True) for each in (_fresh_parameters(model), plain)]
    actual, expected = (train(each, optimizer_for(each, False), backward_in_loop(rank)) for each in wrapped)
    assert_histories_agree(actual, expected)
    assert not mfuse.explain(model).to_dict()["skipped"]


def zero_redundancy_clips_by_the_whole_norm(rank):
    for count in (1, 3):  # one parameter leaves the other ranks with none
        ours, theirs = ([nn.Parameter(torch.ones(4, device=rank.device)) for _ in range(count)] for _ in range(2))
        # With a large eps, the update is in proportion to the clipped gradient.
        zero = ZeroRedundancyOptimizer(ours, mfuse.AdamW, lr=1.0, eps=1.0, max_grad_norm=0.5)
        for weights in (ours, theirs):
            for index, weight in enumerate(weights):
                weight.grad = torch.full_like(weight, index + 1)

        zero.step()

        torch.testing.assert_close(zero.optim.grad_norm, nn.utils.clip_grad_norm_(theirs, 0.5))
        torch.optim.AdamW(theirs, lr=1.0, eps=1.0).step()
        torch.testing.assert_close(ours, theirs)


def deepspeed_must_do_its_own_clipping(rank):
    step_from_deepspeed = types.FunctionType(
        (lambda each: each.step()).__code__, {"__name__": "deepspeed.runtime.zero"}
    )
    weight = nn.Parameter(torch.ones(4, device=rank.device))
    weight.grad = torch.ones_like(weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
        with pytest.raises(RuntimeError, match="set gradient_clipping in DeepSpeed's config"):
            step_from_deepspeed(mfuse.AdamW([weight], max_grad_norm=1.0))
        assert (weight == 1).all()
        step_from_deepspeed(mfuse.AdamW([weight]))
        assert (weight < 1).all()


def _fresh_parameters(model):
    """Free of the hooks of the last DDP."""
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    return model


def fsdp1_flat_parameters(rank):
    make = functools.partial(decoder, rank.device, tied=True)
    compare(rank, make, functools.partial(fsdp1, rank), backward_in_loop(rank), fuse_first=False)


def fsdp1_accumulates_over_two_lengths(rank):
    def backward(model, step):
        for seq in (8, 6):  # the second is captured while the flat parameters hold their shards' gradients
            loss = model(*rank.batch(step, seq=seq))["loss"]
            loss.backward()
        return loss

    compare(rank, lambda: decoder(rank.device), functools.partial(fsdp1, rank), backward, fuse_first=False)


def fsdp1_original_parameters_in_bf16_with_the_head_apart(rank):
    def wrap(model):
        options = {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}
        model.head = FullyShardedDataParallel(model.head, device_id=rank.device, **options)
        for name, block in model.blocks.items():
            model.blocks[name] = FullyShardedDataParallel(block, device_id=rank.device, **options)
        return FullyShardedDataParallel(model, device_id=rank.device, **options)

    compare(rank, lambda: decoder(rank.device), wrap, backward_in_model(rank), fuse_first=True, tolerance=BF16)


def fsdp1_overflow_on_one_rank_skips_the_step_on_all(rank):
    model = fsdp1(rank, decoder(rank.device), use_orig_params=True)
    optimizer, scaler = optimizer_for(model, True), ShardedGradScaler(rank.device.type, init_scale=4.0)
    before = [local(weight) for weight in model.parameters()]
    scaler.scale(model(*rank.batch(0))["loss"]).backward()
    if rank.index == 0:
        next(weight for weight in model.parameters() if weight.numel()).grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert all(map(torch.equal, before, map(local, model.parameters())))


def fsdp2_with_the_head_apart(rank):
    wrap = functools.partial(fsdp2, rank.mesh(), reshard_after_forward=True)
    model = compare(rank, lambda: decoder(rank.device), wrap, backward_in_loop(rank), fuse_first=False)

    # By now the head's weight is a shard again. One rank alone may still read the logits.
    tokens, labels = rank.batch(0)
    outputs = model(tokens, labels)
    if rank.index == 0:
        torch.testing.assert_close(token_loss(outputs["logits"].detach() + 0, labels), outputs["loss"])
    outputs["loss"].backward()


def fsdp2_from_the_meta_device_in_bf16_with_checkpointing(rank):
    def wrap(model):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fsdp2(rank.mesh(), checkpointed(model), head_apart=False, mp_policy=policy).to_empty(device=rank.device)
        torch.manual_seed(rank.index)
        for weight in model.parameters():
            nn.init.normal_(weight.to_local().detach(), mean=float(weight.dim() == 1) / 2, std=0.15)
        return model

    compare(rank, lambda: decoder("meta", tied=True), wrap, backward_in_model(rank), fuse_first=True, tolerance=BF16)


def fsdp2_in_fp8_gives_the_gradients_of_whole_weights(rank):
    whole, mesh = mfuse.fuse(decoder(rank.device), precision="fp8"), rank.mesh()
    model = fsdp2(mesh, checkpointed(mfuse.fuse(decoder(rank.device), precision="fp8")))
    with mock.patch.object(fp8, "MIN_SIDE", 16), kernels_run(rank, {"fp8_cast"}):
        for each in (whole, model):
            each(*rank.batch(0, replica=0))["loss"].backward()

    assert [each.kind for each in mfuse.explain(model).fused].count("fp8") == 7 * len(model.blocks)
    shards = {index: local(weight.grad) for index, weight in enumerate(model.parameters())}
    parts = {index: weight.grad.chunk(rank.count)[rank.index] for index, weight in enumerate(whole.parameters())}
    tolerance = 0.25 if rank.device.type == "cuda" else FP32  # there, another order of sums changes FP8's roundings
    assert_histories_agree(shards, parts, tolerance)


def fsdp2_with_a_delta_rule_and_checkpointing(rank):
    def sharded(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = fully_shard(checkpoint_wrapper(block), mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def backward(model, step):
        x = torch.randn(2, 20 + step, delta_models.WIDTH, generator=torch.Generator().manual_seed(step + rank.index))
        loss = model(x.to(rank.device)).square().mean()
        loss.backward()
        return loss

    mesh = rank.mesh()
    plain, model = (sharded(prepare(delta_models.Model().to(rank.device))) for prepare in (lambda x: x, mfuse.fuse))
    assert_histories_agree(*(train(each, optimizer_for(each, False), backward) for each in (model, plain)))
    assert [each.kind for each in mfuse.explain(model).fused].count("linear-attention") == len(model.blocks)


def _units_inside_a_block(rank, wrap):
    """Their weights are shards until they are called, so the block must not be fused across them."""
    plain, model = wrap(decoder(rank.device)), wrap(mfuse.fuse(decoder(rank.device)))
    expected = train(plain, optimizer_for(plain, False), backward_in_loop(rank))
    with kernels_run(rank, KERNELS | {"cross_entropy"}):
        assert_histories_agree(train(model, optimizer_for(model, True), backward_in_loop(rank)), expected)
    explanation = mfuse.explain(model)
    for name in model.blocks:
        assert kinds_within(explanation.to_dict()["fused"], f"blocks.{name}") >= BLOCK_KINDS, str(explanation)


def fsdp1_units_inside_a_block(rank):
    _units_inside_a_block(rank, functools.partial(fsdp1, rank, units=(Attention, Mlp)))


def fsdp2_units_inside_a_block(rank):
    def wrap(model):
        parts = [part for block in model.blocks.values() for part in (block.attention, block.mlp, block.norm1)]
        for unit in (*parts, [model.norm, model.head], model):
            fully_shard(unit, mesh=rank.mesh())
        return model

    _units_inside_a_block(rank, wrap)


def fsdp2_hybrid_under_autocast(rank):
    def backward(model, step):
        with torch.autocast(rank.device.type, torch.bfloat16):
            loss = model(*rank.batch(step))["loss"]
        loss.backward()
        return loss

    wrap = functools.partial(fsdp2, rank.mesh(replicate=rank.count // 2 or 1, shard=min(2, rank.count)))
    compare(rank, lambda: decoder(rank.device), wrap, backward, fuse_first=True, tolerance=BF16)


def _state(model, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))


def _resume_each_from_the_other(rank, wrap, save, load):
    backward, runs = backward_in_model(rank), []
    for model in (wrap(decoder(rank.device)), mfuse.fuse(wrap(decoder(rank.device)))):
        runs.append((model, optimizer_for(model, is_fused=bool(runs))))
    for turn, (saver, loader) in enumerate((runs, runs[::-1])):
        path = rank.folder / f"{save.__name__}-{turn}"
        train(*saver, backward, steps=[10, 11])  # which leaves the two runs far apart
        save(*saver, path)
        dist.barrier()
        expected = train(*saver, backward, steps=[0])
        load(*loader, path)
        assert_histories_agree(train(*loader, backward, steps=[0]), expected)
    assert runs[1][1].param_groups[0]["max_grad_norm"] == runs[1][1].defaults["max_grad_norm"]


def _save_sharded(model, optimizer, path):
    dcp.save(_state(model, optimizer), checkpoint_id=path)


def _load_sharded(model, optimizer, path):
    dcp.load(state := _state(model, optimizer), checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def fsdp2_distributed_checkpoints(rank):
    _resume_each_from_the_other(rank, functools.partial(fsdp2, rank.mesh()), _save_sharded, _load_sharded)

    model = fsdp2(rank.mesh(), decoder(rank.device))
    optimizer, options = optimizer_for(model, True), StateDictOptions(flatten_optimizer_state_dict=True)
    weights, moments = _state(model, optimizer, options).values()
    optimizer.param_groups[0]["lr"] = 1.0
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
    assert optimizer.param_groups[0]["lr"] == optimizer.defaults["lr"]


def fsdp1_plain_checkpoints(rank):
    def save_whole(model, optimizer, path):
        state = model.state_dict(), FullyShardedDataParallel.optim_state_dict(model, optimizer)
        torch.save(state, f"{path}-{rank.index}")

    def load_whole(model, optimizer, path):
        weights, moments = torch.load(f"{path}-{rank.index}")
        model.load_state_dict(weights)
        optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, moments))

    _resume_each_from_the_other(rank, functools.partial(fsdp1, rank), save_whole, load_whole)
