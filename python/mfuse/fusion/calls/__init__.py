"""What runs in each training step, as opposed to once for each graph. Host time counts here.

fused_graph.py         runs a rewritten graph, or the captured one if mfuse fails
first_call.py          checks the fused ops against the model's own, at each layer's first call
profiler_ranges.py     shows a fused graph's submodules to a profiler
watcher.py             swaps single ops in the code around the blocks, which is not captured
tied_embedding.py      adds an embedding's gradient to that of the lm_head to which it is tied
trl_head.py            runs linear_log_probs under the output head of TRL's trainers
attention_call.py      stands for attention that the model has written out
masked_attention.py    runs flash attention under a mask
mask_shapes.py         classifies a mask by its values: causal, window, spans, boolean or bias
mask_backoff.py        assumes less of a mask that has changed unnoticed
flex_call.py           stands for a call of FlexAttention
key_intervals.py       the keys that each query sees under a condition of a mask_mod
block_masks.py         reads a BlockMask as causal, a window or spans
block_mask_readings.py shares that among layers, and finds out when it no longer holds
packed_attention.py    stands for a call of varlen_attn or of flash_attn's functions
probabilities.py       attention probabilities that a block returns, computed only if they are read
kv_cache_gradients.py  gradients of cached keys and values, computed only if they are asked for
"""
