"""Python's view of the C headers: it is current, the compiler agrees with it, and the kernels keep to their marks."""

import collections
import ctypes
import inspect
import itertools
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import experts_cases
import modulation_cases
import pytest
import torch
from op_catalog import OPS
from op_target import BF16, FP32

import mfuse
from mfuse import ops
from mfuse._runtime import abi, launch, limits
from mfuse._runtime import kernels as launchers
from mfuse._runtime.annotation import Label
from mfuse._runtime.layout import Layout
from mfuse.ops import mlp, norm
from mfuse.ops.attention import flash, mask_guard
from mfuse.ops.attention.masks import KeyRanges
from mfuse.ops.attention.sm90 import Settings
from mfuse.ops.delta.gated_norm import gated_norm
from mfuse.ops.delta.gates import decay_gates
from mfuse.ops.fp8 import mlp as fp8_mlp
from mfuse.ops.head_parts import join_heads
from mfuse.ops.output_gate import gate_output
from mfuse.ops.qk_norm_rope import Spec, qk_norm_rope
from mfuse.ops.rotary import Pairs, rotate

ROOT = Path(__file__).parents[3]
GENERATOR = ROOT / "scripts/generate_bindings.py"
STRUCTS = [each for each in vars(abi).values() if inspect.isclass(each) and ctypes.Structure in each.__bases__]
KERNELS = launch.Kernel.__subclasses__()


def c_name(structure):
    return "mfuse" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), structure.__name__)


def assert_compiler_agrees(claims):
    generator = runpy.run_path(str(GENERATOR))
    headers = *generator["HEADERS"], generator["LIMITS"]
    lines = [f'#include "{each}"' for each in ("cstddef", "iterator", "type_traits", *headers)]
    source = "\n".join([*lines, *(f"static_assert({claim});" for claim in claims)])
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_the_generated_files_are_current():
    checked = subprocess.run([sys.executable, GENERATOR, "--check"], capture_output=True, text=True)

    assert (checked.returncode, checked.stderr) == (0, "")


def claims_about(structure):
    yield f"sizeof({c_name(structure)}) == {ctypes.sizeof(structure)}"
    for name, kind in structure._fields_:
        member, element = f"{c_name(structure)}::{name}", kind._type_ if issubclass(kind, ctypes.Array) else kind
        declared = f"std::remove_extent_t<decltype({member})>"
        yield f"offsetof({c_name(structure)}, {name}) == {getattr(structure, name).offset}"
        yield f"sizeof({member}) == {ctypes.sizeof(kind)}"
        if element in (ctypes.c_void_p, ctypes.c_char_p):
            yield f"std::is_pointer_v<{declared}>"
        else:
            expected = {ctypes.c_int64: "int64_t", ctypes.c_double: "double"}.get(element) or c_name(element)
            yield f"std::is_same_v<{declared}, {expected}>"


def test_offsets_sizes_types_and_constants_are_the_compilers():
    constants = [f"MFUSE_{name} == {value}" for name, value in vars(abi).items() if type(value) is int]

    assert abi.AttentionArgs in STRUCTS and "MFUSE_BFLOAT16 == 2" in constants
    assert_compiler_agrees([*constants, *itertools.chain.from_iterable(map(claims_about, STRUCTS))])


def test_the_limits_are_the_compilers():
    claims = []
    for name, value in filter(lambda item: item[0].isupper(), vars(limits).items()):
        constant = "mfuse::limits::k" + name.title().replace("_", "")
        if isinstance(value, tuple):
            claims.append(f"std::size({constant}) == {len(value)}")
            claims += (f"{constant}[{at}] == {launch.DTYPE_CODES.get(each, each)}" for at, each in enumerate(value))
        else:
            claims.append(f"{constant} == {value}")

    assert "mfuse::limits::kAttentionMaxHeadSize == 512" in claims
    assert_compiler_agrees(claims)


Gating = collections.namedtuple("Gating", [name for name, _ in abi.Gating._fields_])


def distinct_arguments(kernel, numbers):
    """For each of a launcher's fields, a value that no other has."""

    def tensor():
        return torch.empty(2, 2, 2, 2 * next(numbers), dtype=BF16)[..., :2]

    makers = dict.fromkeys(("torch.Tensor | None", "torch.Tensor", "torch.Tensor | int | None"), tensor)
    makers |= {"int": numbers.__next__, "float": lambda: next(numbers) + 0.5}
    for name, parameter in inspect.signature(kernel).parameters.items():
        kind = inspect.formatannotation(parameter.annotation)
        if name == "formula":
            yield name, norm.Formula(*itertools.islice(numbers, len(norm.Formula._fields)))
        elif name == "gating":
            yield name, Gating(*itertools.islice(numbers, len(Gating._fields)))
        elif sequence := re.search(r"Sequence\[(.*)\]", kind):
            yield name, [makers[sequence[1]]() for _ in range(2)]
        elif parameter.default is parameter.empty:
            yield name, makers[kind]()


