"""How a proof that fails gives its reason."""

WHY_UNFUSED = "mfuse_why_unfused"  # in a grouped GEMM's meta: why it is not the down projection of a fused layer


class NearMiss(Exception):
    """Its message is for the user."""
