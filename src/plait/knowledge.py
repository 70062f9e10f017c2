"""What the settings tell the cost model: the job's topology, and schedules of the user's."""

from typing import NamedTuple

from plait.errors import UsageError
from plait.schedule import Schedule
from plait.settings import Settings
from plait.topology import Topology


class Knowledge(NamedTuple):
    topology: Topology | None = None
    schedules: tuple[Schedule, ...] = ()

    @classmethod
    def load(cls, settings: Settings, size: int) -> "Knowledge":
        if not settings.topology and not settings.schedules:
            return cls()
        from plait import formats  # it is slow to import

        topology = formats.load_topology(settings.topology) if settings.topology else None
        if topology and topology.size != size:
            raise UsageError(
                f"{settings.topology}: it has {topology.size} ranks, and the job {size}"
            )
        return cls(topology, formats.load_schedules(settings.schedules))

    def terms(self) -> dict[str, str]:
        """Ranks must agree on what the files hold, wherever each keeps them."""
        topology = "none"
        if self.topology:
            from plait.formats.topology_file import digest

            topology = f"{self.topology.size} ranks, hash {digest(self.topology)}"
        digests = hash(tuple(schedule.digest for schedule in self.schedules)) & 0xFFFF_FFFF
        return {"topology": topology, "schedules": f"{len(self.schedules)}, hash {digests:x}"}
