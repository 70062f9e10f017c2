"""A built-in algorithm: a function for the builder, and what is known of it at every size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from plait.algorithms import samples
from plait.schedule import Builder, Schedule
from plait.schedule.agreement import with_agreement
from plait.schedule.collectives import collective_named
from plait.schedule.pipeline import Pipeline
from plait.schedule.steps import Program


class Traits(NamedTuple):
    """What the tuning and the choice must know of an algorithm's traffic."""

    streams: Literal["few", "from a host", "from all"] = "few"
    """Those that may meet at one card."""
    follows_a_ring: bool = False
    """Ranks talk to their neighbours only, so it can be laid along fast links."""
    reads_in_place: bool = False
    """Peers are meant to read the input where it lies."""
    multicasts: bool = False
    least_hosts: int = 1
    """On fewer it can gain nothing, so the first call need not price it."""


PLAIN = Traits()
TO_ALL = Traits(streams="from all")
ALONG_A_RING = Traits(follows_a_ring=True)


class Algorithm:
    """Declares what a `Proof` would say, so that a call need not wait for the verifier.

    The tests hold each declaration to the proofs. ``all_to_all`` says that data flows from every
    rank to every other although the collective does not require it, and ``relays_counts`` that
    ranks pass on blocks whose counts they are not given. ``sample`` picks the ranks that stand for
    a large group when it is priced. ``by_host`` says that programs depend on which ranks share one.
    ``overwrites_sent`` says when a rank may write over a chunk that a peer has yet to receive.
    With ``pipeline``, which gives at least that of the proof for a size, its lanes run ahead.
    """

    def __init__(
        self,
        collective: str,
        name: str,
        write: Callable[[Builder], None],
        width: Callable[[int], int] = lambda size: 1,
        *,
        rounds_once: bool = False,
        all_to_all: bool = False,
        relays_counts: bool = False,
        overwrites_sent: Literal["never", "in place", "always"] = "never",
        sample: samples.Sampler = samples.shifted,
        by_host: bool = False,
        traits: Traits = PLAIN,
        pipeline: Callable[[int], Pipeline | None] = lambda size: None,
    ) -> None:
        definition = collective_named(collective)
        self.collective = collective
        self.name = name
        self.uneven = definition.has_counts and not relays_counts
        self.rounds_once = rounds_once or not definition.reduces
        self.writes_once = not definition.reduces
        self.zero_copy = overwrites_sent != "always"
        self.zero_copy_in_place = overwrites_sent == "never" and definition.has_in_place_form
        self.by_host = by_host
        self.traits = traits
        self.pipeline = pipeline
        self._sample = sample
        self._definition = definition
        self._write = write
        self._width = width
        self.needs_agreement = (definition.rooted or collective == "scan") and not all_to_all

    def __repr__(self) -> str:
        return f"<Algorithm {self.name!r} for {self.collective}>"

    def program(
        self,
        rank: int,
        size: int,
        root: int = 0,
        *,
        hosts: tuple[int, ...] = (),
        bare: bool = False,
    ) -> Program:
        """One rank's program, with the agreement lane if it needs one and is not to be `bare`.

        `hosts` numbers each rank's host as a `Topology` does. By default each rank has its own.
        """
        hosts = hosts or (tuple(range(size)) if self.by_host else ())
        builder = Builder(self.collective, rank, size, root, hosts)
        self._write(builder)
        program = builder.program()
        return with_agreement(program) if self.needs_agreement and not bare else program

    def schedule(self, size: int, root: int = 0, *, hosts: tuple[int, ...] = ()) -> Schedule:
        """Every rank's `program`."""
        self._definition.check_group(size, root)
        programs = (self.program(rank, size, root, hosts=hosts) for rank in range(size))
        return Schedule(self.name, self.collective, programs, root)

    def sampled(self, hosts: tuple[int, ...]) -> samples.Sample:
        return self._sample(hosts)

    def width(self, size: int) -> int:
        """The most chunks in any step of any rank, and at least 1."""
        return max(self._width(size), 1)
