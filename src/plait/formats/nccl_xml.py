"""The XML that NCCL and RCCL write to NCCL_TOPO_DUMP_FILE, or read from NCCL_TOPO_FILE.

GPUs are the ranks. CPUs, PCIe bridges, NICs and the NVSwitches together are switches. The file
gives counts and generations of links, and the bandwidths are those that NCCL takes for them.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict

from plait.errors import UsageError
from plait.formats import xml_tree
from plait.formats.format import Format
from plait.formats.xml_tree import Element
from plait.topology import Link, Topology
from plait.topology.options import Options
from plait.topology.parts import MAX_LINKS, NO_PROCESSOR_LIMITS, Node, without_dead_ends
from plait.topology.printable import printable
from plait.topology.topology import MAX_RANKS
from plait.utils import logs

_MAX_ELEMENTS = 1 << 14
_GPU_CLASSES = ("0x03", "0x1200")
_NIC_CLASS, _CPU_CLASS = "0x02", "0x068001"
# In GB/s. A PCIe lane by its GT/s; an NVLink from each compute capability on; the link between
# Intel's CPUs from each model on.
_LANES = {"2.5": 0.1875, "5": 0.375, "8": 0.75, "16": 1.5, "32": 3.0, "64": 6.0}
_NVLINKS = {100: 40.1, 90: 20.6, 87: 20.0, 86: 12.0, 70: 20.0, 60: 18.0, 0: 20.0}
_INTEL = {0xCF: 40.0, 0x8F: 22.0, 0x55: 10.0, 0: 6.0}
_XGMI = {"910": 36.0, "gfx90a": 36.0, "94": 48.0, "gfx94": 48.0, "gfx95": 48.0, "": 24.0}
_NVSWITCH = "nvswitch"


def is_system(text: str) -> bool:
    return text.lstrip().startswith("<") and "<system" in text and "<algo" not in text


def read_topology(text: str, stem: str, options: Options) -> Topology:
    options.allow("boxes", "link", "nvlink", "latency")
    box = _Box(_parse(text), options)
    boxes = options.count("boxes", MAX_RANKS // box.size)
    if boxes * (len(box.bandwidths) + 2 * len(box.ports)) > MAX_LINKS:
        raise UsageError(f"{boxes} boxes have more than the limit of {MAX_LINKS:,} links")
    if boxes > 1 and not box.ports:
        raise UsageError("the file has no NIC that could join several boxes")
    if not box.is_dump:
        logs.warn(
            f"{printable(stem)}: it has no <gpu>, and so no NVLinks: only PCIe is counted. "
            "NCCL_TOPO_DUMP_FILE gives a whole file."
        )
    latency = options.latency()
    links: dict[tuple[Node, Node], Link] = {}
    for copy in range(boxes):
        for (near, far), bandwidth in box.bandwidths.items():
            ends = box.placed(near, copy, boxes), box.placed(far, copy, boxes)
            links[ends] = Link(latency, bandwidth)
        for (nic, rail), bandwidth in box.ports.items() if boxes * box.hosts > 1 else ():
            ends = box.placed(nic, copy, boxes), f"rail{rail}"
            links[ends] = links[ends[::-1]] = Link(latency, bandwidth)
    return Topology(
        range(boxes * box.size),
        name=stem,
        remote=None,
        links=without_dead_ends(links),
        processor=NO_PROCESSOR_LIMITS,
    )


def _parse(text: str) -> Element:
    root = xml_tree.parse(text, _MAX_ELEMENTS)
    if root.tag != "system":
        raise _fault(root, "stands where <system> should")
    return root


class _Box:
    """All that the file describes. That may be several hosts which NVSwitches join."""

    def __init__(self, system: Element, options: Options) -> None:
        self._options = options
        self.bandwidths: dict[tuple[Node, Node], float] = defaultdict(float)
        self.ports: dict[tuple[str, int], float] = {}
        """For a NIC and a rail. The nth port of each host is on the nth rail."""
        self.is_dump = system.find(".//gpu") is not None
        hosts: dict[str, list[Element]] = defaultdict(list)
        for cpu in system.iterfind("cpu"):
            hosts[cpu.get("host_hash", "")].append(cpu)
        self.hosts = len(hosts)
        self._ranks = {pci: rank for rank, pci in enumerate(self._gpus(system))}
        self.size = len(self._ranks)
        if not self.size:
            raise UsageError("the file has no GPU: expected <cpu>, <pci> within, and <gpu> in that")
        for number, cpus in enumerate(hosts.values()):
            self._add_host(cpus, f"host{number} " * (self.hosts > 1))

    def placed(self, node: Node, copy: int, boxes: int) -> Node:
        if isinstance(node, int):
            return copy * self.size + node
        return f"box{copy} {node}" if boxes > 1 else node

    def _gpus(self, system: Element) -> list[Element]:
        """Their <pci>, by rank. NCCL leaves out a GPU without a rank, unless none has one."""
        if not self.is_dump:
            found = system.iterfind("cpu//pci")
            return sorted(
                (p for p in found if p.get("class", "").startswith(_GPU_CLASSES)), key=_bus
            )
        for gpu in system.iter("gpu"):
            if (pci := gpu.parent) is None or pci.tag != "pci" or len(pci.findall("gpu")) > 1:
                raise _fault(gpu, "must stand alone in a <pci>")
        gpus = {pci: gpu for pci in system.iterfind("cpu//pci") for gpu in pci.iterfind("gpu")}
        key = "rank" if any(gpu.get("rank") for gpu in gpus.values()) else "dev"
        order = {pci: _number(gpu, key) for pci, gpu in gpus.items() if gpu.get(key)}
        for number, count in Counter(order.values()).most_common(1):
            if count > 1:
                raise UsageError(f"{count} GPUs have {key}={number}")
        return sorted(order, key=order.__getitem__)

    def _add_host(self, cpus: list[Element], prefix: str) -> None:
        names: dict[Element, Node] = {cpu: f"{prefix}cpu{_number(cpu, 'numaid')}" for cpu in cpus}
        for near, far in itertools.permutations(cpus, 2):
            if names[near] == names[far]:
                raise _fault(far, "has the numaid of another")
            self.bandwidths[names[near], names[far]] = _between_cpus(near)
        ports: list[tuple[int, str, str, float]] = []
        by_bus: dict[str, Node] = {}
        for cpu in cpus:
            for nic in cpu.iterfind("nic"):  # one whose place in the PCIe tree is unknown
                ports += self._ports(nic, str(names[cpu]))
            for pci in cpu.iter("pci"):
                if (parent := pci.parent) not in names or parent is None:
                    continue
                is_nic = pci.find("nic") is not None or pci.get("class", "").startswith(_NIC_CLASS)
                # The functions of a NIC share its slot.
                name = f"nic {_bus(pci).partition('.')[0]}" if is_nic else f"pci {_bus(pci)}"
                names[pci] = by_bus[_bus(pci)] = node = self._ranks.get(pci, prefix + name)
                if node != names[parent]:
                    for ends in (node, names[parent]), (names[parent], node):
                        self.bandwidths[ends] = _pcie(pci)
                for nic in pci.iterfind("nic"):
                    ports += self._ports(nic, str(node))
                if is_nic and not self.is_dump and pci.find("nic") is None:
                    ports.append((0, _bus(pci), str(node), _pcie(pci)))
        for rail, (_, _, node, bandwidth) in enumerate(sorted(ports)):
            self.ports[node, rail] = self._options.bandwidth("link", bandwidth)
        for cpu in cpus:
            for pci in (pci for pci in cpu.iter("pci") if pci in names):
                self._add_side_links(pci, names[pci], names[cpu], by_bus)

    def _ports(self, nic: Element, node: str) -> list[tuple[int, str, str, float]]:
        """NCCL uses those that have a `dev`, and takes an unknown speed for 10 Gbit/s."""
        nets = (net for net in nic.iterfind("net") if net.get("dev") and net.get("net") != "0")
        speeds = ((_number(net, "dev"), _number(net, "speed", 0)) for net in nets)
        return [(dev, "", node, (mbit if mbit > 0 else 10_000) * 1e6 / 8) for dev, mbit in speeds]

    def _add_side_links(self, pci: Element, node: Node, cpu: Node, by_bus: dict[str, Node]) -> None:
        """Those beside the PCIe tree. A GPU lists its own direction of a link to another."""
        for each in pci.iterfind("pcilink"):
            if (other := by_bus.get(_bus(each, "target"), node)) != node:
                self.bandwidths[node, other] = math.inf
        for gpu in pci.iterfind("gpu") if pci in self._ranks else ():
            for each in (link for link in gpu.iter() if link.tag in ("nvlink", "xgmi", "c2c")):
                if each.tag == "c2c":
                    one, kind = _number(each, "bw") * 1e6, _CPU_CLASS
                else:
                    one = self._options.bandwidth("nvlink", _gpu_link(gpu, each))
                    kind = _attribute(each, "tclass")
                if not (bandwidth := one * _number(each, "count")):
                    continue
                if not kind.startswith(_GPU_CLASSES):
                    far = cpu if kind == _CPU_CLASS else _NVSWITCH
                    self.bandwidths[node, far] += bandwidth
                    self.bandwidths[far, node] += bandwidth
                elif isinstance(peer := by_bus.get(_bus(each, "target")), int) and peer != node:
                    self.bandwidths[node, peer] += bandwidth


def _pcie(pci: Element) -> float:
    """Where the kernel did not tell, NCCL takes 16 lanes of the third generation."""
    transfers = pci.get("link_speed", "").partition(" GT/s")[0].removesuffix(".0")
    return (_number(pci, "link_width", 0) or 16) * _LANES.get(transfers, _LANES["8"]) * 1e9


def _gpu_link(gpu: Element, link: Element) -> float:
    if link.tag == "xgmi":
        return next(v for start, v in _XGMI.items() if gpu.get("gcn", "").startswith(start)) * 1e9
    return next(v for least, v in _NVLINKS.items() if max(_number(gpu, "sm"), 0) >= least) * 1e9


def _between_cpus(cpu: Element) -> float:
    vendor = cpu.get("vendor", "").strip()
    if vendor == "GenuineIntel":
        model = max(_number(cpu, "modelid", 0), 0) if cpu.get("familyid") == "6" else 0
        return next(speed for least, speed in _INTEL.items() if model >= least) * 1e9
    return 16e9 if vendor == "AuthenticAMD" else 32e9 if cpu.get("arch") == "ppc64" else 6e9


def _bus(element: Element, name: str = "busid") -> str:
    return _attribute(element, name).lower()


def _attribute(element: Element, name: str) -> str:
    if not (value := element.get(name, "").strip()):
        raise _fault(element, f"needs {name}=")
    return value


def _number(element: Element, name: str, default: int | None = None) -> int:
    if default is not None and not element.get(name):
        return default
    if not re.fullmatch("-?[0-9]{1,9}", value := _attribute(element, name)):
        raise _fault(element, f"needs a whole number in {name}=, not {value[:40]!r}")
    return int(value)


def _fault(element: Element, words: str) -> UsageError:
    return UsageError(f"line {element.sourceline}: <{element.tag}> {words}")


FORMATS = (Format("NCCL's topology XML", matches=is_system, topology_with_options=read_topology),)
