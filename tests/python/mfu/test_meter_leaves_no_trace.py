"""To count FLOPs the Meter runs the forward once more, which the script must have no way to notice."""

import copy
import functools
import itertools
import os
import pickle
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import mfuse

pytestmark = pytest.mark.filterwarnings("error:mfuse.Meter")
WIDTH, LENGTH = 16, 8
COLLECTED = []


class Layer(nn.Linear):
    def __init__(self, extra):
        super().__init__(WIDTH, WIDTH)
        self.extra = extra

    def forward(self, x):
        return self.extra(super().forward(x))


def metered(extra, device="cpu"):
    model = Layer(extra).to(device)
    meter = mfuse.Meter(model, peak_tflops=1)
    model(torch.ones(2, LENGTH, WIDTH, device=device))
    meter.step(2 * LENGTH)
    return meter


def test_no_state_output_or_file_shows_a_second_forward(device, tmp_path, capfd):
    counter, numbers, generator = itertools.count(), (number for number in range(9)), torch.Generator()
    table = functools.cache(lambda _: torch.ones(()))
    states = []

    def busy(x):
        COLLECTED.append(x)
        table(next(counter)), next(numbers), torch.rand(1, generator=generator)
        states.append(generator.get_state())
        print("called", flush=True)
        with open(tmp_path / "log", "a") as log:
            log.write("called")
        return x

    assert metered(busy, device).flops_per_token == 4 * WIDTH**2
    assert (type(COLLECTED.pop()), COLLECTED) == (torch.Tensor, [])
    assert (next(counter), next(numbers), table.cache_info().currsize) == (1, 1, 1)
    assert torch.equal(generator.get_state(), *states)
    assert (capfd.readouterr().out, (tmp_path / "log").read_text()) == ("called\n", "called")


@pytest.mark.parametrize("how", ["removes a file", "crashes"])
def test_a_forward_that_cannot_run_twice_costs_only_the_count(tmp_path, how):
    (precious := tmp_path / "precious").touch()

    def harmful(x):
        if isinstance(x, FakeTensor):
            os.remove(precious) if how == "removes a file" else signal.raise_signal(signal.SIGKILL)
        return x

    with pytest.warns(UserWarning, match="flops_per_token="):
        assert metered(harmful).flops_per_token is None
    assert precious.exists()


@pytest.mark.parametrize("attention", ["sdpa", "flex"])
def test_a_forward_that_names_its_gpu_is_counted(device, attention):
    held = torch.ones(WIDTH, device=device)

    def on_a_gpu(x):
        if not (x.is_cuda or isinstance(x, FakeTensor)):
            return x
        x = (
            x.cuda().to("cuda") * held
            + torch.arange(WIDTH, device="cuda")
            + torch.tensor(1.0, device=torch.device("cuda", 0))
        )
        heads = x[:, None].half()
        if attention == "flex":
            return flex_attention.flex_attention(heads, heads, heads, lambda score, *_: score * 2)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(heads, heads, heads)

    assert metered(on_a_gpu, device).flops_per_token == 4 * WIDTH**2 + 12 * WIDTH * LENGTH


def doubling(_module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return 2 * inputs[0]


@pytest.mark.parametrize("convert", ["pickle", "deepcopy", "script"])
def test_a_converted_model_has_only_its_own_hooks(convert):
    if convert == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model, x = nn.Linear(WIDTH, WIDTH), torch.ones(2, LENGTH, WIDTH)
    handle = model.register_forward_pre_hook(doubling)
    meters = [mfuse.Meter(model, peak_tflops=1) for _ in range(2)]
    meters.pop().close()

    if convert == "script":
        assert torch.equal(torch.jit.script(model)(x), model(x))
    else:
        twin = copy.deepcopy(model) if convert == "deepcopy" else pickle.loads(pickle.dumps(model))
        assert (list(twin._forward_pre_hooks.values()), twin._forward_pre_hooks_with_kwargs) == ([doubling], {})
        assert torch.equal(twin(x), model(x))

    meters[0].step(2 * LENGTH)
    assert meters[0].flops_per_token == 4 * WIDTH**2
    meters[0].close()
    handle.remove()
    assert not model._forward_pre_hooks and not vars(model._forward_pre_hooks)


@pytest.mark.parametrize("convert", ["trace", "export", "strict export"])
def test_tracing_the_model_is_no_training_call(convert):
    if convert == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    model, x = nn.Linear(WIDTH, WIDTH), torch.ones(2, LENGTH, WIDTH)
    meter = mfuse.Meter(model, peak_tflops=1)

    if convert == "trace":
        traced = torch.jit.trace(model, x)
    else:
        lengths = ({1: torch.export.Dim.DYNAMIC},)
        traced = torch.export.export(model, (x,), dynamic_shapes=lengths, strict="strict" in convert).module()

    assert torch.equal(traced(x), model(x))
    meter.step(2 * LENGTH)
    assert meter.flops_per_token == 4 * WIDTH**2


@pytest.mark.gpu
def test_the_dtype_follows_an_autocast_for_the_gpu_inside_the_forward():
    weight = nn.Parameter(torch.ones(8 * WIDTH, WIDTH, device="cuda"))

    def mixed(x):
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(x, weight)

    assert metered(mixed, "cuda")._dtype == torch.bfloat16
