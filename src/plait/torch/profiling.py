"""Events in `torch.profiler`, named as Gloo's are: "plait:all_reduce"."""

from __future__ import annotations

from collections.abc import Callable

import torch

from plait.torch.futures import Promise
from plait.torch.threads import Line
from plait.torch.work import Work, tensors_in

is_enabled: Callable[[], bool] = torch.autograd._profiler_enabled


def recorded(event: str, inputs: object, start: Callable[[], Work], line: Line) -> Work:
    """Start a call, with an event that lasts until it is done."""
    record = torch.autograd._record_function_with_args_enter(f"plait:{event}", *tensors_in(inputs))
    try:
        work = start()
    except BaseException:
        torch.autograd._record_function_with_args_exit(record)
        raise
    # The profiler lets an event overlap with later ones only if another thread ends it.
    promise = Promise(work.pending, lambda: None)
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, promise.future)
    if work.is_completed():
        Line().add(promise)
        promise.join()
    else:
        work.profiled = promise
        line.add(promise)
    return work
