"""Says whether this release of PyTorch has the private names that a part of mfuse needs.

A new name counts as one that fusion needs, unless it is listed here under another part. A test compares these lists
with what each part's files use.
"""

import functools
import importlib

import torch

from .names import Attribute, Entry, MissingName, find

_MODULES = """
    aten autograd blas checkpoint cuda dtensor dynamo fake fsdp fx modes modules optim profiler pytree tensors tracing
    opaque_calls piece_calls statements traced_contexts
"""

_LAUNCHES = """
    autograd.graph_task_id cuda.current_device cuda.current_raw_stream fake.FakeTensor profiler.begin_range
    profiler.end_range profiler.is_recording
"""
_KERNELS = f"""
    {_LAUNCHES} aten.cudnn_attention aten.cudnn_attention_backward aten.scaled_mm aten.sdpa_choice aten.unsafe_view
    autograd.in_forward_mode autograd.set_grad_enabled cuda.is_cudnn_sdpa_enabled cuda.is_flash_sdpa_enabled cuda.sleep
    modes.dispatch_depth modes.dispatch_stack modes.is_under_functorch modes.without_autocast
    modes.without_dispatch_modes tensors.base tensors.hooks tensors.is_transformed
    autograd.current_node autograd.queue_callback autograd.top_saved_tensors_hooks autograd.will_execute
    checkpoint.pass_under aten.assert_async
    blas.allows_fp16_accumulation blas.bf16_reduction blas.fp16_reduction blas.is_deterministic
    blas.is_tunable_op_enabled blas.preferred_library blas.sm_carveout cuda.is_efficient_sdpa_enabled
"""
_PROFILE = """
    autograd.graph_task_id cuda.has_primary_context dynamo.OptimizedModule dynamo.callbacks dynamo.frame_callback
    dynamo.input_codes dynamo.never_compile modes.without_torch_function modules.CALL_SLOT modules.call_with_hooks
    modules.global_hooks modules.hook_tables profiler.announce_stop profiler.begin_range profiler.detach
    profiler.enable_ranges profiler.end_range profiler.end_record_function profiler.is_attached
"""
_PARTS = {
    "adamw": f"{_LAUNCHES} tensors.form_checker",
    "foreach": "aten.foreach_div_ aten.foreach_mul aten.foreach_norm tensors.form_checker",
    "kernels": _KERNELS,
    "replay": """
        aten.HigherOrderOperator aten.OpOverload aten.OpOverloadPacket aten.cpp_function aten.schema aten.to_copy
        autograd.top_saved_tensors_hooks checkpoint.pass_under cuda.current_device cuda.is_cudnn_sdpa_enabled
        cuda.is_efficient_sdpa_enabled cuda.is_flash_sdpa_enabled fake.is_dense modes.DispatchModeBase
        modes.dispatch_depth modes.without_autocast modes.without_dispatch_modes profiler.is_recording pytree.leaves
        tensors.empty_strided_cpu tensors.empty_strided_cuda tensors.reinterpret tensors.storage_id
    """,
    # What fusion needs besides, once there is a process group. These take long to import.
    "distributed": "dtensor.is_in_flight dtensor.is_plain_shard dtensor.local_tensor",
    "meter": """
        dynamo.never_compile fake.DataDependentOutput fake.DynamicOutputShape fake.FakeTensor fake.FakeTensorMode
        fake.refusing_addresses fake.unset_temporarily modes.DispatchModeBase modes.is_autocast_on modules.CALL_SLOT
        modes.function_depth modes.pop_function_mode modules.parameters modules.unwrapped pytree.leaves pytree.map_only
    """,
    "profile": _PROFILE,
    "run": f"""
        {_PROFILE} dtensor.default_store dynamo.Error dynamo.disable_lazily
        dynamo.forbids_graph_breaks modules.children modules.is_initialised modules.unwrapped profiler.ON_START
        profiler.ON_STOP profiler.PREPARE aten.OpOverload aten.schema cuda.has_memory_history cuda.memory_snapshot
        cuda.record_memory_history modes.DispatchModeBase modules.parameters pytree.leaves
        blas.bf16_reduction blas.fp16_reduction checkpoint.watch_recomputations
    """,
}
_ALSO_FOR_FUSION = f"""
    modes.function_depth modes.pop_function_mode
    dynamo.OptimizedModule modes.DispatchModeBase modules.CALL_SLOT autograd.current_node autograd.next_sequence_number
    autograd.sequence_number_method
    {_KERNELS} aten.HigherOrderOperator aten.schema autograd.top_saved_tensors_hooks checkpoint.pass_under dynamo.Error
    dynamo.never_compile fake.is_dense fake.unset_temporarily modules.children modules.global_hooks modules.hook_tables
    modules.unwrapped pytree.leaves pytree.map_only tensors.storage_id aten.OpOverload aten.OpOverloadPacket
    autograd.keeps_graph cuda.is_efficient_sdpa_enabled modes.without_torch_function
    dynamo.forbids_graph_breaks fake.FakeTensorMode
"""
PARTS = ("fusion", *_PARTS)


def listed() -> dict[str, list[Entry]]:
    """What each of this package's names needs of PyTorch, by `module.name`."""
    found: dict[str, list[Entry]] = {}
    for module in _MODULES.split():
        tables = vars(importlib.import_module(f".{module}", __package__))
        for name, entry in tables.get("NAMES", {}).items():
            found[f"{module}.{name}"] = [entry]
        for name, entries in tables.get("READS", {}).items():
            found.setdefault(f"{module}.{name}", []).extend(entries)
    return found


def names_of(part: str) -> set[str]:
    if part != "fusion":
        return set(_PARTS[part].split())
    return listed().keys() - " ".join(_PARTS.values()).split() | set(_ALSO_FOR_FUSION.split())


def _is_built(entry: Entry) -> bool:
    """A build without GPUs or without collectives lacks their names, and nothing asks it for them."""
    path = entry.owner if isinstance(entry, Attribute) else entry
    if path.startswith("torch._C:_cuda_"):
        return bool(torch.backends.cuda.is_built())
    return not path.startswith("torch.distributed") or torch.distributed.is_available()


def _check(entry: Entry) -> None:
    if not isinstance(entry, Attribute):
        find(entry)
    elif not hasattr(entry.sample(find(entry.owner)), entry.name):
        raise MissingName(f"{entry.owner.replace(':', '.')}.{entry.name}")


@functools.cache
def _missing(part: str) -> str | None:
    entries = listed()
    try:
        for name in sorted(names_of(part)):
            for entry in filter(_is_built, entries[name]):
                _check(entry)
    except MissingName as error:
        return str(error)
    return None


def missing(part: str) -> str | None:
    """For one of `PARTS`, a private name that it lacks, as a clause of a message. None if it has them all."""
    is_distributed = part == "fusion" and torch.distributed.is_available() and torch.distributed.is_initialized()
    return _missing(part) or (_missing("distributed") if is_distributed else None)
