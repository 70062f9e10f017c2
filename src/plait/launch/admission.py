"""What members and newcomers say to each other while a group grows, and how they commit.

    newcomer: request    member: invitation or refusal    newcomer: offer    member: roster

The larger group gets endpoints of its own, so an attempt that fails leaves nothing behind. On them,
all agree on who is there, as the survivors of a death do. They commit only if that is everybody.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from plait.errors import PeerError
from plait.launch import wire
from plait.runtime.endpoint import Endpoint
from plait.runtime.group import Group
from plait.runtime.settings import TABLE, Settings
from plait.runtime.tuning_inputs import TuningFiles
from plait.schedule import Schedule
from plait.utils.version import __version__

INVITED, REFUSED = b"invited", b"refused"
OFFER_SECONDS = 5.0
"""How long a member waits for the offer of a newcomer that it has invited."""

ADOPTED = tuple(each.name for each in TABLE if each.must_agree and each.name != "encrypt")
"""A newcomer takes these from the job, unless it has set them. None may switch encryption off."""


def terms(settings: Settings, schedules: tuple[Schedule, ...]) -> dict[str, str]:
    """What all ranks must agree on."""
    agreed = {each.name: str(getattr(settings, each.name)) for each in TABLE if each.must_agree}
    digest = TuningFiles(None, schedules).terms()["schedules"]
    return {"plait's version": __version__, **agreed, "schedules": digest}


def pack_terms(values: Mapping[str, object]) -> bytes:
    return wire.pack(*(f"{name}={value}" for name, value in values.items()))


def unpack_terms(data: bytes) -> dict[str, str]:
    return dict(term.decode().split("=", 1) for term in wire.unpack(data))


class Roster(NamedTuple):
    key: bytes
    members: int
    """So many parties were members before. They come first."""
    patience: float
    topology: bytes
    """The text of its file, if the job was given one."""
    peers: list[bytes]
    """The `PeerInfo` of each party, which is also a newcomer's offer."""

    def encode(self) -> bytes:
        return wire.pack(*self[:-1], *self.peers)

    @classmethod
    def decode(cls, data: bytes) -> Roster:
        key, members, patience, topology, *peers = wire.unpack(data)
        return cls(key, int(members), float(patience), topology, peers)


def commit(endpoint: Endpoint, rank: int, roster: Roster, schedules: tuple[Schedule, ...]) -> Group:
    """All parties that live through this get the group, or all get `PeerError` or `Timeout`."""
    topology = None
    if roster.topology:
        from plait.formats import topology_file

        topology = topology_file.decode(roster.topology.decode())
    size = len(roster.peers)
    group = endpoint.join(rank, size, roster.key, roster.peers, TuningFiles(topology, schedules))
    try:
        if absent := sorted(set(range(size)) - set(group._survivors(roster.patience))):
            lost = group._job.peers[absent[0]]
            where = f"host {lost.hostname}, pid {lost.pid}, at {lost.ip} port {lost.port}"
            raise PeerError(f"rank {absent[0]} ({where}) ended or could not be reached", absent)
    except BaseException:
        group.close()
        raise
    group.parent_ranks[roster.members :] = [None] * (size - roster.members)
    return group
