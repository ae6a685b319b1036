"""Each op in PyTorch's own ops, in the inputs' dtypes. Shares no code with mfuse's references."""

import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "silu": torch.nn.SiLU(),
    "relu": torch.nn.ReLU(),
    "relu_squared": lambda x: x.relu() ** 2,
}


def _plus(x, bias):
    return x if bias is None else (x + bias).to(x.dtype)


def _dropped(x, keep, p):
    return x if keep is None else x * keep / (1 - p)


def dropout_add(x, residual=None, input_bias=None, keep=None, p=0.0):
    branch = _dropped(_plus(x, input_bias), keep, p)
    return branch if residual is None else residual + branch


def _norm(function, x, weight=None, bias=None, *, eps, prenorm=False, weight_offset=0.0, **added):
    total = dropout_add(x, **added)
    # PyTorch's norms take one dtype. Where two meet, autocast runs them in the wider.
    dtype = total.dtype if weight is None else torch.promote_types(total.dtype, weight.dtype)
    weight = None if weight is None else weight.to(dtype) + weight_offset
    out = function(total.to(dtype), total.shape[-1:], weight, None if bias is None else bias.to(dtype), eps)
    return (out.to(total.dtype), total) if prenorm else out.to(total.dtype)


def layer_norm(x, weight=None, bias=None, eps=1e-5, **options):
    return _norm(F.layer_norm, x, weight, bias, eps=eps, **options)


def rms_norm(x, weight=None, bias=None, eps=1e-6, **options):
    def function(rows, shape, weight, bias, eps):
        return _plus(F.rms_norm(rows, shape, weight, eps), bias)

    return _norm(function, x, weight, bias, eps=eps, **options)


def bias_activation(x, bias=None, activation="gelu"):
    return ACTIVATIONS[activation](_plus(x, bias))


def gated_activation(gate, up=None, activation="silu", gate_bias=None, up_bias=None):
    if up is None:
        gate, up = gate.chunk(2, -1)
    return ACTIVATIONS[activation](_plus(gate, gate_bias)) * _plus(up, up_bias)


def softmax(scores, scale=1.0, mask=None, fill=-math.inf, bias=None, keep=None, p=0.0):
    logits = scores * scale if mask is None else (scores * scale).masked_fill(mask, fill)
    return _dropped(_plus(logits, bias).softmax(-1), keep, p)


def attention(query, key, value, visible=None, scale=None, softcap=None, keep=None, p=0.0, sinks=None):
    """`visible` broadcasts to the scores. A query that sees no key gives zeros."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
        return _dropped(torch.cat((scores, column), -1).softmax(-1)[..., :-1], keep, p) @ value
    if visible is None:
        return _dropped(scores.softmax(-1), keep, p) @ value
    sees_any = visible.any(-1, keepdim=True)
    return _dropped(scores.masked_fill(~visible & sees_any, -math.inf).softmax(-1) * sees_any, keep, p) @ value


def rope(x, cos, sin, interleaved=False, rotary_dim=None):
    width = rotary_dim or x.shape[-1]
    turned, rest = x[..., :width], x[..., width:]
    if cos.shape[-1] != width:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    if interleaved:
        partners = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
    else:
        partners = torch.cat((-turned[..., width // 2 :], turned[..., : width // 2]), -1)
    return torch.cat(((turned * cos + partners * sin).to(x.dtype), rest), -1)


def linear(x, weight, bias=None):
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def feed_forward(x, weight, down_weight, activation, bias=None, up_weight=None, up_bias=None, down_bias=None):
    hidden = ACTIVATIONS[activation](linear(x, weight, bias))
    return linear(hidden if up_weight is None else hidden * linear(x, up_weight, up_bias), down_weight, down_bias)


def linear_cross_entropy(hidden, weight, labels, bias=None, logit_scale=1.0, softcap=None, **options):
    """The logits are in the dtype of `hidden`, and the loss in at least fp32, as under autocast."""
    rows = hidden.reshape(-1, hidden.shape[-1])  # on a matrix, `linear` adds the bias before it rounds
    scores = linear(rows, weight, bias).to(torch.promote_types(hidden.dtype, torch.float32)) * logit_scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    loss = F.cross_entropy(scores, labels.reshape(-1), **options)
    return loss.view(labels.shape) if options.get("reduction") == "none" else loss
