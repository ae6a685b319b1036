"""Compares the fused model's loss and gradients with the unfused one's, on a batch of the script's.

The call is repeated between two steps, in a sandbox: as it is, fused, and with a rounding error added to each GEMM.
The last shows how far rounding alone can move the results, and fusing may not move them further.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mfuse
from mfuse import _torch
from mfuse._runtime import exception_origin
from mfuse._runtime.sketch import sketch
from mfuse.run.gathered import GatheredWeights
from mfuse.run.op_watcher import OpWatcher
from mfuse.run.sample import Sample, Sampler, ancestors, map_tensors
from mfuse.run.sandbox import CannotCompare, Sandbox

_WIDTH = 4093  # of a gradient's sketch. Whole gradients would double the memory that the script has for them
_MIN_ELEMENTS = 16  # the noise of fewer is mostly luck
_ONE_WEIGHT_MARGIN = 4  # among hundreds of weights, some have had little noise
# Rounding now and then sends a token to another expert, so the noise is taken again before a fusion is found wrong.
_MAX_NOISY_PASSES = 8
_MIN_SHARE = 0.01  # a gradient that is exactly zero unfused still has the noise of this share of all
_CHUNK = 1 << 22


class Gap(NamedTuple):
    """Both are relative to the unfused result."""

    gap: float
    noise: float


class Comparison(NamedTuple):
    dtype: str | None = None
    loss: Gap | None = None
    gradients: Gap | None = None
    fault: str | None = None  # what is too far off
    problem: str | None = None  # why nothing was compared

    def as_json(self) -> dict[str, Any]:
        """src/run/status.cpp reads it."""
        status: dict[str, Any] = {"dtype": self.dtype, "problem": self.problem}
        for name, gap in (("loss", self.loss), ("gradients", self.gradients)):
            status[name] = gap and {
                key: value if math.isfinite(value) else None for key, value in gap._asdict().items()
            }
        return status | {"agrees": None if self.problem else self.fault is None}


class _Result(NamedTuple):
    loss: float  # to first order in the outputs, and times any scale
    loss_size: float  # the same sum over absolute values
    gradients: dict[int, Tensor]  # sketches, by the leaf's index
    names: dict[int, str]  # of the leaves that are large enough to be judged alone


def _cast_inputs(dtype: torch.dtype, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors((args, kwargs), lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _take_gradient(gradients: dict[int, Tensor], index: int, leaf: Tensor) -> None:
    if leaf.grad is not None:
        gradients[index] = gradients.get(index, 0) + sketch(leaf.grad.to_dense(), _WIDTH)
        leaf.grad = None


def _loss(roots: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    total = size = 0.0
    for output, gradient in roots:
        for values, factors in zip(
            *(each.detach().flatten().split(_CHUNK) for each in (output, gradient)), strict=True
        ):
            terms = torch.where(factors == 0, 0, values.double() * factors)  # an ignored output may be -inf
            total, size = total + float(terms.sum()), size + float(terms.abs().sum())
    return total, size


@contextlib.contextmanager
def _sums_in_fp32() -> Iterator[None]:
    """By default cuBLAS may add a split sum's parts in 16 bits. For an odd vocabulary, that costs the gradients 2%."""
    matmul, before = torch.backends.cuda.matmul, (_torch.blas.bf16_reduction(), _torch.blas.fp16_reduction())

    def allow(bf16: Any, fp16: Any) -> None:
        matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction = bf16, fp16

    allow(*((False, splits) for _, splits in before))
    try:
        yield
    finally:
        allow(*map(tuple, before))


