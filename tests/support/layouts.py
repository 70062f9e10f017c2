"""Seeded pairs of layouts, and the arrays that go with them."""

import math
import random

import numpy as np

from plait.sharding import Layout, Partial

_REDUCTIONS = {"sum": np.sum, "avg": np.mean, "min": np.min, "max": np.max, "product": np.prod}


def random_cases(count, size):
    """Meshes of any shape and order, which may differ and need not fill the group."""
    rng = random.Random(0)

    def mesh():
        while math.prod(shape := [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]) > size:
            pass
        return shape, rng.sample(range(size), math.prod(shape))

    def placements(dims, ndim, further):
        cuts = [text for axis in range(ndim) for text in (f"S{axis}", f"S{axis}", f"SS{axis}/2")]
        return [rng.choice(["R", *cuts, *further]) for _ in dims]

    for _ in range(count):
        shape = tuple(rng.choice([0, 1, 2, 5, 7, 12, 13]) for _ in range(rng.randint(0, 3)))
        first = mesh()
        second = first if rng.random() < 0.6 else mesh()
        partial = rng.choice([[], [], ["P:sum", "P:avg"], ["P:max"] * 2, ["P:product"] * 2])
        before, after = (
            placements(first[0], len(shape), partial),
            placements(second[0], len(shape), []),
        )
        if second is first:
            after = [
                a if a[0] == "P" and rng.random() < 0.3 else b
                for a, b in zip(before, after, strict=True)
            ]
        yield shape, Layout(first[0], before, first[1]), Layout(second[0], after, second[1])


def parts(shape, src, dst, rank):
    """A rank's input and result. Each term of a Partial is different."""
    dims = [dim for dim, each in enumerate(src.placements) if isinstance(each, Partial)]
    sizes = [src.mesh[dim] for dim in dims]
    terms = np.random.default_rng(1).integers(-9, 9, (*sizes, *shape)) * 36.0

    def coordinate(layout, dim):
        return np.unravel_index(layout.ranks.index(rank), layout.mesh)[dim]

    given = (
        src.part(terms[tuple(coordinate(src, d) for d in dims)], rank)
        if rank in src.ranks
        else None
    )
    if rank not in dst.ranks:
        return given, None
    for dim in dims:
        is_kept = dim < len(dst.mesh) and isinstance(dst.placements[dim], Partial)
        terms = (
            terms[coordinate(dst, dim)]
            if is_kept
            else _REDUCTIONS[src.placements[dim].op](terms, 0)
        )
    return given, dst.part(terms, rank)
