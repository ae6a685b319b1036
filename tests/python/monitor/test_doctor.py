import json
import sys
import venv

import pytest
import torch

import fake_machine as fake
from command import run
from fake_machine import FakeMachine, a100, h100


@pytest.fixture
def machine(tmp_path):
    machine = FakeMachine(tmp_path)
    machine.environment["MFUSE_PYTHON"] = sys.executable
    return machine


def checks_of(machine, gpu=0, **options):
    checks = machine.json("doctor", **options)["checks"]
    return {check["name"]: (check["works"], check["detail"]) for check in checks if gpu in (check["gpus"] or [gpu])}


def test_everything_works_on_eight_h100s(machine):
    machine.become(*map(h100, range(8)))
    checks = machine.json("doctor")["checks"]
    of_gpus = {check["name"]: check["works"] for check in checks if check["gpus"] == list(range(8))}
    assert of_gpus == dict.fromkeys(["gpu", "nvml", "gpm", "cupti", "peak", "kernels"], True)
    of_the_machine = [check["name"] for check in checks if not check["gpus"]]
    assert of_the_machine == ["driver", "dcgm", "python", "torch", "transformers"]
    assert checks[0]["detail"] == "580.95.05, for CUDA 13.0"


def test_a_locked_down_a100_is_told_how_to_get_counters(machine):
    machine.become(a100(cupti={"errors": {"cuptiPmSamplingEnable": fake.INSUFFICIENT_PRIVILEGES}}), cuda_version=12040)
    checks = checks_of(machine)
    works = [checks[name][0] for name in ("nvml", "gpm", "cupti", "dcgm", "peak", "kernels")]
    assert works == [True, False, False, None, True, False]
    assert "NVreg_RestrictProfilingToAdminUsers=0" in checks["cupti"][1]
    assert "--dcgm URL" in checks["dcgm"][1]
    assert "312" in checks["peak"][1] and "580" in checks["kernels"][1]


def test_each_gpu_gets_its_own_answer(machine):
    odd = a100(1, name="Prototype\x1b[2J", capability=7)
    machine.become(h100(0), odd, h100(2, errors={"*": fake.GPU_IS_LOST}))
    done = machine.run("doctor")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    for start in ["gpm yes GPU 0:", "gpm no GPU 1:", "peak no GPU 1", "kernels no GPU 1: compute capability 7.0"]:
        assert any(line.startswith(start) for line in lines), start
    assert "nvml no GPU 2: the GPU does not answer (GPU is lost)" in lines
    assert any(line.startswith("transformers yes ") for line in lines)
    assert (done.returncode, "\x1b" in done.stdout) == (0, False)


def test_a_source_that_opens_and_gives_nothing_does_not_work(machine):
    machine.become(h100(gpm={}))
    assert checks_of(machine)["gpm"] == (False, "it opens, but gives no SM activity")


def test_without_a_driver_the_rest_is_still_checked(machine):
    machine.remove_driver()
    checks = checks_of(machine)
    assert (checks["driver"][0], "--replay" in checks["driver"][1], "gpu" in checks) == (False, True, False)
    assert sys.executable in checks["python"][1] and torch.__version__ in checks["torch"][1]


@pytest.mark.parametrize(
    ("version", "cuda", "works", "advice"),
    [
        ("2.9.1", "12.8", False, "needs 2.11 or newer"),
        ("2.11.0+cpu", None, False, "without CUDA"),
        ("2.16.3", "13.0", True, "for CUDA 13.0"),
        ("2.17.0a0+git1", "13.0", None, "tested up to 2.16"),
        ("3.0.0", "13.0", None, "tested up to 2.16"),
    ],
)
def test_torch_is_judged_without_being_imported(machine, tmp_path, version, cuda, works, advice):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit")
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    machine.remove_driver()
    found, detail = checks_of(machine, PYTHONPATH=str(tmp_path))["torch"]
    assert (found, version in detail, advice in detail) == (works, True, True)


@pytest.mark.parametrize(
    ("source", "works", "detail"),
    [
        ('__version__ = "4.57.1"', False, "4.57.1; mfuse needs 5.17 or newer"),
        ('__version__ = "5.17.0"', True, "5.17.0"),
        ('__version__ = "5.28.0.dev0"', None, "5.28.0.dev0; mfuse is tested up to 5.27, so check mfuse.explain(model)"),
        ("", None, "installed, but it does not state its version"),
    ],
)
def test_transformers_is_judged_without_being_imported(machine, tmp_path, source, works, detail):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text(f"raise SystemExit\n{source}\n")
    machine.remove_driver()
    assert checks_of(machine, PYTHONPATH=str(tmp_path))["transformers"] == (works, detail)


def test_a_python_without_either_library(machine, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    machine.remove_driver()
    checks = checks_of(machine, MFUSE_PYTHON=str(tmp_path / "bare/bin/python"), PYTHONPATH="")
    assert [(checks[name][0], checks[name][1][:13]) for name in ("torch", "transformers")] == [
        (False, "not installed"),
        (None, "not installed"),
    ]


def test_the_versions_that_the_tests_run_on_count_as_tested(machine):
    machine.remove_driver()
    checks = checks_of(machine)
    assert checks["transformers"][0] and "mfuse" not in checks["torch"][1]


@pytest.mark.parametrize("python", ["no-such-python", "false"])
def test_a_python_that_does_not_run_is_a_finding(machine, python):
    machine.remove_driver()
    works, detail = checks_of(machine, MFUSE_PYTHON=python)["python"]
    assert (works, f"{python} does not run" in detail) == (False, True)


@pytest.mark.gpu
def test_doctor_on_a_real_gpu():
    done = run("doctor", "--json")
    assert done.returncode == 0, done.stderr
    working = {check["name"] for check in json.loads(done.stdout)["checks"] if check["works"]}
    assert working >= {"driver", "gpu", "nvml", "kernels"}, done.stdout
