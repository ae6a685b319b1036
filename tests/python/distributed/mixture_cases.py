"""Fused experts under DDP and FSDP2, and with the experts sharded over the ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from zoo.agreement import StepResult
from zoo.expert_loops import Looped, one_hot_for_every_expert, where_and_continue
from zoo.mixtures import (
    EXPERTS,
    LAYERS,
    Experts,
    SortedExperts,
    assert_agree_in_bf16,
    assert_wholly_fused,
    pair,
    records,
    step,
)


def _compare(rank, models, length=12):
    def local_step(model, seed):
        result = step(model, length, seed=10 * seed + rank.index)
        gradients = {
            name: each.to_local() if isinstance(each, DTensor) else each for name, each in result.gradients.items()
        }
        return StepResult(result.outputs, gradients)

    for seed in range(2):
        expected, actual = (local_step(model, seed) for model in models)
        assert_agree_in_bf16(actual, expected)


def experts_under_ddp(rank):
    models = pair(Experts, rank.device)
    _compare(rank, [DistributedDataParallel(each, find_unused_parameters=True) for each in models])
    assert_wholly_fused(models[1])


def experts_under_fsdp2(rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for has_own_unit in (False, True):  # whose hooks put the router and the experts into different graphs
        models = pair(Experts, rank.device)
        for model in models:
            for unit in (*(block.experts for block in model.blocks if has_own_unit), *model.blocks, model):
                fully_shard(unit, mesh=rank.mesh(), mp_policy=policy)
        _compare(rank, models)
        assert_wholly_fused(models[1])


def a_loop_with_idle_experts_under_ddp_and_fsdp2(rank):
    """With two tokens, each rank leaves other experts without a gradient."""

    def under_fsdp2(model):
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=rank.mesh())
        return model

    # FSDP2 needs the same gradients on all ranks, which a loop gives only if it runs every expert.
    wrappings = {
        where_and_continue: functools.partial(DistributedDataParallel, find_unused_parameters=True),
        one_hot_for_every_expert: under_fsdp2,
    }
    for loop, wrap in wrappings.items():
        models = pair(functools.partial(Looped, loop), rank.device)
        _compare(rank, list(map(wrap, models)), length=1)
        assert_wholly_fused(models[1])


class _AllToAll(nn.Module):
    """Each rank has `EXPERTS` of the experts."""

    def __init__(self):
        super().__init__()
        self.inner = SortedExperts()

    @torch.compiler.disable
    def _dispatch(self, rows, ids):
        """This rank's rows sorted by expert, their counts, and a function that sends the results back."""
        order, sent = ids.argsort(), ids.bincount(minlength=EXPERTS * dist.get_world_size())
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sizes = [each.view(-1, EXPERTS).sum(1).tolist() for each in (received, sent)]
        own_order = (torch.arange(len(received)) % EXPERTS).repeat_interleave(received).argsort()

        def exchange(rows, sizes):
            return collectives.all_to_all_single(rows.new_empty(sum(sizes[0]), rows.shape[1]), rows, *sizes)

        @torch.compiler.disable
        def send_back(outs):
            return exchange(outs[own_order.argsort()], sizes[::-1])[order.argsort()]

        return exchange(rows[order], sizes)[own_order], received.view(-1, EXPERTS).sum(0), send_back

    def forward(self, x, ids, weights):
        rows, counts, send_back = self._dispatch(x.repeat_interleave(ids.shape[1], 0), ids.flatten())
        return (send_back(self.inner(rows, counts)).unflatten(0, ids.shape) * weights[..., None]).sum(1)


def experts_behind_an_all_to_all(rank):
    models = pair(_AllToAll, choices=EXPERTS * rank.count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MFUSE_COMPILE", "0")  # the weighted sum would take seconds to compile
        _compare(rank, models)
    assert records(models[1]) == (["gated silu"] * LAYERS, [])


CASES = [
    experts_under_ddp,
    experts_under_fsdp2,
    a_loop_with_idle_experts_under_ddp_and_fsdp2,
    experts_behind_an_all_to_all,
]
