"""The public `causal_conv1d_fn` of causal-conv1d, which Transformers calls if that is installed.

With `seq_idx`, a token sees those with its own id. Its releases differ in what they make of a negative id.
"""

from types import FunctionType
from typing import Any

from mfuse.integrations._conv_spelling import ConvSpelling

CONVOLUTION = ConvSpelling(
    "causal-conv1d's causal_conv1d_fn",
    time_axis=2,
    documents="seq_idx",
    has_an_id_for_each_token=True,
    hints=(),
    is_pair=False,
    is_compiled_on_first_use=False,
)


def is_the_convolution(function: Any) -> bool:
    # `functools.wraps` gives a script's wrapper the name and the module, but not the globals.
    if type(function) is not FunctionType or function.__code__.co_name != "causal_conv1d_fn":
        return False
    return function.__globals__.get("__name__") == "causal_conv1d.causal_conv1d_interface"
