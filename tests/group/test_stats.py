import math

import numpy as np
import pytest
from support.cases import COLLECTIVES, Case, check
from support.job import ON_TWO_HOSTS

import plait.algorithms


def test_stats_count_calls_and_name_the_last_algorithm(job):
    def work(g):
        for collective in COLLECTIVES:
            names = plait.algorithms.names(collective)
            for name in [*names, None]:
                calls = g.stats()["calls"]
                check(g, [Case(collective, algorithm=name)])
                assert g.stats()["calls"] == calls + 1
                assert g.stats()["algorithm"] in ([name] if name else names)

    job.run(work)


@pytest.mark.unthinned
def test_bytes_are_counted_under_the_transport_that_carried_them(every_job):
    def work(g, carriers):
        for peer, count in [(peer, count) for peer in carriers for count in (50_000, 3_000_000)]:
            before = g.stats()
            g.barrier()  # so that nothing arrives before the count is taken
            x = np.zeros(count, "uint8")
            if g.rank == 0:
                g.send(x, peer)
            elif g.rank == peer:
                g.recv(x, 0)
            key = "bytes_received" if g.rank else "bytes_sent"
            moved = {name: g.stats()[key][name] - before[key][name] for name in ("shm", network)}
            if g.rank in (0, peer):
                assert count <= moved.pop(carriers[peer]) < count + 10_000
            assert max(moved.values()) < 10_000
            g.barrier()

    network = every_job.settings.get("network", "tcp")
    local = network if every_job.settings.get("transport") == "tcp" else "shm"
    first_away = (every_job.size + 1) // 2 if every_job.transport in ON_TWO_HOSTS else math.inf
    carriers = {peer: network if peer >= first_away else local for peer in range(1, every_job.size)}
    every_job.run(work, carriers)


def test_a_ring_allreduce_moves_what_the_textbook_says(launch, transport):
    def work(g):
        x = np.ones(3 * 2**18, "float32")
        g.allreduce(x, algorithm="ring")
        for key in ("bytes_sent", "bytes_received"):
            moved = g.stats()[key][transport.replace("fabric", "libfabric")]
            assert 1 <= moved / (x.nbytes * 4 // 3) < 1.02

    launch(3, transport).run(work)
