"""Flash attention: the op, our kernels for Hopper, and the choice between them and SDPA.

Why kernels of our own. SDPA takes a window, padding or packed documents only as a dense mask, and so computes every
tile. It has no soft cap. And it allocates its own gradients, which a joint QKV projection must then copy together.

How a call runs. Operands are [batch, heads, positions, head_dim].

1. The mask becomes one interval of keys for each query (masks.py). Causality, windows, padding and packing are all of
   that form, so the kernels have one code path, which skips the tiles outside the intervals.
2. kernel_choice.py picks our kernel or SDPA. A rule decides whatever changes the result, such as which dropout mask is
   drawn. Only plain attention is timed against cuDNN, once for each shape.
3. Our kernel (sm90.py, and src/kernels/sm90/attention) saves each row's log-sum-exp and a dropout seed, from which the
   backward pass recomputes the probabilities. It writes the three gradients side by side where it can.
4. Otherwise flash.py calls SDPA, with a dense mask if one is needed, and by blocks under a short window
   (window_blocks.py). What SDPA lacks runs unfused (unfused.py).

Two things lie beside that path:

- A model's own mask is a tensor whose values may change without notice, and reading it would stall the host. So fusion
  guesses its form from an earlier look. In every call, a kernel tests the guess on the GPU, and slow kernels repair the
  result and the gradients if it was wrong (mask_guard.py).
- No flash kernel has a second derivative. That runs in PyTorch's ops (unfused.py), and needs the dropout mask that the
  kernel drew and did not store. dropout_mask.py recovers it by running the kernel on one-hot inputs.
"""
