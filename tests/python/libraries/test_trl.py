"""TRL's trainers, with the defaults that matter to mfuse: activation checkpointing, and a head of TRL's own."""

import functools
import random

import pytest
import torch
from library_runs import (
    ROWS,
    STEPS,
    assert_really_fused,
    assert_runs_agree,
    assert_runs_agree_in_bf16,
    fresh_accelerate,
    run_trainer,
    trainer_options,
)

import mfuse
from zoo import HUGGING_FACE
from zoo.batch import VOCAB
from zoo.specimen import Expectation

QWEN = HUGGING_FACE["qwen3-sdpa"]
WORDS = ["<pad>", "<start>", "<end>", *(f"w{index}" for index in range(VOCAB - 3))]
COLUMNS = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected"), "GRPO": ("prompt",)}


def make_tokenizer():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def make_dataset(method):
    """Rows of uneven lengths, so that every batch is padded."""
    import datasets

    draw = random.Random(0)

    def text():
        return "".join(f"{word} " for word in draw.choices(WORDS[3:], k=draw.randint(2, 7)))

    return datasets.Dataset.from_list([{column: text() for column in COLUMNS[method]} for _ in range(STEPS * ROWS)])


def reward(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]


def make_trainer(method, model, lora, **options):
    import peft
    import trl

    arguments = {"train_dataset": make_dataset(method), "processing_class": make_tokenizer()}
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 5}
        arguments["reward_funcs"] = reward
    if lora:  # By default B starts at zero, which would hide A's gradient and a skipped adapter.
        arguments["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
    torch.manual_seed(0)
    return getattr(trl, f"{method}Trainer")(model, args=getattr(trl, f"{method}Config")(**options), **arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """DPO loads its reference model from where the model came from."""
    pytest.importorskip("trl")
    folder = tmp_path_factory.mktemp("qwen")
    QWEN.build(use_cache=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def train(folder):
    import transformers

    @functools.cache
    def train(method, device, *, lora, when=None, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        if when == "before":
            mfuse.fuse(model)
        with fresh_accelerate():
            trainer = make_trainer(method, model, lora, **trainer_options(device), **options)
            if when == "after":
                mfuse.fuse(trainer.model)
            run = run_trainer(trainer)
        assert model.is_gradient_checkpointing
        return run

    return train


def assert_all_fused(model, device, lora, when):
    prefix = "base_model.model." if lora and when == "after" else ""  # paths start at the module that `fuse` got
    expected = [Expectation(each.kinds, (prefix + each.scope).rstrip(".")) for each in QWEN.expected]
    assert_really_fused(model, expected, device)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", COLUMNS)
def test_in_fp32_it_trains_as_unfused(train, method, lora, when, device):
    fused = train(method, device, lora=lora, when=when, bf16=False)

    assert_runs_agree(fused, train(method, device, lora=lora, bf16=False))
    assert_all_fused(fused.model, device, lora, when)


# GRPO is left out: in bf16 it samples other completions than in fp32, so there are no exact gradients to compare with.
@pytest.mark.parametrize(("method", "lora", "when"), [("SFT", False, "after"), ("DPO", True, "before")])
def test_in_its_default_bf16_it_is_as_accurate_as_unfused(train, method, lora, when, device):
    fused = train(method, device, lora=lora, when=when)

    unfused, exact = train(method, device, lora=lora), train(method, device, lora=lora, bf16=False)
    # DPO's loss is a difference of sums of log-probabilities. Without mfuse, bf16 already moves it by 0.3%.
    assert_runs_agree_in_bf16(fused, unfused, exact, 1e-2 if method == "DPO" else 5e-3)
    assert_all_fused(fused.model, device, lora, when)


@pytest.mark.parametrize("method", COLUMNS)
def test_the_callback_logs_the_mfu_though_trls_head_needs_data(method, folder, device, monkeypatch):
    import transformers
    from trl.trainer.utils import _ChunkedLogProbFunction

    from mfuse.integrations.transformers import MfuCallback

    def as_triton_does(hidden, *rest, apply=_ChunkedLogProbFunction.apply):
        hidden.data_ptr()
        return apply(hidden, *rest)

    monkeypatch.setattr(_ChunkedLogProbFunction, "apply", as_triton_does)
    monkeypatch.setenv("MFUSE_METER_DIR", ".")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.register_forward_pre_hook(lambda _, given: given[0].data_ptr() and None)  # only its copy may run
    with fresh_accelerate():
        trainer = make_trainer(method, model, lora=False, **trainer_options(device))
        trainer.add_callback(MfuCallback(peak_tflops=1))
        trainer.train()

    log = trainer.state.log_history[STEPS - 1]
    matmuls = 6 * sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert matmuls < log["mfu"] * 1e12 / log["tokens_per_s"] < 1.1 * matmuls  # the rest is attention
