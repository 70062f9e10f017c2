"""Starts a collective in a group where some rank has an accelerator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait.runtime.group import Group
from plait.torch.backend import calls, pieces
from plait.torch.backend.devices import HostCopies
from plait.torch.backend.work import tensors_in


def start_collective(
    group: Group, start: Callable[..., Any], args: Sequence[Any], limit: float | None, detach: bool
) -> Any:
    if (batch := pieces.start(group, start, args, limit)) is not None:
        return batch if detach else batch.wait()
    data, options = args[:-1], args[-1]
    if all(tensor.is_cpu or tensor.is_sparse for tensor in tensors_in(data)):
        return start(group, *args, limit, detach)
    outputs, inputs = data[0], data[min(len(data), 2) - 1]
    is_root = getattr(options, "rootRank", None) == group.rank
    if start is calls.broadcast:
        inputs, outputs = (inputs, []) if is_root else ([], outputs)
    elif start is calls.reduce and not is_root:
        outputs = []
    return HostCopies(inputs, outputs).run(
        lambda *copies: start(group, *copies, options, limit, detach), data, detach
    )
