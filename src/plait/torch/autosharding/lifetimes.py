"""When each tensor of a training step is held.

Forward makes a node at its `time`. Backward then passes the same moments in reverse, and last the
optimizer updates one parameter after another.
"""

from __future__ import annotations

import math
from collections import defaultdict

from plait.torch.autosharding.tracing import Node, Trace
from plait.torch.autosharding.weights import bytes_ahead

Span = tuple[int, int]
"""The first and the last moment."""


class Lifetimes:
    def __init__(self, trace: Trace, training: bool, overlaps: bool) -> None:
        self._turn, self._training = trace.duration, training
        self.end = 2 * self._turn + 1 + len(trace.parameters)
        self.users: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        """The nodes that take each, and as which of their inputs."""
        for node in trace.nodes:
            for position, each in enumerate(node.inputs):
                self.users[each].append((node, position))
        self._outputs = set(trace.outputs)
        self._last_read: dict[Node, int] = {}
        self._last_use: dict[Node, int] = {}
        for node in reversed(trace.nodes):
            self._add(node)
        self.updates = {
            node: 2 * self._turn + 2 + index for index, node in enumerate(trace.parameters.values())
        }
        self.gather_starts = self._gather_starts(trace, overlaps)

    def backward(self, time: int) -> int:
        return 2 * self._turn + 1 - time

    def _add(self, node: Node) -> None:
        """A view's users hold the tensor that it views."""
        users = self.users[node]
        views = [user for user, position in users if user.is_view and position == 0]
        self._last_use[node] = max(
            [node.time, *(user.time for user, _ in users), *map(self._last_use.__getitem__, views)]
        )
        own = self.backward(node.time) if node.saved.output else node.time
        own = self.end if node in self._outputs else own
        self._last_read[node] = max([own, *(self.last_read_by(*each) for each in users)])

    def last_read_by(self, user: Node, position: int) -> int:
        own = self.backward(user.time) if position in user.saved.inputs else user.time
        return max(own, self._last_read[user]) if user.is_view and position == 0 else own

    def value(self, node: Node) -> Span:
        return node.time, self._last_read[node]

    def gradient(self, node: Node) -> Span:
        return self.backward(self._last_use[node]), self.backward(node.time)

    def _gather_starts(self, trace: Trace, overlaps: bool) -> dict[Node, int]:
        used = sorted(
            (node for node in trace.parameters.values() if self.users[node]),
            key=lambda node: self.users[node][0][0].time,
        )
        times = [self.users[node][0][0].time for node in used]
        if not overlaps:
            return dict(zip(used, times, strict=True))
        sizes = [math.prod(node.shape) * node.itemsize for node in used]
        window, starts, first, between = bytes_ahead(sizes), {}, 0, 0
        for index, node in enumerate(used):
            between += sizes[index - 1] if index - 1 > first else 0
            while between >= window and first < index - 1:
                first += 1
                between -= sizes[first]
            starts[node] = times[first]
        return starts
