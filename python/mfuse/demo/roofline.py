"""The demo model's MFU, computed by the library (include/mfuse/roofline.h)."""

import math
from ctypes import CFUNCTYPE, c_char_p, c_double, c_int64

from mfuse import _library
from mfuse.demo.gpt import GptConfig


def bf16_mfu(config: GptConfig, tokens_per_second: float, gpu_name: str) -> float | None:
    """MFU as a ratio, or None on a GPU whose peak is not known."""
    library = _library.load()
    peak_flops = CFUNCTYPE(c_double, c_char_p, c_char_p)(("mfuse_peak_flops", library))
    flops_per_token = CFUNCTYPE(c_double, c_double, *[c_int64] * 4)(("mfuse_flops_per_token", library))
    mfu = CFUNCTYPE(c_double, c_double, c_double, c_double)(("mfuse_mfu", library))

    flops = flops_per_token(
        config.product_weights, config.layers, config.heads, config.head_dim, config.sequence_length
    )
    ratio: float = mfu(tokens_per_second, flops, peak_flops(gpu_name.encode(), b"bf16"))
    return None if math.isnan(ratio) else ratio
