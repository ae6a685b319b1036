"""A small GPT and its steps, for the scripts that the tests of `mfuse run` write. It does not import mfuse."""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

VOCABULARY, WIDTH = 96, 16
PLAIN_STEPS, FUSED_STEPS = 10, 19  # that a run needs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Gpt(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def batch(step, length=8):
    return torch.randint(VOCABULARY, (4, length), generator=torch.Generator().manual_seed(step))


def is_fused(model):
    forward = sys.modules.get("mfuse.fusion.forward")
    return forward is not None and any(map(forward.find, model.modules()))


def pace(model, plain_s=0.05, fused_s=0.0):
    """On a CPU fusing gains nothing, so the tests set the speeds."""
    time.sleep(fused_s if is_fused(model) else plain_s)


def step(model, optimizer, number):
    loss = model(batch(number))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def with_optimizer(model=None):
    model = Gpt() if model is None else model
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(model, optimizer, steps, **speeds):
    losses = []
    for number in range(steps):
        pace(model, **speeds)
        losses.append(step(model, optimizer, number))
    return losses


def leftovers(model):
    """Whatever of `mfuse run` is still attached to the process."""
    hooks = sys.modules[torch.optim.Optimizer.__module__]
    tables = [hooks._global_optimizer_pre_hooks.values(), hooks._global_optimizer_post_hooks.values()]
    profiler = torch.autograd.profiler
    functions = [profiler._prepare_profiler, profiler._run_on_profiler_start, profiler._run_on_profiler_stop]
    functions += [torch.cuda.CUDAGraph.capture_begin]
    callbacks = torch._dynamo.callback_handler
    found = [hook for table in tables for hook in table if hook.__module__ != "__main__"]
    found += [function for function in functions if hasattr(function, "__wrapped__")]
    found += [module for module in model.modules() if "_compiled_call_impl" in vars(module)]
    found += [*callbacks.start_callbacks, *callbacks.end_callbacks, *filter(None, [sys.getprofile()])]
    found += [finder for finder in sys.meta_path if type(finder).__module__ == "sitecustomize"]
    functions = [checkpoint._CheckpointFrame.__init__, checkpoint.CheckpointFunction.forward]
    found += [function for function in functions if function.__module__ != checkpoint.__name__]
    found += ["the profiler"] * torch._C._autograd._profiler_enabled()
    return [repr(each) for each in found]


def tell(**facts):
    sys.stdout.write(json.dumps(facts) + "\n")
    sys.stdout.flush()
