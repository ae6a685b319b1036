"""TRL's SFTTrainer on a 4-bit model, with its defaults: checkpointing, autocast, and adapters in bf16."""

import pytest
import torch
from library_runs import assert_runs_agree_in_bf16, fresh_accelerate, run_trainer, trainer_options
from test_trl import QWEN, make_trainer

import mfuse
from quantized_models import load_quantized, save_in_bf16
from zoo.batch import LAYERS
from zoo.records import kinds_within


def test_it_is_as_accurate_as_unfused_and_its_blocks_are_captured_whole(tmp_path, device):
    pytest.importorskip("trl")
    folder = save_in_bf16(QWEN, tmp_path / "qwen")

    def train(dtype, treat=lambda model: model):
        with fresh_accelerate():
            options = trainer_options(device) | {"bf16": dtype == torch.bfloat16}
            trainer = make_trainer("SFT", load_quantized(folder, device, dtype), lora=True, **options)
            treat(trainer.model)
            return run_trainer(trainer)

    fused = train(torch.bfloat16, mfuse.fuse)

    assert_runs_agree_in_bf16(fused, train(torch.bfloat16), train(torch.float32))
    report = mfuse.explain(fused.model).to_dict()
    assert (report["coverage"]["captured"], report["graph_breaks"]) == (LAYERS, [])
    assert kinds_within(report["fused"], "base_model.model.model.layers") >= {"norm", "rope", "attention", "mlp"}
