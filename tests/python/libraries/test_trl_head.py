"""`linear_log_probs` takes the place of TRL's autograd function, for one model, and only where it computes the same."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mfuse
from mfuse.integrations import _trl
from zoo.agreement import assert_gradients_agree, gradients_of
from zoo.bf16_rule import bf16_rule_violations

utils = pytest.importorskip("trl.trainer.utils")
transformers = pytest.importorskip("transformers")

VOCAB, WIDTH = 128, 16
FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def _only_labelled_rows_are_scored(monkeypatch):
    """As on a GPU. On a CPU, as in test_trl.py, TRL scores them all."""
    monkeypatch.setattr(utils, "_use_triton", lambda device: True)


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens, use_cache=False):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = x + block(x)
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=self.norm(x))


class LanguageModel(nn.Module):
    """As much of a causal LM as TRL's head needs. Its trainers are tested on a real one in test_trl.py."""

    def __init__(self, **config):
        super().__init__()
        self.config = transformers.PretrainedConfig(**config)
        self.base_model, self.lm_head = Backbone(), nn.Linear(WIDTH, VOCAB)
        self.lm_head.weight.data.copy_(self.base_model.tokens.weight / 4)  # so that many labels are the top class

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, tokens):
        return self.lm_head(self.base_model(tokens).last_hidden_state)


def make(device, when, config=None, *, frozen=False, strict=False, **head):
    torch.manual_seed(0)
    model = LanguageModel(**config or {}).to(device)
    model.lm_head.requires_grad_(not frozen)
    if when == "before":
        mfuse.fuse(model, strict=strict)
    utils.add_fused_lm_head(model, outputs=FIELDS, **head)
    return mfuse.fuse(model, strict=strict) if when == "after" else model


def score(model, labels=None, **options):
    tokens = torch.arange(24, device=model.lm_head.weight.device).view(2, 12) // 2
    labels = tokens.masked_fill(tokens < 2, -100) if labels is None else torch.full_like(tokens, labels)
    return model(tokens, labels=labels, fused_lm_head=True, **options)


def step(model, entropy_bonus=0.0, **options):
    model.zero_grad()
    outputs = score(model, **options)
    loss = (outputs.log_probs * outputs.log_probs.detach().cos()).sum() + outputs.loss
    (loss + entropy_bonus * outputs.entropy.sum() if entropy_bonus else loss).backward()
    return outputs


def is_ours(outputs):
    node = outputs.log_probs.grad_fn
    while "LogProb" not in node.name():
        node = node.next_functions[-1][0]
    return "Head" in node.name()


def records(model):
    report = mfuse.explain(model)
    return [[each for each in listed if each.kind == "loss"] for listed in (report.fused, report.skipped)]


def assert_second_steps_agree(fused, plain, **options):
    step(fused)
    ours, theirs = step(fused, **options), step(plain, **options)
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=1e-4, atol=1e-4)
    assert_gradients_agree(gradients_of(fused), gradients_of(plain))
    return ours


@pytest.mark.parametrize(("frozen", "entropy_bonus"), [(False, 0.3), (True, 0.0), (True, 0.3)])
@pytest.mark.parametrize(
    ("when", "config", "temperature"),
    [
        ("before", {}, 1.0),
        ("after", {"final_logit_softcapping": 3, "logit_scale": 1.5, "unpadded_vocab_size": 99}, 0.7),
    ],
)
def test_every_field_and_gradient_is_trls(device, when, config, temperature, frozen, entropy_bonus):
    fused, plain = (make(device, each, config, frozen=frozen, temperature=temperature) for each in (when, None))
    outputs = assert_second_steps_agree(fused, plain, entropy_bonus=entropy_bonus)
    assert is_ours(outputs) and 0 < outputs.is_top1.sum() < outputs.label_mask.sum()
    (record,), skipped = records(fused)
    assert (record.module, record.backend, skipped) == ("lm_head", "cuda" if device == "cuda" else "reference", [])


@pytest.mark.parametrize("frozen", [False, True])
def test_under_autocast_no_copy_of_the_head_is_kept_for_the_backward_pass(device, frozen):
    def outcome(when, dtype):
        model, saved = make(device, when, frozen=frozen), []
        step(model)
        model.zero_grad()
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16), hooks:
            outputs = score(model)
        (outputs.loss + outputs.entropy.mean()).backward()
        assert is_ours(outputs) == bool(when)
        assert {each.dtype for each in saved if each.shape == (VOCAB, WIDTH)} == {torch.float32}
        return {"all": torch.cat([each.flatten() for each in gradients_of(model).values()])}  # one bias is too noisy

    runs = ("before", torch.bfloat16), (None, torch.bfloat16), (None, torch.float32)
    assert bf16_rule_violations(*(outcome(*each) for each in runs)) == {}


def test_a_failure_of_our_head_leaves_trls(device, monkeypatch):
    fused, plain = (make(device, when) for when in ("before", None))
    monkeypatch.setattr("mfuse.ops.loss.log_probs._chunk_tokens", None)
    with pytest.warns(UserWarning, match="TRL's own head runs, because mfuse failed: TypeError"):
        assert not is_ours(assert_second_steps_agree(fused, plain))


def test_while_ours_is_off_on_a_gpu_trls_head_runs_there_and_is_listed(device, monkeypatch):
    monkeypatch.setattr("mfuse._runtime.held_back.allows", lambda *_: False)
    fused, plain = (make(device, when) for when in ("before", None))
    assert not is_ours(assert_second_steps_agree(fused, plain))
    taken, (skip,) = records(fused)
    assert not taken and "not yet verified" in skip.reason


