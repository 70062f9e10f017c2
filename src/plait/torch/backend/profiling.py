"""Events in `torch.profiler`, named as Gloo's are, after the backend: "plait:all_reduce"."""

from __future__ import annotations

import torch

from plait.torch.backend.futures import Promise
from plait.torch.backend.threads import Line
from plait.torch.backend.work import Work, tensors_in


def begin(event: str, inputs: object) -> object:
    return torch.autograd._record_function_with_args_enter(event, *tensors_in(inputs))


def end(record: object) -> None:
    torch.autograd._record_function_with_args_exit(record)  # type: ignore[arg-type]


def end_with(work: Work, record: object, line: Line) -> None:
    """The profiler lets an event overlap with later ones only if another thread ends it."""
    promise = Promise(work.pending, lambda: None)
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, promise.future)
    if work.is_completed():
        Line().add(promise)
        promise.join()
    else:
        work.profiled = promise
        line.add(promise)
