"""Sets a fused `forward` on module instances. The model keeps its classes, parameters, `state_dict` and hooks.

plan.py           which modules are captured as graphs, and which are only watched
bound_forward.py  makes an instance's `forward` behave like a method under copying, pickling and `del`
decorators.py     leaves the decorators of a `forward` outside what is captured
relay.py          redirects one model's own function, whoever holds it
fast_path.py      leaves the inference of `nn.MultiheadAttention` to PyTorch
"""
