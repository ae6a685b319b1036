"""A wrong argument raises a Python error that starts with its name, before any kernel runs."""

import math

import pytest
import torch

from mfuse import ops

X, VECTOR, HEADS = torch.ones(3, 8), torch.ones(8), torch.ones(1, 4, 3, 8)
LABELS = torch.zeros(3, dtype=torch.long)

RIGHT = {
    ops.layer_norm: {"x": X},
    ops.rms_norm: {"x": X},
    ops.dropout_add: {"x": X},
    ops.bias_activation: {"x": X, "bias": None, "activation": "silu"},
    ops.bias_gelu: {"x": X},
    ops.swiglu: {"gate": X},
    ops.geglu: {"gate": X, "up": X},
    ops.softmax: {"scores": X},
    ops.rope: {"x": X, "cos": X, "sin": X},
    ops.linear_cross_entropy: {"hidden": X, "weight": torch.ones(5, 8), "labels": LABELS},
    ops.attention: {"query": HEADS, "key": HEADS, "value": HEADS},
}

WRONG = [
    (ops.layer_norm, "x", [1.0], TypeError),
    (ops.layer_norm, "x", X.long(), TypeError),
    (ops.layer_norm, "x", torch.tensor(1.0), ValueError),
    (ops.layer_norm, "weight", VECTOR[:7], ValueError),
    (ops.layer_norm, "weight", VECTOR.to("meta"), ValueError),
    (ops.layer_norm, "bias", X, ValueError),
    (ops.layer_norm, "eps", -1.0, ValueError),
    (ops.layer_norm, "eps", None, TypeError),
    (ops.layer_norm, "out_dtype", torch.int32, TypeError),
    (ops.rms_norm, "residual", X[:2], ValueError),
    (ops.rms_norm, "input_bias", VECTOR.long(), TypeError),
    (ops.rms_norm, "weight_offset", math.nan, ValueError),
    (ops.rms_norm, "dropout_p", 1.5, ValueError),
    (ops.dropout_add, "dropout_p", -0.1, ValueError),
    (ops.dropout_add, "dropout_p", "0.1", TypeError),
    (ops.dropout_add, "residual", VECTOR, ValueError),
    (ops.dropout_add, "input_bias", X, ValueError),
    (ops.bias_activation, "activation", "swish", ValueError),
    (ops.bias_gelu, "bias", VECTOR[:4], ValueError),
    (ops.bias_gelu, "approximate", True, ValueError),
    (ops.swiglu, "gate", X[:, :7], ValueError),
    (ops.swiglu, "gate_bias", VECTOR, ValueError),
    (ops.geglu, "up", X[:2], ValueError),
    (ops.geglu, "up_bias", VECTOR[:4], ValueError),
    (ops.softmax, "scores", None, TypeError),
    (ops.softmax, "mask", X, TypeError),
    (ops.softmax, "mask", X[:2].bool(), ValueError),
    (ops.softmax, "bias", HEADS, ValueError),
    (ops.softmax, "scale", VECTOR, TypeError),
    (ops.softmax, "fill", math.nan, ValueError),
    (ops.rope, "cos", LABELS, TypeError),
    (ops.rope, "sin", X[:, :4], ValueError),
    (ops.rope, "rotary_dim", 3, ValueError),
    (ops.rope, "rotary_dim", 10, ValueError),
    (ops.linear_cross_entropy, "weight", torch.ones(8, 5), ValueError),
    (ops.linear_cross_entropy, "bias", VECTOR, ValueError),
    (ops.linear_cross_entropy, "labels", LABELS.float(), TypeError),
    (ops.linear_cross_entropy, "labels", LABELS[:2], ValueError),
    (ops.linear_cross_entropy, "labels", LABELS.to("meta"), ValueError),
    (ops.linear_cross_entropy, "reduction", "average", ValueError),
    (ops.linear_cross_entropy, "ignore_index", None, TypeError),
    (ops.linear_cross_entropy, "label_smoothing", 2, ValueError),
    (ops.linear_cross_entropy, "logit_scale", "1", TypeError),
    (ops.linear_cross_entropy, "softcap", 0, ValueError),
    (ops.attention, "query", X, ValueError),
    (ops.attention, "key", HEADS[:, :3], ValueError),
    (ops.attention, "key", HEADS[:, :0], ValueError),
    (ops.attention, "value", HEADS[:, :, :2], ValueError),
    (ops.attention, "dropout_p", 2, ValueError),
    (ops.attention, "window", 0, ValueError),
    (ops.attention, "window", 2.5, ValueError),
    (ops.attention, "softcap", 0, ValueError),
    (ops.attention, "padding", "both", ValueError),
    (ops.attention, "key_lengths", [1, 2], TypeError),
    (ops.attention, "key_lengths", torch.ones(len(HEADS)), TypeError),
    (ops.attention, "key_lengths", torch.ones(len(HEADS) + 1, dtype=torch.int64), ValueError),
    (ops.attention, "documents", torch.ones(HEADS.shape[2], dtype=torch.int64), ValueError),
    (ops.attention, "spans", torch.ones(1, HEADS.shape[2], 3, dtype=torch.int32), ValueError),
]


@pytest.mark.parametrize(
    ("function", "name", "value", "error"), WRONG, ids=[f"{function.__name__}-{name}" for function, name, *_ in WRONG]
)
def test_the_error_names_the_argument(function, name, value, error):
    assert function(**RIGHT[function]).isfinite().all()

    with pytest.raises(error, match=f"^{name} "):
        function(**RIGHT[function] | {name: value})


@pytest.mark.parametrize("table", [X[:, :3], X[:2]], ids=["columns", "rows"])
def test_rope_tables_that_fit_each_other_but_not_x(table):
    with pytest.raises(ValueError, match=r"^cos "):
        ops.rope(X, table, table)


def test_a_weight_left_on_the_cpu(gpu):
    with pytest.raises(ValueError, match=r"^weight is on cpu, but the input is on cuda"):
        ops.layer_norm(X.to(gpu.device), VECTOR)
