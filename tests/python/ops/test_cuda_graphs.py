"""The ops and the optimizer can be captured in a CUDA graph, and follow the current stream."""

import pytest
import torch
from accuracy_rule import as_tuple, both_passes
from op_catalog import each_op
from op_target import BF16, CLIPPED_ADAMW, FP32, LOSS, NORM, SOFTMAX

import mfuse
from mfuse import ops

SHAPE = (3, 40, 256)


def capture(target, kernels, function):
    """Runs the function once to warm up, then captures it. Returns the graph and its static results."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with target.launching(kernels), torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@each_op()
def test_a_replay_on_new_inputs_equals_a_plain_call(gpu, op):
    inputs = op.inputs(gpu, SHAPE, BF16, FP32)
    with torch.no_grad():
        out_grads = [gpu.normal(output.shape, output.dtype) for output in as_tuple(op.fused(**inputs))]
    graph, replayed = capture(gpu, op.kernels, lambda: both_passes(op.fused, inputs, lambda _: out_grads))

    for name, tensor in op.inputs(gpu, SHAPE, BF16, FP32).items():
        inputs[name].detach().copy_(tensor.detach())
    graph.replay()

    torch.testing.assert_close(replayed, both_passes(op.fused, inputs, lambda _: out_grads), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "names"), [(ops.dropout_add, NORM), (ops.softmax, SOFTMAX)], ids=["add", "softmax"]
)
def test_each_replay_draws_a_fresh_mask_that_both_passes_share(gpu, function, names):
    x = torch.ones(64, 256, device=gpu.device, requires_grad=True)

    def dropped():
        return both_passes(lambda x: function(x, dropout_p=0.5), {"x": x}, lambda outputs: [torch.ones_like(x)])

    graph, results = capture(gpu, names, dropped)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(results["output 0"] > 0)
        # Under either op, exactly the kept elements raise the sum.
        assert torch.equal(results["gradient of x"] > 0, masks[-1])

    assert not torch.equal(*masks)


def test_a_label_out_of_range_makes_a_replayed_loss_nan(gpu):
    hidden, weight, labels = gpu.normal((8, 32), BF16), gpu.normal((50, 32), BF16), gpu.integers(50, (8,))
    graph, loss = capture(gpu, LOSS, lambda: ops.linear_cross_entropy(hidden, weight, labels))

    labels[3] = 50
    graph.replay()

    assert loss.isnan()


def test_a_replayed_adamw_step_advances_and_reads_a_tensor_lr(gpu):
    replayed = gpu.leaf((5000,), FP32)
    plain = replayed.detach().clone().requires_grad_()
    replayed.grad = plain.grad = gpu.normal((5000,), FP32)
    lr = torch.tensor(0.1, device=gpu.device)
    captured, uncaptured = (mfuse.AdamW([parameter], lr=lr, max_grad_norm=1.0) for parameter in (replayed, plain))
    graph, _ = capture(gpu, CLIPPED_ADAMW, captured.step)
    uncaptured.step()  # to match the warm-up

    for _ in range(3):
        lr.mul_(0.5)
        plain.grad.copy_(gpu.normal((5000,), FP32))
        graph.replay()
        uncaptured.step()

    assert torch.equal(replayed, plain)
    assert captured.state[replayed]["step"] == 4
