"""Recognises the `forward` that TRL's trainers put on a model, to score its tokens with a chunked head of their own.

That forward calls the backbone, picks the labelled rows, and hands them to one autograd function.
"""

import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

# What that forward takes, and the model's own does not.
HEAD_SWITCH = "fused_lm_head"
HEAD_ARGUMENTS = frozenset({HEAD_SWITCH, "support_ids", "score_ids", "router_aux_loss_coef"})

_HOME = "trl.trainer.utils"
FUNCTION = "_ChunkedLogProbFunction"  # a global there
# Of the function's file. Add a release's `digest` once `Arguments` is known to describe what that file computes.
KNOWN_DIGESTS = {"3ff91f2d666e0b394e52941efd63927236b5a3683b25affc35aa9044721a9362": "1.21"}


def _takes_the_switch(code: CodeType) -> bool:
    return HEAD_SWITCH in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def is_chunked_forward(function: Callable[..., Any]) -> bool:
    # `functools.wraps` has given it the model's name, module and signature, but not the model's code.
    code = getattr(function, "__code__", None)
    return code is not None and _takes_the_switch(code)


def forward_under(function: Any) -> Any:
    """The forward that the model had, if `function` is TRL's. Its `__wrapped__` is the class's."""
    if type(function) is not FunctionType or not is_chunked_forward(function):
        return None
    cell = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get("original_forward")
    return None if cell is None else cell.cell_contents


def is_loaded() -> bool:
    return _HOME in sys.modules


def is_running_in(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _HOME and _takes_the_switch(frame.f_code)


def call_in(frame: FrameType) -> tuple[Any, bool]:
    """The model on which the frame's forward was called, and whether TRL's head is to run, and not the model's."""
    variables = frame.f_locals
    return variables.get(frame.f_code.co_varnames[0]), bool(variables.get(HEAD_SWITCH))


def head_of(model: Any) -> Any:
    return model.get_output_embeddings()


def is_its_own_reference(model: Any) -> bool:
    """With adapters, which a trainer switches off for the reference's calls."""
    return hasattr(model, "peft_config")


class Arguments(NamedTuple):
    """Those of TRL's autograd function. No label is to be ignored."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    temperature: float
    chunk_size: int
    softcap: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None

    def why_unsupported(self) -> str | None:
        if self.support_ids is not None or self.score_ids is not None:
            return "it is given support_ids or score_ids, which mfuse's op lacks"
        if hasattr(self.weight, "ds_status"):
            return "DeepSpeed's ZeRO-3 has partitioned its weight"
        if self.vocab_size is not None and not 0 < self.vocab_size <= len(self.weight):
            return "its vocabulary is larger than its weight"
        return None

    def scored_head(self) -> tuple[Tensor, Tensor | None]:
        if self.vocab_size in (None, len(self.weight)):
            return self.weight, self.bias
        return self.weight[: self.vocab_size], None if self.bias is None else self.bias[: self.vocab_size]

    def results(
        self, log_probs: Tensor, entropy: Tensor, top1: Tensor, mean_score: Tensor, log_sum_of_squares: Tensor
    ) -> tuple[Tensor | None, ...]:
        return (
            log_probs,
            entropy if "entropy" in self.outputs else None,
            log_sum_of_squares.clone() if "log_sum_sq_probs" in self.outputs else None,
            mean_score.clone() if "mean_logits" in self.outputs else None,
            (top1 == self.labels) & ~log_probs.isnan() if "is_top1" in self.outputs else None,
            None,
        )


def digest(source: str) -> str:
    """Of a file's lines, without those that are blank or only a comment."""
    lines = (line for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


@functools.cache
def _functions_if_known(module: ModuleType) -> tuple[str, ...] | None:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return None
    return tuple(re.findall(r"^def (\w+)", source, re.MULTILINE)) if digest(source) in KNOWN_DIGESTS else None


def _is_written_in(function: Any, module: ModuleType) -> bool:
    function = getattr(function, "fn", function)  # a Triton kernel
    return type(function) is FunctionType and function.__globals__ is vars(module)


def why_unknown(forward: FunctionType) -> str | None:
    """Why mfuse cannot be sure what the autograd function that this forward calls computes."""
    function = forward.__globals__.get(FUNCTION) if FUNCTION in forward.__code__.co_names else None
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = None if module is None else _functions_if_known(module)
    if function is None or module is None or names is None:
        return f"its code is not that of TRL {' or '.join(KNOWN_DIGESTS.values())}, which mfuse knows"
    functions = function.forward, function.backward, *map(vars(module).get, names)
    if "apply" in vars(function) or not all(_is_written_in(each, module) for each in functions):
        return "a part of its code has been replaced"
    return None
