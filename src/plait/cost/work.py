"""What a step asks of its core, counted in messages and chunks as the engine runs it."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from plait.cost.rounds import Act
from plait.schedule.steps import Buffer


class Work(NamedTuple):
    shm_messages: float = 0
    tcp_messages: float = 0
    switches: float = 0
    staged: float = 0
    """Chunks written to shared memory."""
    fetched: float = 0
    """Chunks read from it."""
    streamed: float = 0
    """Chunks written to a socket or read from one."""
    copied: float = 0
    reduced: float = 0
    read: float = 0
    """Chunks taken from the caller's arrays, which must be packed first if those are strided."""
    written: float = 0
    """Chunks stored in them."""
    strided: float = 0
    """What the gaps of boxes cost, in chunks of an element-wise copy."""
    row_starts: float = 0
    """Chunks of boxes that are not prefetched."""
    pulled: float = 0
    """Chunks copied from a peer's shared array."""
    split: float = 0
    """Those that the idle peer helps to copy. They do not count as `pulled`."""
    reduced_there: float = 0
    """Those of `reduced` that lie in a peer's shared array."""
    reclaimed: float = 0
    """Chunks of its own shared arrays that a peer reads, and that it then writes over."""

    def plus(self, other: "Work") -> "Work":
        if self is NONE or other is NONE:
            return other if self is NONE else self
        return tuple.__new__(Work, map(operator.add, self, other))

    def times(self, factor: float) -> "Work":
        return self if factor == 1 else Work(*[count * factor for count in self])

    @property
    def passed(self) -> float:
        """Chunks that the core handles."""
        moved = self.staged + self.fetched + self.streamed + self.pulled + self.split
        return moved + self.copied + self.reduced


NONE = Work()


def most(works: Iterable[Work]) -> Work:
    return Work(*map(max, NONE, NONE, *works))


def of_receiving(act: Act, by_shm: int, in_place: bool) -> Work:
    """`by_shm` of the sources share memory with the rank."""
    by_tcp, chunks = len(act.sources) - by_shm, act.chunks
    # Only a single chunk goes from a socket straight to its place.
    scattered = by_tcp * chunks if act.is_scattered and act.stores is not None else 0
    is_reduction = len(act.sources) // act.steps + len(act.own_operands) > 1
    return _combining(act, in_place)._replace(
        shm_messages=by_shm,
        tcp_messages=by_tcp,
        fetched=by_shm * chunks,
        streamed=by_tcp * chunks,
        copied=chunks * act.keeps if is_reduction else scattered,
    )


def of_sending(act: Act, by_shm: int, in_place: bool) -> Work:
    """`by_shm` of the targets share memory with the rank."""
    work = NONE if act.sources else _combining(act, in_place)
    by_tcp, chunks = len(act.targets) - by_shm, act.chunks
    staged = chunks * (by_shm if act.steps > 1 else min(by_shm, 1))  # one write serves all readers
    copied = work.copied + (chunks * act.steps if act.is_scattered and by_tcp and not by_shm else 0)
    if staged and len(act.targets) == 1 and act.targets[0] in act.sources:
        staged, copied = 0, copied + staged  # an answer goes over the lines that were just read
    return work._replace(
        shm_messages=by_shm,
        tcp_messages=by_tcp,
        staged=staged,
        streamed=by_tcp * chunks,
        copied=copied,
    )


def read_in_shared_arrays(work: Work, act: Act, by_shm: int, *, is_helped: bool) -> Work:
    """A receiver's `work`, if `by_shm` of its messages lie in their senders' arrays."""
    chunks = by_shm * act.chunks
    work = work._replace(fetched=work.fetched - chunks)
    if work.reduced:  # its pass over the operands is the only reading of them
        there = min(chunks, work.reduced)
        return work._replace(reduced_there=there, pulled=chunks - there)
    return work._replace(split=chunks) if is_helped else work._replace(pulled=chunks)


def of_sending_zero_copy(act: Act, by_shm: int, in_place: bool, *, writes_input: bool) -> Work:
    """Nothing is staged. But this call or the next must take back the lines that it writes over."""
    work = of_sending(act._replace(targets=()), 0, in_place)
    by_tcp, is_written = len(act.targets) - by_shm, writes_input or act.sent_from == Buffer.OUTPUT
    return work._replace(
        shm_messages=by_shm,
        tcp_messages=by_tcp,
        streamed=by_tcp * act.chunks,
        reclaimed=is_written * act.chunks * (by_shm if act.steps > 1 else 1),
    )


def in_datagrams(work: Work, act: Act, peers: int, *, sends: bool) -> Work:
    """`work`, if the act's messages to or from `peers` on other hosts are multicast instead.

    A sender cuts the message and writes it once. A receiver stages it and copies it to its place.
    Beside each announcement there is credit.
    """
    return work._replace(
        tcp_messages=2 * peers + 1,
        streamed=act.chunks,
        copied=work.copied + act.chunks * (1 if sends else 2),
    )


def _combining(act: Act, in_place: bool) -> Work:
    chunks, own = act.chunks * act.steps, act.own_operands
    operands = len(act.sources) // act.steps + len(own)
    stays = in_place and own == (Buffer.INPUT,) and act.stores == Buffer.OUTPUT and operands == 1
    stores = act.stores is not None and not stays
    return Work(
        copied=chunks if stores and operands == len(own) == 1 else 0,
        reduced=chunks * max(operands - 1, 0),
        read=chunks * (len(own) - own.count(Buffer.SCRATCH)),
        written=chunks if stores and act.stores == Buffer.OUTPUT else 0,
        strided=act.strided * act.steps,
        row_starts=act.row_starts * act.steps,
    )
