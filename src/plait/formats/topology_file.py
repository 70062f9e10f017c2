"""plait's topology file. docs/files.md describes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from plait.errors import UsageError
from plait.formats import files
from plait.formats.format import Format
from plait.topology import Link, Processor, Shared, Topology
from plait.topology.parts import ETHERNET, MAX_LINKS, SHARED_MEMORY, Node
from plait.topology.topology import MAX_RANKS

FORMAT = "plait-topology"
VERSION = 3
"""Version 2 is the same without switches and the processor's last three fields; 1 lacks six."""
_MAX_SHARED = 1024

# JSON has no infinity, so null stands for no limit.
_Rate = float | Annotated[tuple[tuple[float, float], ...], Meta(max_length=64)] | UnsetType | None
_Count = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Part = TypeVar("_Part", Link, Processor)


class _Link(Struct, forbid_unknown_fields=True, kw_only=True):
    latency: float | UnsetType = UNSET
    bandwidth: float | UnsetType | None = UNSET
    burst: float | UnsetType = UNSET


class _Pair(_Link, omit_defaults=True):
    source: int | str = msgspec.field(name="from")
    target: int | str = msgspec.field(name="to")
    both_ways: bool = False


class _Shared(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    sources: list[int] = msgspec.field(name="from")
    targets: list[int] = msgspec.field(name="to")
    bandwidth: float | None
    burst: float = 0.0


class _Processor(Struct, forbid_unknown_fields=True):
    call: float | UnsetType = UNSET
    context_switch: float | UnsetType = UNSET
    shm_overhead: float | UnsetType = UNSET
    tcp_overhead: float | UnsetType = UNSET
    copy: _Rate = UNSET
    strided_copy: _Rate = UNSET
    reduce: _Rate = UNSET
    fresh_memory: _Rate = UNSET
    shm_rate: _Rate = UNSET
    peer_read_rate: _Rate = UNSET
    tcp_rate: _Rate = UNSET
    memory_bus: _Rate = UNSET
    setup: float | UnsetType = UNSET
    shared_read_rate: _Rate = UNSET
    shared_write_rate: _Rate = UNSET
    uncached_memory: _Rate = UNSET
    row_start: _Rate = UNSET
    uncached_call: float | UnsetType = UNSET


class _File(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    format: str
    version: int
    name: str = ""
    ranks: _Count
    ranks_per_host: _Count | None = None
    hosts: list[int] | None = None
    machines: list[int] | None = None
    cores: int | list[int] | None = None
    shared_memory: bool = True
    processor: _Processor | UnsetType = UNSET
    local: _Link | UnsetType = UNSET
    remote: _Link | UnsetType | None = UNSET
    card: float | None = None
    card_burst: float = 0.0
    card_contention: float = 0.0
    unit: float | None = None
    links: Annotated[list[_Pair], Meta(max_length=MAX_LINKS)] = []
    shared: Annotated[list[_Shared], Meta(max_length=_MAX_SHARED)] = []


def decode(text: str, stem: str = "custom") -> Topology:
    return _topology(files.decode(text, FORMAT, _File, VERSION), stem)


def encode(topology: Topology) -> bytes:
    return files.encode(_file(topology))


def save_topology(topology: Topology, path: files.FilePath) -> None:
    """Write a file that `load_topology` reads."""
    files.write(path, encode(topology))


def digest(topology: Topology) -> str:
    """A hash of everything but the name, equal in every process."""
    import hashlib

    content = msgspec.json.encode(_file(topology.replace(name="")))
    return hashlib.blake2b(content, digest_size=8).hexdigest()


def _topology(file: _File, stem: str) -> Topology:
    if file.hosts is not None and file.ranks_per_host is not None:
        raise UsageError("give hosts or ranks_per_host, not both")
    hosts = file.hosts
    if hosts is None:
        hosts = [rank // (file.ranks_per_host or 1) for rank in range(file.ranks)]
    if len(hosts) != file.ranks:
        raise UsageError(f"hosts has {len(hosts)} entries for {file.ranks} ranks")
    local = _over(SHARED_MEMORY, file.local)
    has_switches = any(isinstance(end, str) for p in file.links for end in (p.source, p.target))
    has_remote = file.remote is not None and not (has_switches and file.remote is UNSET)
    remote = _over(ETHERNET, file.remote or UNSET) if has_remote else None
    links: dict[tuple[Node, Node], Link] = {}
    for pair in file.links:
        ends = pair.source, pair.target
        link = _over(local if _is_local(hosts, *ends) else remote or ETHERNET, pair)
        for source, target in {ends, ends[::-1]} if pair.both_ways else {ends}:
            if (source, target) in links:
                raise UsageError(f"link {source}→{target} is given twice")
            links[source, target] = link
    return Topology(
        hosts,
        name=file.name or stem,
        machines=file.machines,
        cores=file.cores,
        local=local,
        remote=remote,
        links=links,
        card=_limit(file.card),
        card_burst=file.card_burst,
        card_contention=file.card_contention,
        shared=[
            Shared(s.name, frozenset(s.sources), frozenset(s.targets), _limit(s.bandwidth), s.burst)
            for s in file.shared
        ],
        processor=None if file.processor is UNSET else _over(Processor(), file.processor),
        shared_memory=file.shared_memory,
        unit=file.unit,
    )


def _is_local(hosts: Sequence[int], *ends: Node) -> bool:
    ranks = [end for end in ends if isinstance(end, int) and 0 <= end < len(hosts)]
    return len(ranks) == 2 and hosts[ranks[0]] == hosts[ranks[1]]


def _over(defaults: _Part, given: Struct | UnsetType) -> _Part:
    values = {field: getattr(given, field, UNSET) for field in defaults._fields}
    return defaults._replace(**{k: _limit(v) for k, v in values.items() if v is not UNSET})


def _limit(value: Any) -> Any:
    return math.inf if value is None else value


def _file(topology: Topology) -> _File:
    def pair(source: Node, target: Node, link: Link) -> _Pair:
        is_local = _is_local(topology.hosts, source, target)
        usual = (topology.local if is_local else topology.remote or ETHERNET)._asdict()
        changes = {k: v for k, v in link._asdict().items() if v != usual[k]}
        both_ways = topology.links.get((target, source)) == link
        return _Pair(source=source, target=target, both_ways=both_ways, **changes)

    pairs: dict[tuple[Node, Node], _Pair] = {}
    for (source, target), link in topology.links.items():
        if not ((target, source) in pairs and pairs[target, source].both_ways):
            pairs[source, target] = pair(source, target, link)

    per_host = topology.hosts.count(0)
    in_order = all(host == rank // per_host for rank, host in enumerate(topology.hosts))
    return _File(
        format=FORMAT,
        version=VERSION,
        name=topology.name,
        ranks=topology.size,
        ranks_per_host=per_host if in_order else None,
        hosts=None if in_order else list(topology.hosts),
        machines=None if topology.machines == topology.hosts else list(topology.machines),
        cores=topology.cores[0] if len(set(topology.cores)) == 1 else list(topology.cores),
        shared_memory=topology.shared_memory,
        processor=_Processor(**topology.processor._asdict()),
        local=_Link(**topology.local._asdict()),
        remote=_Link(**topology.remote._asdict()) if topology.remote else None,
        card=None if topology.card == math.inf else topology.card,
        card_burst=topology.card_burst,
        card_contention=topology.card_contention,
        unit=topology.unit,
        links=list(pairs.values()),
        shared=[
            _Shared(s.name, sorted(s.sources), sorted(s.targets), s.bandwidth, s.burst)
            for s in topology.shared
        ],
    )


FORMATS = (Format("a topology of plait's", FORMAT, topology=decode),)
