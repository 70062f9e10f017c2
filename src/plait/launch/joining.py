"""`init`: find this process's place, meet the other ranks, and form the group."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from plait.errors import Error, UsageError
from plait.launch import addresses, elastic, environment, launchers, lone_mpi, rendezvous
from plait.launch import store as stores
from plait.launch.roster import Hello, Table, name_ranks
from plait.runtime import hosts, keys, network
from plait.runtime.endpoint import Endpoint
from plait.runtime.settings import TABLE, Settings, resolve, warn_of_misspellings
from plait.runtime.tuning_inputs import TuningFiles
from plait.utils import interfaces
from plait.utils.version import __version__

if TYPE_CHECKING:
    from datetime import timedelta

    from plait.runtime.group import Group


def init(
    *,
    store: stores.Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    transport: str | None = None,
    network: str | None = None,
    peer_memory: Literal["auto", "off"] | None = None,
    multicast: Literal["off", "auto", "require"] | None = None,
    encrypt: Literal["auto", "off"] | None = None,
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

    In a store, plait's keys start with ``plait/``, and its attribute `host`, if any, says where it
    is. A store does not show that a rank has left: the first collective does.
    """
    arguments = locals()
    settings = resolve({name: arguments[name] for name in Settings._fields})
    if store is not None:
        stores.require_store(store)
    if store is None and (group := elastic.rejoin(settings)):
        return group
    deadline = time.monotonic() + settings.timeout
    rank, size, launcher = environment.place(
        rank, size, has_store=store is not None, deadline=deadline
    )
    if rank == 0:
        warn_of_misspellings()
    applicant = _Applicant(settings, rank, size, deadline)
    try:
        table = _agree_on_addresses(applicant, _choose_meeting(applicant, store, launcher))
        if size > 1 and environment.has_fellows():
            lone_mpi.guard()
        return elastic.able_to_grow(applicant.join(table))
    except BaseException:
        applicant.close()
        raise


def _agree_on_addresses(applicant: _Applicant, meet: Callable[[], Table]) -> Table:
    """Meet, and meet again if the table shows that some ranks listen where others cannot call."""
    table = meet()
    for _ in range(2):
        if table.outside_master:
            applicant.outside_master = table.outside_master
        elif applicant.is_in_store and not applicant.spans_hosts and _stranded(table):
            applicant.spans_hosts = True
        else:
            break
        table = meet()
    if (applicant.is_in_store or applicant.settings.interface) and (ranks := _stranded(table)):
        raise UsageError(
            f"init: the job has several hosts, but only loopback reaches {name_ranks(ranks)}. "
            "plait tried PLAIT_INTERFACE, the way to the store, the default route, and a sole "
            f"interface. Set PLAIT_INTERFACE; rank {applicant.rank}'s host has "
            + ", ".join(map(str, interfaces.addresses()))
        )
    return table


def _stranded(table: Table) -> list[int]:
    """The ranks that listen on loopback in a job of several hosts."""
    peers = hosts.decode_peers(table.peers)
    if len({peer.host for peer in peers}) == 1:
        return []
    return [rank for rank, peer in enumerate(peers) if interfaces.is_loopback(peer.ip)]


def _place_of_users() -> str:
    """This host, and within it the namespace that numbers users."""
    try:
        namespace = os.stat("/proc/self/ns/user").st_ino  # noqa: PTH116 (pathlib loads slowly)
    except OSError:  # a kernel without them
        namespace = 0
    return f"{hosts.this_host()} {namespace}"


