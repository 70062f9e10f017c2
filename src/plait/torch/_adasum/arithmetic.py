"""Adasum's two steps on a range of a flat buffer that holds many tensors, in plain torch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

LEAST_SQUARED_NORM = 2.0**-511
"""A vector this short keeps a weight of 1, so that adasum(0, b) is b."""


class Arithmetic(Protocol):
    """`products` has a row of a·b, a·a and b·b in float64 for each of the tensors' `sizes`."""

    def measure(
        self, a: Tensor, b: Tensor, sizes: tuple[int, ...], span: range, products: Tensor
    ) -> None:
        """Add to `products`."""

    def blend(
        self,
        a: Tensor,
        b: Tensor,
        sizes: tuple[int, ...],
        span: range,
        products: Tensor,
        into: Tensor,
    ) -> None: ...


def parts(sizes: tuple[int, ...], span: range) -> Iterator[tuple[int, slice]]:
    """What the span has of each tensor."""
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    for tensor, (start, stop) in enumerate(ends):
        if max(start, span.start) < min(stop, span.stop):
            yield tensor, slice(max(start, span.start), min(stop, span.stop))


def weights_of(products: Tensor) -> Tensor:
    """A row of a's weight and b's for each tensor."""
    norms = products[:, 1:]
    return torch.where(norms < LEAST_SQUARED_NORM, 1.0, 1 - products[:, :1] / (2 * norms))


class PlainTorch:
    def measure(
        self, a: Tensor, b: Tensor, sizes: tuple[int, ...], span: range, products: Tensor
    ) -> None:
        for tensor, part in parts(sizes, span):
            x, y = a[part].double(), b[part].double()
            products[tensor] += torch.stack([x @ y, x @ x, y @ y])

    def blend(
        self,
        a: Tensor,
        b: Tensor,
        sizes: tuple[int, ...],
        span: range,
        products: Tensor,
        into: Tensor,
    ) -> None:
        weights = weights_of(products)
        for tensor, part in parts(sizes, span):
            into[part] = (
                a[part].double() * weights[tensor, 0] + b[part].double() * weights[tensor, 1]
            )
