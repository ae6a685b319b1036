"""Trains small byte-level models on real text, in eager PyTorch and with mfuse, from the same seed and batches.

The goal: the loss falls by a third or more, and the mean of the last 50 losses is within 1% of eager's, or within 2%
with dropout on.

With `--fp8` it trains a Llama of 140M parameters instead, fused: in bf16 from two seeds, and with every linear layer of
its blocks in FP8. The goal: FP8's mean is within 0.5% of that of bf16 from the same seed.
"""

import argparse
import math
import statistics
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import mfuse
from benchmarks.common import harness
from benchmarks.common.worker import Worker, WorkerError
from benchmarks.training import workloads
from mfuse.ops.linear import lm_head_epilogue

BYTES, LAYERS, WIDTH, HEADS, SEQ, BATCH = 256, 4, 256, 4, 256, 32
PEAK_LR, LAST_STEPS, LEAST_FALL = 6e-4, 50, 1 / 3
ALLOWED_GAP = {0.0: 0.01, 0.1: 0.02}  # by dropout probability
MODELS = {"gpt": (0.0, 0.1), "llama": (0.0, 0.1), "moe": (0.0,), "hybrid": (0.0,)}  # and their dropout probabilities
EXPERTS, TOP_K = 8, 2
STEPS, FP8_STEPS, ALLOWED_FP8_GAP = 300, 2000, 0.005
WIDE_LLAMA = {  # as narrow as FP8 takes
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
FP8_RUNS = {"bf16": (None, 0), "bf16, another seed": (None, 1), "fp8": ("fp8", 0)}


def _read_text(path: Path | None, is_long: bool) -> bytes:
    """For a long run, the standard library's packages too: a model would learn its modules by heart."""
    if path:
        return path.read_bytes()
    found = sorted(Path(sysconfig.get_path("stdlib")).glob("**/*.py" if is_long else "*.py"))
    return b"".join(file.read_bytes() for file in found if "site-packages" not in file.parts)


class _InBf16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def _build_moe(**sizes: Any) -> nn.Module:
    """Transformers' experts ignore autocast, so their fp32 weights are cast here, as FSDP's `param_dtype` would."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    experts = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": WIDTH}
    config = Qwen3MoeConfig(**sizes, **experts, norm_topk_prob=True, experts_implementation="grouped_mm")
    model = Qwen3MoeForCausalLM(config)
    for layer in model.model.layers:
        for name in ("gate_up_proj", "down_proj"):
            parametrize.register_parametrization(layer.mlp.experts, name, _InBf16(), unsafe=True)
    return model


def _build_hybrid(**sizes: Any) -> nn.Module:
    """Three Gated DeltaNet layers, and one of attention."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    heads: dict[str, Any] = {"head_dim": WIDTH // HEADS, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return Qwen3_5ForCausalLM(Qwen3_5TextConfig(**sizes, **heads))


def _build(name: str, dropout: float) -> nn.Module:
    if name == "gpt":
        return workloads.Gpt(LAYERS, WIDTH, HEADS, SEQ, vocab=BYTES, dropout=dropout)
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {
        "vocab_size": BYTES,
        "hidden_size": WIDTH,
        "intermediate_size": 3 * WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS // 2,
        "attention_dropout": dropout,
        "use_cache": False,
    }
    if name == "wide-llama":
        sizes |= WIDE_LLAMA
    if name == "hybrid":
        return _build_hybrid(**sizes)
    return _build_moe(**sizes) if name == "moe" else LlamaForCausalLM(LlamaConfig(**sizes))


def _batches(path: Path | None, steps: int) -> Tensor:
    """[steps, batch, seq + 1] bytes."""
    text = torch.frombuffer(bytearray(_read_text(path, steps >= FP8_STEPS)), dtype=torch.uint8)
    starts = torch.randint(len(text) - SEQ, (steps, BATCH, 1), generator=torch.Generator().manual_seed(0))
    return text[starts + torch.arange(SEQ + 1)].to(harness.DEVICE).long()


def _lr_factor(step: int, steps: int) -> float:
    """A linear warm-up over the first tenth, under a cosine that ends at a tenth."""
    return min(1, 10 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train(
    name: str, dropout: float, fused: bool, path: Path | None, steps: int, precision: str | None = None, seed: int = 0
) -> dict[str, Any]:
    """`seed` is that of the weights and of dropout. The batches are always the same."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = _build(name, dropout).to(harness.DEVICE).train()
    if fused:
        lm_head_epilogue.is_faster = lambda *_: True  # what a real vocabulary runs, though this one is too small
        model = mfuse.fuse(model, precision=precision)
        optimizer = mfuse.AdamW(model.parameters(), lr=PEAK_LR, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_LR, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _lr_factor(step, steps))
    losses = []
    for batch in _batches(path, steps):
        inputs = batch[:, :-1].contiguous()
        labels = batch[:, 1:].contiguous() if name == "gpt" else inputs  # Hugging Face models shift the labels
        with torch.autocast(harness.DEVICE, torch.bfloat16):
            loss = model(input_ids=inputs, labels=labels)["loss"]
        loss.backward()
        if not fused:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    fp8_layers = sum(record.kind == "fp8" for record in mfuse.explain(model).fused) if fused else 0
    return {"losses": torch.stack(losses).tolist(), "launches": mfuse.ops.launch_counts(), "fp8_layers": fp8_layers}


def _compare(name: str, dropout: float, eager: dict[str, Any], fused: dict[str, Any]) -> dict[str, Any]:
    eager_mean, fused_mean = (statistics.fmean(run["losses"][-LAST_STEPS:]) for run in (eager, fused))
    fall, gap = 1 - eager_mean / eager["losses"][0], fused_mean / eager_mean - 1
    # Were nothing fused, the losses would agree and show nothing.
    if harness.is_hopper():
        own = {"attention_backward", "head_loss", "experts_hidden_grad" if name == "moe" else "mlp_backward"}
    else:
        own = {"cross_entropy", "combine" if name == "moe" else "activation_backward"}
    if name == "hybrid":
        own |= {"causal_conv_backward", "decay_gates_backward", "gated_norm_backward"}
    kernels_ran = {"norm_backward", "adamw", *own} <= fused["launches"].keys()
    return {
        "model": name,
        "dropout": dropout,
        "fall": fall,
        "gap": gap,
        "kernels_ran": kernels_ran,
        "met": kernels_ran and fall >= LEAST_FALL and abs(gap) <= ALLOWED_GAP[dropout],
        "eager": {"last_mean": eager_mean, **eager},
        "mfuse": {"last_mean": fused_mean, **fused},
    }


def _row(record: dict[str, Any]) -> list[object]:
    return [
        record["model"],
        record["dropout"],
        f"{record['eager']['losses'][0]:.3f}",
        f"{record['fall']:.0%}",
        *(f"{record[way]['last_mean']:.4f}" for way in ("eager", "mfuse")),
        f"{record['gap']:+.2%}",
        f"{ALLOWED_GAP[record['dropout']]:.0%}",
        harness.verdict(record["met"]) + ("" if record["kernels_ran"] else ": some kernels never ran"),
    ]


def _compare_fp8(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        workers = {name: Worker() for name in FP8_RUNS}
        for name, worker in workers.items():
            stack.callback(worker.close)
            worker.submit(train, "wide-llama", 0.0, True, arguments.text, arguments.steps, *FP8_RUNS[name])
        runs = {name: worker.result() for name, worker in workers.items()}
    means = {name: statistics.fmean(run["losses"][-LAST_STEPS:]) for name, run in runs.items()}
    gaps = {name: mean / means["bf16"] - 1 for name, mean in means.items()}
    is_all_fp8 = runs["fp8"]["fp8_layers"] == 7 * WIDE_LLAMA["num_hidden_layers"]
    has_learnt = means["bf16"] <= (1 - LEAST_FALL) * runs["bf16"]["losses"][0]
    met = is_all_fp8 and has_learnt and abs(gaps["fp8"]) <= ALLOWED_FP8_GAP

    print(f"{torch.cuda.get_device_name()}: {arguments.steps} steps, means of the last {LAST_STEPS} losses")
    rows: list[list[object]] = [
        [name, run["fp8_layers"], f"{means[name]:.4f}", f"{gaps[name]:+.2%}"] for name, run in runs.items()
    ]
    harness.print_table(["run", "FP8 layers", "loss", "gap"], rows)
    print(f"FP8 within {ALLOWED_FP8_GAP:.1%}: {harness.verdict(met)}")
    harness.write_report(arguments.json, steps=arguments.steps, gaps=gaps, met=met, runs=runs)
    return 0


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the sources of Python's standard library")
    parser.add_argument("--steps", type=int, help=f"default: {STEPS}, or {FP8_STEPS} with --fp8")
    parser.add_argument("--fp8", action="store_true", help="compare FP8 with bf16, in place of --models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = harness.parse(parser)
    harness.prefer_our_attention()
    if arguments.text and not (arguments.text.is_file() and arguments.text.stat().st_size > SEQ):
        parser.error(f"--text must be a file of more than {SEQ} bytes")
    arguments.steps = arguments.steps or (FP8_STEPS if arguments.fp8 else STEPS)
    if arguments.fp8:
        return _compare_fp8(arguments)

    records = []
    with ExitStack() as stack:
        # Nothing is timed, and models this small leave the GPU idle, so all the runs share it.
        pairs = {(name, dropout): (Worker(), Worker()) for name in arguments.models for dropout in MODELS[name]}
        for setting, workers in pairs.items():
            for worker, fused in zip(workers, (False, True), strict=True):
                stack.callback(worker.close)
                worker.submit(train, *setting, fused, arguments.text, arguments.steps)
        for setting, (eager, fused) in pairs.items():
            try:
                records.append(_compare(*setting, eager.result(), fused.result()))
            except WorkerError as error:
                print(f"{setting} failed: {error}", file=sys.stderr)

    print(f"{torch.cuda.get_device_name()}: {arguments.steps} steps, means of the last {LAST_STEPS} losses")
    header = ["model", "dropout", "first loss", "fall", "eager", "mfuse", "gap", "allowed", "goal"]
    harness.print_table(header, [_row(record) for record in records])
    harness.write_report(arguments.json, steps=arguments.steps, runs=records)
    return int(len(records) < len(pairs))


if __name__ == "__main__":
    sys.exit(main())
