"""The tensors of a running sharded module: each stands for a whole one, and holds a rank's part."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from plait.sharding.layout import Shape
from plait.torch.autosharding.moves import Mover
from plait.torch.autosharding.proxies import Interpreter, Proxy
from plait.torch.autosharding.splits import Need, Split


class Part(Proxy):
    def __init__(
        self, interpreter: Interpreter, shape: Shape, local: Tensor, source: str | None, cuts: Split
    ) -> None:
        self.local, self.cuts = local, cuts
        self.key: Hashable = shape, cuts, source, local.dtype
        self.moved: dict[tuple[Need, int, bool], Tensor] = {}
        """Its moves so far, for the next operator that needs the same."""
        self.memory: Memory | None = None

    requires_grad: Any = property(lambda self: self.local.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.interpreter.whole(self).detach().__reduce_ex__(protocol)

    def shared_memory(self) -> Memory:
        self.memory = self.memory or Memory()
        return self.memory


class Copy(NamedTuple):
    """A view of `original` that could not keep its split, and so views this moved tensor."""

    original: Part
    local: Tensor
    cuts: Split


class Memory:
    """What the parts that view one local tensor have in common.

    A write must also reach the tensors that would share the memory if nothing were split.
    """

    def __init__(self, copy: Copy | None = None) -> None:
        self._copy = copy
        self._copies: list[weakref.ref[Memory]] = []
        if copy:
            own = copy.original.shared_memory()
            own._copies = [*(each for each in own._copies if each()), weakref.ref(self)]

    def spread_write(self, mover: Mover, came_from: Memory | None = None) -> None:
        if self._copy and (memory := self._copy.original.shared_memory()) is not came_from:
            original, local, cuts = self._copy
            overwrite(mover, original.whole_shape, original.local, original.cuts, local, cuts)
            memory.spread_write(mover, self)
        for each in filter(None, (reference() for reference in self._copies)):
            if each is not came_from and each._copy:
                original, local, cuts = each._copy
                overwrite(mover, original.whole_shape, local, cuts, original.local, original.cuts)
                each.spread_write(mover, self)


def overwrite(
    mover: Mover, shape: Shape, target: Tensor, target_split: Split, x: Tensor, split: Split
) -> None:
    target.copy_(mover.take(x, shape, split, Need(target_split, target_split)))
