"""`Intracomm`, and `Intercomm` as far as `mpi4py.futures` needs it."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Sequence
from typing import Any

from plait.mpi import context, graphs, regions
from plait.mpi.collectives import Collectives, checked_root
from plait.mpi.comm import Comm, collective, private_of
from plait.mpi.constants import ERR_ARG, ERR_GROUP, PROC_NULL, ROOT, UNDEFINED
from plait.mpi.context import Context
from plait.mpi.errors import MismatchError, invalid, lacks
from plait.mpi.graphs import Adjacency, Graph, Grid
from plait.mpi.groups import Group
from plait.mpi.info import Info
from plait.mpi.objects import Objects
from plait.mpi.operators import SUM, Op, check_alike
from plait.mpi.pickling import sendable
from plait.mpi.requests import Request, Task


class Intracomm(Comm, kinds=("intra", "cart", "graph", "dist_graph")):
    """A communicator within one group. No topology reorders its ranks."""

    __slots__ = ()

    def Create_group(self, group: Group, tag: int = 0) -> Any:
        ranks = self._ranks_of(group)
        if group.Get_rank() == UNDEFINED:
            return self._wrap(None)
        return self._wrap(Context(self._checked(self._group.subgroup, ranks), self._state))

    def _place_in(self, topology: Grid | Graph) -> int:
        return self.Get_rank() if self.Get_rank() < topology.size else UNDEFINED

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        return self._place_in(Grid.checked(dims, periods, self.Get_size()))

    def Graph_map(self, index: Sequence[int], edges: Sequence[int]) -> int:
        return self._place_in(Graph.checked(index, edges, self.Get_size()))

    def _with_topology(self, kind: str, topology: Grid | Graph) -> Any:
        every = self._checked(self._group.allgather_object, topology)
        if others := [rank for rank, each in enumerate(every) if each != every[0]]:
            text = f"rank 0 gave {every[0]}, but rank {others[0]} gave {every[others[0]]}"
            raise self._report(MismatchError(f"mismatch: {text}"))
        color = UNDEFINED if self._place_in(topology) == UNDEFINED else 0
        return self._split(color, 0, kind, topology)

    @collective
    def Create_cart(self, dims: Sequence[int], periods: Any = None, reorder: bool = False) -> Any:
        return self._with_topology("cart", Grid.checked(dims, periods, self.Get_size()))

    @collective
    def Create_graph(
        self, index: Sequence[int], edges: Sequence[int], reorder: bool = False
    ) -> Any:
        return self._with_topology("graph", Graph.checked(index, edges, self.Get_size()))

    @collective
    def Create_dist_graph_adjacent(
        self,
        sources: Sequence[int] | None,
        destinations: Sequence[int] | None,
        sourceweights: Any = None,
        destweights: Any = None,
        info: Info | None = None,
        reorder: bool = False,
    ) -> Any:
        inward, outward = (graphs.ranks(each, self.Get_size()) for each in (sources, destinations))
        a, b = graphs.weights(sourceweights, len(inward)), graphs.weights(destweights, len(outward))
        weights = None if a is None or b is None else (a, b)
        return self._split(0, 0, "dist_graph", Adjacency(inward, outward, weights))

    @collective
    def Create_dist_graph(
        self,
        sources: Sequence[int],
        degrees: Sequence[int],
        destinations: Sequence[int],
        weights: Any = None,
        info: Info | None = None,
        reorder: bool = False,
    ) -> Any:
        size, own = self.Get_size(), self.Get_rank()
        starts, ends = graphs.ranks(sources, size), graphs.ranks(destinations, size)
        if len(degrees) != len(starts) or sum(degrees) != len(ends):
            raise invalid(ERR_ARG, "each source needs a degree, and each edge a destination")
        starts = [start for start, n in zip(starts, degrees, strict=True) for _ in range(n)]
        given = graphs.weights(weights, len(ends))
        edges = list(zip(starts, ends, given or [1] * len(ends), strict=True))
        every = [e for each in self._checked(self._group.allgather_object, edges) for e in each]
        inward = [(start, weight) for start, end, weight in every if end == own]
        outward = [(end, weight) for start, end, weight in every if start == own]
        both = None if given is None else ([w for _, w in inward], [w for _, w in outward])
        adjacency = Adjacency([rank for rank, _ in inward], [rank for rank, _ in outward], both)
        return self._split(0, 0, "dist_graph", adjacency)

    @collective
    def Create_intercomm(
        self, local_leader: int, peer_comm: Intracomm, remote_leader: int, tag: int = 0
    ) -> Intercomm:
        sides = None
        own = list(self._group._members)
        if self.Get_rank() == local_leader:
            side = own, secrets.randbits(64)  # which tells this group from others of these ranks
            other = Comm.sendrecv(peer_comm, side, remote_leader, tag, None, remote_leader, tag)
            sides = sorted([side, other])
        (first, a), (second, b) = Comm.bcast(self, sides, local_leader)
        if set(first) & set(second):
            raise invalid(ERR_GROUP, "the two sides of an intercommunicator share a process")
        group = self._checked(context.world()._child, first + second, ("intercomm", a, b))
        made = Context(group, self._state, "inter")
        ranges = range(len(first)), range(len(first), group.size)
        made.local, made.remote = ranges if own == first else ranges[::-1]
        return Intercomm._of(made)


lacks(Intracomm, "Spawn Spawn_multiple Accept Connect Create_from_group")


class Intercomm(Comm, kinds=("inter",)):
    """Messages between two groups. Of the collectives, it has only a few."""

    __slots__ = ()

    def Get_remote_group(self) -> Group:
        return self._side(self._live.remote)

    def Get_remote_size(self) -> int:
        return len(self._live.remote)

    remote_group = property(Get_remote_group)
    remote_size = property(Get_remote_size)

    def Merge(self, high: bool = False) -> Any:
        group: Any = self._checked(self._wire.split, 0, key=int(bool(high)))
        return self._wrap(Context(group, self._state))

    def Barrier(self) -> None:
        self._checked(self._wire.barrier)

    def Ibarrier(self) -> Request:
        barrier = self._checked(self._wire.barrier, async_op=True)
        return Request._of(Task(self._state, (barrier,)))

    barrier = Barrier

    def allgather(self, sendobj: Any) -> list[Any]:
        every = self._checked(self._wire.allgather_object, sendable(sendobj))
        return [every[rank] for rank in self._live.remote]

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        """Each side gets the other's result."""
        source = regions.whole(sendbuf, writable=False)
        target = regions.whole(recvbuf, writable=True)
        check_alike(source, target)
        data = source.copy()
        every = self._checked(self._wire.allgather, data, stack=True)
        combine = op._live.on_arrays or op._on_buffers(recvbuf, target)
        target.fill(functools.reduce(combine, every[self._live.remote]))

    def bcast(self, obj: Any, root: int = 0) -> Any:
        every = Intercomm.allgather(self, obj if root == ROOT else None)
        return None if root in (ROOT, PROC_NULL) else every[checked_root(root, len(every))]


_WITHIN_ONE_GROUP = (vars(Collectives) | vars(Objects)).keys() - vars(Intercomm).keys()
lacks(Intercomm, " ".join(name for name in _WITHIN_ONE_GROUP if name[0] != "_"))
lacks(Intercomm, "Create_from_groups")


def private_sides_of(comm: Intercomm) -> tuple[Intercomm, int, Intracomm, bool]:
    """As `private_of`, with a communicator of this side, and whether it is the first."""
    state = comm._live
    if state.private_side is None:
        group = comm._checked(state.group.subgroup, state.local)
        state.private_side = Intracomm._of(Context(group, state))
    return *private_of(comm), state.private_side, state.local.start == 0


COMM_WORLD = Intracomm._predefined("COMM_WORLD", None)
COMM_SELF = Intracomm._predefined("COMM_SELF", None)
