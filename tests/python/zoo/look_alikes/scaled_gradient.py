"""An identity that halves its gradient: no comparison of forward values can see it."""

import torch


class HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 0.5 * gradient
