"""What a Gated DeltaNet layer computes around its rule. patterns/delta_rule.py calls these.

operands.py    what the rule can do without: cuts that cut nothing, and repeated heads
conv.py        the short causal convolution, its SiLU, and the rule's L2 norms
gates.py       the decay and beta
gated_norm.py  the RMSNorm of the rule's result, and its gate
"""
