"""Calls timed beside peers, as cells. A ratio is the fastest peer's time over plait's."""

from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from results import Record, Results


class Job(NamedTuple):
    title: str
    measurement: str
    arrays: str = "ordinary"


SHARED = Job("2 ranks, shared arrays", "two_ranks", "shared")
ORDINARY = Job("2 ranks, ordinary arrays", "two_ranks")
SHARED_BETWEEN = Job("Sizes between, shared", "between", "shared")
ORDINARY_BETWEEN = Job("Sizes between, ordinary", "between")
FOUR_SHARED = Job("4 ranks, shared arrays", "four_ranks", "shared")
FOUR_ORDINARY = Job("4 ranks, ordinary arrays", "four_ranks")
NO_PEER_MEMORY = Job("No peer memory", "no_peer_memory")
TCP = Job("2 ranks, TCP", "tcp")
LIBFABRIC = Job("2 ranks, libfabric", "libfabric")
TORCH = Job("2 ranks, torch.distributed", "torch_calls")
MPI_CALLS = Job("2 ranks, plait.mpi: assorted calls, objects too", "mpi_calls")

AGAINST_MPI = (
    *(SHARED, ORDINARY, SHARED_BETWEEN, ORDINARY_BETWEEN, FOUR_SHARED, FOUR_ORDINARY),
    *(NO_PEER_MEMORY, TCP, LIBFABRIC),
)
HEADLINE = SHARED, ORDINARY, FOUR_SHARED, TCP, MPI_CALLS, TORCH


def cells_of(job: Job, data: Results) -> list[Record]:
    records = data[job.measurement]["records"] if job.measurement in data else []
    return [cell for cell in records if cell.get("arrays", job.arrays) == job.arrays]


def measured(jobs: Iterable[Job], data: Results) -> Iterator[tuple[Job, list[Record]]]:
    return ((job, cells) for job in jobs if (cells := cells_of(job, data)))


def ratio(cell: Record) -> float:
    return min(cell["peers"].values()) / cell["time_us"]


def mean_ratio(cells: Iterable[Record]) -> float:
    return geometric_mean(map(ratio, cells))


def grouped(records: Iterable[Record], *keys: str) -> list[list[Record]]:
    """Those that agree in the keys, in the order in which they first appear."""
    groups: dict[tuple, list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(record[key] for key in keys), []).append(record)
    return list(groups.values())
