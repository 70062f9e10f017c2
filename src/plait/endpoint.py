"""A rank's listeners, from before the ranks have met until they form the first group."""

from __future__ import annotations

import os
from collections.abc import Sequence

from plait import _engine, hosts, logs
from plait.group import Group
from plait.job import Job
from plait.knowledge import Knowledge
from plait.settings import Settings

_FIRST_GROUP = 1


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
        everyone = [hosts.Card.decode(card) for card in cards]
        own = everyone[rank]
        needs_tcp = not own.socket_name or not hosts.on_one_host(everyone)
        crowded = hosts.is_crowded(own, everyone)
        # Threads that wait for each other's core would only slow a call.
        threads = min(self._settings.threads, own.cores.bit_count())
        self._engine.join(
            rank=rank,
            key=key,
            cards=[
                (
                    f"host {card.hostname}, pid {card.pid}",
                    card.socket_name if card.host == own.host else "",
                    card.ip if needs_tcp else "",
                    card.port,
                )
                for card in everyone
            ],
            peer_memory=self._settings.peer_memory == "auto",
            crowded=crowded,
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
        self._engine.close(0.0)
