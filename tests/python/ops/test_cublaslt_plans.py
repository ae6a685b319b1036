"""Plans against tests/fakes/cublaslt.cpp, which logs each call and multiplies on the CPU."""

import copy
import ctypes
import gc
import itertools
import os
import types
from pathlib import Path

import pytest
import torch
from op_target import BF16, FP16, FP32

import mfuse
from families import watch_families
from mfuse._runtime import launch
from mfuse.ops.linear import cublaslt, fp8_cast, fp8_gemm
from zoo import IN_HOUSE, make_batch
from zoo.agreement import run_step

GPU = torch.device("cuda", 0)


@pytest.fixture
def fake(emulator, monkeypatch):
    if not (folder := os.environ.get("MFUSE_FAKE_LIBRARIES")):
        pytest.skip("MFUSE_FAKE_LIBRARIES does not name the fakes' folder; scripts/test builds them")
    path = Path(folder) / "libcublasLt-fake.so"
    native = ctypes.CDLL(str(path))
    native.fake_cublaslt_take_log.restype = ctypes.c_char_p
    monkeypatch.setattr(cublaslt, "_library_path", lambda: os.fsencode(path))
    monkeypatch.setattr(cublaslt, "_shared_plan", cublaslt._shared_plan.__wrapped__)
    gc.collect()
    native.fake_cublaslt_take_log()

    def calls():
        return [line.split() for line in native.fake_cublaslt_take_log().decode().splitlines()]

    return types.SimpleNamespace(calls=calls, clock=native.fake_cublaslt_clock)


def whole_numbers(rows, columns, dtype, *, column_major=False):
    """Small ones, whose sums are exact in any order, in a matrix with gaps."""
    generator = torch.Generator().manual_seed(rows + columns)
    outer, inner = (columns, rows) if column_major else (rows, columns)
    matrix = torch.randint(-2, 3, (outer, inner + 8), generator=generator).to(dtype)[:, :inner]
    return matrix.t() if column_major else matrix


def plan_for(*operands):
    matrices = (None if t is None else cublaslt.Matrix(tuple(t.shape), t.stride(), t.dtype) for t in operands)
    return cublaslt._shared_plan(GPU, *matrices)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, BF16), (FP16, FP16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize(("a_by_columns", "b_by_columns"), list(itertools.product([False, True], repeat=2)))
def test_each_layout_gives_the_result(fake, dtype, out_dtype, a_by_columns, b_by_columns):
    a = whole_numbers(8, 16, dtype, column_major=a_by_columns)
    b = whole_numbers(16, 24, dtype, column_major=b_by_columns)
    bias, out = whole_numbers(1, 24, out_dtype)[0], whole_numbers(8, 24, out_dtype)

    plan_for(a, b, bias, out).launch(a, b, bias, out)
    plan_for(a, b, None, out).launch(a, b, None, out, accumulate=True)

    assert torch.equal(out.float(), 2 * a.float() @ b.float() + bias)


def test_a_linear_layer_is_described_as_cublaslt_documents_it(fake):
    x, weight, bias, out = (torch.zeros(size, dtype=BF16) for size in [(8, 16), (24, 16), (24,), (8, 24)])

    plan_for(x, weight.t(), bias, out)

    made = [[word for word in call if word[0] != "#"] for call in fake.calls() if call[0] != "Create"]
    assert [" ".join(call) for call in made if not call[0].endswith("Destroy")] == [
        "MatrixLayoutCreate 14 16 8 16",  # CUDA_R_16BF, rows, columns, leading dimension
        "MatrixLayoutCreate 14 16 24 16",
        "MatrixLayoutCreate 14 24 8 24",
        "MatmulDescCreate 68 0",  # CUBLAS_COMPUTE_32F, CUDA_R_32F
        "MatmulDescSetAttribute 3 1 4",  # TRANSA, its value, its size
        "MatmulDescSetAttribute 4 0 4",  # TRANSB
        "MatmulDescSetAttribute 7 4 4",  # EPILOGUE_BIAS
        "MatmulPreferenceCreate",
        "MatmulPreferenceSetAttribute 1 33554432 8",  # MAX_WORKSPACE_BYTES
        "MatmulPreferenceSetAttribute 3 2 4",  # REDUCTION_SCHEME_COMPUTE_TYPE
        *(f"MatmulPreferenceSetAttribute {operand} 16 4" for operand in range(5, 9)),  # MIN_ALIGNMENT
        "MatmulAlgoGetHeuristic 1",
    ]


def square(size=16):
    return torch.zeros(size, size, dtype=BF16)


@pytest.mark.parametrize(
    ("operands", "reason"),
    [
        ((square(), square(), None, square()), None),
        ((square(), square(32)[::2, ::2], None, square()), "must be row-major or column-major"),
        ((square(), square(), None, square().t()), "out must be row-major"),
        ((square(12), square(12), None, square(12)), "cublasLtMatmulAlgoGetHeuristic failed with status 15"),
    ],
)
def test_a_plan_or_a_refusal_leaves_no_descriptor_behind(fake, operands, reason):
    has_plan = plan_for(*operands) is not None

    calls = fake.calls()
    assert has_plan if reason is None else not has_plan and reason in launch.last_error()
    created, destroyed = (
        sorted(call[1] for call in calls if call[0].endswith(end) and call[0] != end) for end in ("Create", "Destroy")
    )
    assert created == destroyed != []


def test_timing_takes_the_fastest_algorithm_that_gives_the_same_bits(fake, monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = fake.clock()

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Event(False))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cublaslt, "MIN_TIMED_FLOPS", 0)
    monkeypatch.setattr(cublaslt, "_FLOPS_PER_SAMPLE", 1)
    monkeypatch.setattr(cublaslt._Budget, "spent", 0.0)
    a, b, out = whole_numbers(16, 16, BF16), whole_numbers(16, 16, BF16), square()
    plan = plan_for(a, b, None, out)

    plan.choose_fastest(a, b, None, out)

    algorithms = [int(call[-4]) for call in fake.calls() if call[0] == "Matmul"]
    assert algorithms[:4] == [0, 2, 3, 4]  # 1 splits K otherwise
    assert set(algorithms[4:]) == {0, 3, 4}  # 2 is inexact
    assert (algorithms[-1], plan.workspace_bytes) == (3, 4096)
    assert torch.equal(out, a @ b)


