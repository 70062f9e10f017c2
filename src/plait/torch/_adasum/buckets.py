"""The optimizer's one copy of the parameters: first their old values, and then their steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_BUCKET_BYTES = 8 << 20
_BUCKET_PARAMETERS = 4096  # well under what one call can fuse
_CPU_PIECE = 1 << 17  # elements, so that a piece stays in the cache
_DEVICE_PIECE = 1 << 23  # elements, so that launches are few


class Bucket:
    """Parameters of one device and dtype, which are exchanged in one call."""

    def __init__(self, parameters: list[Tensor], transfer_dtype: torch.dtype | None) -> None:
        self.parameters = parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        own, count = parameters[0].dtype, sum(self.sizes)
        sent = transfer_dtype or own
        memory = parameters[0].new_empty(count, dtype=max(own, sent, key=lambda d: d.itemsize))
        # Old values end where the memory ends, and deltas start where it starts. So whichever
        # dtype is wider, a delta overwrites only old values that have been put back.
        self.flat = memory.view(sent)[:count]
        self._deltas = self._shaped(self.flat)
        self._old = self._shaped((values := memory.view(own))[len(values) - count :])
        self._saved: deque[tuple[Tensor, ...]] = deque()

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self.sizes)
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def save(self) -> None:
        """Keep the parameters' values, unless they are kept already."""
        if not self._saved:
            torch._foreach_copy_(self._old, self.parameters)
            self._saved.extend(zip(self.parameters, self._old, self._deltas, strict=True))

    def take_deltas(self) -> None:
        """Move the step that the parameters have taken into `flat`, and put them back."""
        limit = _CPU_PIECE if self.flat.is_cpu else _DEVICE_PIECE
        self._saved = deque(piece for each in self._saved for piece in _pieces(each, limit))
        while self._saved:
            parameter, old, delta = self._saved[0]
            step = parameter - old
            if not (step.is_cpu and step.sum().isfinite()):  # a GPU would make the host wait
                # An entry such as a mask's -inf stays. Its NaN would spoil the weights.
                step.masked_fill_(~old.isfinite(), 0)
            parameter.copy_(old)
            self._saved.popleft()
            delta.copy_(step)

    def restore(self) -> None:
        """Put back whatever `take_deltas` has not."""
        while self._saved:
            parameter, old, _ = self._saved.pop()
            parameter.copy_(old)

    def add_deltas(self) -> None:
        torch._foreach_add_(self.parameters, self._deltas)


def _pieces(tensors: tuple[Tensor, ...], limit: int) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape and any strides alike, in order, to at most `limit` elements."""
    first = tensors[0]
    if first.numel() <= limit:
        yield tensors
    elif rows := limit // (first.numel() // len(first)):
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from _pieces(row, limit)


def fill(parameters: Iterable[Tensor], transfer_dtype: torch.dtype | None) -> list[Bucket]:
    """A parameter is never cut, since its weights come from all of it."""
    lists: list[list[Tensor]] = []
    latest: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        kind = parameter.device, parameter.dtype
        members, nbytes = latest.get(kind, ([], 0))
        if not members or nbytes >= _BUCKET_BYTES or len(members) == _BUCKET_PARAMETERS:
            members, nbytes = [], 0
            lists.append(members)
        members.append(parameter)
        latest[kind] = members, nbytes + parameter.nbytes
    return [Bucket(members, transfer_dtype) for members in lists]
