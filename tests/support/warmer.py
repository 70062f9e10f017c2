"""As `warm`, for runs of thousands of jobs: it takes seconds, and serves two hosts too."""

import functools
import gc
import itertools

from plait.cost import choice
from plait.runtime import hosts
from plait.runtime.settings import Settings
from plait.schedule.collectives import COLLECTIVES
from support import arrays, warm
from support.cases import ROOTED

choice._table = functools.cache(choice._table.__wrapped__)
arrays._pool = functools.lru_cache(600)(arrays._pool.__wrapped__)

_FIRST = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)
_HOSTS = [_FIRST._replace(network=host, ip=f"10.77.0.{host}") for host in (1, 2)]

for size in range(1, 6):
    jobs = [(settings, [_FIRST] * size) for settings in warm.USUAL]
    jobs += [
        (Settings(), [_HOSTS[0], *rest]) for rest in itertools.product(_HOSTS, repeat=size - 1)
    ]
    for (settings, peers), collective in itertools.product(jobs, COLLECTIVES):
        for root in range(size if collective in ROOTED else 1):
            warm.price(collective, peers, settings, root)

for (dtype, op), bits in itertools.product(arrays.REDUCTIONS, range(14, 17)):
    arrays.values(0, 1 << bits - 1, dtype, op)
    arrays.values(0, 1 << bits - 1, dtype, None)

gc.freeze()