class _Passes:
    def __init__(self, sample: Sample, weights: GatheredWeights) -> None:
        self._sample, self._module = sample, _torch.modules.unwrapped(sample.module)
        self._weights, self._input_dtypes = weights.parameters(), weights.input_dtypes()
        self.watcher = OpWatcher()
        self.is_evaluating = False

    def run(self, *, is_fused: bool) -> _Result:
        with Sandbox() as sandbox:
            sandbox.callback(self.watcher.undo_writes)
            sandbox.enter_context(self._same_draws())
            sandbox.enter_context(_sums_in_fp32())
            arguments = sandbox.admit(self._module, map_tensors(self._sample.arguments, lambda t: t), self._weights)
            for module in self._module.modules():
                module.training &= not self.is_evaluating
                if module in self._input_dtypes:
                    cast = functools.partial(_cast_inputs, self._input_dtypes[module])
                    module.register_forward_pre_hook(cast, with_kwargs=True)
            if is_fused:
                sandbox.callback(mfuse.unfuse, mfuse.fuse(self._module))
            else:
                sandbox.enter_context(torch.compiler.set_stance("force_eager"))
                sandbox.enter_context(self.watcher)
            result = self._differentiate(arguments, sandbox.leaves)
        if self.watcher.refusal is not None:
            raise self.watcher.refusal
        return result

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        gpus = sorted(
            {each.get_device() for each in (*self._module.parameters(), *self._weights.values()) if each.is_cuda}
        )
        on_the_cpu, on_gpus = torch.get_rng_state(), [torch.cuda.get_rng_state(gpu) for gpu in gpus]
        try:
            yield
        finally:
            if self.watcher.has_drawn or threading.active_count() == 1:  # a loader's thread must not repeat its draws
                torch.set_rng_state(on_the_cpu)
                for gpu, state in zip(gpus, on_gpus, strict=True):
                    torch.cuda.set_rng_state(state, gpu)

    def _differentiate(self, arguments: Any, leaves: list[Tensor]) -> _Result:
        gradients: dict[int, Tensor] = {}
        for index, leaf in enumerate(leaves):
            leaf.register_post_accumulate_grad_hook(functools.partial(_take_gradient, gradients, index))
        with torch.enable_grad(), contextlib.ExitStack() as casts:
            for kind in ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",):
                dtype = self._sample.autocasts.get(kind)
                casts.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            roots = self._sample.roots(self._module(*arguments[0], **arguments[1]))
        outputs, ours = [output for output, _ in roots], set(map(id, leaves))
        reached = (getattr(node, "variable", None) for node in ancestors(outputs))
        if any(isinstance(leaf, nn.Parameter) and id(leaf) not in ours for leaf in reached):
            raise CannotCompare("the model uses a parameter in a way that would change its .grad")
        loss = _loss(roots)
        torch.autograd.backward(outputs, [gradient for _, gradient in roots])
        names = {id(weight): name for name, weight in self._module.named_parameters()}
        return _Result(
            *loss,
            {index: each.double().cpu() for index, each in gradients.items()},
            {
                index: names.get(id(leaf), "an input")
                for index, leaf in enumerate(leaves)
                if leaf.numel() >= _MIN_ELEMENTS
            },
        )


def _distances(result: _Result, reference: _Result) -> dict[int, float]:
    zero = torch.zeros((), device="cpu")
    indexes = {*result.gradients, *reference.gradients}
    return {
        index: float((result.gradients.get(index, zero) - reference.gradients.get(index, zero)).norm())
        for index in sorted(indexes)
    }


def _judge(plain: _Result, noisy: list[_Result], fused: _Result, error: float, dtype: str) -> Comparison:
    sizes = {index: float(each.norm()) for index, each in plain.gradients.items()}
    size, gaps = math.hypot(*sizes.values()), _distances(fused, plain)
    noises = [_distances(each, plain) for each in noisy]
    totals = [math.hypot(*each.values()) for each in noises]
    if not all(0 < each < math.inf for each in (size, plain.loss_size, error)) or not math.isfinite(sum(totals)):
        raise CannotCompare("the unfused gradients were zero or not finite on that batch, or passed through no GEMM")
    # The errors in one number can cancel by chance.
    loss_noise = max(error, *(abs(each.loss - plain.loss) / plain.loss_size for each in noisy))
    loss = Gap(abs(fused.loss - plain.loss) / plain.loss_size, loss_noise)
    gradients = Gap(math.hypot(*gaps.values()) / size, max(error, max(totals) / size))

    def is_off(index: int) -> bool:
        """A small gradient can be wholly wrong and not show in the norm of all."""
        noise = max(each.get(index, 0) for each in noises) + gradients.noise * (sizes.get(index, 0) + _MIN_SHARE * size)
        return index in plain.names and gaps[index] > _ONE_WEIGHT_MARGIN * noise

    faults = ["its loss is"] * (not loss.gap <= loss.noise)
    faults += ["its gradients are"] * (not gradients.gap <= gradients.noise)
    faults += [f"its gradient of {plain.names[index]} is" for index in filter(is_off, gaps)]
    fault = f"{faults[0]} further from the unfused model's than rounding explains" if faults else None
    return Comparison(dtype, loss, gradients, fault)


def _compare(sampler: Sampler) -> Comparison:
    if sampler.weights.problem or sampler.sample is None:
        raise CannotCompare(sampler.weights.problem or sampler.problem)
    passes = _Passes(sampler.sample, sampler.weights)
    plain = passes.run(is_fused=False)
    if passes.watcher.has_dropped:  # at a rate that no name gives away
        passes.is_evaluating, passes.watcher.has_dropped = True, False
        plain = passes.run(is_fused=False)
    fused, noisy = passes.run(is_fused=True), []
    for seed in range(_MAX_NOISY_PASSES):
        passes.watcher.noise_seed = seed
        noisy.append(passes.run(is_fused=False))
        comparison = _judge(plain, noisy, fused, *passes.watcher.coarsest)
        if comparison.fault is None:
            break
    if comparison.fault and passes.watcher.has_dropped:
        raise CannotCompare("the model's dropout could not be turned off")
    return comparison


def compare(sampler: Sampler) -> Comparison:
    """Call between two steps, while the model is unfused. It is left as it was."""
    try:
        return _compare(sampler)
    except CannotCompare as obstacle:
        return Comparison(problem=str(obstacle))
    except torch.OutOfMemoryError:
        return Comparison(problem="there was no memory for another pass")
    except Exception as error:
        if exception_origin.is_from_a_signal(error):
            raise
        return Comparison(problem=f"repeating the model's call failed ({exception_origin.headline(error)})")
