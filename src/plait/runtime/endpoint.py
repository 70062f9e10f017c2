"""A rank's listeners, from before the ranks have met until they form the first group."""

from __future__ import annotations

import os
from collections.abc import Sequence

from plait import _engine
from plait.errors import Error
from plait.runtime import hosts, network
from plait.runtime.cpu_cache import CpuCache
from plait.runtime.cpu_measurement import CpuProfile
from plait.runtime.door import Door, Tenant
from plait.runtime.group import Group
from plait.runtime.job import Job
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import TuningFiles, too_limited_to_share
from plait.utils import logs

_FIRST_GROUP = 1


class Endpoint:
    def __init__(
        self, settings: Settings, address: str, size: int, door: Door | None = None
    ) -> None:
        """`door` is that of an earlier job of this process, if its address is to go on serving."""
        if settings.log:
            logs.print_from(settings.log)
        self._settings = settings
        socket_name = f"plait-{os.urandom(16).hex()}" if settings.shares_memory else ""
        nics = network.choose_nics(settings, address)
        # With libfabric, TCP carries only control.
        ips = [address] if nics[0].provider else [nic.ip for nic in nics]
        self._listeners = _engine.Listeners(socket_name, ips)
        ports = self._listeners.ports
        if not nics[0].provider:
            nics = [nic._replace(port=port) for nic, port in zip(nics, ports, strict=True)]
        self._engine: _engine.Endpoint | None = None
        self._cache: CpuCache | None = None
        if settings.shares_memory and size > 1:
            self._cache = CpuCache(peer_memory=settings.peer_memory == "auto")
        self._tenant = Tenant(door or Door(address, settings.secret))
        own = hosts.PeerInfo.of_this_process(socket_name, address, ports[0], self._profile.cpu)
        self.peer_info = own._replace(
            nics=tuple(nics),
            door=self._tenant.door.open() if size > 1 else "",
        ).encode()

    @property
    def _profile(self) -> CpuProfile:
        return self._cache.profile if self._cache else CpuProfile()

    def join(
        self, rank: int, size: int, key: bytes, peers: Sequence[bytes], files: TuningFiles
    ) -> Group:
        """Takes each rank's encoded `PeerInfo`. Connections are made on first use."""
        everyone = hosts.decode_peers(peers)
        own = everyone[rank]
        if self._settings.shares_memory and (limited := too_limited_to_share(everyone)):
            if everyone.index(limited) == rank:
                logs.warn(
                    f"rank {rank} may make no file over {limited.file_limit} bytes (`ulimit -f`), "
                    "which is too little for shared memory; the job uses TCP, which is slower"
                )
            self._settings = self._settings._replace(transport="tcp")
        shares_memory = self._settings.shares_memory
        needs_tcp = not shares_memory or not hosts.on_one_host(everyone)
        uses_network = needs_tcp and size > 1
        if uses_network:  # here, so that its absence is an error of init
            logs.debug("rank %d uses %s", rank, _engine.load_openssl())
            network.review(self._settings, rank, everyone)
        crowded = hosts.is_crowded(own, everyone)
        # Threads that wait for each other's core would only slow a call.
        threads = min(self._settings.threads, hosts.most_threads(own, everyone))
        # Now that the ranks have met, none is busy with its imports.
        if self._cache and self._cache.is_due and shares_memory:
            self._cache.refresh(hosts.cores_to_measure_on(own, everyone))
        profile = self._profile
        _engine.set_cpu_profile(
            profile.uncached_copy, profile.cached_copy, profile.copies_after_reducing
        )
        logs.debug("rank %d copies by %s", rank, profile)
        advice = f"\n  To see every rank, run on host {own.hostname}: plait status {own.door}"
        try:
            self._engine = _engine.Endpoint(
                self._listeners,
                rank=rank,
                key=key,
                peers=[
                    (
                        f"host {peer.hostname}, pid {peer.pid}",
                        peer.socket_name if shares_memory and peer.host == own.host else "",
                        peer.ip if needs_tcp else "",
                        peer.port,
                        hosts.is_encrypted(own, peer, self._settings),
                    )
                    for peer in everyone
                ],
                peer_memory=self._settings.peer_memory == "auto",
                crowded=crowded,
                throttled=hosts.is_throttled(own, everyone),
                trace=bool(self._settings.trace),
                network=self._settings.network,
                nics=[(nic.name, nic.ip, nic.provider) for nic in own.nics if uses_network],
                rails=network.rails_of(rank, everyone),
                threads=threads,
                advice=advice,
            )
        except RuntimeError as error:  # from libfabric
            raise Error(f"init: rank {rank} on {own.hostname}: {error}") from None
        self._tenant.serve(self._engine, key, peers)
        logs.info(
            "rank %d of %d joined; hosts: %d; TCP: %s; more ranks than cores: %s; threads: %d",
            *(rank, size, len({peer.host for peer in everyone})),
            *(f"{own.ip} port {own.port}" if needs_tcp else "unused", crowded, threads),
        )
        if uses_network and (way := network.describe(own.nics)):
            caveat = ", which is not encrypted" if own.nics[0].provider else ""
            logs.info("rank %d sends data by %s%s", rank, way, caveat)
        job = Job(
            self._engine, self._settings, files, rank, everyone, profile.cpu, key, self._tenant
        )
        if self._settings.multicast != "off":
            from plait.runtime import probing

            return probing.first_group(job, _FIRST_GROUP, key, everyone)
        return Group(job, _FIRST_GROUP, range(size), range(size))

    def close(self) -> None:
        self._listeners.close()
        self._tenant.leave()
        if self._engine:
            self._engine.close()
