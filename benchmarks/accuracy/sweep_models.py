"""Builds any causal language model of transformers at a tiny size, by shrinking its default configuration."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, ROWS, LENGTH = 131, 2, 24
_MOST_PARAMETERS = 30_000_000

_DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers num_blocks"
_FIELDS_BY_SIZE = {
    0: "num_kv_shared_layers num_nextn_predict_layers",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers depth moe_layer_end_index max_window_layers"
    " conf_num_hidden_layers num_global_layers num_layers_per_stack num_expert_group",
    2: _DEPTHS + " num_encoder_layers num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num o_groups"
    " hc_sinkhorn_iters index_n_heads linear_num_key_heads swa_num_key_value_heads index_topk_blocks",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads num_kv_heads num_query_groups"
    " num_experts num_local_experts n_routed_experts moe_num_experts linear_num_heads linear_num_value_heads",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank"
    " sliding_window sliding_window_size window_size attention_window_size local_attention attention_chunk_size"
    " chunk_size mamba_chunk_size index_block_size laurel_rank adapter_rank hc_lowrank",
    16: "head_dim d_head dim_head kv_channels attention_head_size qk_head_dim v_head_dim swa_head_dim global_head_dim"
    " index_head_dim index_topk linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"
    " mamba_d_state ssm_state_size state_size hidden_size_per_layer_input router_hidden_size query_pre_attn_scalar",
    32: "q_lora_rank kv_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"
    " shared_expert_intermediate_size moe_shared_expert_intermediate_size pronunciation_embed_dim shape_embed_dim",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size"
    " word_embed_proj_dim lru_width hidden_size_global out_hidden_size ple_embed_dim attention_hidden_size"
    " backbone_hidden_size projector_input_dim projector_output_dim vision_output_dim",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim dff"
    " ffn_hidden_size d_inner dim_ff feed_forward_size mlp_dim",
    128: "max_position_embeddings original_max_position_embeddings n_positions n_ctx max_seq_len mamba_d_ssm",
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab"
    " ngram_vocab_size_base",
}
_SIZES = {field: size for size, fields in _FIELDS_BY_SIZE.items() for field in fields.split()}
_TOKENS = ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"]
_RANDOMNESS = re.compile(r"drop|jitter|noise")

# What the general rules get wrong. A text configuration that is nested in another is found by its own type.
_MAMBA_THEN_ATTENTION = {"layer_types": ["linear_attention", "full_attention"]}
_OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "initializer_range": 1.0,  # it divides its gains by this, and with the default, fp32 is 2% away from fp64
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    },
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "git": {"vision_config": {"image_size": 16, "patch_size": 8}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA_THEN_ATTENTION,
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 2},
    "lfm2": {"num_hidden_layers": 2, "full_attn_idxs": [1], "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": []},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [4, 6], "attn_layers": ["local", "local"]},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16, "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def _kept_layers(fields: dict[str, Any], depth: int) -> list[int]:
    """At least two layers, and enough to show every entry of each list that has one for each layer."""
    lists = [entries for entries in fields.values() if isinstance(entries, list | tuple) and len(entries) == depth]
    kept = sorted({entries.index(entry) for entries in lists for entry in entries})[:4]
    return kept if len(kept) > 1 else [0, depth - 1]


def _shrunk(config: Any) -> dict[str, Any]:
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith(("_", "output_att"))}
    depth = next((fields[name] for name in _DEPTHS.split() if type(fields.get(name)) is int), 2)
    layers, tiny = _kept_layers(fields, depth), {}
    for name, value in fields.items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            value = _shrunk(inner)
        elif isinstance(value, list | tuple) and len(value) == depth > 2:
            value = [_SIZES.get(name.removesuffix("_per_layer"), value[layer]) for layer in layers]
        elif name in _TOKENS and value is not None:
            value = _TOKENS.index(name)
        elif name == "per_layer_config" and value:
            value = {layers.index(int(layer)): {"head_dim": 32} for layer in value if int(layer) in layers}
        elif name in _DEPTHS.split() and value == depth:
            value = len(layers)
        elif name == "num_key_value_heads":
            value = 4 if value in (None, fields.get("num_attention_heads")) or "kv_lora_rank" in fields else 2
        elif name == "head_dim" and value is None:
            value = _SIZES[name]
        elif name == "head_dim" and value and value == fields.get("qk_rope_head_dim"):
            value = _SIZES["qk_rope_head_dim"]
        elif type(value) is int and value > 0 and name in _SIZES:
            value = min(value, _SIZES[name]) if _SIZES[name] < 2 else _SIZES[name]
        elif type(value) is float and _RANDOMNESS.search(name):
            value = 0.0
        tiny[name] = {"use_cache": False, "is_decoder": True}.get(name, value)
    for name, value in _OVERRIDES.get(config.model_type, {}).items():
        tiny[name] = tiny[name] | value if isinstance(tiny.get(name), dict) and isinstance(value, dict) else value
    return tiny


def build(model_type: str, attention: str | None) -> nn.Module:
    """In fp32, without dropout, and with weights that hide no mistake, as unit norms and zero biases would."""
    config_class = transformers.CONFIG_MAPPING[model_type]

    def make() -> nn.Module:
        config = config_class(**_shrunk(config_class()))
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)

    def refuse_large(_module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.numel() > _MOST_PARAMETERS:
            raise ValueError(f"it is not tiny: a {name} has shape {tuple(parameter.shape)}")

    torch.manual_seed(0)
    with nn.modules.module.register_module_parameter_registration_hook(refuse_large):
        model = make()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            if parameter.dim() < 2:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.1)
        # Under the initial decays no state lasts, and Transformers' own fp32 gradient of A_log is 3e-4 off fp64's.
        for name, parameter in model.named_parameters():
            if name.endswith("linear_attn.A_log"):
                parameter.sub_(4)
    return model.train()


def loss_of(model: nn.Module, seed: int) -> torch.Tensor:
    """Each seed gives other tokens and other padding."""
    torch.manual_seed(seed)
    tokens = torch.randint(4, VOCABULARY - 8, (ROWS, LENGTH))
    is_real = torch.arange(LENGTH) < LENGTH - (2 + seed) * torch.arange(ROWS)[:, None]
    inputs = {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real, -100)}
    if "token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    if model.config.model_type == "git":  # its loss assumes an image
        inputs["pixel_values"] = torch.randn(ROWS, 3, 16, 16)
    loss: torch.Tensor = model(**inputs).loss
    return loss
