"""What a Gated DeltaNet layer computes around its rule. patterns/delta_rule.py calls these.

operands.py      what the rule can do without: cuts that cut nothing, and repeated heads
conv.py          the short causal convolution, its SiLU, and the rule's L2 norms
library_conv.py  a library's function for that convolution, which may keep packed documents apart
fused_conv.py    what runs in that convolution's place, and its check on a first call
gates.py         the decay and beta
gated_norm.py    the RMSNorm of the rule's result, and its gate
"""
