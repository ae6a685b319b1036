"""The whole-model accuracy rule: each gradient's error against fp32 is at most twice eager bf16's."""

import statistics

import torch

ROUNDING_STEP = torch.finfo(torch.bfloat16).eps

# In fp32, a gradient this far below the model's median one is rounding noise around an exact zero.
ZERO_GRADIENT = 1e-5


def _root_mean_square(tensor):
    return tensor.double().square().mean().sqrt().item()


def bf16_rule_errors(candidate, eager_bf16, eager_fp32):
    """Takes three maps from parameter name to gradient; returns each one's relative error and the most allowed.

    A gradient that is mathematically zero, such as a key bias's, has no relative error, and the size of its
    noise depends on the order of the sums. It may also be as large as one bf16 rounding step of a typical gradient.
    """
    typical = statistics.median(_root_mean_square(gradient) for gradient in eager_fp32.values())
    errors = {}
    for name in candidate.keys() & eager_fp32.keys():
        exact = eager_fp32[name]
        size = _root_mean_square(exact)
        allowed = 2 * _root_mean_square(eager_bf16[name] - exact)
        if size < ZERO_GRADIENT * typical:
            size, allowed = typical, max(allowed, ROUNDING_STEP * typical)
        errors[name] = _root_mean_square(candidate[name] - exact) / size, allowed / size
    return errors


def bf16_rule_violations(candidate, eager_bf16, eager_fp32):
    """Takes the same three maps; returns a message for each name that breaks the rule."""
    violations = dict.fromkeys(candidate.keys() ^ eager_fp32.keys(), "only one side has a gradient")
    for name, (error, allowed) in bf16_rule_errors(candidate, eager_bf16, eager_fp32).items():
        if not error <= allowed:  # Written so that NaN fails.
            violations[name] = f"relative error {error:.2e}, allowed {allowed:.2e}"
    return violations