def test_a_replay_launches_its_gemms_through_plans(fake, monkeypatch):
    specimen, batch = IN_HOUSE["plain_gpt"], make_batch("cpu", seq=8)
    expected = run_step(specimen.step, mfuse.fuse(specimen.build()), batch, autocast=True)
    torch.compiler.reset()
    monkeypatch.setattr(cublaslt, "plan_for", lambda _device, *matrices: cublaslt._shared_plan(GPU, *matrices))
    model = mfuse.fuse(specimen.build())
    run_step(specimen.step, model, batch, autocast=True)
    gc.collect()
    fake.calls()

    step = run_step(specimen.step, model, batch, autocast=True)

    coverage = mfuse.explain(model).coverage
    assert coverage.replayed == coverage.blocks
    assert [call[0] for call in fake.calls()].count("Matmul") == 4 * 3 * coverage.blocks  # layers, GEMMs of each
    for name, grad in expected.gradients.items():
        assert (step.gradients[name] - grad).norm() <= 2**-6 * grad.norm(), name


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.ModuleList(torch.nn.Linear(16, 16, bias=False) for _ in range(2)).requires_grad_(False)
        self.downs, self.ups = (
            torch.nn.ModuleList(torch.nn.Linear(*sizes, bias=False) for _ in range(2)) for sizes in ((16, 8), (8, 16))
        )

    def forward(self, x):
        gate, up = (self.frozen[i](x) + self.ups[i](self.downs[i](x)) * 1.5 for i in range(2))
        return torch.nn.functional.silu(gate) * up


def test_all_of_loras_gemms_are_plans_also_at_a_length_that_was_never_recorded(fake, monkeypatch):
    monkeypatch.setattr(cublaslt, "plan_for", lambda _device, *matrices: cublaslt._shared_plan(GPU, *matrices))
    torch.manual_seed(0)
    eager = torch.nn.Sequential(Adapted(), Adapted()).bfloat16()
    fused, served = mfuse.fuse(copy.deepcopy(eager)), watch_families(monkeypatch)

    def gradients(model, length):
        x = whole_numbers(2 * length, 16, BF16).reshape(2, length, 16).contiguous().requires_grad_()
        inputs = [x, *(each for each in model.parameters() if each.requires_grad)]
        return torch.cat([grad.float().flatten() for grad in torch.autograd.grad(model(x).sum(), inputs)])

    for length in (3, 4, 9, 5, 6, 8, 7):
        gradients(fused, length)
    fake.calls(), served.clear()
    found, expected = gradients(fused, 11), gradients(eager, 11)

    assert served and [call[0] for call in fake.calls()].count("Matmul") == 2 * (5 + 8)
    assert (found - expected).norm() <= 2**-5 * expected.norm()


def test_an_fp8_plan_gets_each_operands_scale_and_sums_fast_only_in_the_forward_pass(fake, monkeypatch):
    monkeypatch.setattr(cublaslt, "plan_for", lambda _, *matrices: cublaslt._shared_plan(GPU, *matrices))
    a, b, bias = whole_numbers(8, 16, BF16) * 4, whole_numbers(16, 32, BF16) / 8, whole_numbers(1, 32, BF16)[0]
    right = fp8_cast.cast_weights([b], fp8_cast.Layouts(False, True))
    for fp8, is_fast in ((fp8_cast.E4M3, "1"), (fp8_cast.E5M2, "0")):
        left = fp8_cast.cast(a, fp8, fp8_cast.Layouts(True, False))[0]

        out = fp8_gemm.gemm(left, right, BF16, bias, torch.ones(8, 32, dtype=BF16))

        torch.testing.assert_close(out, a @ b + bias + 1)
        settings = {call[2]: call[3:] for call in fake.calls() if call[0] == "MatmulDescSetAttribute"}
        assert settings["25"] == [is_fast, "1"]  # FAST_ACCUM, in one byte
        assert [settings[each][0] for each in ("17", "18")] == [str(each.scale.data_ptr()) for each in (right, left)]