class _Applicant:
    """This process until it has a group. Its endpoint opens once its address is known."""

    def __init__(self, settings: Settings, rank: int, size: int, deadline: float) -> None:
        self.settings = settings
        self.rank = rank
        self.size = size
        self.secret = settings.secret
        self.deadline = deadline
        self.outside_master = ""
        self.job: dict[str, str] = {}
        """The ids that tell this job from another that meets at the same port."""
        self.is_in_store = False
        self.spans_hosts = False
        """Set once a meeting has shown that loopback will not do."""
        self.own_address = network.named_address(settings)
        self._tuning_files = TuningFiles.load(settings, size)
        self._endpoint: Endpoint | None = None
        self._address = ""

    def hello(self, master: str) -> Hello:
        outside = self.outside_master or master
        if interfaces.is_loopback(master) or interfaces.family(master) != interfaces.family(
            outside
        ):
            master = outside
        address = self.own_address or addresses.route_to(master)
        if self.spans_hosts and not self.own_address and interfaces.is_loopback(address):
            address = addresses.outward()
        peer_info = self._open(address).peer_info
        terms = {s.name: str(getattr(self.settings, s.name)) for s in TABLE if s.must_agree}
        return Hello(
            rank=self.rank,
            size=self.size,
            host=os.uname().nodename,
            pid=os.getpid(),
            terms={"plait's version": __version__, **terms, **self._tuning_files.terms()},
            master=master,
            patience=max(0.0, self.deadline - time.monotonic()),
            peer_info=peer_info,
            job=tuple(f"{name}={value}" for name, value in self.job.items()),
            place=_place_of_users(),
            user=os.geteuid(),
        )

    def _open(self, address: str) -> Endpoint:
        if self._endpoint is None or address != self._address:
            self.close()
            try:
                self._endpoint, self._address = Endpoint(self.settings, address, self.size), address
            except OSError as error:
                message = f"init: rank {self.rank} cannot listen on {address}: {error}"
                raise Error(message) from error
        return self._endpoint

    def join(self, table: Table) -> Group:
        return self._open(self._address).join(
            self.rank, self.size, table.key, table.peers, self._tuning_files
        )

    def close(self) -> None:
        if self._endpoint is not None:
            self._endpoint.close()
            self._endpoint = None


def _choose_meeting(
    applicant: _Applicant, store: stores.Store | None, launcher: launchers.Launcher
) -> Callable[[], Table]:
    rank, size = applicant.rank, applicant.size
    if size == 1:
        return lambda: Table(keys.fresh(), [applicant.hello(_lone_master()).peer_info], "")
    one_machine = environment.on_one_machine(launcher, size)
    if store is None and launcher is launchers.PLAIN and environment.agent_holds_port():
        host, port = environment.master_host(), environment.master_port()
        store = stores.agent_store(host, port, applicant.settings.timeout)
    if store is None:
        store = stores.process_group_store(rank, size)
    if store is not None:
        applicant.is_in_store = True
        return lambda: _meet_in_store(applicant, store, one_machine=one_machine)

    has_master = launchers.text("MASTER_ADDR") and launchers.text("MASTER_PORT")
    if launcher is launchers.SLURM:
        from plait.launch import slurm

        venue = slurm.venue(rank, size)
    elif launcher is launchers.PLAIN or has_master:
        host, port = environment.master_host(), environment.master_port()
        several = environment.on_several_machines(launcher, size)
        venue = rendezvous.Venue(host, [port], one_machine, several_machines=several)
    else:
        from plait.launch import mpi

        return lambda: mpi.meet(
            applicant, launcher, size, applicant.own_address, one_machine=one_machine
        )
    # Ranks that the user numbers, and gives one secret, are one group whichever jobs they are in.
    if not (applicant.secret and launcher is launchers.PLAIN):
        applicant.job = launchers.job_ids() | launchers.step_ids(rank, size)
    return lambda: rendezvous.meet(applicant, venue)


def _lone_master() -> str:
    """A job of one calls nobody, but other hosts may join it. It waits for no name to resolve."""
    master = launchers.text("MASTER_ADDR")
    if addresses.is_numeric(master) and master not in addresses.WILDCARDS:
        with contextlib.suppress(UsageError):
            return addresses.route_to(master)
    return addresses.LOOPBACK


def _meet_in_store(applicant: _Applicant, store: stores.Store, *, one_machine: bool) -> Table:
    master, *_ = addresses.resolve(
        stores.host_of(store) or addresses.LOOPBACK,
        applicant.deadline,
        one_machine=one_machine and not applicant.spans_hosts,
        rank=applicant.rank,
    )
    return stores.meet(applicant, store, master)
