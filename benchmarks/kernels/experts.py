"""One layer of SwiGLU experts in bf16, forward and backward, against Transformers' layer under torch.compile.

The two take turns, each long enough for the clock to settle at the power limit. "Kept" is what the backward pass
holds, the input included. Under the skewed routing, an expert's popularity falls with its rank, as by Zipf's law.

--pytorch-gemms times what other GPUs than Hopper get: our routing and combine around PyTorch's grouped GEMM.
--lora freezes the weights and adapts them. Its baseline is mfuse's own layer on W + BA, formed as PEFT does.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.common import harness
from mfuse import ops
from mfuse._runtime import backend
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.patterns.experts.call import Call
from mfuse.ops.experts.activation import Activation
from mfuse.ops.experts.lora import Adapter


class Shape(NamedTuple):
    width: int
    hidden: int
    experts: int
    top_k: int


class Goal(NamedTuple):
    speedup: float
    kept_gib: float


GOALS = {Shape(2048, 768, 128, 8): Goal(1.4, 0.45), Shape(2048, 1024, 64, 8): Goal(1.27, 0.57)}
LOADS = [(16384, "even"), (2048, "even"), (16384, "skewed")]  # the goals are for the first


def layer_of(shape: Shape) -> torch.nn.Module:
    config = Qwen3MoeConfig(hidden_size=shape.width, moe_intermediate_size=shape.hidden, num_experts=shape.experts)
    config._experts_implementation = "grouped_mm"
    with torch.device(harness.DEVICE):
        layer = Qwen3MoeExperts(config).bfloat16()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    return layer


def inputs_of(shape: Shape, tokens: int, routing: str) -> tuple[Tensor, Tensor, Tensor]:
    with torch.device(harness.DEVICE):
        popularity = torch.ones(shape.experts) if routing == "even" else 1 / torch.arange(1, shape.experts + 1)
        ids = torch.multinomial(popularity[torch.randperm(shape.experts)].expand(tokens, -1), shape.top_k)
        x, weights = torch.randn(tokens, shape.width), torch.randn(ids.shape).softmax(1)
    return x.bfloat16().requires_grad_(), ids, weights.bfloat16().requires_grad_()


class Side:
    def __init__(self, function: Callable[..., Tensor], learned: Sequence[Tensor], inputs: tuple[Tensor, ...]) -> None:
        self._function, self._inputs = function, inputs
        self._learned = [inputs[0], inputs[2], *learned]
        self._out_grad = inputs[0].detach().roll(1, 0)
        self.results = self.both_passes()
        before = torch.cuda.memory_allocated()
        out = function(*inputs)
        self.kept_gib = (torch.cuda.memory_allocated() - before - out.nbytes + inputs[0].nbytes) / 2**30

    def both_passes(self) -> tuple[Tensor, ...]:
        out = self._function(*self._inputs)
        return out.detach(), *torch.autograd.grad(out, self._learned, self._out_grad)

    def time(self, calls: int) -> float:
        """Seconds per call, after half as many again to let the clock settle."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for call in range(-(calls // 2), calls):
            if call == 0:
                start.record()
            self.both_passes()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls


def _fused(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return ops.experts(x, ids, weights, gate_up, down, "silu", packing="halves")


def whole_sides(layer: torch.nn.Module, inputs: tuple[Tensor, ...], pytorch_gemms: bool) -> dict[str, Side]:
    def fused(*given: Tensor) -> Tensor:
        with mock.patch.object(backend, "has_hopper_kernels", lambda _: False) if pytorch_gemms else nullcontext():
            return _fused(*given, layer.gate_up_proj, layer.down_proj)

    functions = {"baseline": torch.compile(layer, dynamic=False), "mfuse": fused}
    return {name: Side(function, list(layer.parameters()), inputs) for name, function in functions.items()}


def lora_sides(layer: torch.nn.Module, inputs: tuple[Tensor, ...], rank: int) -> dict[str, Side]:
    stacks = {"weight": layer.gate_up_proj.detach(), "down_weight": layer.down_proj.detach()}
    adapters = {
        name: Adapter(*(part.clone().requires_grad_() for part in (each[:, :rank], each[:, :, :rank])))
        for name, each in stacks.items()
    }
    call = Call(Site("experts", "", ""), torch.bfloat16, Activation("silu", "halves", None, 1, 0), stacks, adapters)

    def formed(*given: Tensor) -> Tensor:
        return _fused(*given, *(stacks[name].baddbmm(b, a) for name, (a, b) in adapters.items()))

    factors = [factor for each in adapters.values() for factor in each]
    return {"baseline": Side(formed, factors, inputs), "mfuse": Side(call.routed, factors, inputs)}


def race(shape: Shape, tokens: int, routing: str, options: argparse.Namespace) -> dict[str, Any]:
    layer, inputs = layer_of(shape), inputs_of(shape, tokens, routing)
    sides = (
        lora_sides(layer, inputs, options.lora) if options.lora else whole_sides(layer, inputs, options.pytorch_gemms)
    )
    for ours, theirs in zip(sides["mfuse"].results, sides["baseline"].results, strict=True):
        if not (ours.float() - theirs.float()).norm() < 0.02 * theirs.float().norm():
            raise RuntimeError("the two layers compute different things")
    calls = max(2, round(options.seconds / sides["mfuse"].time(2)))
    turns = [{name: side.time(calls) for name, side in sides.items()} for _ in range(options.rounds)]
    flops = (12 if options.lora else 18) * tokens * shape.top_k * shape.width * shape.hidden
    times = {name: statistics.median(turn[name] for turn in turns) for name in sides}
    return {
        name: {"ms": 1e3 * times[name], "tflops": flops / times[name] / 1e12, "kept_gib": side.kept_gib}
        for name, side in sides.items()
    }


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.15, help="timed in each turn")
    parser.add_argument("--rounds", type=int, default=3)
    variants = parser.add_mutually_exclusive_group()
    variants.add_argument("--pytorch-gemms", action="store_true")
    variants.add_argument("--lora", type=int, metavar="RANK")
    arguments = harness.parse(parser)
    torch.manual_seed(0)
    results, rows = {}, []
    for shape, goal in GOALS.items():
        for tokens, routing in LOADS:
            name = f"{', '.join(map(str, shape))}; {tokens} tokens, {routing}"
            theirs, ours = results[name] = list(race(shape, tokens, routing, arguments).values())
            speedup = theirs["ms"] / ours["ms"]
            has_goal = (tokens, routing) == LOADS[0] and not (arguments.lora or arguments.pytorch_gemms)
            met = speedup >= goal.speedup and ours["kept_gib"] <= goal.kept_gib
            figures = [
                f"{theirs[key]:.{digits}f} / {ours[key]:.{digits}f}"
                for key, digits in (("ms", 2), ("tflops", 0), ("kept_gib", 3))
            ]
            rows.append([name, *figures, f"{speedup:.2f}", harness.verdict(met) if has_goal else ""])
    harness.print_table(["baseline / mfuse", "ms", "TFLOP/s", "kept GiB", "speed-up", ""], rows)
    harness.write_report(arguments.json, experts=results)


if __name__ == "__main__":
    main()
