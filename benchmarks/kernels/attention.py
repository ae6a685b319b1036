"""Causal attention in bf16 against its peers: 16384 tokens, GPU time alone.

Each case has a goal for forward + backward, as a multiple of the speed of its fastest peer: one of SDPA's kernels, or
with a window or packed documents FlexAttention, whose block mask is built outside the timing, as our spans are. With
sinks, the peer is our kernel without them. TFLOP/s count the visible scores, and the backward pass as 2.5 forward
passes. The ways take turns, because the card's clock follows its power. The ceiling is a large cuBLAS GEMM, timed in
the same way.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import harness
from benchmarks.common.gpu_timing import gpu_seconds
from benchmarks.common.worker import Worker, WorkerError
from mfuse import ops

TOKENS, MEAN_DOCUMENT, WIDEST_FLASH_HEAD = 16384, 512, 256
CALLS = 6  # back to back in one turn
CEILING_SIZE = 8192
PEERS = ("cuDNN", "FA2", "efficient", "Flex", "no sinks")
MOST_DIFFERENCE = 0.02  # between two ways' results, relative to their size

Way = Callable[[Tensor, Tensor, Tensor], Tensor]


class Case(NamedTuple):
    head_size: int
    length: int
    heads: tuple[int, int]  # of the queries, and of the keys
    goal: float = 1.0
    dropout_p: float = 0.0
    mask: str = "causal"  # or "window" or "packed", which are causal too
    window: int | None = None
    value_size: int | None = None
    has_sinks: bool = False

    @property
    def widths(self) -> tuple[int, int]:
        return self.head_size, self.value_size or self.head_size


CASES = [
    *(Case(64, length, (32, 32)) for length in (1024, 4096)),
    *(Case(head_size, 4096, (16, 16), 1.15) for head_size in (72, 80, 96)),
    *(Case(128, length, (16, 16)) for length in (2048, 4096)),
    Case(128, 4096, (32, 4), 1.15),
    Case(128, 16384, (16, 16), 1.18),
    Case(192, 4096, (16, 16), 1.15, value_size=128),
    Case(256, 4096, (8, 4), 1.15),
    Case(512, 4096, (4, 4), 4.5),
    Case(64, 4096, (64, 8), 1 / 1.03, has_sinks=True),
    Case(64, 4096, (32, 32), 1.3, dropout_p=0.1),
    Case(128, 2048, (16, 16), 1.3, dropout_p=0.1),
    *(Case(size, 8192, (2048 // size,) * 2, mask="window", window=1024) for size in (64, 128)),
    Case(256, 4096, (8, 4), 1.5, mask="window", window=512),
    *(Case(size, 8192, (2048 // size,) * 2, mask="packed") for size in (64, 128)),
]


def _documents(case: Case) -> Tensor:
    """Ids, with the borders at random places."""
    generator = torch.Generator().manual_seed(0)
    borders = torch.zeros(TOKENS // case.length, case.length, dtype=torch.int32)
    for row in borders:
        row[1 + torch.randperm(case.length - 1, generator=generator)[: case.length // MEAN_DOCUMENT - 1]] = 1
    return borders.cumsum(1, dtype=torch.int32).to(harness.DEVICE)


def _forward_flops(case: Case) -> float:
    if case.mask == "packed":
        scores = sum(float(row.bincount().square().sum()) / 2 for row in _documents(case))
    else:
        reach = case.window or case.length
        scores = TOKENS // case.length * (case.length * reach - reach**2 / 2)
    return 2 * scores * case.heads[0] * sum(case.widths)


def _ours(case: Case, **options: bool) -> Way:
    spans = ops.document_spans(_documents(case)) if case.mask == "packed" else None
    return functools.partial(
        ops.attention, causal=True, dropout_p=case.dropout_p, window=case.window, spans=spans, **options
    )


def _sdpa(backend: SDPBackend, case: Case) -> Way:
    def run(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                query, key, value, dropout_p=case.dropout_p, is_causal=True, enable_gqa=len(set(case.heads)) > 1
            )

    return run


def _flex(case: Case, autotune: bool) -> Way:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    documents = _documents(case)

    def sees(row: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j < case.window if case.window else documents[row, i] == documents[row, j])

    blocks = create_block_mask(sees, len(documents), None, case.length, case.length, harness.DEVICE)
    compiled = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs" if autotune else None)
    return functools.partial(compiled, block_mask=blocks, enable_gqa=len(set(case.heads)) > 1)  # type: ignore[return-value]


@functools.cache
def _prepared(case: Case, autotune: bool) -> tuple[dict[str, Way], list[Tensor], Tensor]:
    """The ways, compiled and checked against each other, and their inputs, laid out as a projection leaves them."""
    harness.prefer_our_attention()
    ways = {"mfuse": _ours(case), "deterministic": _ours(case, deterministic=True)}
    if case.has_sinks:
        sinks = torch.zeros(case.heads[0], device=harness.DEVICE, requires_grad=True)
        ways = {name: functools.partial(way, sinks=sinks) for name, way in ways.items()} | {"no sinks": ways["mfuse"]}
    elif case.mask != "causal":
        ways["Flex"] = _flex(case, autotune)
    elif case.head_size > WIDEST_FLASH_HEAD:
        ways["efficient"] = _sdpa(SDPBackend.EFFICIENT_ATTENTION, case)
    else:
        ways["cuDNN"] = _sdpa(SDPBackend.CUDNN_ATTENTION, case)
        if case.value_size is None:
            ways["FA2"] = _sdpa(SDPBackend.FLASH_ATTENTION, case)
    torch.manual_seed(0)
    (heads, key_heads), (width, value_width) = case.heads, case.widths
    *inputs, out_grad = (
        torch.randn(TOKENS // case.length, case.length, *head, dtype=torch.bfloat16, device=harness.DEVICE).transpose(
            1, 2
        )
        for head in ((heads, width), (key_heads, width), (key_heads, value_width), (heads, value_width))
    )
    inputs = [tensor.requires_grad_() for tensor in inputs]

    before, results = ops.launch_counts().get("attention_backward", 0), {}
    for name, way in ways.items():
        out = way(*inputs)
        results[name] = [each.float() for each in (out.detach(), *torch.autograd.grad(out, inputs, out_grad))]
    if ops.launch_counts().get("attention_backward", 0) == before:
        raise RuntimeError("our attention kernel did not run; it needs a Hopper GPU")
    for name, result in results.items():
        pairs = zip(result, results["mfuse"], strict=True)
        difference = float(torch.stack([(theirs - ours).norm() / theirs.norm() for theirs, ours in pairs]).max())
        if not case.dropout_p and name != "no sinks" and not difference < MOST_DIFFERENCE:
            raise RuntimeError(f"mfuse and {name} differ by {difference:.3g}")
    return ways, inputs, out_grad


def prepare(cases: list[Case], autotune: bool) -> None:
    for case in cases:
        _prepared(case, autotune)
    torch.cuda.synchronize()


def measure(case: Case, autotune: bool, rounds: int) -> dict[str, Any]:
    ways, inputs, out_grad = _prepared(case, autotune)

    def turn(way: Way) -> tuple[float, float]:
        def backwards() -> list[Callable[[], Any]]:
            return [functools.partial(torch.autograd.grad, way(*inputs), inputs, out_grad) for _ in range(CALLS)]

        return gpu_seconds(lambda: [functools.partial(way, *inputs)] * CALLS, 1), gpu_seconds(backwards, 1)

    turns = [{name: turn(way) for name, way in ways.items()} for _ in range(rounds)]
    flops, found = _forward_flops(case), {}
    for name in ways:
        forward, backward = map(statistics.median, zip(*(each[name] for each in turns), strict=True))
        found[name] = {
            "forward_us": forward * 1e6,
            "backward_us": backward * 1e6,
            "forward_tflops": flops / forward / 1e12,
            "backward_tflops": 2.5 * flops / backward / 1e12,
        }
    totals = {name: each["forward_us"] + each["backward_us"] for name, each in found.items()}
    speedup = min(total for name, total in totals.items() if name in PEERS) / totals["mfuse"]
    return case._asdict() | {"ways": found, "speedup": speedup, "met": speedup >= case.goal}


def ceiling_tflops(rounds: int) -> float:
    left, right = torch.randn(2, CEILING_SIZE, CEILING_SIZE, dtype=torch.bfloat16, device=harness.DEVICE)
    return 2 * CEILING_SIZE**3 / gpu_seconds(lambda: [functools.partial(F.linear, left, right)] * CALLS, rounds) / 1e12


def _row(record: dict[str, Any], ceiling: float) -> list[object]:
    ways = record["ways"]
    return [
        *(record[key] for key in ("mask", "head_size", "heads", "length", "dropout_p")),
        "{forward_us:.0f} / {backward_us:.0f}".format(**ways["mfuse"]),
        *(
            "{forward_tflops:.0f} / {backward_tflops:.0f}".format(**ways[name]) if name in ways else ""
            for name in ("mfuse", "deterministic", *PEERS)
        ),
        " / ".join(f"{ways['mfuse'][f'{each}_tflops'] / ceiling:.0%}" for each in ("forward", "backward")),
        f"{record['speedup']:.2f}",
        f"{record['goal']:.2f} {harness.verdict(record['met'])}",
    ]


def main() -> int:
    parser = harness.new_parser(__doc__)
    masks = ["causal", "window", "packed"]
    parser.add_argument("--masks", nargs="+", choices=masks, default=masks)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--autotune", action="store_true", help="let FlexAttention search for its tiles, which is slow")
    arguments = harness.parse(parser)
    cases = [case for case in CASES if case.mask in arguments.masks]
    # A process for each compilation, all at once, unless the compiler times kernels itself. We time after the last.
    groups = [[case for case in cases if case.mask == "causal"], *([case] for case in cases if case.mask != "causal")]
    groups = [cases] if arguments.autotune else groups

    records = []
    with ExitStack() as stack:
        prepared = []
        workers = [(Worker(timeout_s=1200), group) for group in groups if group]
        for worker, group in workers:
            stack.callback(worker.close)
            worker.submit(prepare, group, arguments.autotune)
        for worker, group in workers:
            try:
                worker.result()
                prepared += [(worker, case) for case in group]
            except WorkerError as error:
                print(f"{group} failed: {error}", file=sys.stderr)
        for worker, case in prepared:
            try:
                records.append(worker.call(measure, case, arguments.autotune, arguments.rounds))
            except WorkerError as error:
                print(f"{case} failed: {error}", file=sys.stderr)

    ceiling = ceiling_tflops(arguments.rounds)
    print(f"{torch.cuda.get_device_name()}: TFLOP/s, forward / backward. The ceiling is {ceiling:.0f}.")
    header = ["mask", "head", "heads", "length", "dropout", "mfuse, us", "mfuse", "deterministic", *PEERS, "of ceiling"]
    harness.print_table([*header, "speed-up", "goal"], [_row(record, ceiling) for record in records])
    harness.write_report(arguments.json, autotune=arguments.autotune, ceiling_tflops=ceiling, cases=records)
    return int(len(records) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
