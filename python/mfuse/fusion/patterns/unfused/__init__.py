"""Lists what the patterns have left in a graph and a user would expect to be fused. It changes no node."""

from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.unfused.activations import report_activations
from mfuse.fusion.patterns.unfused.attention import report_attention
from mfuse.fusion.patterns.unfused.calls import note_function_bodies
from mfuse.fusion.patterns.unfused.experts import report_experts

__all__ = ["note_function_bodies", "report_unfused"]


def report_unfused(context: Context) -> None:
    report_attention(context)
    report_experts(context)
    report_activations(context)
