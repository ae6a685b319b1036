"""How a proof that fails gives its reason."""

WHY_UNFUSED = "mfuse_why_unfused"  # in a grouped GEMM's meta: why it is not the down projection of a fused layer
IN_FP32 = (
    "they ignore autocast and compute in fp32, at a 15th of bf16's rate on an H100, or half with TF32; keep their"
    " weights in 16 bits, as with `model.bfloat16()` or FSDP's `param_dtype`, or in Transformers call"
    " `model.set_experts_implementation('eager')`, whose loop obeys autocast and is fused"
)


class NearMiss(Exception):
    """Its message is for the user."""
