"""All of mfuse's per-thread state.

A field belongs here only if its value must reach code that mfuse does not call itself, such as a model's forward or one
of autograd's hooks. Whoever sets a field restores it. Autograd runs a GPU's backward pass on a thread of its own, which
starts from the defaults below.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import GradientEdge

    from mfuse.fusion.capture.dynamo_capture import CaptureAttempt
    from mfuse.fusion.explain.fusion_log import Scope
    from mfuse.fusion.logits.head_call import HeadCall
    from mfuse.fusion.replay.saved_copies import Copy
    from mfuse.fusion.replay.tape import Recorder


class ThreadContext(threading.local):
    # fusion
    scope: "Scope | None" = None  # of the innermost fused module that is running
    capture: "CaptureAttempt | None" = None  # the call for which Dynamo would trace now
    in_reentrant_checkpoint: bool | None = None  # fixed while the saved-tensor hooks, which tell, are put aside
    on_module_entered: Callable[[str], None] | None = None  # switches the profiler's range inside a fused graph
    kv_copies: "dict[int, Tensor] | None" = None  # by result index, while a graph runs for its KV cache's gradients
    kv_edges: "dict[int, GradientEdge] | None" = None  # the same, of the tensors that attention reads in their place

    # fusion/replay
    recorder: "Recorder | None" = None  # while a tape is being recorded
    saved_buffers: "Mapping[int, Tensor] | None" = None  # a replay's, while its trial's autograd graph runs on them

    # _runtime/dropout_seeds.py
    dropout_log: list[str] | None = None  # the ops that have drawn a seed
    seed_pool: "list[tuple[Tensor, int]] | None" = None  # seeds that are drawn and not yet used, and where each lies

    def __init__(self) -> None:
        # The first two are emptied when the outermost fused forward ends.
        self.embedding_stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by a table's id: the table and its stand-in
        self.logits_due_at_exit: list[weakref.ref[HeadCall]] = []  # deferred, but may not leave the model so
        self.lazy_copies: weakref.WeakSet[Copy] = weakref.WeakSet()  # which still share their original's memory


this_thread = ThreadContext()
