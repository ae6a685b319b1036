"""Stand-ins for causal-conv1d and flash-linear-attention, with their modules, signatures and decorators."""

import importlib.util
import sys
import types

CAUSAL_CONV1D = """
import torch
import torch.nn.functional as F

def convolve(x, weight, bias, ids, activation):
    if ids is None:
        ids = torch.zeros_like(x[:, 0])
    out = 0 if bias is None else bias[:, None]
    for lag in range(weight.shape[1]):
        earlier, their_ids = (F.pad(each, (lag, 0))[..., : x.shape[2]] for each in (x, ids))
        out = out + earlier * (their_ids == ids)[:, None] * weight[:, -1 - lag, None]
    out = (F.silu(out) if activation else out) * (ids >= 0)[:, None]
    return out.to(x.dtype).mT.contiguous().mT

def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False,
                     final_states_out=None, activation=None):
    out = convolve(x, weight, bias, seq_idx, activation)
    return (out, x[..., -3:]) if return_final_states else out
"""
FLA_UTILS = """
import functools

def guarded(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper
"""
FLA_CONVOLUTION = """
import torch
from causal_conv1d import causal_conv1d_interface as cuda
from fla.utils import guarded

@guarded
def causal_conv1d(x, weight=None, bias=None, residual=None, initial_state=None, output_final_state=False,
                  activation=None, backend="triton", cu_seqlens=None, cu_seqlens_cpu=None, **kwargs):
    tokens = torch.arange(x.shape[1], device=x.device)
    ids = None if cu_seqlens is None else (tokens[:, None] >= cu_seqlens).sum(1)[None]
    out = cuda.convolve(x.mT, weight, bias, ids, activation).mT
    return out if residual is None else out + residual, None
"""
FLA_RULE = """
import torch
from delta_models import by_token
from fla.utils import guarded

@torch.compiler.disable
@guarded
def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
                           use_qk_l2norm_in_kernel=False, cu_seqlens=None, cu_seqlens_cpu=None,
                           use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, **kwargs):
    assert use_qk_l2norm_in_kernel and initial_state is None and not output_final_state
    if kwargs.get("use_gate_in_kernel"):
        g = -(kwargs["A_log"].exp() * (1 + (g + kwargs["dt_bias"]).exp()).log())
    if use_beta_sigmoid_in_kernel:
        beta = (1 + allow_neg_eigval) / (1 + (-beta).exp())
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
    edges = [] if cu_seqlens is None else cu_seqlens[1:-1].tolist()
    parts = zip(*(each.tensor_split(edges, 1) for each in (q, k, v, g, beta)))
    return torch.cat([by_token(*part, scale=scale)[0] for part in parts], 1), None
"""
_SOURCES = {
    "causal_conv1d": "",
    "causal_conv1d.causal_conv1d_interface": CAUSAL_CONV1D,
    "fla": "",
    "fla.utils": FLA_UTILS,
    "fla.modules": FLA_CONVOLUTION,
    "fla.ops": "",
    "fla.ops.gated_delta_rule": FLA_RULE,
}


def install(monkeypatch, folder):
    for name, text in _SOURCES.items():
        (path := folder / f"{name}.py").write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        if "." in name:
            setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module)
    cuda = sys.modules["causal_conv1d.causal_conv1d_interface"]
    sys.modules["causal_conv1d"].causal_conv1d_fn = cuda.causal_conv1d_fn
    return types.SimpleNamespace(cuda=cuda, causal_conv1d=sys.modules["fla.modules"].causal_conv1d)
