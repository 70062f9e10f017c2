"""The server that ranks are forked from imports this, so that no job has to price its calls."""

import itertools

import support.cases  # noqa: F401
from plait import _engine, hosts
from plait.cost.choice import choose
from plait.job import shape_of
from plait.schedule.collectives import COLLECTIVES
from plait.settings import Settings

_USUAL = Settings(), Settings(peer_memory="off"), Settings(transport="tcp")

for settings, size in itertools.product(_USUAL, range(2, 6)):
    cards = [hosts.Card.of_this_process("", "127.0.0.1", 0)] * size
    topology = hosts.assumed_topology(cards, settings, _engine.IS_INTEL)
    for collective in COLLECTIVES:
        choose(collective, topology, 0, shape=shape_of(cards, settings, topology))
