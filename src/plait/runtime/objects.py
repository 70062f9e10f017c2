"""The collectives on Python objects.

The first round gives each object a slot of fixed size, with its length and, if it fits, its pickle.
The engine's bindings run that round, and a plain second one. For the rest they come back here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from plait.calls import options, pickles
from plait.calls.operands import Array
from plait.calls.pickles import Message
from plait.errors import UsageError
from plait.runtime.collectives import Collectives
from plait.runtime.member import Seconds
from plait.runtime.methods import collective as _collective
from plait.runtime.methods import fast as _fast

_NOTHING = np.empty(0, np.uint8)


class ObjectCollectives(Collectives):
    __slots__ = ()

    @_fast
    @_collective
    def broadcast_object(self, obj: Any = None, *, root: int = 0, timeout: Seconds = None) -> Any:
        """Return a copy of the root's object. The root gets the object itself."""
        root = options.rank(root, "root", self.size)
        messages = [pickles.encode(obj, "the object")] if self.rank == root else []
        return self._calls.on_objects(self, "broadcast", messages, root, timeout, obj)

    @_fast
    @_collective
    def allgather_object(self, obj: Any, *, timeout: Seconds = None) -> Any:
        """Return a list with a copy of every rank's object.

        Except in a broadcast, the arrays of 32 KiB or more that one call on objects delivers share
        one allocation, which lives as long as any of them: copy one to keep it alone. An error in
        unpickling is raised as it is, on its own rank, once all data has moved.
        """
        messages = [pickles.encode(obj, "the object")]
        return self._calls.on_objects(self, "allgather", messages, 0, timeout)

    @_fast
    @_collective
    def gather_object(self, obj: Any, *, root: int = 0, timeout: Seconds = None) -> Any:
        """As `allgather_object` on the root. The other ranks get None."""
        root = options.rank(root, "root", self.size)
        messages = [pickles.encode(obj, "the object")]
        return self._calls.on_objects(self, "gather", messages, root, timeout)

    @_fast
    @_collective
    def scatter_object(
        self, objects: Iterable[Any] | None = None, *, root: int = 0, timeout: Seconds = None
    ) -> Any:
        """Return a copy of this rank's item of the root's list. Other ranks pass None."""
        root = options.rank(root, "root", self.size)
        messages = self._one_for_each(objects) if self.rank == root else []
        return self._calls.on_objects(self, "scatter", messages, root, timeout)

    @_fast
    @_collective
    def alltoall_object(self, objects: Iterable[Any], *, timeout: Seconds = None) -> Any:
        """Send each rank its item of the list, and return a list of those received."""
        return self._calls.on_objects(self, "alltoall", self._one_for_each(objects), 0, timeout)

    def _one_for_each(self, objects: object) -> list[Message]:
        if not isinstance(objects, Iterable):
            raise UsageError(f"objects must be a list with an item a rank, not {objects!r}")
        items = list(itertools.islice(objects, self.size + 1))
        if len(items) != self.size:
            count = len(items) if len(items) < self.size else f"more than {self.size}"
            raise UsageError(f"objects has {count} items, but the group has {self.size} ranks")
        return [pickles.encode(item, f"objects[{rank}]") for rank, item in enumerate(items)]

    @_collective
    def _move_long_objects(
        self, name: str, own: list[Message], lengths: list[int], root: int, timeout: float
    ) -> Any:
        """`lengths` are those in the slots that this rank got in the first round."""
        if name == "broadcast":
            return self._broadcast_message(own, lengths[0], root, timeout)
        counts = list(map(pickles.aligned, lengths))
        parts = [pickles.padded(message) for message in own]
        x = [array for arrays in parts for array in arrays] or _NOTHING
        if name == "allgather":
            block = self.allgather(x, counts=counts, timeout=timeout)
        elif name == "gather":
            block = self.gather(x, root=root, counts=counts, timeout=timeout)
        else:  # also for a scatter, whose ranks know only their own lengths
            sent = [sum(map(len, arrays)) for arrays in parts] or [0] * self.size
            if name == "scatter":
                counts = [counts[0] * (rank == root) for rank in range(self.size)]
            block = self.alltoall(x, send_counts=sent, recv_counts=counts, timeout=timeout)
        if block is None or name == "scatter":
            return None if block is None else pickles.decode(block)
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return [pickles.decode(block[start:end]) for start, end in bounds]

    def _broadcast_message(self, own: list[Message], length: int, root: int, timeout: float) -> Any:
        """A buffer at a time, since only a flat array is sure not to be written on the root."""
        if own:
            head, *padded = pickles.arrays_of(own[0])
            for array in head, *padded[::2]:
                self.broadcast(array, root=root, timeout=timeout)
            return None
        return self._receive_buffers(self._receive_broadcast(length, root, timeout), root, timeout)

    def _receive_buffers(self, head: Array, root: int, timeout: float) -> Any:
        pickled, lengths = pickles.read_head(head)
        return pickles.load(pickled, [self._receive_broadcast(n, root, timeout) for n in lengths])

    @_collective
    def _receive_broadcast(self, length: int, root: int, timeout: float) -> Array:
        array: Array = self.broadcast(np.empty(length, np.uint8), root=root, timeout=timeout)
        return array
