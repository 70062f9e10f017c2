"""What carries a job's data between hosts: the choice of NICs, and what the user hears of it."""

import os
from collections.abc import Sequence

from plait.errors import MismatchError
from plait.runtime import nics
from plait.runtime.hosts import PeerInfo
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.utils import logs

_RDMA_CLASSES = "/sys/class/infiniband", "/sys/class/cxi"


def named_address(settings: Settings) -> str:
    """That of the first interface that the user has named and this host has, if any."""
    names = nics.named(settings)
    if names and settings.network == "libfabric":
        from plait.runtime import fabric

        names = fabric.interfaces_among(names)
    return next(iter(nics.addresses_of(names).values()), "")


def choose_nics(settings: Settings, address: str) -> list[Nic]:
    if settings.network != "libfabric":
        return nics.for_tcp(nics.named(settings), address)
    from plait.runtime import fabric

    return fabric.choose(nics.named(settings), address)


def describe(own: Sequence[Nic]) -> str:
    """Empty for the usual: TCP on one NIC."""
    if not own[0].provider and len(own) == 1:
        return ""
    way = f"libfabric's {own[0].provider}" if own[0].provider else "TCP"
    return f"{way} on " + " and ".join(nic.name for nic in own)


def rails_of(rank: int, peers: Sequence[PeerInfo]) -> list[list[tuple[int, float, str, int]]]:
    """For the engine: to each peer, this rank's NIC, the speed, and the peer's address and port."""
    own = peers[rank]

    def to(number: int, peer: PeerInfo) -> list[tuple[int, float, str, int]]:
        if (peer.host == own.host and peer.ip == own.ip) or len(own.nics) == len(peer.nics) == 1:
            return []
        found = nics.rails(own.nics, peer.nics, is_lower=rank < number)
        return [(i, mbit or 1, peer.nics[j].ip, peer.nics[j].port) for i, j, mbit in found]

    return [to(number, peer) for number, peer in enumerate(peers)]


def review(settings: Settings, rank: int, peers: Sequence[PeerInfo]) -> None:
    """For a job that uses the network."""
    first = peers[0].nics[0].provider
    for number, peer in enumerate(peers):
        if (provider := peer.nics[0].provider) != first:
            raise MismatchError(
                f"init: libfabric has chosen {first} for rank 0 on {peers[0].hostname}, and "
                f"{provider} for rank {number} on {peer.hostname}; set FI_PROVIDER to one that all "
                "hosts have"
            )
    names = nics.named(settings)
    if rank == 0 and len(names) > 1 and all(len(peer.nics) < len(names) for peer in peers):
        used = ", ".join(dict.fromkeys(nic.name for peer in peers for nic in peer.nics))
        logs.warn(f"no host uses all of interface={settings.interface!r}; they use {used}")
    own = peers[rank]
    if len({peer.host for peer in peers}) == 1 or nics.is_rdma(first):
        return
    if devices := [name for path in _RDMA_CLASSES for name in _listed(path)]:
        advice = f"libfabric has chosen {first}" if first else "see PLAIT_NETWORK=libfabric"
        logs.info(
            "%s has RDMA hardware that is unused: %s; %s", own.hostname, ", ".join(devices), advice
        )


def _listed(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 (pathlib loads slowly)
    except OSError:
        return []
