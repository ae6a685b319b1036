"""A function that is the gated delta rule is swapped for the op, and any other runs as written."""

import copy
import functools
import gc
import importlib.util
import pickle
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import delta_libraries
import delta_models
import mfuse
from delta_models import HEADS, K_DIM, V_DIM, WIDTH, Block, Model, by_token, with_a_quirk
from mfuse._runtime import backend
from mfuse.fusion.capture import dynamo_capture
from mfuse.fusion.delta_rule import recognition
from mfuse.fusion.delta_rule.proof import Operand, prove
from mfuse.fusion.delta_rule.reads import Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.ops.delta import rule as delta_rule
from zoo.agreement import StepResult, assert_steps_agree, assert_steps_identical, gradients_of

KIND = "linear-attention"


def step(model, length=20, batch=2, **keywords):
    model.zero_grad()
    torch.manual_seed(length)
    x, upstream = (torch.randn(batch, length, WIDTH).to(next(model.parameters())) for _ in range(2))
    output = model(x.requires_grad_(), **keywords)
    output.backward(upstream)
    return StepResult({"output": output.detach()}, gradients_of(model) | {"input": x.grad})


def records(model, table):
    return [each for each in mfuse.explain(model).to_dict()[table] if each["kind"] == KIND]


def assert_swapped(model):
    explanation = mfuse.explain(model)
    assert len(records(model, "fused")) == explanation.coverage.captured == len(model.blocks), explanation
    assert not records(model, "skipped") and not explanation.graph_breaks, explanation


def assert_left(model, reason):
    skipped = records(model, "skipped")
    assert not records(model, "fused") and len(skipped) == len(model.blocks), mfuse.explain(model)
    assert all(reason in each["reason"] for each in skipped), skipped


def compared(eager, *lengths):
    fused = mfuse.fuse(copy.deepcopy(eager))
    for length in lengths or [20]:
        assert_steps_agree(step(fused, length), step(eager, length))
    return fused


def counted(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, spy := mock.Mock(wraps=getattr(owner, name)))
    return spy


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class ByGlobal(Block):
    def mix(self, *operands):
        return delta_models.by_token(*operands)


