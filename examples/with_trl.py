"""Fine-tunes a fused model with TRL's SFTTrainer and LoRA, and logs its MFU."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import mfuse
import toy_task
from mfuse.integrations.transformers import MfuCallback


def build_tokenizer() -> PreTrainedTokenizerFast:
    """The rows are tokens already, so TRL needs it only to pad them."""
    core = Tokenizer(models.WordLevel({str(number): number for number in range(toy_task.VOCABULARY)}, unk_token="0"))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=str(toy_task.VOCABULARY - 1))


def main(argv: list[str] | None = None) -> SFTTrainer:
    options = toy_task.parse_arguments(__doc__, argv)
    model = mfuse.fuse(toy_task.build_model(options.width))
    with tempfile.TemporaryDirectory() as folder:
        # By default, TRL trains in bf16 and with activation checkpointing.
        arguments = SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            use_cpu=options.cpu or not torch.cuda.is_available(),
            max_grad_norm=0,  # the optimizer clips
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(
            model,
            arguments,
            train_dataset=Dataset.from_list(toy_task.build_dataset(options.length)),
            processing_class=build_tokenizer(),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
            optimizer_cls_and_kwargs=(mfuse.AdamW, {"lr": 3e-3, "max_grad_norm": 1.0}),
            callbacks=[MfuCallback(peak_tflops=options.peak_tflops)],
        )
        trainer.train()
    print(mfuse.explain(model))
    return trainer


if __name__ == "__main__":
    main()
