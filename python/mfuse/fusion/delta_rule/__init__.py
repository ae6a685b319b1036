"""Recognises a function that computes the gated delta rule, before Dynamo can unroll its loop.

A function with the rule's operands is a candidate, whatever its name. It becomes one node of the graph if it is proved:

1. Its source is interpreted on fake tensors, with the call's own flags, heads and dtypes, at a few short lengths
   (interpreter.py, source.py). Only Python without side effects is accepted.
2. Each op must be analytic, round no more than its operands do, and leave the arguments alone (formula.py). The trace
   is then an analytic function of the operands, and autograd gives its true derivative.
3. Whatever the code decides from a size must have come out in more than one way at those lengths (decisions.py). So no
   branch, period or window can lie beyond them.
4. Each trace is run in fp64 beside `ops.gated_delta_rule`, at a random point (proof.py). Two analytic functions that
   agree there agree everywhere.
5. What the code has read of globals, closures and attributes becomes a guard of the graph (reads.py).

This cannot exclude a term that is below 1e-10 of the result at that point, or a fault that takes a combination of
decisions which none of those lengths has.

recognition.py is what the capture calls, and swap.py what it leaves in the graph. The node calls the function as
written, until patterns/delta_rule.py puts the op in its place. packing.py warns of documents that share a state.
A call of fla's function is only listed, as its kernels are faster than the op.
"""
