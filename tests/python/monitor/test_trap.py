import json
import signal
import subprocess

import pytest

import fake_machine as fake
from command import BINARY, run
from fake_machine import FakeMachine, h100


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--source", "nvml"], "gpm or cupti"),
        (["--seconds", "0"], "--seconds takes"),
        (["--seconds", "nan"], "--seconds takes"),
        (["--seconds", "1e9"], "--seconds takes"),
        (["--gpu", "2"], "there is no GPU 2"),
        (["--gpu=-1"], "there is no GPU -1"),
    ],
)
def test_wrong_options_are_named(machine, arguments, words):
    machine.become(h100(0), h100(1))
    done = machine.run("trap", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"errors": {"*": fake.GPU_IS_LOST}}, "GPU is lost"),
        ({"instances": [{"id": 1}]}, "split by MIG"),
        ({"hidden_from_cuda": True}, "CUDA_VISIBLE_DEVICES"),
        ({"processes": [{"pid": 1}]}, "GPU 1 is in use"),
        ({}, "a driver of release 580"),  # The fake driver runs no kernels.
    ],
)
def test_a_gpu_that_cannot_run_the_loads_is_refused(machine, changes, words):
    machine.become(h100(0), h100(1, **changes))
    done = machine.run("trap", "--gpu", 1)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr


def test_trap_without_a_driver(machine):
    machine.remove_driver()
    done = machine.run("trap")
    assert (done.returncode, "no NVIDIA driver" in done.stderr) == (1, True)


def trap_loads(*arguments, **environment):
    done = run("trap", "--json", "--seconds", 1, *arguments, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["loads"]


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
@pytest.mark.parametrize("arguments", [[], ["--source", "cupti"]])
def test_full_utilization_hides_three_different_loads(arguments):
    loads = trap_loads(*arguments)
    assert [load["verdict"] for load in loads] == ["few-sms", "memory-bound", "healthy"]
    assert min(load["gpu_utilization"] for load in loads) > 0.9
    assert "by cuBLAS" in loads[2]["description"]
    # At the power limit the clock dips between GPM's readings, so its estimate runs high: by 8 points on an H200.
    assert -0.05 < loads[2]["mfu_estimated"] - loads[2]["mfu"] < (0.05 if "cupti" in arguments else 0.1)


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
def test_a_labelled_kernel_stands_in_for_cublas(tmp_path):
    gemm = trap_loads(MFUSE_CUBLAS_LIBRARY=str(tmp_path / "none"))[2]
    assert "standing in" in gemm["description"]
    assert gemm["tensor_active"] > 0.3 and 0.3 < gemm["mfu"] < 1.1


@pytest.mark.gpu
@pytest.mark.exclusive_gpu
def test_ctrl_c_stops_a_load():
    with subprocess.Popen([BINARY, "trap", "--seconds", "60"], stderr=subprocess.PIPE, text=True) as trap:
        assert any(line.startswith("Running") for line in trap.stderr)
        trap.send_signal(signal.SIGINT)
        assert trap.wait(timeout=20) == -signal.SIGINT
