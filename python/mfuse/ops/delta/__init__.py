"""The gated delta rule: rule.py is the op, chunked.py its arithmetic, with solve.py, scan.py and l2_norm.py."""
