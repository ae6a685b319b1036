"""What the ranks of a job agree on: their folder, and whether the fusion stays.

They talk through the process group's key-value store. A collective of ours could interleave with the script's, or wait
for a rank that has failed. The first rank to reach a verdict sets it for all, so none waits for one.
"""

import collections
import json
import os
import time
from typing import NamedTuple

import torch.distributed as dist

from mfuse import _torch

_FOLDER_WAIT_S = 10.0


class Verdict(NamedTuple):
    keep: bool
    step: int  # it takes effect when this step has ended
    reason: str


class Peers:
    def __init__(self) -> None:
        is_job = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if is_job else 0
        self.count = dist.get_world_size() if is_job else 1
        # torchrun's store outlives the workers that it restarts.
        prefix = f"mfuse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store = None
        if is_job:
            self._store = dist.PrefixStore(prefix, _torch.dtensor.default_store())  # type: ignore[attr-defined]
        self._sums: collections.Counter[str] = collections.Counter()
        self._verdict: Verdict | None = None

    def offer_folder(self, path: str) -> None:
        if self._store is not None:
            self._store.set("folder", json.dumps(path))

    def offered_folder(self) -> str | None:
        """The first rank offers it at the end of the same step."""
        deadline = time.monotonic() + _FOLDER_WAIT_S
        while self._store is not None and time.monotonic() < deadline:
            if self._store.check(["folder"]):
                return str(json.loads(self._store.get("folder")))
            time.sleep(0.05)
        return None

    def count_in(self, key: str, amount: int) -> int:
        """Adds to a sum over the ranks, and returns that. It is whole once all have passed another step."""
        self._sums[key] = self._sums[key] + amount if self._store is None else self._store.add(key, amount)
        return self._sums[key]

    def propose(self, verdict: Verdict) -> Verdict:
        if self._verdict is None and self._store is not None:
            self._verdict = Verdict(*json.loads(self._store.compare_set("verdict", "", json.dumps(verdict))))
        self._verdict = self._verdict or verdict
        return self._verdict

    def verdict(self) -> Verdict | None:
        if self._verdict is None and self._store is not None and self._store.check(["verdict"]):
            self._verdict = Verdict(*json.loads(self._store.get("verdict")))
        return self._verdict
