"""What the capture takes on trust about other libraries' code."""

# Their code is written to be traced: what it memoises is pure, and its branches for compiling compute the same.
PACKAGES = ("transformers", "kernels", "diffusers", "peft", "timm", "einops")
CATCH_NO_OP = ("einops",)  # their handlers are for errors of their own
# Modules whose decorators call another function in place of the one that they wrap.
REDIRECTING_DECORATORS = ("transformers.integrations.moe",)
