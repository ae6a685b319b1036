"""Tiny configurations of Hugging Face families, each with eager and with SDPA attention. Nothing is downloaded."""

from functools import partial

import torch

from .batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from .specimen import ATTENTION_OR_SOFTMAX, Specimen, expect

IMAGE_SIZE = 16
CLASSES = 37

COMMON = {"num_hidden_layers": LAYERS, "hidden_size": WIDTH, "num_attention_heads": 4}
TEXT = COMMON | {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
DECODER = TEXT | {"max_position_embeddings": MAX_SEQ}
GROUPED = DECODER | {"intermediate_size": 96, "num_key_value_heads": 2}
ENCODER = {"intermediate_size": 96, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _make(auto_class, model_type, fields, attention, **overrides):
    import transformers  # Slow to import, and the in-house models do without it.

    config = transformers.AutoConfig.for_model(model_type, **(fields | overrides))
    return getattr(transformers, auto_class).from_config(config, attn_implementation=attention, dtype=torch.float32)


def loss_and_logits(outputs):
    return {"loss": outputs.loss, "logits": outputs.logits}


def _unpadded_step(model, batch):
    return loss_and_logits(model(input_ids=batch.tokens, labels=batch.labels))


def padded_step(model, batch):
    return loss_and_logits(model(input_ids=batch.tokens, attention_mask=batch.is_real.long(), labels=batch.labels))


def _translation_step(model, batch):
    shorter_target = batch.labels[:, 5:].contiguous()
    return loss_and_logits(model(input_ids=batch.tokens, attention_mask=batch.is_real.long(), labels=shorter_target))


def _image_step(model, batch):
    generator = torch.Generator().manual_seed(int(batch.tokens.sum()))
    labels = batch.tokens[:, :6].flatten() % CLASSES
    images = torch.randn(len(labels), 3, IMAGE_SIZE, IMAGE_SIZE, generator=generator).to(labels.device)
    return loss_and_logits(model(pixel_values=images, labels=labels))


def _family(model_type, fields, expected, attention, auto_class="AutoModelForCausalLM", step=_unpadded_step):
    make = partial(_make, auto_class, model_type, fields)
    return {
        f"{model_type}-eager": Specimen(partial(make, "eager"), expected + attention, step),
        f"{model_type}-sdpa": Specimen(partial(make, "sdpa"), expected + attention, step),
    }


def _llama_like(model_type, fields, more_norms=(), attention="attention", mlp="mlp", experts=None):
    norms = [f"model.layers.{{}}.{name}" for name in ("input_layernorm", "post_attention_layernorm", *more_norms)]
    expected = (
        expect("norm", *norms, "model.norm")
        + expect("rope", "model.layers.{}.self_attn")
        + (expect("mlp", f"model.layers.{{}}.{mlp}") if mlp else [])
        + (expect("experts", f"model.layers.{{}}.{experts}") if experts else [])
        + expect("loss", "")
    )
    return _family(model_type, GROUPED | fields, expected, expect(attention, "model.layers.{}.self_attn"))


HUGGING_FACE = {
    **_family(
        "gpt2",
        DECODER | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        expect("norm", "transformer.h.{}.ln_1", "transformer.h.{}.ln_2", "transformer.ln_f")
        + expect("mlp", "transformer.h.{}.mlp")
        + expect("loss", ""),
        expect("attention", "transformer.h.{}.attn"),
    ),
    **_family(
        "gpt_neox",
        DECODER | {"intermediate_size": 96, "rotary_pct": 0.5},
        expect("norm", "gpt_neox.layers.{}.input_layernorm", "gpt_neox.layers.{}.post_attention_layernorm")
        + expect("norm", "gpt_neox.final_layer_norm")
        + expect("rope", "gpt_neox.layers.{}.attention")
        + expect("mlp", "gpt_neox.layers.{}.mlp")
        + expect("loss", ""),
        expect("attention", "gpt_neox.layers.{}.attention"),
    ),
    **_family(
        "opt",
        DECODER | {"ffn_dim": 96, "word_embed_proj_dim": WIDTH, "dropout": 0.0},
        expect("norm", "model.decoder.layers.{}.self_attn_layer_norm", "model.decoder.layers.{}.final_layer_norm")
        + expect("norm", "model.decoder.final_layer_norm")
        + expect("mlp", "model.decoder.layers.{}")
        + expect("loss", ""),
        expect("attention", "model.decoder.layers.{}.self_attn"),
    ),
    **_llama_like("llama", {"tie_word_embeddings": True}),
    **_llama_like("mistral", {"sliding_window": 7}),
    **_llama_like("qwen2", {}),
    **_llama_like("qwen3", {"head_dim": 32}, more_norms=("self_attn.q_norm", "self_attn.k_norm")),
    # The caps are low enough for these small scores and logits to feel them.
    **_llama_like(
        "gemma2",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "sliding_window": 7,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
        more_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        attention=ATTENTION_OR_SOFTMAX,
    ),
    **_llama_like(
        "gemma3_text",
        {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 7, "sliding_window_pattern": 2},
        more_norms=("pre_feedforward_layernorm", "post_feedforward_layernorm", "self_attn.q_norm", "self_attn.k_norm"),
    ),
    **_llama_like("phi3", {"partial_rotary_factor": 0.75}),
    **_llama_like("mixtral", {"num_local_experts": 4}, mlp=None, experts="mlp.experts"),
    **_llama_like(
        "qwen2_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 96,
        },
        mlp="mlp.shared_expert",
        experts="mlp.experts",
    ),
    **_family(
        "bert",
        DECODER | ENCODER,
        expect("norm", "bert.encoder.layer.{}.attention.output", "bert.encoder.layer.{}.output")
        + expect("norm", "bert.embeddings", "cls.predictions.transform")
        + expect("mlp", "bert.encoder.layer.{}")
        + expect("loss", ""),
        expect(ATTENTION_OR_SOFTMAX, "bert.encoder.layer.{}.attention"),
        "AutoModelForMaskedLM",
        padded_step,
    ),
    **_family(
        "t5",
        {
            "vocab_size": VOCAB,
            "d_model": WIDTH,
            "d_kv": 16,
            "d_ff": 96,
            "num_layers": LAYERS,
            "num_heads": 4,
            "feed_forward_proj": "gated-gelu",
            "dropout_rate": 0.0,
            "decoder_start_token_id": 0,
            "use_cache": False,
        },
        expect("norm", "encoder.block.{}.layer.0", "encoder.block.{}.layer.1", "encoder.final_layer_norm")
        + expect("norm", "decoder.block.{}.layer.0", "decoder.block.{}.layer.1", "decoder.block.{}.layer.2")
        + expect("norm", "decoder.final_layer_norm")
        + expect("mlp", "encoder.block.{}.layer.1", "decoder.block.{}.layer.2")
        + expect("loss", ""),
        expect(
            ATTENTION_OR_SOFTMAX, "encoder.block.{}.layer.0", "decoder.block.{}.layer.0", "decoder.block.{}.layer.1"
        ),
        "AutoModelForSeq2SeqLM",
        _translation_step,
    ),
    # A classifier has one row of logits per image, so its loss need not be fused.
    **_family(
        "vit",
        COMMON | ENCODER | {"image_size": IMAGE_SIZE, "patch_size": 4, "num_labels": CLASSES},
        expect("norm", "vit.layers.{}.layernorm_before", "vit.layers.{}.layernorm_after", "vit.layernorm")
        + expect("mlp", "vit.layers.{}.mlp"),
        expect("attention", "vit.layers.{}.attention"),
        "AutoModelForImageClassification",
        _image_step,
    ),
}
