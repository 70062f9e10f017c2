"""A group: its calls, the groups that are made from it, and its end."""

from __future__ import annotations

import _thread
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from plait.calls import options
from plait.calls.operands import Array
from plait.errors import UsageError
from plait.runtime import request
from plait.runtime.job import Job
from plait.runtime.member import _NO_OP as _NO_OP
from plait.runtime.member import Algorithm as Algorithm
from plait.runtime.member import Seconds as Seconds
from plait.runtime.messages import Messages
from plait.runtime.methods import collective as _collective
from plait.runtime.objects import ObjectCollectives
from plait.topology.topology import MAX_RANKS, Topology

if TYPE_CHECKING:
    from datetime import timedelta

_VOTE = np.dtype([("joins", "?"), ("color", "i8"), ("key", "i8")])
_INT64 = -(1 << 63), (1 << 63) - 1


class Group(ObjectCollectives, Messages):
    """Ranks that communicate. `plait.init` and `plait.spawn` give the first group.

    An array is anything with the buffer protocol or DLPack, or a CPU tensor, with any strides. A
    list of arrays counts as one flat array. All ranks make the same collective calls in the same
    order, and each call takes these options:

    - ``out``: where the result goes, in any shape with the right number of elements. The input
      is then left alone.
    - ``algorithm``: a built-in's name, or a `Schedule`. It runs, or the call raises.
    - ``timeout``: seconds, instead of the group's.
    - ``async_op``: if true, the call returns a `Request` at once.

    The ranks' shapes must agree, but for that of `out`. A call with uneven counts compares the
    shape of a row.
    """

    __slots__ = ("__weakref__", "_identity", "_job", "_members", "_offspring", "parent_ranks")

    def __init__(
        self, job: Job, identity: int, members: Sequence[int], parent_ranks: Iterable[int]
    ) -> None:
        self._communicator, self._calls = job.open(identity, members)
        self._job = job
        self._identity = identity
        self._members = members
        self._offspring: dict[object, Iterator[int]] = {}
        self.rank: int = self._calls.rank
        self.size: int = len(members)
        self.parent_ranks: list[int | None] = list(parent_ranks)
        """The rank that each member has in the group that this one was made from, if it has one."""

    def __repr__(self) -> str:
        return f"<plait.Group: rank {self.rank} of {self.size}>"

    @property
    def topology(self) -> Topology:
        """What the group's algorithms are chosen for: the setting's, or else an assumed one."""
        return self._calls.topology

    @property
    def newcomers(self) -> list[int]:
        """The ranks that came in by the `grow` that made this group."""
        return [rank for rank, before in enumerate(self.parent_ranks) if before is None]

    def __reduce__(self) -> str:
        raise UsageError("a group belongs to its process, and cannot be pickled or copied")

    def _set_timeout(self, timeout: float | timedelta) -> None:
        self._communicator.set_timeout(options.timeout(timeout) or self._job.settings.timeout)

    @_collective
    def shared(self, shape: Any, dtype: Any = "float64", *, timeout: Seconds = None) -> Array:
        """Return a NumPy array of zeros whose memory is the same for the ranks of one host.

        All ranks call it, with the same shape and dtype. It lives until the last of them drops it.
        Its memory is taken at once. A forked child's writes stay its own, but it sees later writes
        to the pages that it has not written.
        """
        from plait.runtime import host_array

        allgather = functools.partial(self.allgather, timeout=timeout)
        own = host_array.Participant(
            self._job, self._members, self.rank, self._communicator, allgather
        )
        return host_array.create(own, shape, dtype)

    @_collective
    def split(self, color: int | None, *, key: int = 0, timeout: Seconds = None) -> Group | None:
        """Return the group of the ranks with this color, ordered by `key` and then by rank.

        All ranks call it. A color of None joins no group.
        """
        number = 0 if color is None else options.integer(color, "color", *_INT64)
        vote = np.array([(color is not None, number, options.integer(key, "key", *_INT64))], _VOTE)
        votes = self.allgather(vote, timeout=timeout)
        if color is None:
            return None
        ranks = np.flatnonzero(votes["joins"] & (votes["color"] == number))
        ranks = ranks[np.argsort(votes["key"][ranks], kind="stable")].tolist()
        return self._child(ranks, ("split", self._communicator.collectives, number))

    def subgroup(self, ranks: Iterable[int]) -> Group:
        """Return the group of these ranks, in this order. Only they call it, and none waits."""
        if not isinstance(ranks, Iterable):
            raise UsageError(f"ranks must be a list of ranks, not {ranks!r}")
        chosen = tuple(options.rank(rank, "a rank of the subgroup", self.size) for rank in ranks)
        if len(set(chosen)) != len(chosen):
            raise UsageError(f"a rank appears twice in {list(chosen)}")
        if self.rank not in chosen:
            raise UsageError(
                f"rank {self.rank} is not in {list(chosen)}; only members call subgroup"
            )
        return self._child(chosen, ("subgroup", self._count(chosen)))

    def shrink(self, *, timeout: Seconds = None) -> Group:
        """Return the group of the survivors, renumbered in order. All of them call it.

        They agree on its members. A rank that is silent for `timeout` is left out. One that dies
        late in this call may still be a member: the first call then raises `PeerError`, and the
        survivors shrink again. A link that was tampered with makes this raise too; only a new
        `init` helps then.
        """
        patience = options.timeout(timeout) or self._job.settings.timeout
        if departed := self._communicator.departed():
            self._communicator.abort(departed, "exited")  # frees ranks that still wait
        return self._child(self._survivors(patience), ("shrink", self._count("shrink")))

    @_collective
    def grow(self, n: int = 1, *, timeout: Seconds = None) -> Group:
        """Wait for `n` processes to `plait.join` any member, and return the group with them last.

        All ranks call it. If too few come within `timeout`, `Timeout` leaves this group usable.
        This group stays open in any case, until it is closed or dropped. A subgroup or a job of one
        can grow too.

        - Newcomers beyond `n` wait for a later `grow`. For one that dies or falls silent, another
          is awaited.
        - If a member dies, all get `PeerError`: shrink, and grow again.
        - After a death in the last moments, all get the larger group, whose first call raises.
        """
        wanted = options.integer(n, "n", 0, MAX_RANKS - self.size)
        patience = options.timeout(timeout) or self._job.settings.timeout
        larger: Group = self._job.grow(self, wanted, patience)
        return larger

    def _survivors(self, patience: float) -> list[int]:
        from plait.runtime.recovery import Survivors

        with self._child(range(self.size), ("survivors", self._count("survivors"))) as talk:
            communicator, calls = talk._communicator, talk._calls
            return Survivors(communicator, calls, self.rank, self.size, patience).agree()

    def _count(self, what: object) -> int:
        """No two threads get the same number."""
        return next(self._offspring.setdefault(what, itertools.count(1)))

    def _child(self, ranks: Sequence[int], occasion: tuple[object, ...]) -> Group:
        import hashlib

        if not self._job.is_open(self._communicator):
            raise UsageError("the group is closed")
        lineage = repr((self._identity, list(ranks), occasion)).encode()
        identity = int.from_bytes(hashlib.blake2b(lineage, digest_size=8).digest())
        return Group(self._job, identity, [self._members[rank] for rank in ranks], ranks)

    @property
    def address(self) -> str:
        """Names this process to `plait status` and to a newcomer. It holds no secret.

        It stays the same while the process has a group. Beyond loopback, and with no secret,
        reading it makes the key file.
        """
        return self._job.door.address

    def stats(self) -> dict[str, Any]:
        """Count this group's calls, bytes and datagrams, and name its last algorithm.

        - ``calls``, ``algorithm``, and ``bytes_sent`` and ``bytes_received`` by transport.
        - ``bytes_shared``: what peers have read in this rank's shared arrays.
        - ``multicast``: whether it is ``active``, or the ``reason`` why not, and the datagrams
          ``sent``, ``received`` and ``repaired`` over TCP. A dropped one is a ``duplicate``,
          ``stale`` if its message is over or it had no room, or ``foreign`` if it is malformed,
          altered or another group's.
        - ``network``, for the whole process: libfabric's ``provider``, the bytes ``received`` on
          each NIC with their headers, the ``zero_copy_bytes`` that peers have read by RMA, and the
          ``registrations`` of memory.
        """
        return self._job.stats(self._communicator, self._members)

    def abort(self) -> None:
        """Break the group: every call on it, now or later, on every rank, raises `PeerError`."""
        self._communicator.abort([self.rank], "aborted")

    def close(self) -> None:
        """Finish the calls in flight, cancel unmatched receives, and leave the group.

        Then raise the error of a dropped request that has failed, if there is one.
        """
        self._job.close(self._communicator, finish=True)
        request.release_finished()
        self._communicator.raise_unreported(at_exit=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            self._job.close(self._communicator, finish=False, failed=not is_clean_exit)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not hasattr(self, "_job") or finalizing():
            return
        # With no caller the program has ended, and the exit handler knows better how.
        if sys._getframe().f_back or _thread.get_native_id() != os.getpid():
            self._job.close(self._communicator, finish=False)
