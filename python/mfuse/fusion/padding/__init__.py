"""Under checkpointing, skips padded rows in a block's recomputation and backward pass.

Why only there. The caller may read any row of a block's result, so the forward pass computes them all. But a row whose
gradient is zero, and whose key no query sees, adds nothing to any gradient. Such a row is dead, and the others live.

How:

1. row_axes.py proves that the block mixes rows only in one attention, under a boolean mask that it is given.
2. packed_graph.py makes a second graph, whose GEMMs, norms and activations take only the live rows. RoPE and attention
   still get them in their places.
3. replay/padding_skipper.py has the checkpoint recompute nothing but the block's inputs. The backward pass, which knows
   the gradient, then recomputes the rest with either graph.
4. live_rows.py finds the live rows from the last block's gradient and the mask. By the proof, the gradient that each
   block hands on is zero in the same rows. So the host waits for their number once in a backward pass.

Whatever else happens, such as a label on a padded position or a loss on the hidden states, only makes more rows live.
"""
