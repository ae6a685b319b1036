"""Recognises the `forward` that TRL's trainers put on a model, to score its tokens with a chunked head of their own."""

from collections.abc import Callable
from typing import Any

# What that forward takes, and the model's own does not.
HEAD_SWITCH = "fused_lm_head"
HEAD_ARGUMENTS = frozenset({HEAD_SWITCH, "support_ids", "score_ids", "router_aux_loss_coef"})


def is_chunked_forward(function: Callable[..., Any]) -> bool:
    # `functools.wraps` has given it the model's name, module and signature, but not the model's code.
    code = getattr(function, "__code__", None)
    return code is not None and HEAD_SWITCH in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
