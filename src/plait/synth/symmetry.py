"""Renumberings of the ranks that change neither the links nor what is asked for.

They form a group in which only the identity fixes a rank. Then a solution for one rank of each
orbit, moved by every member, serves all ranks.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from plait.schedule.collectives import Piece
from plait.synth.problem import Leg
from plait.topology.embedding import Embedder
from plait.topology.widths import Pair, Widths

Permutation = tuple[int, ...]

_TRIED_FOR_A_TARGET = 16
_MAX_FAILURES = 16


def moved(piece: Piece, permutation: Permutation) -> Piece:
    return Piece(*(frozenset(permutation[rank] for rank in side) for side in piece))


def group_of(leg: Leg, deadline: float = math.inf) -> list[Permutation]:
    """As large as a greedy search finds by `deadline`. The identity comes first."""
    widths, size = leg.widths, leg.widths.size
    group: list[Permutation] = [tuple(range(size))]
    pieces = Counter(leg.pieces.values())
    holders = Counter(rank for piece in leg.pieces.values() for rank in piece.before)
    needers = Counter(rank for piece in leg.pieces.values() for rank in piece.after)
    roles = [(holders[rank], needers[rank]) for rank in range(size)]
    if any(len(piece.before) > 1 for piece in pieces) or 1 in Counter(roles).values():
        return group
    if (embedder := _embedder(widths, deadline)) is None:
        return group
    failures = 0
    generators: list[Permutation] = []
    for target in range(1, size):
        if time.monotonic() > deadline:
            break
        if any(member[0] == target for member in group) or failures > _MAX_FAILURES:
            continue
        grown = (
            (members, each)
            for each in _candidates(widths, embedder, target, deadline)
            if (members := _generated([*generators, each]))
        )
        for members, each in sorted(grown, key=lambda pair: -len(pair[0])):
            if all(pieces[moved(piece, each)] == count for piece, count in pieces.items()):
                group = members
                generators.append(each)
                break
        else:
            failures += 1
    return group


def _embedder(widths: Widths, deadline: float) -> Embedder | None:
    kinds: dict[Pair, Hashable] = {}
    pairs: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in itertools.permutations(range(widths.size), 2):
        if time.monotonic() > deadline:
            return None
        passed = sorted(widths.limits[at].width for at in widths.passed.get(pair, ()))
        kinds[pair] = widths.links.get(pair), widths.hops[pair[0]][pair[1]], *passed
        pairs[kinds[pair]].append(pair)
    return Embedder(widths.size, kinds, pairs)


def _candidates(
    widths: Widths, embedder: Embedder, target: int, deadline: float
) -> Iterator[Permutation]:
    """Automorphisms that take rank 0 to `target`."""
    size = widths.size
    # Where nearly every renumbering is one, as on a switch, the search finds only those that fix
    # most ranks.
    usual = [
        tuple((r + target) % size for r in range(size)),
        tuple(r ^ target for r in range(size)),
    ]
    searched = itertools.islice(embedder.embeddings({0: target}), _TRIED_FOR_A_TARGET)
    switches = {each[1:] for each in widths.switches}
    seen = set()
    for each in itertools.chain(usual, searched):
        if time.monotonic() > deadline:
            return
        if each in seen:
            continue
        seen.add(each)
        if (
            max(each) < size
            and all(widths.links.get((each[a], each[b])) == w for (a, b), w in widths.links.items())
            and all((*moved(Piece(a, b), each), width) in switches for a, b, width in switches)
        ):
            yield each


def _generated(generators: list[Permutation]) -> list[Permutation]:
    """Empty if a member other than the identity fixes a rank."""
    identity = tuple(range(len(generators[0])))
    members, by_first = [identity], {0: identity}
    for member in members:  # The list grows.
        for generator in generators:
            product = tuple(generator[rank] for rank in member)
            if product[0] not in by_first:
                if any(map(int.__eq__, product, identity)):
                    return []
                by_first[product[0]] = product
                members.append(product)
            elif by_first[product[0]] != product:
                return []
    return members