def test_a_batch_without_labels_gives_zeros(device):
    fused = make(device, "before")
    step(fused)
    outputs = step(fused, labels=-100)
    assert is_ours(outputs) and not any(each.any() for each in (*outputs.values(), *gradients_of(fused).values()))


def test_the_first_step_is_trls_and_is_listed_but_passes_strict(device, when):
    model = make(device, when, strict=True)
    assert not is_ours(step(model))
    fused, (skip,) = records(model)
    assert not fused and "after the first step" in skip.reason
    assert is_ours(step(model)) and not records(model)[1]


@pytest.mark.parametrize("reference_is", ["itself", "before", "after"])
def test_with_equal_weights_dpos_loss_is_ln_2_in_each_micro_batch(device, reference_is):
    policy = make(device, "before", frozen=reference_is == "itself")
    reference = policy if reference_is == "itself" else make(device, reference_is)
    for micro_batch in range(5):
        if micro_batch == 3:  # a second trainer
            for model in {policy, reference}:
                utils.add_fused_lm_head(model)
        outputs = score(policy)
        with torch.no_grad():
            ratios = outputs.log_probs - score(reference).log_probs
        loss = -F.logsigmoid(ratios[0].sum() - ratios[1].sum())
        assert not ratios.any() and loss.item() == pytest.approx(math.log(2))
        assert is_ours(outputs) == (micro_batch not in (0, 3))
        outputs.loss.backward()


def test_a_head_that_only_gives_metrics_changes_too(device):
    """As in SFT with adapters and label smoothing."""
    model = make(device, "before")
    model.peft_config = {}
    for _ in range(3):
        loss = model(torch.arange(24, device=device).view(2, 12)).sum()
        with torch.no_grad():
            score(model)
        loss.backward()
    fused, skipped = records(model)
    assert fused and not any("after the first step" in each.reason for each in skipped)


def test_other_models_copies_and_unfuse_get_trls_own_code(device, when):
    names = dict(vars(utils))
    model, other = make(device, when), make(device, None)
    step(model)
    twin = mfuse.unfuse(copy.deepcopy(model))
    assert [is_ours(step(each)) for each in (model, other, twin, model)] == [True, False, False, True]
    assert not is_ours(step(mfuse.unfuse(model)))
    assert model.forward.__code__ is other.forward.__code__ and vars(utils) == names
    assert type(model(torch.arange(24, device=device).view(2, 12))) is torch.Tensor  # no longer deferred


def test_a_frozen_head_takes_two_gemms_and_with_an_entropy_bonus_three():
    def flops_of_the_head(model, bonus):
        step(model, bonus)
        with FlopCounterMode(display=False) as counter:
            step(model, bonus)
        return counter.get_total_flops() - 6 * 24 * 6 * WIDTH**2

    model = make("cpu", "before", frozen=True)
    step(model)
    assert [flops_of_the_head(model, bonus) / (2 * 19 * VOCAB * WIDTH) for bonus in (0.0, 0.1, 0.0)] == [2, 3, 2]


def doubled(function):
    return staticmethod(lambda *args: tuple(None if each is None else 2 * each for each in function(*args)))


@pytest.mark.parametrize("change", ["source", "backward", "apply", "class"])
def test_a_function_that_has_changed_is_left_and_listed(device, change, monkeypatch, request):
    theirs = utils._ChunkedLogProbFunction
    if change == "source":
        monkeypatch.setattr(_trl, "KNOWN_DIGESTS", {_trl.digest("another release"): "1.0"})
        _trl._functions_if_known.cache_clear()
        request.addfinalizer(_trl._functions_if_known.cache_clear)
    elif change == "class":
        monkeypatch.setattr(utils, "_ChunkedLogProbFunction", type("OtherLogProbs", (theirs,), {}))
    elif change == "apply":
        monkeypatch.setattr(theirs, "apply", lambda hidden, *rest, apply=theirs.apply: apply(2 * hidden, *rest))
    else:
        monkeypatch.setattr(theirs, "backward", doubled(theirs.backward))
    model = make(device, "before")
    assert not is_ours(assert_second_steps_agree(model, make(device, None)))
    fused, (skip,) = records(model)
    assert not fused and skip.reason.startswith("TRL's own head runs") and "its code" in skip.reason


@pytest.mark.parametrize("name", ["support_ids", "score_ids", "labels"])
def test_a_call_that_our_op_cannot_serve_is_left_and_listed(device, name):
    ids = torch.arange(16, device=device).expand(2, 12, 16)
    options, model = {name: VOCAB if name == "labels" else ids}, make(device, "before")
    assert not is_ours(assert_second_steps_agree(model, make(device, None), **options))
    (skip,) = records(model)[1]
    assert ("out of range" if name == "labels" else name) in skip.reason


def test_a_checkpoint_around_the_model_keeps_trls_head(device):
    model, plain = make(device, "before"), make(device, None)
    for each in (model, plain):
        for loss in [checkpoint(lambda each=each: score(each).loss, use_reentrant=False) for _ in range(2)]:
            loss.backward()
    assert_gradients_agree(gradients_of(model), gradients_of(plain))
    assert "checkpoint" in records(model)[1][0].reason


def test_torch_compile_can_trace_the_redirected_forward():
    model = make("cpu", "before")
    step(model)
    expected = step(model).log_probs
    model.compile(backend="eager")
    torch.testing.assert_close(step(model).log_probs, expected)
