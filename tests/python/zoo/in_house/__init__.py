"""Transformers as teams write them for themselves. They share no code on purpose: each is another spelling."""

from . import (
    alibi_sequence_first,
    complex_rope,
    einsum_pairs,
    encoder_decoder,
    in_place,
    packed_sdpa,
    parallel_block,
    plain_gpt,
    post_norm_encoder,
    sandwich_window,
    single_forward,
    stock_layers,
)

IN_HOUSE = {
    "alibi_sequence_first": alibi_sequence_first.SPECIMEN,
    "complex_rope": complex_rope.SPECIMEN,
    "einsum_pairs": einsum_pairs.SPECIMEN,
    "encoder_decoder": encoder_decoder.SPECIMEN,
    "in_place": in_place.SPECIMEN,
    "packed_sdpa": packed_sdpa.SPECIMEN,
    "parallel_block": parallel_block.SPECIMEN,
    "plain_gpt": plain_gpt.SPECIMEN,
    "post_norm_encoder": post_norm_encoder.SPECIMEN,
    "sandwich_window": sandwich_window.SPECIMEN,
    "single_forward": single_forward.SPECIMEN,
    "stock_layers": stock_layers.SPECIMEN,
}