def assert_holds(found, given):
    if isinstance(given, list):
        for each, value in zip(found, given, strict=False):
            assert_holds(each, value)
        assert not any(bytes(found)[len(given) * ctypes.sizeof(found._type_) :])
    elif isinstance(found, abi.Tensor):
        assert (found.data, found.dtype, *found.stride) == (given.data_ptr(), abi.BFLOAT16, *given.stride()[:3])
    elif isinstance(given, norm.Formula | Gating):
        assert {name: getattr(found, name) for name, _ in found._fields_} == given._asdict()
    else:
        assert found == (given.data_ptr() if isinstance(given, torch.Tensor) else given)


@pytest.mark.parametrize("kind", KERNELS, ids=lambda kind: kind.name)
def test_a_launcher_puts_each_argument_in_the_field_of_its_name(kind, monkeypatch):
    kernel, sent = kind(Label("test")), []
    monkeypatch.setattr(kernel, "function", lambda: lambda arguments, stream: sent.append(arguments))
    monkeypatch.setattr(launch, "current_stream", lambda device: None)
    given = dict(distinct_arguments(kernel, itertools.count(1)))

    kernel(**given)

    (structure,) = (each for each in STRUCTS if Layout(each).fields == kind.layout.fields)
    found, shape = structure.from_buffer_copy(*sent), list(given.pop("like").shape)
    assert found.size == len(sent[0]) == ctypes.sizeof(structure)
    assert list(getattr(found, "shape", shape)) == shape
    for name, value in given.items():
        owner, _, member = name.rpartition("_") if name.startswith("dropout_") else (None, None, name)
        assert_holds(getattr(getattr(found, owner) if owner else found, member), value)


def test_a_struct_is_filled_by_name():
    layout = Layout(abi.CastArgs)

    found = abi.CastArgs.from_buffer_copy(layout.pack(*layout.words(counts=[5, 6], dtype=2)))

    assert (found.size, list(found.counts[:3]), found.dtype) == (0, [5, 6, 0], 2)
    with pytest.raises(ValueError, match="counts holds 12 words, not 13"):
        layout.words(counts=[1] * 13)


NEW_OP = """
#include "mfuse/kernels.h"
typedef struct {{ int64_t size, shape[4]; mfuse_tensor x, out; const float* factor; {scale} scale; }} mfuse_new_op_args;
mfuse_status mfuse_new_op(const mfuse_new_op_args* args, void* stream) {marks};
"""


def generate_with_new_op(root, marks, scale="double"):
    shutil.copytree(ROOT / "include", root / "include")
    shutil.copytree(ROOT / "src/kernels", root / "src/kernels")
    for folder in ("scripts", "python/mfuse/_runtime"):
        (root / folder).mkdir(parents=True)
    (root / "include/mfuse/new_op.h").write_text(NEW_OP.format(marks=marks, scale=scale))
    return subprocess.run([sys.executable, shutil.copy(GENERATOR, root / "scripts")], capture_output=True, text=True)


def test_a_header_entry_is_enough_for_a_launcher(tmp_path):
    assert generate_with_new_op(tmp_path, "MFUSE_READS(x, factor) MFUSE_WRITES(out)").stderr == ""

    generated = (tmp_path / "python/mfuse/_runtime/kernels.py").read_text()
    assert "class NewOp(Kernel)" in generated
    assert "x: Tensor | None, out: Tensor | None, factor: Pointer, scale: float" in generated


@pytest.mark.parametrize(
    ("marks", "scale", "complaint"),
    [
        ("", "double", "mfuse_new_op needs MFUSE_READS and MFUSE_WRITES"),
        ("MFUSE_READS(x) MFUSE_WRITES(out)", "double", "no call reads or writes factor"),
        ("MFUSE_READS(x, factor, scale) MFUSE_WRITES(out)", "double", "marks scale, which is no address"),
        ("MFUSE_READS(x) MFUSE_WRITES(out, factor)", "double", "cannot write to factor, which is const"),
        ("MFUSE_READS(x, factor) MFUSE_WRITES(out)", "int", "scale is not eight bytes wide"),
    ],
)
def test_a_faulty_header_entry_is_refused(tmp_path, marks, scale, complaint):
    generated = generate_with_new_op(tmp_path, marks, scale)

    assert generated.returncode == 1
    assert complaint in generated.stderr


