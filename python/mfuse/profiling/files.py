"""Puts a recording into the user's folder: under a new name, and whole or not at all."""

import contextlib
import gzip
import itertools
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed

from mfuse.profiling.recording import Recorded

VERSION = 1
_TRACE, _COUNTERS = ".json.gz", ".counters.csv.gz"
_BLOCK_BYTES = 1 << 22
_COMPRESSION = 5  # the training waits for this


def rank() -> int | None:
    """torchrun's variable serves where the process group is made later."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None


def prepare_folder(folder: Path) -> None:
    """Fails now rather than after the steps."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            error.errno, f"mfuse.profile cannot write into this folder: {error.strerror}", str(folder)
        ) from None


def _trace_text(recorded: Recorded, unprofiled_step_s: float | None) -> Iterator[bytes]:
    sampled = recorded.counters
    metadata = {
        "version": VERSION,
        "counters": {"unavailable": sampled.problem} if sampled.file is None else {"period_ns": sampled.period_ns},
        "unprofiled_step_us": None if unprofiled_step_s is None else round(unprofiled_step_s * 1e6, 1),
        **recorded.sparsity,
    }
    # What follows the last `step()` is no step.
    unfinished = f'"ProfilerStep#{recorded.unfinished_step}"'.encode()
    with recorded.trace.open("rb") as source:
        opening = b'{\n  "mfuse": ' + json.dumps(metadata).encode() + b","
        yield source.read(64).replace(b"{", opening, 1)
        while block := source.read(_BLOCK_BYTES) + source.readline():
            block = block.replace(unfinished, b'"after the last step"')
            # The calls that were open at the cut seem to last to the end, and would claim all that follows.
            yield block.replace(b'"python_function"', b'"python_until_compiling"') if recorded.has_cut_stacks else block


@contextlib.contextmanager
def _draft(folder: Path, blocks: Iterable[bytes]) -> Iterator[Path]:
    path = folder / f".mfuse-{uuid.uuid4().hex}.draft"
    try:
        with path.open("xb") as file, gzip.GzipFile("", "wb", _COMPRESSION, file) as packed:
            for block in blocks:
                packed.write(block)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _claim(draft: Path, path: Path) -> bool:
    """Gives the draft this name, unless it is taken. Unlike renaming, linking never replaces a file."""
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    except OSError:  # a file system without links
        if os.path.lexists(path):
            return False
        shutil.move(draft, path)
    return True


def publish(recorded: Recorded, folder: Path, rank: int | None, unprofiled_step_s: float | None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        trace, counters = stack.enter_context(_draft(folder, _trace_text(recorded, unprofiled_step_s))), None
        if recorded.counters.file is not None:
            counters = stack.enter_context(_draft(folder, [recorded.counters.file.read_bytes()]))
        now = time.strftime("%Y%m%d-%H%M%S")
        for number in itertools.count(1):
            stem = f"trace-{now}" + (f"_{number}" if number > 1 else "") + ("" if rank is None else f".rank-{rank}")
            trace_path, counters_path = folder / (stem + _TRACE), folder / (stem + _COUNTERS)
            if os.path.lexists(trace_path) or os.path.lexists(counters_path):
                continue
            # The counters go first, so that whoever sees the trace finds them.
            if counters is not None and not _claim(counters, counters_path):
                continue
            if _claim(trace, trace_path):
                break
            if counters is not None:
                counters_path.unlink()
    return trace_path
