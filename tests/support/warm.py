"""The server that ranks are forked from imports this, so that no job has to price its calls."""

import gc
import itertools

import support.cases  # noqa: F401
from plait.cost.choice import choose
from plait.runtime import hosts
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology, platform_of
from plait.schedule.collectives import COLLECTIVES

_USUAL = Settings(), Settings(peer_memory="off"), Settings(transport="tcp")

for settings, size in itertools.product(_USUAL, range(2, 6)):
    peers = [hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)] * size
    topology = assumed_topology(peers, settings)
    for collective in COLLECTIVES:
        choose(collective, topology, 0, platform=platform_of(settings, topology, peers))

gc.freeze()  # or each rank's collections would copy the pages of all this
