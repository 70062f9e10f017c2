"""Routes by which ranks relay for each other, where there is no link between two of them."""

import math
from collections.abc import Iterable, Mapping, Sequence

from plait.errors import UsageError
from plait.topology.parts import Link, Node, Pair


class Router:
    """For a topology without switches: the fewest hops, and then the widest links."""

    def __init__(
        self,
        hosts: Sequence[int],
        members: Sequence[Sequence[int]],
        local: Link,
        links: Mapping[Pair, Link],
    ) -> None:
        self._hosts, self._members, self._local = hosts, members, local.bandwidth
        self._onward: dict[int, list[tuple[int, float]]] = {}
        for (source, target), link in links.items():
            self._onward.setdefault(source, []).append((target, link.bandwidth))

    def previous_hops(self, source: int) -> dict[int, int]:
        """For each rank that `source` can reach, the one before it on the way."""
        previous, widths = {source: source}, {source: math.inf}
        entered: set[int] = set()
        while widths:
            # Only the widest of the first ways into a host goes on to the host's other ranks.
            gates: dict[int, int] = {}
            for rank in sorted(widths, key=lambda rank: -min(widths[rank], self._local)):
                if self._hosts[rank] not in entered:
                    entered.add(self._hosts[rank])
                    gates[rank] = self._hosts[rank]
            reached: dict[int, float] = {}
            for rank, width in widths.items():
                mates = self._members[gates[rank]] if rank in gates else ()
                inside = ((mate, self._local) for mate in mates)
                for peer, bandwidth in (*inside, *self._onward.get(rank, ())):
                    if peer not in previous or min(width, bandwidth) > reached.get(peer, math.inf):
                        reached[peer] = min(width, bandwidth)
                        previous[peer] = rank
            widths = reached
        return previous


def check_connected(hosts: Sequence[int], links: Iterable[tuple[Node, Node]]) -> None:
    """Links must lead from rank 0's host to every other, and back."""
    outward = [[end if isinstance(end, str) else hosts[end] for end in pair] for pair in links]
    for is_outward in (True, False):
        following: dict[Node, list[Node]] = {}
        for pair in outward:
            near, far = pair if is_outward else pair[::-1]
            following.setdefault(near, []).append(far)
        reached: set[Node] = {0}
        waiting: list[Node] = [0]
        while waiting:
            fresh = set(following.get(waiting.pop(), ())) - reached
            reached |= fresh
            waiting += fresh
        for rank in (rank for rank, host in enumerate(hosts) if host not in reached):
            source, target = (0, rank) if is_outward else (rank, 0)
            raise UsageError(f"no links lead from rank {source} to rank {target}")
