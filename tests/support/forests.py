"""Seeded schedules whose data flows along random trees, with a lane for each depth or each tree."""

import random

from plait.schedule import Schedule

KINDS = ["allreduce", "reduce", "broadcast", "allgather", "reduce_scatter"]


def _tree(chance, size, root):
    """Each rank's parent and depth. Deep trees are as likely as flat ones."""
    ranks = [root, *chance.sample([r for r in range(size) if r != root], size - 1)]
    parents, depths, reach = {}, {root: 0}, chance.choice([1, 2, size])
    for at, rank in enumerate(ranks[1:], 1):
        parents[rank] = chance.choice(ranks[max(at - reach, 0) : at])
        depths[rank] = depths[parents[rank]] + 1
    return parents, depths


def forest(collective, size, seed=0, *, weights=(1, 2), through_scratch=False):
    """Each root has a tree for each weight, which takes that many chunks.

    With `through_scratch`, sums wait in scratch for a lane of their own to send them.
    """
    chance, chunks = random.Random(f"{collective} {size} {seed}"), sum(weights)
    per_rank = collective in ("allgather", "reduce_scatter")
    root = chance.randrange(size)
    trees = [
        (top, sum(weights[:at]), weight, _tree(chance, size, top), _tree(chance, size, top))
        for block in range(size if per_rank else 1)
        for at, weight in enumerate(weights)
        for top in [block if per_rank else root if collective != "allreduce" else at % size]
    ]

    def write(p):
        p.cut(chunks)
        for top, first, weight, inward, outward in trees:
            own = slice(first, first + weight)
            of_top = slice(top * chunks + first, top * chunks + first + weight)
            given = p.input[of_top if collective == "reduce_scatter" else own]
            result = p.output[of_top if collective == "allgather" else own]
            terms, below = [given], []
            if collective in ("allreduce", "broadcast", "allgather"):
                parents, depths = outward
                lane = size + depths[p.rank]
                below = [p.peer(child, lane) for child in parents if parents[child] == p.rank]
                if p.rank != top:
                    p.lane(lane)
                    p.recv(p.peer(parents[p.rank], lane - 1), result, to=below)
            lane = size
            if collective in ("allreduce", "reduce", "reduce_scatter"):
                parents, depths = inward
                lane -= depths[p.rank]
                terms += [p.peer(child, lane - 1) for child in parents if parents[child] == p.rank]
                if p.rank != top:
                    p.lane(lane)
                    if through_scratch:
                        p.reduce(*terms, into=(kept := p.scratch(given)))
                        p.after(p.mark())
                        p.lane(2 * size + lane)
                        terms = [kept]
                    p.reduce(*terms, to=p.peer(parents[p.rank], lane))
            if p.rank == top:
                p.lane(lane)
                p.reduce(*terms, into=result, to=below)

    return Schedule.build(write, collective, size, root, name=f"forest {seed}")
