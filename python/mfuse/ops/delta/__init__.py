"""The gated delta rule: rule.py is the op, chunked.py its arithmetic, with solve.py, scan.py and l2_norm.py.

conv.py, gates.py and gated_norm.py are the rest of a Gated DeltaNet layer.
"""
