"""The CMake package in the installed wheel. scripts/check-install tries the other ways of installing."""

import os
import shutil
from pathlib import Path

import pytest

import mfuse
from command import REPOSITORY, run


def test_the_cpp_example_links_against_the_wheel(tmp_path):
    path = os.pathsep.join([str(REPOSITORY / "build/tools/bin"), os.environ["PATH"]])
    cmake = shutil.which("cmake", path=path)
    if cmake is None:
        pytest.skip("needs CMake")
    prefix = f"-DCMAKE_PREFIX_PATH={Path(mfuse.__file__).parent}"
    for arguments in (
        ["-S", REPOSITORY / "examples/cpp", "-B", tmp_path, "-G", "Ninja", prefix],
        ["--build", tmp_path],
    ):
        done = run(*arguments, program=cmake, PATH=path)
        assert done.returncode == 0, done.stdout + done.stderr

    flops_per_token = 6 * 1.3e9 + 12 * 24 * 16 * 128 * 2048
    assert run("a100", 20000, program=tmp_path / "job_mfu").stdout == f"MFU {20000 * flops_per_token / 312e12:.1%}\n"
    assert run("z9000", 20000, program=tmp_path / "job_mfu").returncode == 2
