"""A rank's listeners, from before the ranks have met until they form the first group."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from plait import _engine, hosts, logs
from plait.group import Group
from plait.job import Job
from plait.knowledge import Knowledge
from plait.settings import Settings

_FIRST_GROUP = 1


def _too_limited_to_share(cards: Sequence[hosts.Card]) -> hosts.Card | None:
    """The kernel holds even anonymous shared memory to the limit on a file's size."""
    ranks_on = Counter(card.host for card in cards)
    for card in cards:
        if ranks_on[card.host] > 1 and card.file_limit < _engine.segment_bytes(ranks_on[card.host]):
            return card
    return None


class Endpoint:
    def __init__(self, settings: Settings, address: str) -> None:
        if settings.log:
            logs.print_from(settings.log)
        self._settings = settings
        socket_name = f"plait-{os.urandom(16).hex()}" if settings.shares_memory else ""
        self._engine = _engine.Endpoint(socket_name, address)
        self.card = hosts.Card.of_this_process(socket_name, address, self._engine.port).encode()

    def join(
        self, rank: int, size: int, key: bytes, cards: Sequence[bytes], knowledge: Knowledge
    ) -> Group:
        """Take every rank's card and the job's key. No connection is made until one is needed."""
        everyone = hosts.decode_cards(cards)
        own = everyone[rank]
        if self._settings.shares_memory and (limited := _too_limited_to_share(everyone)):
            if everyone.index(limited) == rank:
                logs.warn(
                    f"rank {rank} may make no file over {limited.file_limit} bytes (`ulimit -f`), "
                    "which is too little for shared memory; the job uses TCP, which is slower"
                )
            self._settings = self._settings._replace(transport="tcp")
        shares_memory = self._settings.shares_memory
        needs_tcp = not shares_memory or not hosts.on_one_host(everyone)
        crowded = hosts.is_crowded(own, everyone)
        # Threads that wait for each other's core would only slow a call.
        threads = min(self._settings.threads, hosts.most_threads(own, everyone))
        self._engine.join(
            rank=rank,
            key=key,
            cards=[
                (
                    f"host {card.hostname}, pid {card.pid}",
                    card.socket_name if shares_memory and card.host == own.host else "",
                    card.ip if needs_tcp else "",
                    card.port,
                )
                for card in everyone
            ],
            peer_memory=self._settings.peer_memory == "auto",
            crowded=crowded,
            throttled=hosts.is_throttled(own, everyone),
            trace=bool(self._settings.trace),
            transport=self._settings.network,
            threads=threads,
        )
        logs.info(
            "rank %d of %d joined; hosts: %d; TCP: %s; more ranks than cores: %s; threads: %d",
            *(rank, size, len({card.host for card in everyone})),
            *(f"{own.ip} port {own.port}" if needs_tcp else "unused", crowded, threads),
        )
        job = Job(self._engine, self._settings, knowledge, rank, everyone)
        if self._settings.multicast != "off":
            from plait import probing

            return probing.first_group(job, _FIRST_GROUP, key, everyone)
        return Group(job, _FIRST_GROUP, range(size), range(size))

    def close(self) -> None:
        self._engine.close()
