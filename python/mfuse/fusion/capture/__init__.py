"""Turns a module's forward into FX graphs with Dynamo, wherever a graph is sure to do what the code does.

captured_forward.py    in each call: capture the module whole, in pieces, or only its children
dynamo_capture.py      drives Dynamo; layers of one class share their graphs
audit.py               follows the trace, and breaks the graph where no guard could hold
assumptions.py         the guards that Dynamo lacks
backward_state.py      what an autograd function's backward pass reads from outside
direct_ops.py          the model's own calls of `mfuse.ops`
quantized_calls.py     its calls of bitsandbytes' 4-bit GEMM
exception_handlers.py  finds ops inside a `try` or `with` block that may catch their errors
recompiles.py          gives up on a module that keeps needing new graphs
observers.py           hooks and dispatch modes, which must see real tensors
kv_cache.py            keeps Transformers' KV cache out of the graphs
generation.py          leaves decoding to PyTorch
user_compile.py        a fused model inside the user's own `torch.compile`
"""
