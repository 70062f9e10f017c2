"""As `warm`, for the usual jobs on two hosts and over libfabric. Pricing is most of their cost."""

import gc
import itertools

import plait.runtime.fabric
import plait.utils.cards  # noqa: F401
from plait.runtime import hosts
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.schedule.collectives import COLLECTIVES
from support import warm
from support.cases import ROOTED
from support.job import ON_TWO_HOSTS, TRANSPORTS

SIZES = {"fabric": (2, 3, 4, 5), "mixed": (2, 3, 4, 5), "fabric-rails": (3, 4, 5)}
_OWN = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)


def _peer(transport, host):
    """The cables have no known speed, so their number does not count, and "rails" is as "mixed"."""
    peer = _OWN._replace(network=host, ip=f"10.77.0.{host}") if transport in ON_TWO_HOSTS else _OWN
    return peer._replace(nics=(Nic("", peer.ip, provider="tcp" if "fabric" in transport else ""),))


for transport, sizes in SIZES.items():
    for size, collective in itertools.product(sizes, COLLECTIVES):
        peers = [_peer(transport, 1 + 2 * rank // size) for rank in range(size)]
        for root in range(size if collective in ROOTED else 1):
            warm.price(collective, peers, Settings(**TRANSPORTS[transport]), root)

gc.freeze()
