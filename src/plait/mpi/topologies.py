"""Communicators with a topology, and the collectives among neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait.mpi import regions
from plait.mpi.collectives import Call, forms
from plait.mpi.comm import Comm, collective, private_of
from plait.mpi.constants import ERR_ARG, PROC_NULL
from plait.mpi.context import Context
from plait.mpi.errors import invalid
from plait.mpi.graphs import Grid
from plait.mpi.intracomm import Intracomm
from plait.mpi.regions import Parts, equal_blocks, typed_blocks, varying_blocks

Edges = list[tuple[int, int]]


def _edges(context: Context) -> tuple[Edges, Edges]:
    """The neighbours from which this rank receives and to which it sends, each with a tag.

    In a short ring, both neighbours are one rank. What goes down an axis then comes from above.
    """
    sources, destinations = context.topology.neighbors(context.group.rank)
    is_grid = isinstance(context.topology, Grid)
    return (
        [(rank, slot % 2 ^ 1 if is_grid else 0) for slot, rank in enumerate(sources)],
        [(rank, slot % 2 if is_grid else 0) for slot, rank in enumerate(destinations)],
    )


def _among_neighbors(blocks: Callable[..., Parts], *, gathers: bool) -> Callable[..., Any]:
    def start(call: Call, sendbuf: Any, recvbuf: Any) -> Any:
        inward, outward = _edges(call.context)
        received = blocks(recvbuf, len(inward), writable=True)
        if gathers:
            sent = [regions.whole(sendbuf, writable=False)] * len(outward)
        else:
            sent = list(
                map(blocks(sendbuf, len(outward), writable=False).block, range(len(outward)))
            )
        group = private_of(Comm._of(call.context))[0]._wire
        # If a rank makes another call, or refuses this one, the others must not wait for it.
        agreed = call.group.barrier(async_op=call.async_op)
        requests = [
            group.recv(received.block(slot).data, rank, tag=_TAGS + tag, async_op=True)
            for slot, (rank, tag) in enumerate(inward)
            if rank != PROC_NULL
        ] + [
            group.send(block.data, rank, tag=_TAGS + tag, async_op=True)
            for block, (rank, tag) in zip(sent, outward, strict=True)
            if rank != PROC_NULL
        ]
        call.copies.append(received.region.unpack)
        for request in () if call.async_op else requests:
            request.wait()
        return [agreed, *requests]

    return start


_TAGS = 1 << 31  # above those that `private_of` gives


class Topocomm(Intracomm, kinds=("cart", "graph", "dist_graph")):
    __slots__ = ()

    @property
    def inoutedges(self) -> Any:
        return self._live.topology.neighbors(self.Get_rank())

    inedges = property(lambda self: self.inoutedges[0])
    outedges = property(lambda self: self.inoutedges[1])
    degrees = property(lambda self: tuple(map(len, self.inoutedges)))
    indegree = property(lambda self: len(self.inedges))
    outdegree = property(lambda self: len(self.outedges))

    Neighbor_allgather, Ineighbor_allgather, Neighbor_allgather_init = forms(
        "Neighbor_allgather", _among_neighbors(equal_blocks, gathers=True)
    )
    Neighbor_allgatherv, Ineighbor_allgatherv, Neighbor_allgatherv_init = forms(
        "Neighbor_allgatherv", _among_neighbors(varying_blocks, gathers=True)
    )
    Neighbor_alltoall, Ineighbor_alltoall, Neighbor_alltoall_init = forms(
        "Neighbor_alltoall", _among_neighbors(equal_blocks, gathers=False)
    )
    Neighbor_alltoallv, Ineighbor_alltoallv, Neighbor_alltoallv_init = forms(
        "Neighbor_alltoallv", _among_neighbors(varying_blocks, gathers=False)
    )
    Neighbor_alltoallw, Ineighbor_alltoallw, Neighbor_alltoallw_init = forms(
        "Neighbor_alltoallw", _among_neighbors(typed_blocks, gathers=False)
    )

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self.neighbor_alltoall([sendobj] * self.outdegree)

    @collective
    def neighbor_alltoall(self, sendobj: Sequence[Any]) -> list[Any]:
        inward, outward = _edges(self._live)
        if len(sendobj) != len(outward):
            raise invalid(ERR_ARG, f"expected {len(outward)} objects, not {len(sendobj)}")
        private, _ = private_of(self)
        self.Barrier()
        each = zip(sendobj, outward, strict=True)
        sends = [private.isend(obj, rank, _TAGS + tag) for obj, (rank, tag) in each]
        objects = [private.recv(None, rank, _TAGS + tag) for rank, tag in inward]
        for send in sends:
            send.Wait()
        return objects


class Cartcomm(Topocomm, kinds=("cart",)):
    __slots__ = ()

    @property
    def _grid(self) -> Grid:
        grid: Grid = self._live.topology
        return grid

    def Get_dim(self) -> int:
        return len(self._grid.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return self._grid.dims.copy(), self._grid.periods.copy(), self.Get_coords(self.Get_rank())

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.Get_topo()[0])
    periods = property(lambda self: self.Get_topo()[1])
    coords = property(lambda self: self.Get_topo()[2])

    def Get_coords(self, rank: int) -> list[int]:
        return self._grid.coords(rank)

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        if (rank := self._grid.rank(coords)) == PROC_NULL:
            raise invalid(ERR_ARG, f"{list(coords)} lies outside a grid of {self._grid.dims}")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """The source and the destination."""
        grid, rank = self._grid, self.Get_rank()
        return grid.shifted(rank, direction, -disp), grid.shifted(rank, direction, disp)

    @collective
    def Sub(self, remain_dims: Sequence[bool]) -> Any:
        grid = self._grid
        if len(remain_dims) != len(grid.dims):
            raise invalid(ERR_ARG, f"expected {len(grid.dims)} flags, not {len(remain_dims)}")
        kept = [axis for axis, remains in enumerate(remain_dims) if remains]
        corner = [0 if axis in kept else coord for axis, coord in enumerate(self.coords)]
        part = Grid([grid.dims[axis] for axis in kept], [grid.periods[axis] for axis in kept])
        return self._split(grid.rank(corner), 0, "cart", part)


class Graphcomm(Topocomm, kinds=("graph",)):
    __slots__ = ()

    def Get_topo(self) -> tuple[list[int], list[int]]:
        return self._live.topology.ends.copy(), self._live.topology.edges.copy()

    def Get_dims(self) -> tuple[int, int]:
        return len(self.index), len(self.edges)

    def Get_neighbors(self, rank: int) -> list[int]:
        return list(self._live.topology.neighbors(rank)[0])

    def Get_neighbors_count(self, rank: int) -> int:
        return len(self.Get_neighbors(rank))

    topo = property(Get_topo)
    dims = property(Get_dims)
    index = property(lambda self: self.Get_topo()[0])
    edges = property(lambda self: self.Get_topo()[1])
    nnodes = property(lambda self: len(self.index))
    nedges = property(lambda self: len(self.edges))
    neighbors = Topocomm.outedges
    nneighbors = Topocomm.outdegree


class Distgraphcomm(Topocomm, kinds=("dist_graph",)):
    __slots__ = ()

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        return self.indegree, self.outdegree, self._live.topology.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], Any]:
        weights = self._live.topology.weights
        return self.inedges, self.outedges, weights and tuple(map(list, weights))
