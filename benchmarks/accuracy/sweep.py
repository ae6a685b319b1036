"""Trains every causal language model of the installed transformers at a tiny size on the CPU, fused and unfused.

It compares the loss and every gradient over two optimizer steps, and counts what is fused, first without and then with
activation checkpointing. Each model runs in a process of its own. Results are added to the log as they come, and a
model that is in the log is not run again.

    python -m benchmarks.accuracy.sweep --log sweep.jsonl --table docs/models.md
    python -m benchmarks.accuracy.sweep --only llama,gpt_oss --attention eager
"""

import argparse
import atexit
import copy
import gc
import json
import logging
import multiprocessing
import resource
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

import mfuse
from benchmarks.accuracy import sweep_census, sweep_models, sweep_table

LOG_VERSION = 3
TOLERANCE = 2e-4  # of a tensor's largest element; a GELU with a rounded constant is 8e-4 away
_SMALL_GRADIENT = 1e-3  # of the model's largest; below it, as for a key's bias, rounding is all there is
_CPU_LIMIT_S, _WALL_LIMIT_S = 180, 900
Result = dict[str, Any]


def _step(model: torch.nn.Module, seed: int) -> dict[str, torch.Tensor]:
    model.zero_grad()
    loss = sweep_models.loss_of(model, seed)
    loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=0.01)
    return {"loss": loss.detach(), **found}


def _largest_error(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> tuple[float, str]:
    if actual.keys() != expected.keys():
        return float("inf"), min(actual.keys() ^ expected.keys())
    sizes = {name: tensor.abs().max().item() for name, tensor in expected.items() if tensor.numel()}
    floor = _SMALL_GRADIENT * max(size for name, size in sizes.items() if name != "loss")
    errors = {name: (actual[name] - expected[name]).abs().max().nan_to_num(float("inf")).item() for name in sizes}
    return max((errors[name] / max(sizes[name], floor), name) for name in sizes)


def _compare(model: torch.nn.Module, connection: Connection, *, checkpointing: bool = False) -> None:
    """Each message holds what must be said of the model if no other follows."""
    connection.send({"status": "untrainable"})
    eager, fused = copy.deepcopy(model), copy.deepcopy(model)
    with sweep_census.take_census(eager) as census:
        sweep_models.loss_of(eager, 0)
    if checkpointing:
        eager.gradient_checkpointing_enable()
        fused.gradient_checkpointing_enable()
    eager.load_state_dict(fused.state_dict())  # a forward pass may move running statistics
    expected = [_step(eager, seed) for seed in range(2)]
    if not all(tensor.isfinite().all() for step in expected for tensor in step.values()):
        raise ValueError("its loss or a gradient is not finite")
    connection.send({"status": "error", "present": census})

    mfuse.fuse(fused)
    error, where = max(_largest_error(_step(fused, seed), step) for seed, step in enumerate(expected))
    report = mfuse.explain(fused).to_dict()
    outcome = {"status": "agrees" if error <= TOLERANCE else "wrong", "error": error, "largest_error_in": where}
    connection.send(outcome | {"unfused": sweep_census.unfused(census, report), "explain": report})


def _child(model_type: str, attention: str | None, connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_LIMIT_S, _CPU_LIMIT_S))
    torch.set_num_threads(1)  # remakes the pool before autograd's threads race to do so
    try:
        model = sweep_models.build(model_type, attention)
        connection.send({"attention": model.config._attn_implementation})
        _compare(model, connection)
        if model.supports_gradient_checkpointing:
            connection.send({"checkpointed": {}})
            _compare(model, connection, checkpointing=True)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        connection.send({"cause": cause[:300], "traceback": traceback.format_exc(limit=-4)[-2000:]})
    connection.send({"cpu_s": round(time.process_time(), 1)})


def run_isolated(model_type: str, attention: str | None) -> Result:
    """Forks, so that the imports are paid for once."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(model_type, attention, theirs))
    process.start()
    theirs.close()
    result: Result = {"version": LOG_VERSION, "model": model_type, "requested": attention, "status": "unbuildable"}
    current = result  # once the child has announced its checkpointed run, its messages are about that
    try:
        while "cpu_s" not in current and ours.poll(_WALL_LIMIT_S):
            current |= ours.recv()
            current = result.get("checkpointed", result)
        if "cpu_s" not in current:
            current["cause"] = f"no answer in {_WALL_LIMIT_S} s"
    except EOFError:
        process.join()
        current["cause"] = f"the process ended with status {process.exitcode}"
    result["cpu_s"] = current.pop("cpu_s", None)
    process.kill()
    process.join()
    return result


def _warm_up() -> None:
    """Loads what Dynamo and transformers load on first use."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    torch._logging.set_logs(dynamo=logging.ERROR)
    transformers.logging.set_verbosity_error()
    sweep_models.loss_of(mfuse.fuse(sweep_models.build("llama", None)), 0)  # nor do autograd's, so no backward pass
    torch._dynamo.reset()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks


def _read_log(path: Path | None, attention: str | None) -> dict[str, Result]:
    """A later line replaces an earlier one. A line that is cut short, or in an older format, is run again."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    results = [json.loads(line) for line in lines if line.endswith('"complete": true}')]
    if newer := [result["version"] for result in results if result["version"] > LOG_VERSION]:
        sys.exit(f"{path} is in format {newer[0]}; this script reads up to {LOG_VERSION}")
    return {each["model"]: each for each in results if (each["version"], each["requested"]) == (LOG_VERSION, attention)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", metavar="TYPE,...", help="run these model types, even if they are in the log")
    parser.add_argument("--attention", choices=("eager", "sdpa"), help="default: the one that each model chooses")
    parser.add_argument("--log", type=Path, metavar="FILE", help="resume from FILE, and add each result to it")
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the table, in Markdown, to FILE")
    arguments = parser.parse_args()
    results = _read_log(arguments.log, arguments.attention)
    pending = [name for name in sweep_models.MODEL_TYPES if name not in results]
    pending = arguments.only.split(",") if arguments.only else pending
    if unknown := set(pending) - set(sweep_models.MODEL_TYPES):
        parser.error(f"transformers has no causal language model of type {', '.join(sorted(unknown))}")

    if pending:
        _warm_up()
    for name in pending:
        results[name] = run_isolated(name, arguments.attention)
        print(sweep_table.line(results[name]), file=sys.stderr, flush=True)
        if arguments.log:
            with arguments.log.open("a") as log:
                log.write("\n" + json.dumps(results[name] | {"complete": True}))
    ordered = [results[name] for name in sweep_models.MODEL_TYPES if name in results]
    print(sweep_table.summary(ordered))
    if arguments.table:
        arguments.table.write_text(sweep_table.page(ordered, TOLERANCE))
    return int(any(map(sweep_table.is_faulty, ordered)))


if __name__ == "__main__":
    sys.exit(main())
