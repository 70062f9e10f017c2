"""Adasum's trees in float64, apart from plait's code."""

import functools

import ml_dtypes
import numpy as np


def pair(a, b):
    # Pairwise sums: those of BLAS are less exact, and vary with its threads.
    product, first, second = np.sum(a * b), np.sum(a * a), np.sum(b * b)
    weights = [1 if norm < 2.0**-511 else 1 - product / (2 * norm) for norm in (first, second)]
    return weights[0] * a + weights[1] * b


def tree(vectors, op="adasum", hosts=None):
    level = [np.asarray(vector, "float64") for vector in vectors]
    if op != "adasum":
        within = {
            "ring_adasum": lambda own: functools.reduce(pair, own),
            "sum_adasum": sum,
            "avg_adasum": lambda own: sum(own) / len(own),
        }[op]
        by_host = (
            [v for v, h in zip(level, hosts, strict=True) if h == host]
            for host in dict.fromkeys(hosts)
        )
        level = list(map(within, by_host))
    while len(level) > 1:
        level = [functools.reduce(pair, level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def assert_close(actual, expected, dtype):
    """Within a few units of the dtype's precision, by the norm."""
    units = 8 if dtype in ("float64", "f8") else 4  # its dot products have no wider type
    scale = np.abs(expected).max(initial=0) or 1
    error = np.linalg.norm((np.asarray(actual, "float64") - expected) / scale)
    assert error <= units * float(ml_dtypes.finfo(dtype).eps) * np.linalg.norm(expected / scale)
