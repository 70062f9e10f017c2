"""`Comm`: a communicator's ranks, and the ways to make another."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar

import plait
from plait.mpi import constants, context
from plait.mpi.attributes import Attributes
from plait.mpi.collectives import Collectives
from plait.mpi.constants import COMM_TYPE_SHARED, CONGRUENT, ERR_ARG, ERR_GROUP, IDENT, UNDEFINED
from plait.mpi.context import Context
from plait.mpi.errors import invalid, lacks
from plait.mpi.groups import Group
from plait.mpi.info import Info
from plait.mpi.messages import Messages
from plait.mpi.objects import Objects
from plait.mpi.requests import Request, Task

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

_TOPOLOGIES = {"cart": constants.CART, "graph": constants.GRAPH, "dist_graph": constants.DIST_GRAPH}


def collective(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(comm: Comm, /, *args: Any, **kwargs: Any) -> Any:
        with comm._refusing(method.__name__):
            return method(comm, *args, **kwargs)

    return guarded  # type: ignore[return-value]


class Comm(Messages, Collectives, Objects, Attributes):
    """A communicator, as in mpi4py. `to_plait` gives its `plait.Group`."""

    __slots__ = ()

    def to_plait(self) -> plait.Group:
        """Its calls take turns with this communicator's, and its messages are the same."""
        _ = self._group.size
        return self._group

    def _checked(self, call: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        try:
            return call(*args, **kwargs)
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def Get_size(self) -> int:
        return len(self._live.local)

    def Get_rank(self) -> int:
        state = self._live
        return state.group.rank - state.local.start

    def _side(self, ranks: range) -> Group:
        return Group._with(self._wire._members[rank] for rank in ranks)

    def Get_group(self) -> Group:
        return self._side(self._live.local)

    def Is_inter(self) -> bool:
        return self._live.kind == "inter"

    def Is_intra(self) -> bool:
        return not self.Is_inter()

    def Get_topology(self) -> int:
        return _TOPOLOGIES.get(self._live.kind, UNDEFINED)

    size = property(Get_size)
    rank = property(Get_rank)
    group = property(Get_group)
    is_inter = property(Is_inter)
    is_intra = property(Is_intra)
    topology = property(Get_topology)
    is_topo = property(lambda self: self.Get_topology() != UNDEFINED)

    @classmethod
    def Get_parent(cls) -> Any:
        """No process was spawned, so it is null."""
        return cls._CLASSES["inter"]._of(None)

    def Compare(self, comm: Comm) -> int:
        own, other = self._live, comm._live
        if own is other:
            return IDENT
        sides = (own.local, other.local), (own.remote, other.remote)
        return max(CONGRUENT, *(self._side(a).Compare(comm._side(b)) for a, b in sides))

    def _duplicate(self) -> Self:
        group = self._checked(self._wire.subgroup, range(self._wire.size))
        made = self._live.duplicate(group)
        made.attributes = self._copied_attributes()
        return self._of(made)

    def Dup(self, info: Info | None = None) -> Self:
        self._checked(self._wire.barrier)  # so that a rank which makes another call is found out
        return self._duplicate()

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        barrier = self._checked(self._wire.barrier, async_op=True)
        return self._duplicate(), Request._of(Task(self._state, (barrier,)))

    Clone = Dup_with_info = Dup
    Idup_with_info = Idup

    def _split(self, color: int, key: int = 0, kind: str = "intra", topology: Any = None) -> Any:
        group = self._checked(self._group.split, None if color == UNDEFINED else color, key=key)
        if group is None:
            return self._CLASSES[kind]._of(None)
        made = Context(group, self._state, kind)
        made.topology = topology
        return self._wrap(made)

    def Split(self, color: int = 0, key: int = 0) -> Any:
        """It truncates floats, as mpi4py does for the likes of `rank / 2`."""
        color, key = (int(n) if isinstance(n, float) else n for n in (color, key))
        return self._split(color, key)

    @collective
    def Split_type(self, split_type: int, key: int = 0, info: Info | None = None) -> Any:
        if split_type not in (COMM_TYPE_SHARED, UNDEFINED):
            raise invalid(ERR_ARG, f"split_type is {split_type}, and not COMM_TYPE_SHARED")
        hosts = [self._group._job.peers[member].host for member in self._group._members]
        own = hosts.index(hosts[self._group.rank])
        return self._split(UNDEFINED if split_type == UNDEFINED else own, key)

    def _ranks_of(self, group: Group) -> list[int]:
        ranks = group.Translate_ranks(None, self.Get_group())
        if UNDEFINED in ranks:
            raise invalid(ERR_GROUP, "the group has a process that the communicator lacks")
        return ranks

    @collective
    def Create(self, group: Group) -> Any:
        ranks, own = self._ranks_of(group), group.Get_rank()
        return self._split(UNDEFINED) if own == UNDEFINED else self._split(ranks[0], own)

    def Revoke(self) -> None:
        """Every call on this communicator, on every rank, raises from now on."""
        self._wire.abort()

    def Shrink(self) -> Any:
        """The communicator of the survivors. All of them call it."""
        return self._wrap(Context(self._checked(self._group.shrink), self._state))

    def Free(self) -> None:
        """Calls in flight still finish."""
        if not self._predefined_name():
            self._delete_attributes()
        super().Free()

    def Disconnect(self) -> None:
        self._checked(self._wire.barrier)
        self.Free()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        context.abort(errorcode)


lacks(
    Comm,
    """Join Agree Iagree Ishrink Is_revoked Get_failed Ack_failed Get_info Set_info info Psend_init
    Precv_init Attach_buffer Detach_buffer Flush_buffer Iflush_buffer Create_errhandler
    Call_errhandler""",
)

COMM_NULL = Comm._predefined("COMM_NULL", None)


def lock_of(comm: Comm, key: object = None) -> threading.Lock:
    """For a library that makes one call out of several, as `mpi4py.util.pkl5` does."""
    return comm._live.locks.setdefault(key, threading.Lock())


def private_of(comm: Comm) -> tuple[Any, int]:
    """A duplicate for such a library's messages, and a new tag. All ranks call it."""
    state = comm._live
    if state.private is None:
        group = comm._checked(state.group.subgroup, range(state.group.size))
        state.private = comm._wrap(state.duplicate(group))
    state.private_tags = (state.private_tags + 1) % (1 << 31)
    return state.private, state.private_tags
