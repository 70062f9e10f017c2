"""Keeping `torch.compile` out of the backend, which it would meet as Python that C++ calls."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)

_frames: Any = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2)


def never_compiled(owner: Class) -> Class:
    """Unlike `torch.compiler.disable`, it costs a call nothing, and imports no compiler."""
    for member in vars(owner).values():
        if (code := getattr(member, "__code__", None)) is not None:
            _frames.set_code_exec_strategy(code, _SKIP_WITH_CALLEES)
    return owner
