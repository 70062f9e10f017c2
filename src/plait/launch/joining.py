"""`init`: find this process's place, meet the other ranks, and form the group."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from plait import interfaces
from plait.endpoint import Endpoint
from plait.errors import Error, UsageError
from plait.hosts import Card
from plait.knowledge import Knowledge
from plait.launch import addresses, environment, rendezvous, wire
from plait.launch import store as stores
from plait.launch.roster import Hello, Table, name_ranks
from plait.settings import TABLE, Settings, resolve, warn_of_misspellings

if TYPE_CHECKING:
    from datetime import timedelta

    from plait.group import Group


def init(
    *,
    store: stores.Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    transport: str | None = None,
    peer_memory: Literal["auto", "off"] | None = None,
    multicast: Literal["off", "auto", "require"] | None = None,
    threads: int | None = None,
    slice_bytes: int | None = None,
    topology: str | os.PathLike[str] | None = None,
    schedules: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    interface: str | None = None,
    timeout: float | timedelta | None = None,
    secret: str | None = None,
    log: str | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> Group:
    """Join the job's other ranks and return the group of all. Alone, return a group of one.

    Under `plait run`, torchrun, mpiexec and srun it needs no argument. Otherwise `rank` and `size`
    default to RANK and WORLD_SIZE, and the ranks meet in `store`, which is anything like a
    `torch.distributed.Store`, or else at MASTER_ADDR and MASTER_PORT. The other arguments are
    settings, and each defaults to its environment variable: `timeout` to PLAIT_TIMEOUT.

    Raises `UsageError` for a bad argument or environment, `Timeout` if a rank does not join,
    `PeerError` if one leaves, and `MismatchError` if two claim one rank or their settings differ.
    """
    arguments = locals()
    settings = resolve({name: arguments[name] for name in Settings._fields})
    if store is not None:
        stores.require_store(store)
    rank, size, launcher = environment.place(rank, size, has_store=store is not None)
    if rank == 0:
        warn_of_misspellings()
    applicant = _Applicant(settings, rank, size)
    try:
        meet = _choose_meeting(applicant, store, launcher)
        table = meet()
        if table.outside_master:
            # Ranks on the master's host listen on loopback, where the others cannot reach them.
            applicant.outside_master = table.outside_master
            table = meet()
        elif applicant.has_no_bearings and _stranded(table):
            applicant.own_address = applicant.own_address or addresses.outward()
            table = meet()
        if (applicant.has_no_bearings or settings.interface) and (ranks := _stranded(table)):
            raise UsageError(
                f"init: the job has several hosts, but only loopback reaches {name_ranks(ranks)}. "
                "plait tried PLAIT_INTERFACE, the way to the store, the default route, and a sole "
                f"interface. Set PLAIT_INTERFACE; rank {rank}'s host has "
                + ", ".join(map(str, interfaces.addresses()))
            )
        return applicant.join(table)
    except BaseException:
        applicant.close()
        raise


def _stranded(table: Table) -> list[int]:
    """The ranks that listen on loopback in a job of several hosts."""
    cards = [Card.decode(card) for card in table.cards]
    if len({card.host for card in cards}) == 1:
        return []
    return [rank for rank, card in enumerate(cards) if interfaces.is_loopback(card.ip)]


class _Applicant:
    """This process until it has a group. Its endpoint opens once its address is known."""

    def __init__(self, settings: Settings, rank: int, size: int) -> None:
        self.settings = settings
        self.rank = rank
        self.size = size
        self.secret = settings.secret
        self.deadline = time.monotonic() + settings.timeout
        self.outside_master = ""
        self.has_no_bearings = False
        """Whether the ranks meet in a store that has no address."""
        self.own_address = settings.interface and interfaces.address_of(settings.interface)
        self._knowledge = Knowledge.load(settings, size)
        self._endpoint: Endpoint | None = None
        self._address = ""

    def hello(self, master: str) -> Hello:
        from plait import __version__

        if interfaces.is_loopback(master):
            master = self.outside_master or master
        card = self._open(self.own_address or addresses.route_to(master)).card
        terms = {s.name: str(getattr(self.settings, s.name)) for s in TABLE if s.must_agree}
        return Hello(
            rank=self.rank,
            size=self.size,
            host=os.uname().nodename,
            pid=os.getpid(),
            terms={"plait's version": __version__, **terms, **self._knowledge.terms()},
            master=master,
            patience=max(0.0, self.deadline - time.monotonic()),
            nonce=wire.nonce(),
            card=card,
        )

    def _open(self, address: str) -> Endpoint:
        if self._endpoint is None or address != self._address:
            self.close()
            try:
                self._endpoint, self._address = Endpoint(self.settings, address), address
            except OSError as error:
                message = f"init: rank {self.rank} cannot listen on {address}: {error}"
                raise Error(message) from error
        return self._endpoint

    def join(self, table: Table) -> Group:
        return self._open(self._address).join(
            self.rank, self.size, table.key, table.cards, self._knowledge
        )

    def close(self) -> None:
        if self._endpoint is not None:
            self._endpoint.close()
            self._endpoint = None


def _choose_meeting(
    applicant: _Applicant, store: stores.Store | None, launcher: environment.Launcher
) -> Callable[[], Table]:
    rank, size = applicant.rank, applicant.size
    if size == 1:
        return lambda: Table(wire.nonce(), [applicant.hello(addresses.LOOPBACK).card], "")
    one_machine = environment.on_one_machine(launcher)
    if store is None and launcher is environment.PLAIN and environment.agent_holds_port():
        host, port = environment.master_host(), environment.master_port()
        store = stores.agent_store(host, port, applicant.settings.timeout)
    if store is None:
        store = stores.process_group_store(rank, size)
    if store is not None:
        host = stores.host_of(store) or ""
        applicant.has_no_bearings = not host
        master, *_ = addresses.resolve(
            host or addresses.LOOPBACK, applicant.deadline, one_machine=one_machine
        )
        return lambda: stores.meet(applicant, store, master)

    has_master = environment.text("MASTER_ADDR") and environment.text("MASTER_PORT")
    if launcher is environment.SLURM:
        from plait.launch import slurm

        venue = slurm.venue(rank)
    elif launcher is environment.PLAIN or has_master:
        host, port = environment.master_host(), environment.master_port()
        venue = rendezvous.Venue(host, [port], one_machine)
    else:
        from plait.launch import mpi

        return lambda: mpi.meet(applicant, size, applicant.own_address, one_machine=one_machine)
    return lambda: rendezvous.meet(applicant, venue)