class ByMethod(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.recurrence = delta_models.Recurrence(0.3)

    def mix(self, *operands):
        return self.recurrence.run(*operands)


class ByStaticMethod(Block):
    recurrence = staticmethod(by_token)

    def mix(self, q, k, v, g, beta):
        return self.recurrence(q, q, v, beta=beta, g=g)


class HeadsFirst(Block):
    def mix(self, q, k, v, g, beta):
        return (
            self.rule(q, k, v, beta, g).transpose(1, 2).view(len(q), -1).view(len(q), HEADS, -1, V_DIM).transpose(1, 2)
        )


class WithState(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.initial = nn.Parameter(torch.randn(HEADS, K_DIM, V_DIM))

    def mix(self, *operands):
        out, final = self.rule(*operands, initial_state=self.initial.expand(len(operands[0]), -1, -1, -1))
        return out + final.mean(-2)[:, None]


class Checkpointed(Block):
    def mix(self, *operands):
        return torch.utils.checkpoint.checkpoint(self.whole, *operands, use_reentrant=False)

    def whole(self, *operands):
        return self.rule(*operands)[0]


SPELLINGS = {
    "a global": lambda: Model(block=ByGlobal),
    "a static method, with the queries as keys": lambda: Model(block=ByStaticMethod),
    "a decorator": lambda: Model(decorated(by_token)),
    "compiler.disable": lambda: Model(torch.compiler.disable(by_token)),
    "a partial": lambda: Model(functools.partial(with_a_quirk, quirk="none")),
    "in place": lambda: Model(delta_models.in_place, HeadsFirst),
    "both states": lambda: Model(block=WithState),
    "inside a checkpoint": lambda: Model(block=Checkpointed),
    "under a function that changes its operands": lambda: Model(delta_models.around_the_rule),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_in_house_recurrence_is_swapped(spelling, device):
    assert_swapped(compared(SPELLINGS[spelling]().to(device), 70))


def test_one_proof_and_two_graphs_serve_all_layers_and_lengths(monkeypatch, kernel_device):
    proofs, graphs = counted(monkeypatch, recognition, "prove"), counted(monkeypatch, dynamo_capture, "rewrite")

    fused = compared(Model().to(kernel_device), 20, 30, 3, 66, 66, 64, 65, 66)

    assert_swapped(fused)
    assert (proofs.call_count, graphs.call_count, mfuse.explain(fused).coverage.replayed) == (1, 2, 2)


def test_the_results_have_the_dtypes_of_the_function():
    class Returning(HeadsFirst):
        def forward(self, x):
            q, k, v, g, beta = self.operands(x)
            return self.rule(q, k, v, beta, g), by_token(q.float(), k, v, g, beta)

    eager, x = Returning(delta_models.in_place, 1).bfloat16(), torch.randn(2, 20, WIDTH).bfloat16()
    fused = mfuse.fuse(copy.deepcopy(eager))

    (wide, (narrow, state)), expected = fused(x), eager(x)

    assert (wide.dtype, narrow.dtype, state.dtype) == (torch.float32, torch.bfloat16, torch.float32)
    assert not torch.equal(wide, wide.bfloat16().float())
    torch.testing.assert_close((wide, (narrow, state)), expected, rtol=0.02, atol=0.01)
    assert len(records(fused, "fused")) == 2


def test_an_operand_may_be_overwritten_after_the_call():
    class Overwriting(Block):
        def mix(self, q, k, v, g, beta):
            v = v.bfloat16()
            out, _ = self.rule(q, k, v, g, beta)
            return out + v.mul_(0)

    eager = Model(block=Overwriting)
    fused = mfuse.fuse(copy.deepcopy(eager))

    torch.testing.assert_close(step(fused).gradients, step(eager).gradients, rtol=0.01, atol=0.01)
    assert len(records(fused, "fused")) == 2


# Near misses

ELSEWHERE = "something else for long sequences"
DIFFERS = "is not the gated delta rule"
QUIRKS = {
    "a clamp": "calls clamp",
    "a threshold": "compares a tensor's values",
    "a clamp by a root": "takes a root",
    "F.normalize": "calls normalize",
    "another epsilon": "epsilon of 1e-05",
    "only the keys normalised": DIFFERS,
    "twice beta": DIFFERS,
    "a scale by length": DIFFERS,
    "a read before the decay": DIFFERS,
    "detach": "calls detach",
    "dropout": "calls dropout",
    "a rounded state": "down to torch.bfloat16",
    "fp64": "computes in torch.float64",
    "a side effect": "reads a list",
    "a write to an argument": "write to one of its arguments",
    "a branch on values": "calls min",
    "a branch on the length": ELSEWHERE,
    "a branch on the batch": ELSEWHERE,
    "a longest length": ELSEWHERE,
    "a reset": ELSEWHERE,
    "resets at given tokens": ELSEWHERE,
    "a reset by a bit mask": "a number's bits",
    "truncated backpropagation": ELSEWHERE,
}


@pytest.mark.parametrize("quirk", ["a clamp", "twice beta", "a reset"])
def test_a_near_miss_runs_as_written_and_is_listed(quirk):
    assert_left(compared(Model(functools.partial(with_a_quirk, quirk=quirk)), 2), QUIRKS[quirk])


def proof_of(function, *options):
    sizes = (HEADS, K_DIM), (HEADS, K_DIM), (HEADS, V_DIM), (HEADS,), (HEADS,)
    operands = [Operand(each, torch.float32) for each in sizes]
    return prove(function, lambda given: ([*given, *options], {}), operands, torch.device("cpu"), Reads(function))


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_near_miss_is_not_proved(quirk):
    with pytest.raises(Unproved, match=QUIRKS[quirk]):
        proof_of(with_a_quirk, quirk)


def test_two_chunks_prove_nothing_of_a_third():
    with pytest.raises(Unproved, match=ELSEWHERE):
        proof_of(delta_models.forgetting_the_carried_state)


def test_boundaries_that_the_function_reads_are_not_dropped():
    class Packed(Block):
        def mix(self, *operands):
            return self.rule(*operands, torch.tensor([0, 9, 20]))

    assert_swapped(compared(Model(delta_models.with_boundaries, Packed)))  # the call inside it


def test_a_function_around_the_op_is_no_near_miss():
    assert not records(compared(Model(delta_models.around_the_op)), "skipped")


def test_a_decay_for_each_channel_is_listed_in_a_loop_that_is_not_captured(device):
    eager = Model(functools.partial(with_a_quirk, quirk="none"), decays=K_DIM).to(device)

    assert_left(compared(eager, 20), "for each channel")


def test_a_state_in_16_bits_is_left():
    fused = mfuse.fuse(Model(functools.partial(with_a_quirk, quirk="none")).bfloat16())

    step(fused, 2)

    assert_left(fused, "keeps its state in torch.bfloat16")


def test_segments_are_swapped_one_by_one_and_not_as_a_whole(monkeypatch):
    runs = counted(monkeypatch, delta_rule, "chunked_rule")
    fused = mfuse.fuse(Block(delta_models.by_segment, 1))

    with torch.no_grad():
        fused(torch.randn(1, 1030, WIDTH))

    assert [call.args[1].shape[1] for call in runs.call_args_list[-2:]] == [1024, 6]


def test_strict_raises_at_a_near_miss():
    fused = mfuse.fuse(Model(functools.partial(with_a_quirk, quirk="a clamp")), strict=True)

    with pytest.raises(mfuse.FusionError, match=r"calls clamp.*delta_models\.py:\d+"):
        step(fused, 2)


def imported(monkeypatch, path, name, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_a_file_that_was_edited_after_its_import_proves_nothing(monkeypatch, tmp_path):
    text = (
        "from delta_models import by_token\ndef rule(q, k, v, g, beta):\n    return by_token(q, k, v, g, beta * {})\n"
    )
    module = imported(monkeypatch, tmp_path / "edited.py", "edited", text.format(2))
    (tmp_path / "edited.py").write_text(text.format(1))

    assert_swapped(compared(Model(module.rule)))  # the call inside it


# Changes after the first call


def doubling(q, k, v, g, beta, initial_state=None, scale=None):
    return with_a_quirk(q, k, v, g, beta, "twice beta")


CHANGES = {
    "the function": (delta_models, "by_token", doubling),
    "its defaults": (by_token, "__defaults__", (None, 0.9)),
    "a helper": (delta_models, "unit", lambda x: x / 2),
    "a helper's code": (delta_models.unit, "__code__", (lambda x, epsilon: x / 2).__code__),
    "a helper's constant": (delta_models, "EPSILON", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_patch_is_noticed_and_so_is_its_end(change):
    eager = Model(block=ByGlobal)
    fused = compared(eager, 3)
    before = step(fused, 3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*CHANGES[change])
        assert_steps_agree(after := step(fused, 3), step(eager, 3))

    assert not torch.allclose(after.outputs["output"], before.outputs["output"], atol=1e-3)
    assert_steps_identical(step(fused, 3), before)


def test_each_layer_keeps_its_own_attributes_and_methods():
    eager = Model(block=ByMethod)
    eager.blocks[1].recurrence.scale = 0.7
    fused = compared(eager, 3)
    assert_swapped(fused)

    for model in (eager, fused):
        model.blocks[0].recurrence.scale = 1.5
        model.blocks[1].recurrence.run = doubling

    assert_steps_agree(step(fused, 3), step(eager, 3))


def test_the_model_stays_the_users():
    eager = Model(block=ByMethod)
    expected = step(eager)
    fused = compared(eager)

    assert_steps_identical(step(eager), expected)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_steps_agree(step(twin), expected)
        assert_swapped(twin)
    assert_steps_identical(step(mfuse.unfuse(twin)), expected)
    reference = weakref.ref(fused.blocks[0].recurrence)
    del fused
    gc.collect()
    assert reference() is None


def test_a_layer_whose_op_differs_on_its_first_call_runs_the_function(monkeypatch, device):
    def wrong_in_fp32(parts, q, k, v, g, *others):
        out, final = real(parts, q, k, v, g, *others)
        return (out * 1.05 if g.dtype == torch.float32 else out), final

    real, eager = delta_rule.chunked_rule, Model(block=ByMethod).to(device)
    monkeypatch.setattr(delta_rule, "chunked_rule", wrong_in_fp32)

    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert not records(compared(eager), "fused")


# fla

FLA = """
import torch
from delta_models import by_token

@torch.compiler.disable
def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
                           use_qk_l2norm_in_kernel=False, cu_seqlens=None, halve_beta=False, **kwargs):
    assert use_qk_l2norm_in_kernel and initial_state is None
    beta = beta / (1 + halve_beta + kwargs.get("halve_too", False))
    edges = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    parts = [[x[:, start:end] for x in (q, k, v, g, beta)] for start, end in zip(edges, edges[1:])]
    outs, states = zip(*(by_token(*part, scale=scale) for part in parts))
    return torch.cat([*outs, 0 * v[:, edges[-1]:]], 1), torch.cat(states) if output_final_state else None
"""


class CallingFla(Block):
    def forward(self, x, **keywords):
        q, k, v, g, beta = self.operands(x)
        out, final = self.rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **keywords)
        return x + self.out(out.flatten(2)) + (0 if final is None else final.square().mean())


@pytest.fixture
def fla(monkeypatch, tmp_path):
    for name in ("fla", "fla.ops"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    module = imported(monkeypatch, tmp_path / "chunk.py", "fla.ops.gated_delta_rule", FLA)
    sys.modules["fla"].ops, sys.modules["fla.ops"].gated_delta_rule = sys.modules["fla.ops"], module
    return module


@pytest.mark.filterwarnings("error:.*packs several documents", "ignore:mfuse could not capture")
@pytest.mark.parametrize("through_transformers", [False, True])
def test_flas_function_is_swapped_with_its_boundaries(fla, through_transformers, monkeypatch):
    rule = fla.chunk_gated_delta_rule
    if through_transformers:  # whose decorator would choose its fallback if it believed that it is being exported
        from transformers.integrations import hub_kernels

        monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
        rule = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(doubling)
    eager = Model(rule, CallingFla)
    fused = mfuse.fuse(copy.deepcopy(eager))
    theirs = counted(monkeypatch, fla, "by_token")

    for edges in ([0, 2, 7, 9], [0, 4, 5, 9]):
        keywords = {"cu_seqlens": torch.tensor(edges), "scale": 0.5, "output_final_state": True}
        expected = step(eager, 9, 1, **keywords)
        theirs.reset_mock()
        assert_steps_agree(step(fused, 9, 1, use_cache=True, **keywords), expected)
    assert not theirs.called
    assert_swapped(fused)


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
def test_flas_boundaries_may_end_before_the_row(fla):
    eager = Model(fla.chunk_gated_delta_rule, CallingFla)
    fused, x = mfuse.fuse(copy.deepcopy(eager)), torch.randn(1, 9, WIDTH)

    for edges in ([0, 2, 9], [0, 2, 7]):
        found, expected = (each(x, cu_seqlens=torch.tensor(edges), output_final_state=True) for each in (fused, eager))
        torch.testing.assert_close(found[:, : edges[-1]], expected[:, : edges[-1]])
    assert_swapped(fused)


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
@pytest.mark.parametrize("option", ["halve_beta", "halve_too"])
def test_flas_function_is_kept_for_an_option_that_our_op_lacks(fla, option, device):
    eager = Model(fla.chunk_gated_delta_rule, CallingFla).to(device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    assert_steps_agree(step(fused, 9, **{option: True}), step(eager, 9, **{option: True}))
    assert_left(fused, f"keeps its own kernels: our op has no {option}")


class LeavingTheGatesToFla(CallingFla):
    """As fla's own layer does."""

    def __init__(self, *args):
        super().__init__(*args)
        self.log_rate, self.bias = (nn.Parameter(torch.randn(HEADS) - 1) for _ in range(2))

    def forward(self, x):
        flags = "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first"
        return super().forward(x, A_log=self.log_rate, dt_bias=self.bias, **dict.fromkeys(flags, True))


def test_flas_function_may_be_given_its_gates_before_their_activations(monkeypatch, tmp_path):
    delta_libraries.install(monkeypatch, tmp_path)
    rule = sys.modules["fla.ops.gated_delta_rule"].chunk_gated_delta_rule

    assert_swapped(compared(Model(rule, LeavingTheGatesToFla)))


class CallingFlaOnWholePacks(Block):
    def forward(self, x, **keywords):
        q, k, v, g, beta = self.operands(x)
        out, _ = self.rule(q, k, v.repeat(1, 1, 1, 2), g=g, beta=beta, use_qk_l2norm_in_kernel=True, **keywords)
        return x + self.out(out[..., :V_DIM].flatten(2))


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_a_gpu_flas_function_gives_way_to_our_kernels_only(fla, dtype, kernel_device, monkeypatch):
    eager = Model(fla.chunk_gated_delta_rule, CallingFlaOnWholePacks).to(kernel_device, dtype)
    fused, keywords = mfuse.fuse(copy.deepcopy(eager)), {"cu_seqlens": torch.tensor([0, 70, 150], device=kernel_device)}
    expected, theirs = step(eager, 150, 1, **keywords), counted(monkeypatch, fla, "by_token")

    found = step(fused, 150, 1, **keywords)

    for name, grad in expected.gradients.items():
        assert (found.gradients[name] - grad).norm() < 0.05 * grad.norm(), name
    on_a_gpu = kernel_device == "cuda"
    assert bool(records(fused, "fused")) == (
        not on_a_gpu or (dtype == torch.bfloat16 and backend.has_hopper_kernels(torch.device("cuda")))
    )
    assert theirs.called == (not on_a_gpu or not records(fused, "fused"))


@pytest.mark.filterwarnings("ignore:mfuse")
def test_flas_function_is_checked_by_its_values(fla, monkeypatch):
    monkeypatch.setattr(fla, "by_token", lambda q, k, v, *gates, scale: by_token(q, k, 2 * v, *gates, scale=scale))

    assert not records(compared(Model(fla.chunk_gated_delta_rule, CallingFla)), "fused")


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
def test_flas_function_without_the_boundaries_of_packed_documents_is_warned_of(fla):
    fused = mfuse.fuse(Model(fla.chunk_gated_delta_rule, CallingFla))

    with pytest.warns(UserWarning, match="packs several documents"):
        step(fused, 9, 1, position_ids=torch.arange(9) % 5)


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
def test_flas_name_is_not_enough(monkeypatch, tmp_path):
    module = imported(monkeypatch, tmp_path / "chunk.py", "vendored", FLA.replace("g, beta)]", "g, 1.5 * beta)]"))

    assert_left(compared(Model(module.chunk_gated_delta_rule, CallingFla)), DIFFERS)
