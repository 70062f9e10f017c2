"""Where a network's nodes go in a picture: in rows, a circle or a grid, or by distance."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from plait.schedule.graph import Flags
from plait.topology.network import Network, Numbers, Values
from plait.topology.ways import Matrix

_LEVEL_LINKS = 0.15  # the share of the links that may join nodes of one row
_LANDMARKS = 64
_REFINED_CELLS = 1 << 26  # rounds times pairs of nodes


class Layout(NamedTuple):
    places: Values
    """x and y for each node."""
    has_rows: bool = False
    is_grid: bool = False


def layout_of(network: Network) -> Layout:
    if not len(network.tails):
        return Layout(np.zeros((network.nodes, 2)), True)
    levels = dijkstra(_graph(network), False, np.arange(network.ranks), min_only=True)
    levels = np.nan_to_num(levels, posinf=1).astype(np.int64)
    if np.mean(levels[network.tails] == levels[network.heads]) <= _LEVEL_LINKS:
        return Layout(_in_rows(network, levels), True)
    if levels.max() == 1 and (levels[network.tails] + levels[network.heads]).all():
        turns, rows = _in_rows(network, levels).T  # switches that join each other, as a dragonfly's
        circle = np.column_stack([np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)])
        return Layout(circle * (1 - 0.2 * np.abs(rows[:, None])))
    if (places := _on_a_grid(network)) is not None:
        return Layout(places, is_grid=True)
    return Layout(_by_distance(network))


def _on_a_grid(network: Network) -> Values | None:
    """For a mesh or a torus whose ranks are numbered along it. Further dimensions are tiled."""
    pairs = set(zip(network.tails.tolist(), network.heads.tolist(), strict=True))
    sides: list[int] = []
    while (stride := math.prod(sides)) < network.nodes:
        side = next(n for n in itertools.count(1) if ((n - 1) * stride, n * stride) not in pairs)
        if side == 1:
            return None
        sides.append(side)
    if stride != network.ranks or network.nodes > network.ranks or len(sides) < 2:
        return None
    coordinates = np.array(np.unravel_index(np.arange(stride), sides, order="F"))
    if ((coordinates[:, network.tails] != coordinates[:, network.heads]).sum(0) != 1).any():
        return None
    places, steps = np.zeros((2, stride)), [1.0, -1.0]
    for axis, side in enumerate(sides):
        places[axis % 2] += coordinates[axis] * steps[axis % 2]
        steps[axis % 2] *= side + 0.6
    return places.T


def _graph(network: Network, lengths: Values | None = None) -> Matrix:
    ends = network.tails.astype(np.int32), network.heads.astype(np.int32)
    lengths = np.ones(len(network.tails)) if lengths is None else lengths
    return csr_array((lengths, ends), shape=(network.nodes, network.nodes))


def _in_rows(network: Network, levels: Numbers) -> Values:
    """Ranks stand in order, with the switches of their boxes below and all others above."""
    near, far = np.append(network.tails, network.heads), np.append(network.heads, network.tails)
    x, rows = np.zeros(network.nodes), np.where(_in_a_box(network, near, far), -1, levels)
    x[: network.ranks] = (np.arange(network.ranks) + 0.5) / network.ranks
    for row in sorted(set(rows.tolist()) - {0}):
        nodes = np.flatnonzero(rows == row)
        down = (rows[near] == row) & (levels[far] < levels[near])
        counts = np.bincount(near[down], minlength=network.nodes)[nodes]
        means = np.bincount(near[down], x[far[down]], network.nodes)[nodes] / np.maximum(counts, 1)
        order = np.argsort(means.round(6), kind="stable")
        is_crowded = np.diff(means[order]).min(initial=1) < 0.5 / len(nodes)
        x[nodes[order]] = (np.arange(len(nodes)) + 0.5) / len(nodes) if is_crowded else means[order]
    return np.column_stack([x, np.where(rows < 0, -0.7, rows)])


def _in_a_box(network: Network, near: Numbers, far: Numbers) -> Flags:
    """The switches that join only ranks, as their fastest link but not their only one."""
    speeds = np.tile(network.bandwidths, 2)
    fastest, slowest = np.zeros(network.nodes), np.full(network.nodes, np.inf)
    np.maximum.at(fastest, near, speeds)
    np.minimum.at(slowest, near, speeds)
    fits = (far < network.ranks) & (speeds == fastest[far])
    has_both_ways = np.isin(
        near * network.nodes + far, network.tails * network.nodes + network.heads
    )
    fits &= has_both_ways & (np.bincount(near)[far] > 2)
    fits &= (slowest[far] < speeds) | np.isinf(speeds)
    is_box: Flags = np.bincount(near, ~fits, network.nodes) == 0
    is_box[: network.ranks] = False
    return is_box


def _by_distance(network: Network) -> Values:
    """Classical scaling, and then stress majorization. Slow links are drawn longer."""
    speeds = np.minimum(network.bandwidths, 1e15)
    lengths = np.clip(np.median(speeds) / speeds, 1 / 4, 16) ** 0.5
    to_a_switch = (network.tails < network.ranks) != (network.heads < network.ranks)
    graph, count = _graph(network, lengths * np.where(to_a_switch, 0.6, 1)), network.nodes
    rounds = min(_REFINED_CELLS // count**2, 300)
    marks = np.arange(count) if rounds > 10 else np.linspace(0, count - 1, _LANDMARKS).astype(int)
    distances = dijkstra(graph, False, marks).T
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    squares = distances[:, :: max(len(marks) // 256, 1)] ** 2
    squares -= squares.mean(0)
    axes, weights, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    places: Values = axes[:, :2] * np.sqrt(weights[:2])
    # Nodes that are alike would stay on one spot.
    places += np.random.default_rng(0).normal(size=places.shape) * np.abs(places).max() * 0.003
    if len(marks) < count:
        return places
    pulls = 1 / (distances + np.eye(count)) ** 2 - np.eye(count)
    inverse = np.linalg.inv(np.diag(pulls.sum(1)) - pulls + 1 / count)
    for _ in range(rounds):
        apart = np.hypot(*(column[:, None] - column for column in places.T))
        pushes = pulls * distances / np.maximum(apart, 1e-9)
        places = inverse @ (pushes.sum(1)[:, None] * places - pushes @ places)
    return _upright(places, network)


def _upright(places: Values, network: Network) -> Values:
    """Turned so that a grid's links follow the axes, and anything else lies on its long side."""
    points = places[:, 0] + 1j * places[:, 1]
    grain = np.exp(4j * np.angle(points[network.heads] - points[network.tails])).mean()
    angle = np.angle(grain) / 4 if abs(grain) > 0.5 else np.angle((points**2).sum()) / 2
    points = points * np.exp(-1j * angle)
    if np.ptp(points.imag) > 1.1 * np.ptp(points.real):
        points *= 1j
    x, y = points.real, points.imag
    return np.column_stack([-x if x[0] > 0 else x, -y if y[0] < 0 else y])
