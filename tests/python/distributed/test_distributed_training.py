"""Each case trains fused and unfused under one wrapping, and checks that they agree and that the fusions fired."""

import data_parallel_cases as data
import manual_cases
import mixture_cases
import model_parallel_cases as model
import pytest
import torch
from rank_group import run_on_ranks

import mfuse

DDP = [
    data.ddp_with_accumulation_and_masks_that_differ_by_rank,
    data.ddp_that_looks_at_the_outputs,
    data.zero_redundancy_clips_by_the_whole_norm,
    data.deepspeed_must_do_its_own_clipping,
]
FSDP1 = [
    data.fsdp1_flat_parameters,
    data.fsdp1_accumulates_over_two_lengths,
    data.fsdp1_original_parameters_in_bf16_with_the_head_apart,
    data.fsdp1_overflow_on_one_rank_skips_the_step_on_all,
    data.fsdp1_plain_checkpoints,
    data.fsdp1_units_inside_a_block,
]
FSDP2 = [
    data.fsdp2_with_the_head_apart,
    data.fsdp2_from_the_meta_device_in_bf16_with_checkpointing,
    data.fsdp2_units_inside_a_block,
    data.fsdp2_in_fp8_gives_the_gradients_of_whole_weights,
    data.fsdp2_with_a_delta_rule_and_checkpointing,
]
TENSOR = [model.tensor_parallel_with_ranks_that_act_differently, model.vocabulary_parallel_loss_options]
ATTENTION = [model.our_attention_on_shards_of_the_heads_or_of_the_batch]
# These need collectives that gloo has only for the CPU.
CHECKPOINTS = [data.fsdp2_distributed_checkpoints]
SEQUENCE = [model.sequence_parallel_with_changing_lengths]
PIPELINE = [model.pipeline_stages]


def test_two_ranks_on_the_cpu(tmp_path):
    cases = [*DDP, *FSDP1, *FSDP2, *TENSOR, *CHECKPOINTS, *SEQUENCE, *ATTENTION]
    cases += [model.gathered_logits_say_how_to_keep_them_sharded, model.zero_bubble_schedule]
    cases += [manual_cases.fsdp2, manual_cases.sharded_logits, manual_cases.pipeline, *mixture_cases.CASES]
    emulated = [
        data.fsdp1_flat_parameters,
        data.fsdp2_from_the_meta_device_in_bf16_with_checkpointing,
        model.vocabulary_parallel_loss_options,
        model.zero_bubble_schedule,
        *SEQUENCE,
        *ATTENTION,
    ]
    run_on_ranks(cases, 2, "cpu", tmp_path, emulated=emulated)


def test_four_ranks_on_the_cpu(tmp_path):
    run_on_ranks([data.fsdp2_hybrid_under_autocast, model.sequence_parallel_under_fsdp2, *PIPELINE], 4, "cpu", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [DDP + FSDP2, FSDP1, TENSOR + ATTENTION], ids=["ddp-fsdp2", "fsdp1", "tensor"])
def test_two_ranks_share_a_gpu_over_gloo(cases, tmp_path):
    run_on_ranks(cases, 2, "cuda", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cases",
    [
        [*DDP, *FSDP2, data.fsdp2_hybrid_under_autocast, *CHECKPOINTS],
        [*PIPELINE, model.sequence_parallel_under_fsdp2, data.fsdp1_flat_parameters],
    ],
    ids=["data", "model"],
)
def test_one_rank_over_nccl(cases, tmp_path):
    run_on_ranks(cases, 1, "cuda", tmp_path, backend="nccl")


def test_a_grad_norm_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="grad_norm_group must be a ProcessGroup or None, not list"):
        mfuse.AdamW([torch.ones(1, requires_grad=True)], grad_norm_group=[0, 1])