@pytest.fixture
def watched(monkeypatch):
    """Fails a launch that changes a tensor which it is marked only to read. It is the set of the kernels seen."""
    seen, real = set(), launch.Kernel.launch

    def checked(kernel, like, words, *rest):
        written = {id(each) for each in kernel.written(words)}
        read = [each for each in words if isinstance(each, torch.Tensor) and id(each) not in written]
        before = [each.detach().clone() for each in read]
        real(kernel, like, words, *rest)
        torch.testing.assert_close([each.detach() for each in read], before, rtol=0, atol=0, equal_nan=True)
        seen.add(kernel.name)

    monkeypatch.setattr(launchers, "encoder_for", lambda like: launch._BY_TENSOR)
    monkeypatch.setattr(launch.Kernel, "launch", checked)
    return seen


def attention_with_a_wrong_guess(query, key, value):
    def attend(q, k, v, sinks, spans, seed):
        return flash.attend(q, k, v, KeyRanges(True), 0.25, 0.125, seed=seed)

    hidden, alarm = ~torch.eye(8, dtype=torch.bool, device=query.device), mask_guard.new_alarm(query.device)
    guess = mask_guard.Assumption(mask_guard.Form.BAND, True, ctypes.addressof(alarm))
    masking, how = mask_guard.Masking(-torch.inf), Settings(0.25, True, 0, 0.125, 0.0, False)
    return mask_guard.guarded(attend, (query, key, value, None), hidden, None, guess, masking, how)[0]


@pytest.mark.usefixtures("our_attention", "epilogues_at_any_size")
def test_kernels_write_only_where_their_marks_say(kernels, watched):
    def leaves(*shapes):
        return [kernels.leaf(shape, BF16) for shape in shapes]

    heads, table = (1, 2, 8, 64), kernels.normal((8, 64), FP32)
    calls = [partial(op.fused, **op.inputs(kernels, (2, 5, 16), BF16)) for op in OPS.values()]
    calls += [
        partial(attention_with_a_wrong_guess, *leaves(heads, heads, heads)),
        partial(qk_norm_rope, *leaves(heads, (64,)), table, table, Spec(norm.Formula(norm.RMS_NORM, 1e-6), Pairs(64))),
        partial(rotate, *leaves(heads), table[:, :32], table[:, :32], Pairs(32, start=32)),
        partial(join_heads, *leaves(heads, (1, 1, 8, 16)), False),
        partial(modulation_cases.ours, **modulation_cases.draw(kernels, "both", (2, 5, 16))),
        partial(gate_output, *leaves(heads, heads)),
        partial(ops.feed_forward, *leaves((5, 16), (32, 16), (16, 32)), "silu", bias=leaves((32,))[0]),
        partial(
            fp8_mlp.feed_forward, mlp.Spec(BF16, "silu", 1), *leaves((5, 16), (16,), (16,), (16, 16), (16,), (32, 16))
        ),
        partial(ops.linear_cross_entropy, *leaves((5, 16), (37, 16)), kernels.integers(37, (5,))),
        partial(ops.linear_log_probs, *leaves((5, 16), (37, 16)), kernels.integers(37, (5,))),
        partial(ops.causal_conv, *leaves((1, 5, 16), (16, 4), (16,))),
        partial(ops.gated_delta_rule, *leaves(heads, heads, heads, heads[:3], heads[:3])),
        partial(gated_norm, *leaves((5, 16), (5, 16), (16,)), norm.Formula(norm.RMS_NORM, 1e-6)),
        lambda: sum(decay_gates(*leaves((1, 5, 4), (4,), (4,), (1, 5, 4)), FP32)[0]),
    ]
    for is_sorted in (False, True):
        inputs = experts_cases.draw(kernels, "separate", BF16, is_sorted)
        calls.append(partial(experts_cases.ours, **inputs, activation="silu"))
    for call in calls:
        results = call()
        (2 * (results[0] if isinstance(results, tuple) else results).sum()).backward()
    weight, rounded = kernels.leaf((9,), FP32), kernels.normal((9,), BF16)
    launchers.Cast(Label("cast"))(weight, sources=[weight], targets=[rounded], counts=[9], dtype=abi.BFLOAT16)
    weight.grad = torch.ones_like(weight)
    mfuse.AdamW([weight], max_grad_norm=1.0).step()

    c_only = {"normed_rope_forward", "normed_rope_backward"}  # special cases of qk_norm
    assert watched | {"cublaslt_gemm"} == {kind.name for kind in KERNELS} - c_only
