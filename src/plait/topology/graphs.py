"""The links of a NetworkX graph. NetworkX itself is not imported."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from numbers import Integral, Real
from typing import Any

from plait.errors import UsageError
from plait.topology.parts import Link, Node
from plait.topology.quantities import parse_bandwidth, parse_latency


def links_of_graph(
    graph: Any,
    ranks: Iterable[Hashable] | None,
    bandwidth: float | str | None,
    latency: float | str,
) -> tuple[int, dict[tuple[Node, Node], Link]]:
    """The number of ranks, and the links. Parallel edges add up."""
    listed = _usual_ranks(graph) if ranks is None else list(ranks)
    names: dict[Hashable, Node] = {node: rank for rank, node in enumerate(listed)}
    if not listed:
        raise UsageError("all nodes of the graph are switches; say which are ranks with ranks=")
    if len(names) < len(listed) or not all(node in graph for node in listed):
        raise UsageError("ranks must list nodes of the graph, each once")
    for node in (node for node in graph if node not in names):
        names[node] = f"switch {node}" if str(node).isdecimal() else str(node)
    if len(set(names.values())) < len(names):
        raise UsageError("two switches of the graph have the same name as text")
    links: dict[tuple[Node, Node], Link] = {}
    for near, far, data in graph.edges(data=True):
        try:
            link = Link(
                _number(data.get("latency", latency), "latency", parse_latency),
                _number(data.get("bandwidth", bandwidth), "bandwidth", parse_bandwidth),
            )
        except UsageError as error:
            raise UsageError(f"the edge from {near!r} to {far!r}: {error}") from None
        ends = names[near], names[far]
        for pair in [ends] if graph.is_directed() else [ends, ends[::-1]]:
            other = links.get(pair, Link(link.latency, 0))
            links[pair] = Link(min(link.latency, other.latency), link.bandwidth + other.bandwidth)
    return len(listed), links


def _usual_ranks(graph: Any) -> list[Hashable]:
    """Whole numbers in rising order, and other nodes in the graph's."""
    nodes = graph.nodes(data=True)
    ranks = [node for node, data in nodes if not data.get("switch", isinstance(node, str))]
    return sorted(ranks) if all(isinstance(node, Integral) for node in ranks) else ranks


def _number(value: object, what: str, parse: Callable[[str], float]) -> float:
    if isinstance(value, str):
        return parse(value)
    if not isinstance(value, Real):
        raise UsageError(f"expected a {what}, as its attribute or as {what}=, not {value!r}")
    return float(value)
