"""Jobs that hand their processes on to later ones: a new process costs more than a short job."""

import collections
import os

from support.job import ON_TWO_HOSTS, Job, end


class Pool:
    def __init__(self, network):
        self.network = network
        self.idle = collections.defaultdict(list)  # by host

    def close(self):
        for each in self.idle.values():
            for process, connection in each:
                end(process, connection)


def _set_variables(_, environment):
    os.environ.update(environment)


class PooledJob(Job):
    """The processes that are not given to `hand_on` end with it, as any job's do."""

    def __init__(self, pool, size, transport, **options):
        self._pool, self._hosts, self._handed_on = pool, [], set()
        place = {"network": pool.network, "port": 29500} if transport in ON_TWO_HOSTS else {}
        super().__init__(size, transport, **place, **options)

    def _start_process(self, context, environment, host):
        self._hosts.append(host)
        if not self._pool.idle[host]:
            super()._start_process(context, environment, host)
        else:
            process, connection = self._pool.idle[host].pop()
            self._processes.append(process)
            self._connections.append(connection)
            self.run(_set_variables, environment, ranks=[len(self._hosts) - 1])

    def hand_on(self, ranks):
        """They must have closed their groups."""
        self._handed_on.update(ranks)

    def _end_process(self, rank):
        if rank in self._handed_on:
            parts = self._processes[rank], self._connections[rank]
            self._pool.idle[self._hosts[rank]].append(parts)
        else:
            super()._end_process(rank)
