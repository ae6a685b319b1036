"""Deferred logits: how the lm_head is fused with a loss that the user writes somewhere else.

Why
---
The logits, [tokens, vocabulary], are the largest activation of a language model, and an unfused cross-entropy holds
several tensors of that size. `ops.linear_cross_entropy` works through the tokens in chunks and holds none. But it needs
the hidden states, the weight and the labels in one call, and no graph has all three: the head is in the model, while
the loss may be in a library's helper or in the training loop. And the model must go on returning logits, which the user
is free to read, hook or modify.

How
---
The head does not run its GEMM. It returns a tensor subclass with the logits' shape, dtype and `grad_fn`, and no memory.
What happens next depends on the op that meets it:

    a view, slice, cast, scale, soft cap or bias    is noted in `PendingOps`, and the result is deferred too
    cross_entropy, nll_loss, gather, logsumexp      runs fused, from the hidden states and the noted ops
    a split into large chunks of rows               is a slice for each
    argmax over the classes                         runs the GEMM a chunk at a time (twice at most), and keeps no logits
    another metric before the loss                  gets temporary logits (twice at most), and the loss stays fused
    anything else                                   runs the GEMM, and the tensor gets its memory in place

Computing the logits is the default, so an op that nobody has thought of costs time and memory, never a wrong result.

What keeps it exact
-------------------
- The weight may change before the logits are read, as after `optimizer.step()`. So a `HeadCall` holds copies of the
  weight and the hidden states. Under autocast these are the casts that the GEMM would have made anyway.
- Computed logits can be written to in ways that nothing reports. So all the tensors that were derived from one call
  of the head get their values together, as a `LazyGroup`, and a loss that comes later runs unfused on those values.
- A fused loss sends its gradient straight to the hidden states and the weight. So it is fused only if nothing but
  PyTorch's own ops lies between the head and the loss, and nobody has asked for the logits' gradient.
- A hook or `autograd.grad` may still ask for it after the loss. So each fused loss keeps a second edge, to the
  logits, and its backward pass chooses between the two:

      hidden, weight -> fused loss ------> _Fork -> loss
                     \\-> logits -> _Edge -/

Files
-----
    lazy.py            a tensor that gets its memory at its first read; returned attention probabilities are such too
    lazy_group.py      when, and on which stream, their values are computed; replays of CUDA graphs
    lazy_uses.py       which functions and callers do not count as a read
    requested_class.py the class that C++ is about to give such a tensor
    deferred.py        `defer`, which stands for the head's GEMM, and `DeferredLogits`
    head_call.py       the saved operands, and whether a loss may still be fused
    pending_ops.py     the ops between the head and the loss
    fused_loss.py      each spelling of the loss, in terms of the chunked op
    top_class.py       an accuracy's argmax
    detour.py          the second edge
    vocab_parallel.py  a head whose vocabulary is sharded over ranks
    policy.py          which GEMMs are deferred, and for how long
    reporting.py       what `explain` says of all this
"""
