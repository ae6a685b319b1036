"""The examples of docs/distributed.md, as they stand there."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_models import VOCAB, decoder, token_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import mfuse
from command import REPOSITORY
from pages import blocks
from zoo.in_house.plain_gpt import PlainGpt

FSDP2, SHARDED_LOGITS, PIPELINE = blocks(REPOSITORY / "docs/distributed.md", "python")
TOKENS, LABELS = torch.randint(VOCAB - 10, (2, 4, 8), generator=torch.Generator().manual_seed(0))


def _run(example, **names):
    names |= {"mfuse": mfuse, "F": F, "tokens": TOKENS, "labels": LABELS}
    exec(example, names)
    return names


def _fused_kinds(model):
    return {record["kind"] for record in mfuse.explain(model).to_dict()["fused"]}


def fsdp2(rank):
    model, mesh = PlainGpt(), init_device_mesh("cpu", (rank.count,))
    optimizer = _run(FSDP2, model=model, fully_shard=lambda module: fully_shard(module, mesh=mesh))["optimizer"]
    model(TOKENS % 8, LABELS % 8)["loss"].backward()
    optimizer.step()
    assert optimizer.grad_norm > 0 and _fused_kinds(model) >= {"attention", "loss"}


def sharded_logits(rank):
    model, mesh = mfuse.fuse(decoder("cpu")), init_device_mesh("cpu", (rank.count,))
    styles = {"ColwiseParallel": ColwiseParallel, "Shard": Shard, "loss_parallel": loss_parallel}
    loss = _run(SHARDED_LOGITS, model=model, mesh=mesh, parallelize_module=parallelize_module, **styles)["loss"]
    torch.testing.assert_close(loss.full_tensor(), token_loss(decoder("cpu")(TOKENS), LABELS))
    assert "loss" in _fused_kinds(model)


def pipeline(rank):
    part = decoder("cpu")
    del part.blocks[str(1 - rank.index)]
    if rank.index == 0:
        part.norm = part.head = None
    else:
        part.tokens = None
    place = {"index": rank.index, "stages": rank.count, "device": rank.device, "group": dist.group.WORLD}
    classes = {"PipelineStage": PipelineStage, "ScheduleGPipe": ScheduleGPipe}
    optimizer = _run(PIPELINE, part=part, loss_function=token_loss, **place, **classes)["optimizer"]
    optimizer.step()
    whole = decoder("cpu")
    token_loss(whole(TOKENS), LABELS).backward()
    torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0))
