"""Lists a loss that mfuse never meets, because it is computed from the output head's weight and not from its logits.

Chunked losses do that, often outside any fused forward. So the evidence is indirect: the
model has a vocabulary-sized head, a backward pass has gone through the model, and no loss was fused or listed.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse.fusion.explain.fusion_log import FusionLog, Scope, Site
from mfuse.fusion.explain.source_lines import calling_line
from mfuse.fusion.logits.fused_loss import REPLACEMENT
from mfuse.ops.loss import cross_entropy

_REASON = (
    "the loss is not taken from this output head's logits: other code computes it from the hidden states, as chunked"
    f" losses do; {REPLACEMENT}"
)
_MAX_PASSES = 8  # a head that has had no gradient in so many is not in use


def _heads(root: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each linear layer with a row for each of an embedding's, and whether it is tied to that embedding."""
    tables = [module for module in root.modules() if isinstance(module, nn.Embedding)]
    sizes = {table.num_embeddings for table in tables}
    for prefix, parent in root.named_modules():
        layers = {name: child for name, child in parent.named_children() if isinstance(child, nn.Linear)}
        # A hidden layer may be as wide as a table of positions is long. The next one then takes that width.
        widths = {layer.in_features for layer in layers.values()}
        for name, layer in layers.items():
            is_tied = any(getattr(layer, "weight", None) is table.weight for table in tables)
            path = f"{prefix}.{name}".lstrip(".")
            is_repeated = any(part.isdigit() for part in prefix.split("."))
            if is_tied or (layer.out_features in sizes - widths and not is_repeated):
                yield path, layer, is_tied


class _Watch:
    def __init__(self, root: nn.Module) -> None:
        self._root = weakref.ref(root)
        self._passes = 0
        self._is_queued = False
        self._line = ""
        self._direct_calls = cross_entropy.direct_calls.count

    @functools.cached_property
    def _heads(self) -> list[tuple[str, weakref.ref[nn.Module], bool]]:
        root = self._root()
        return [] if root is None else [(path, weakref.ref(head), is_tied) for path, head, is_tied in _heads(root)]

    def follow(self, scope: Scope, result: Any) -> None:
        if not self._heads or self._passes >= _MAX_PASSES:
            settle(scope.fusion_log)
            return
        made = (each for each in _torch.pytree.leaves(result) if type(each) is Tensor and each.grad_fn is not None)
        node = next((each.grad_fn for each in made), None)
        if node is None:
            return
        # The last module to return that does not hold the head is the backbone, and its caller takes the loss.
        holds_head = not scope.path or self._heads[0][0].startswith(f"{scope.path}.")
        if not self._line or not (holds_head or annotation.in_backward()):
            self._line = calling_line()
        self._is_queued = False
        node.register_prehook(functools.partial(self._on_backward, scope.fusion_log))

    def _on_backward(self, fusion_log: FusionLog, _grads: Any) -> None:
        if not self._is_queued and fusion_log in _watches:
            self._is_queued = True
            _torch.autograd.queue_callback(functools.partial(self._judge, fusion_log))

    def _judge(self, fusion_log: FusionLog) -> None:
        """Runs when the backward pass has ended, so a head that is in use has its gradient, if it takes one."""
        self._passes += 1
        is_listed = any(record.kind == "loss" for record in fusion_log.skipped.values())
        if is_listed or cross_entropy.direct_calls.count != self._direct_calls:
            settle(fusion_log)
            return
        for path, head, is_tied in self._heads:
            weight = getattr(head(), "weight", None)
            can_tell = isinstance(weight, nn.Parameter) and weight.requires_grad and not is_tied
            if weight is not None and not (can_tell and weight.grad is None):
                Scope(fusion_log, path).note(Site("loss", "", self._line), _REASON)
                settle(fusion_log)
                return


_watches: weakref.WeakKeyDictionary[FusionLog, _Watch] = weakref.WeakKeyDictionary()


def watch(fusion_log: FusionLog, path: str, module: nn.Module) -> None:
    """Call for each module that is fused. Only the root matters."""
    if not path:
        _watches[fusion_log] = _Watch(module)


def follow(scope: Scope, result: Any) -> Any:
    """Passes on what a fused forward returns. After the first training step, this is one lookup."""
    if (found := _watches.get(scope.fusion_log)) is not None:
        found.follow(scope, result)
    return result


def settle(fusion_log: FusionLog) -> None:
    """Call when the model's loss has been fused or listed."""
    _watches.pop(fusion_log, None)
