"""The state of PyTorch's profiler, and ranges that cost less than `record_function`."""

from torch.autograd import profiler

from .names import Reads, Table, on_first_use

NAMES: Table = {
    # Unlike record_function these bypass the dispatcher, so no mode and no tape ever sees them.
    "begin_range": "torch._C:_autograd._record_function_with_args_enter",
    "end_range": "torch._C:_autograd._record_function_with_args_exit",
    "end_record_function": "torch:ops.profiler._record_function_exit._RecordFunction",
    "enable_ranges": "torch._C:_autograd._enable_record_function",
    "is_attached": "torch._C:_autograd._profiler_enabled",
    "detach": "torch._C:_autograd._disable_profiler",
}
READS: Reads = {
    "PREPARE": ["torch.autograd.profiler:_prepare_profiler"],
    "ON_START": ["torch.autograd.profiler:_run_on_profiler_start"],
    "ON_STOP": ["torch.autograd.profiler:_run_on_profiler_stop"],
    "announce_stop": ["torch.autograd.profiler:_run_on_profiler_stop"],
    "is_recording": ["torch.autograd.profiler:_is_profiler_enabled"],
}
__getattr__ = on_first_use(globals(), NAMES)

# Functions of torch.autograd.profiler. `mfuse run` wraps them, so they are looked up at each call.
PREPARE, ON_START, ON_STOP = "_prepare_profiler", "_run_on_profiler_start", "_run_on_profiler_stop"


def is_recording() -> bool:
    return profiler._is_profiler_enabled


def announce_stop() -> None:
    getattr(profiler, ON_STOP)()
