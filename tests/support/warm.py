"""The server that ranks are forked from imports this, so that no job has to price its calls."""

import contextlib
import functools
import gc
import itertools
import os
import sys

import plait.cost.overlap
import plait.cost.tally
import plait.launch.growing
import plait.launch.newcomer
import plait.runtime.keyfile
import plait.runtime.recovery
import plait.schedule.verifier
import support.cases  # noqa: F401
from plait.cost import choice
from plait.runtime import hosts
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology, platform_of
from plait.schedule.collectives import COLLECTIVES

USUAL = Settings(), Settings(peer_memory="off"), Settings(transport="tcp")


def price(collective, peers, settings, root=0):
    topology = assumed_topology(peers, settings)
    platform = platform_of(settings, topology, peers)
    choice.choose(collective, topology, 0, platform=platform, root=root)


choice._table = functools.lru_cache(1024)(choice._table.__wrapped__)  # room for all that is priced
_OWN = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)
for settings, size, collective in itertools.product(USUAL, range(2, 6), COLLECTIVES):
    price(collective, [_OWN] * size, settings)

plait.launch.wire.client("")  # OpenSSL is slow to start

# MPICH brings a recent libfabric, which loads quickly. New interpreters get the system's.
if os.environ.get("PLAIT_TEST_LIBFABRIC") != "system":
    with contextlib.suppress(RuntimeError):
        plait._engine.load_libfabric([f"{sys.prefix}/lib/mpich/libfabric.so.1"])

gc.freeze()  # or each rank's collections would copy the pages of all this
