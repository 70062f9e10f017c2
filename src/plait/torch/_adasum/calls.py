"""Adasum on tensors, and as a communication hook of DDP."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from plait.calls.tensors import as_array
from plait.errors import UsageError
from plait.schedule.adasum import OPERATORS
from plait.torch._adasum import foreign
from plait.torch.backend.process_group import ProcessGroup

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class AdasumState:
    """How to combine. It is the state that `adasum_hook` takes."""

    process_group: dist.ProcessGroup | None = None
    op: str = "adasum"
    transfer_dtype: torch.dtype | None = None
    """The dtype in which data is sent and combined, if it is not the tensors' own."""

    def __post_init__(self) -> None:
        if self.op not in OPERATORS:
            raise UsageError(f"unknown op {self.op!r}; choose from {', '.join(OPERATORS)}")
        if self.transfer_dtype not in (None, *FLOATS):
            raise UsageError(f"transfer_dtype must be a float's, not {self.transfer_dtype!r}")

    @property
    def group(self) -> dist.ProcessGroup:
        group = dist.group.WORLD if self.process_group is None else self.process_group
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(
                "Adasum needs a process group with this rank in it: call init_process_group"
            )
        if self.op != "adasum" and not getattr(group, "is_plait", False):
            raise UsageError(
                f"op {self.op!r} needs a process group of plait's, which knows the hosts"
            )
        return group

    def start(
        self, flat: Tensor, sizes: Sequence[int | torch.Size], *, detach: bool = False
    ) -> dist.Work | None:
        """Combine the tensors that lie in `flat`, in place. Only plait's group can be detached.

        `sizes` has each one's length, or its shape, which plait's group then compares.
        """
        lengths = [size.numel() if isinstance(size, torch.Size) else size for size in sizes]
        if flat.dtype not in FLOATS:
            raise UsageError(f"Adasum is not defined for dtype {flat.dtype}")
        group = self.group
        if not (isinstance(group, ProcessGroup) and group.is_plait and flat.is_cpu):
            if self.op != "adasum":
                raise UsageError(f"op {self.op!r} needs tensors on the CPU, not on {flat.device}")
            foreign.run(flat, tuple(lengths), group)
            return None
        whole, parts, start = as_array(flat, "a tensor", writable=True), [], 0
        for size, length in zip(sizes, lengths, strict=True):
            # NumPy's views are much quicker to make than torch's.
            part = whole[start : (start := start + length)]
            parts.append(part.reshape(size) if isinstance(size, torch.Size) else part)
        options = c10d.AllreduceOptions()
        options.asyncOp = detach
        work: dist.Work = group.backend.adasum(parts, self.op, options)
        return work if detach else None


def adasum(
    tensors: Tensor | Sequence[Tensor],
    process_group: dist.ProcessGroup | None = None,
    *,
    op: str = "adasum",
) -> None:
    """Combine each tensor with the other ranks' in place, on a process group of any backend.

    On another backend than plait's, it needs a buffer of the data's size, and compares the ranks'
    lengths only the first time that it sees them.
    """
    state = AdasumState(process_group, op)
    kinds: dict[object, list[Tensor]] = {}
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        if tensor.dtype not in FLOATS or tensor.layout != torch.strided:
            raise UsageError(f"Adasum takes dense floats, not {tensor.layout} of {tensor.dtype}")
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor.detach())
    for alike in kinds.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike])
        state.start(flat, [tensor.shape for tensor in alike])
        sizes = [tensor.numel() for tensor in alike]
        for tensor, part in zip(alike, flat.split(sizes), strict=True):
            tensor.copy_(part.view_as(tensor))


# DDP compares these annotations with the classes themselves, so they must not be postponed.
def adasum_hook(
    state: AdasumState | dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """For `register_comm_hook`: Adasum of the gradients, with weights for each parameter.

    `state` is an `AdasumState`, a process group, or None for the default group.
    """
    state = state if isinstance(state, AdasumState) else AdasumState(state)
    buffer = bucket.buffer()
    if buffer.is_sparse:
        raise UsageError(
            "Adasum takes no sparse gradients; use AdasumOptimizer, whose deltas are dense"
        )
    flat = buffer.to(state.transfer_dtype or buffer.dtype)

    def finish(future: torch.futures.Future[object] | None) -> Tensor:
        if future is not None:
            future.wait()  # it raises the call's error
        return buffer if flat is buffer else buffer.copy_(flat)

    if work := state.start(flat, [p.numel() for p in bucket.parameters()], detach=True):
        combined: torch.futures.Future[Tensor] = work.get_future().then(finish)
        return combined
    combined = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
    combined.set_result(finish(None))
    return combined
