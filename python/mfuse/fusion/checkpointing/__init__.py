"""Activation checkpointing: how a recomputation is made to take the same path as its forward pass.

Why
---
A checkpoint drops a block's activations and runs the block again in the backward pass, with the random generators
restored. It takes for granted that the same code then does the same work. With mfuse that is not a given, because each
call of a block chooses how to run: as one graph, in pieces or as written, and from a graph for this length or for any.
The choice depends on things that can change between the passes: a hook or a dispatch mode has come or gone, a newer
graph has been captured, or mfuse has given up on the module. All paths compute the same function, but

- they save different tensors, and a non-reentrant checkpoint matches saved tensors by their order and shapes;
- they draw different dropout masks from one seed, since our kernels do not use PyTorch's masks. The gradients would
  then belong to other masks than the loss, and nothing would say so.

How
---
Each such choice is put as a yes-or-no question with a hashable name, such as `("hook", id(module))`. The first pass
notes its answers, and the recomputation is given those, whatever is true by then. What differs between PyTorch's two
checkpoints is how to tell that a call is a recomputation, and of which first pass:

                       use_reentrant=False                    use_reentrant=True
    first pass         with gradients, under its own          without gradients, inside an autograd function's
                       saved-tensor hooks                     forward
    recomputation      under another pair of hooks            with gradients, in the backward pass
    matched by         the checkpoint that the hooks belong   the module's path and the generator's state, which
                       to                                     the checkpoint has restored
    graphs             only those that the first pass ran     one for each pass, so grad mode must never decide
                                                              what is fused
    checked by         PyTorch, on the saved tensors' shapes  mfuse, on which of its ops drew dropout masks

Rules for the rest of the package
---------------------------------
- A choice that changes what is saved or drawn, and may come out differently later, goes through `as_in_first_pass`.
  In `capture/`, it goes through `follow`, which covers reentrant checkpoints too.
- Work that only one pass does, such as tracing, compiling or a trial run, happens under `hooks_put_aside`. Otherwise
  the checkpoint would count the tensors that it saves.
- A pass cannot be begun twice under a checkpoint. So a new graph has a trial run first, in which a failure of mfuse
  can still fall back on the captured graph (`calls/fused_graph.py`).

Files
-----
    non_reentrant.py    the answers and graphs of each non-reentrant checkpoint
    layouts.py          gives its recomputation the first pass's strides, which those graphs guard
    reentrant.py        whether a call is in a pass of a reentrant one
    first_passes.py     the answers and dropout draws of each reentrant first pass
    recompute_state.py  the generator and kernel settings, for the ops that mfuse itself runs a second time
    transforms.py       keeps a batched or dual gradient's transform out of the recomputation
"""
