"""Zoo models as bitsandbytes' users load them."""

import pytest
import torch


def load_quantized(folder, device, dtype):
    """In NF4 with double quantisation. `dtype` is that of the GEMMs and of the other weights."""
    pytest.importorskip("bitsandbytes")
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map={"": device}
    )


def save_in_bf16(specimen, folder):
    """So that each dtype loads the same values."""
    specimen.build().to(torch.bfloat16).save_pretrained(folder)
    return folder
