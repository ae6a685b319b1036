import pytest
from op_target import Target


@pytest.fixture
def kernels(kernel_device):
    """The kernels, on the GPU and under the emulator."""
    return Target(kernel_device, runs_kernels=True)


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """The kernels, and also the CPU references, which are held to the same rule."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return Target("cuda" if request.param == "cuda" else "cpu", runs_kernels=request.param != "reference")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """For what the emulator lacks, or would take too long over."""
    return Target(request.param, runs_kernels=True)


@pytest.fixture
def flash(kernels, our_attention):
    """Our attention kernel, on a Hopper GPU and as the emulator's plain loops."""
    return kernels


@pytest.fixture
def hopper(gpu, our_attention):
    return gpu
