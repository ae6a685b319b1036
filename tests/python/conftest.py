import gc
import os
import sys

import pytest
import torch

from emulation import emulated_kernels
from mfuse._torch import inductor
from mfuse._torch.optim import StepCounter


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "exclusive_gpu: needs a GPU on which nothing else runs")
    config.addinivalue_line("markers", "inductor: really compiles its regions")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test makes
    if torch.cuda.is_available():
        os.environ["USE_HUB_KERNELS"] = "NO"  # or `from_pretrained` would download kernels for the GPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and this machine has none")
    if item.get_closest_marker("exclusive_gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("other workers share the GPU; `scripts/test --gpu` runs this test alone")
    # Tracing sets off full collections, each of which would take seconds to visit all that earlier tests have loaded.
    # Other folders test code that searches the collector's objects, and that takes another way once any are frozen.
    if item.path.parent.name in ("fusion", "training", "libraries"):
        gc.collect()
        gc.freeze()
    else:
        gc.unfreeze()


@pytest.fixture(autouse=True)
def _regions_run_as_traced(request, monkeypatch):
    """Regions are found and traced in every test. Compiling each takes seconds, so most tests run the trace itself."""
    if not request.node.get_closest_marker("inductor"):
        monkeypatch.setattr(inductor.Tracer, "compile", lambda _self, traced, _inputs: lambda given: traced(*given))


@pytest.fixture(autouse=True)
def _no_step_counter_stays():
    """A model whose mask was repaired counts optimizer steps until its next call, which in a test may never come."""
    yield
    hooks = sys.modules[torch.optim.Optimizer.__module__]._global_optimizer_post_hooks
    for key in [key for key, hook in hooks.items() if isinstance(hook, StepCounter)]:
        del hooks[key]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where a model runs: the CPU, with the ops' references, or the GPU, with the kernels."""
    return request.param


@pytest.fixture
def emulator():
    with emulated_kernels():
        yield


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """A device whose tensors go through the CUDA kernels: the GPU, or the CPU under the emulator."""
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("emulator")
    return "cpu"


@pytest.fixture
def nothing_held_back(monkeypatch):
    """What has yet to pass its tests on a GPU runs there."""
    monkeypatch.setattr("mfuse._runtime.held_back.features", set())


@pytest.fixture
def our_attention(monkeypatch):
    """Our attention kernel runs wherever it can, though cuDNN be faster."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("our attention kernel needs a Hopper GPU")
    monkeypatch.setenv("MFUSE_ATTENTION", "mfuse")


@pytest.fixture
def epilogues_at_any_size(monkeypatch):
    """Takes our own GEMMs also where cuBLAS would be faster."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("our GEMMs need a Hopper GPU")
    monkeypatch.setattr("mfuse.ops.linear.lm_head_epilogue.is_faster", lambda *sizes: True)
    monkeypatch.setattr("mfuse.ops.linear.mlp_epilogue.is_faster", lambda *sizes: True)
