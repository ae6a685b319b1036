"""The ops' accuracy rule.

For every output and gradient, the largest absolute error against fp64 is at most twice that of PyTorch's own ops in the
same dtype, plus one rounding step of the result.
"""

import math

import torch


def rounding_step(magnitude, dtype):
    """The distance between neighbouring values of `dtype` at this magnitude."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(magnitude, info.smallest_normal)))


def _largest(values):
    return values.abs().max().item() if values.numel() else 0.0


def assert_within_rule(name, ours, pytorch, exact):
    assert (ours.shape, ours.dtype) == (pytorch.shape, pytorch.dtype), f"{name} has the wrong shape or dtype"
    finite = exact.isfinite()
    assert torch.equal(pytorch.isfinite(), finite), f"PyTorch's {name} overflows here, so it sets no limit"
    assert torch.equal(ours.isfinite(), finite), f"{name} is not finite in the same places as in fp64"
    assert torch.equal(ours.isnan(), exact.isnan()), f"{name} is not NaN in the same places as in fp64"
    error, their_error = (_largest((values.double() - exact).where(finite, 0)) for values in (ours, pytorch))
    step = rounding_step(_largest(exact.where(finite, 0)), ours.dtype)
    assert error <= 2 * their_error + step, f"{name}: error {error:.3g} > 2 * {their_error:.3g} + {step:.3g}"


def assert_all_within_rule(ours, pytorch, exact):
    """Takes three maps from name to tensor."""
    assert ours.keys() == pytorch.keys() == exact.keys()
    for name in exact:
        assert_within_rule(name, ours[name].detach(), pytorch[name].detach(), exact[name].detach())


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def both_passes(function, inputs, out_grads_for):
    """Every output and gradient, by name. Keeps the inputs' strides, and leaves their `.grad` alone."""
    inputs = {name: tensor.detach().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    learned = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    outputs = as_tuple(function(**inputs))
    grads = torch.autograd.grad(outputs, list(learned.values()), out_grads_for(outputs))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return results | {f"gradient of {name}": grad for name, grad in zip(learned, grads, strict=True)}


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def assert_accurate(target, kernels, fused, pytorch, inputs, *, grad_layout=lambda grad: grad):
    """Holds `fused(**inputs)` and its gradients to the rule, and returns them. `pytorch` must also work in fp64.

    Also asserts that the kernels ran, and wrote to no input and no incoming gradient.
    """
    out_grads = []

    def draw_out_grads(outputs):
        out_grads.extend(grad_layout(target.normal(output.shape, output.dtype)) for output in outputs)
        return out_grads

    theirs = both_passes(pytorch, inputs, draw_out_grads)
    wide_inputs = {name: widened(tensor) for name, tensor in inputs.items()}
    exact = both_passes(pytorch, wide_inputs, lambda _: [grad.double() for grad in out_grads])
    given = [*inputs.values(), *out_grads]
    copies = [tensor.detach().clone() for tensor in given]
    with target.launching(kernels):
        ours = both_passes(fused, inputs, lambda _: out_grads)
    assert all(map(torch.equal, given, copies)), "an input or an incoming gradient was overwritten"
    assert_all_within_rule(ours, theirs, exact)
    return ours
