"""The fusion pass: from `mfuse.fuse(model)` to a step that runs our kernels.

    api.py          `fuse`, `unfuse` and `explain`
    install/        chooses the modules, and sets a `forward` on each
    forward.py      that `forward`. Users' pickles name its classes, so they must stay in this module
    capture/        at a module's first call, Dynamo turns it into FX graphs
    delta_rule/     proves that a function is the gated delta rule, so that its loop is one node of a graph
    rewrite.py      takes each graph through the next four packages:
    graph/            brings it into a normal form
    patterns/         swaps in fused ops
    regions/          hands what is left to Inductor
    replay/           records the launches, and issues them without Python's overhead
    calls/          what the rewritten graphs, and the code around them, call in each step
    logits/         defers the lm_head's GEMM, so that the loss can be fused with it
    checkpointing/  makes a recomputation take the same path as its forward pass
    explain/        what ran fused, what did not, and why

This file imports nothing, so that one part can be imported without Dynamo and the rest.
"""
