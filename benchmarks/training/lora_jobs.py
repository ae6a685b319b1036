"""The reference jobs' LoRA forms: PEFT adapters on every linear layer of the blocks, and everything else frozen."""

import dataclasses

import peft
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.training import reference_cell, workloads

RANK = 16
_LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}


def _llama_8b(device: str) -> workloads.Job:
    """Llama-3.1-8B's shapes with random bf16 weights."""
    torch.manual_seed(0)
    config = LlamaConfig(use_cache=False, tie_word_embeddings=False, **_LLAMA_8B)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
    return workloads._job(model, 1, 4096, config.vocab_size, config.num_hidden_layers, config.hidden_size)


JOBS = {"llama-1b-lora": lambda device: workloads.build("llama-1b", device), "llama-8b-lora": _llama_8b}


def prepare(name: str, way: str, device: str, dropout: float) -> tuple[workloads.Job, torch.optim.Optimizer]:
    """The job, treated as `workloads.treat` does it, and its optimizer."""
    job = JOBS[name](device)
    frozen = sum(layer.weight.numel() for layer in job.model.modules() if isinstance(layer, torch.nn.Linear))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, lora_dropout=dropout, target_modules="all-linear"
    )
    adapted = peft.get_peft_model(job.model, config)
    adapters = sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad)
    # PEFT has changed the layers in place, so it is enough to treat the model inside.
    optimizer = reference_cell.treat(job, way)
    # A frozen weight takes part in two GEMMs instead of three.
    flops_per_token = job.flops_per_token - 2 * frozen + 6 * adapters
    model = job.model if way == "compile" else adapted
    return dataclasses.replace(job, model=model, flops_per_token=flops_per_token), optimizer
