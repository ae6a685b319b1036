"""Each function returns a tensor of the same shape that lies differently in memory."""

import math

import torch


def _placed_in(view, tensor):
    return view.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)


def _room(tensor, shape):
    """Filled with a value that would spoil the result if a kernel read between the elements."""
    return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)


def every_other_column(tensor):
    if tensor.dim() == 0:
        return tensor
    return _placed_in(_room(tensor, (*tensor.shape[:-1], 2 * tensor.shape[-1]))[..., ::2], tensor)


def unaligned(tensor):
    return _placed_in(_room(tensor, (tensor.numel() + 1,))[1:].view(tensor.shape), tensor)


def padded_rows(tensor):
    if tensor.dim() == 0:
        return tensor
    return _placed_in(_room(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 16))[..., 8:-8], tensor)


def leading_axes_swapped(tensor):
    if tensor.dim() < 2:
        return tensor
    return _placed_in(_room(tensor, tensor.transpose(0, 1).shape).transpose(0, 1), tensor)


def one_row_repeated(tensor):
    """Unlike the others, this changes the values."""
    if tensor.dim() < 2:
        return tensor
    return tensor.detach()[:1].expand(tensor.shape).requires_grad_(tensor.requires_grad)


def gradient_of_a_sum(tensor):
    """What `y.sum().backward()` sends: a single 1, with every stride 0."""
    return torch.ones((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


LAYOUTS = [every_other_column, unaligned, padded_rows, leading_axes_swapped, one_row_repeated]
