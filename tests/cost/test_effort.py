"""The work of pricing and mapping stays bounded on large files."""

import itertools

from plait.algorithms import find
from plait.cost import mapping
from plait.cost.model import Profile
from plait.schedule import Schedule
from plait.topology import Shared, Topology


def test_mapping_gives_up_on_too_many_widths(monkeypatch):
    schedule = Schedule("wide", "allgather", find("allgather", "ring").schedule(256).programs)
    pairs = itertools.islice(itertools.permutations(range(256), 2), 500)
    schedule.wiring = {pair: width for width, pair in enumerate(pairs, 1)}
    monkeypatch.delattr(mapping, "Embedder")
    assert mapping.placement(schedule, Topology.named("full:256")) is None


def test_a_shared_limit_is_looked_at_once_for_each_link():
    class Counted(frozenset):
        def __contains__(self, rank):
            looks.append(rank)
            return super().__contains__(rank)

    looks, line = [], Topology.named("line:16")
    line.shared = (Shared("all", Counted(range(16)), frozenset(range(16)), 1e6),)
    assert Profile(find("alltoall", "direct").schedule(16), line).wires()
    assert len(looks) == 2 * 15
