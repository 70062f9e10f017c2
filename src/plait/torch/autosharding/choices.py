"""How one call is split: as the plan says, or as its leading input already is.

Planning and running both decide here, so a plan's price is that of what runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait.sharding.layout import Shape
from plait.torch.autosharding.signatures import ROW, Labels, Signature
from plait.torch.autosharding.splits import TERM, Cut, Grid, Need, Split, dims_cutting

REPLICATED, BATCH = "replicated", "axis 0"
SCATTERED = "row-scattered"
"""As `ROW`, but each rank gets only its share of the batch of the sum."""

Strategy = tuple[str, ...]
"""For each dimension of the mesh a label, `REPLICATED` or `SCATTERED`."""


class Choice(NamedTuple):
    labels: Labels
    """The one that each dimension of the mesh splits."""
    needs: tuple[Need, ...]
    produced: Split
    output: Split
    """What is produced, once its terms are summed."""


def whole(grid: Grid, inputs: int) -> Choice:
    split = grid.whole
    return Choice((None,) * len(split), (Need(split, split),) * inputs, split, split)


def lengths_of(signature: Signature, shapes: Sequence[Shape]) -> dict[str, list[int]]:
    """Of the axes that have each label. The output's comes first, if the call names it."""
    tensors = list(zip(signature.inputs, shapes, strict=True))
    if signature.shape is not None:
        tensors.insert(0, (signature.output, signature.shape))
    lengths: dict[str, list[int]] = {}
    for labels, shape in tensors:
        for label, length in zip(labels, shape, strict=True):
            if label:
                lengths.setdefault(label, []).append(length)
    return lengths


def _most_blocks(signature: Signature, shapes: Sequence[Shape]) -> dict[str, int]:
    """For each label that can be split."""
    lengths = lengths_of(signature, shapes).items()
    return {label: math.gcd(*own) for label, own in lengths if all(own) and math.gcd(*own) > 1}


def planned(
    grid: Grid, signature: Signature, shapes: Sequence[Shape], strategy: Strategy, batch: int
) -> Choice:
    blocks = _most_blocks(signature, shapes)
    if batch > 1 and blocks.get(BATCH, 1) % batch == 0:
        blocks[BATCH] = batch  # the axis may be a batch merged with its sequence
    wanted = (ROW if each == SCATTERED else each for each in strategy)
    choice = _choice(grid, signature, [each if each in blocks else None for each in wanted], blocks)
    if BATCH not in blocks or SCATTERED not in strategy:
        return choice
    output = (
        Cut(0, blocks[BATCH]) if label == BATCH or (label and each == SCATTERED) else cut
        for each, label, cut in zip(strategy, choice.labels, choice.output, strict=True)
    )
    return choice._replace(output=grid.split(output))


def following(
    grid: Grid, signature: Signature, shapes: Sequence[Shape], leader: int, split: Split
) -> Choice:
    """A cut that the operator cannot keep moves to another axis, best the first, or is undone."""
    blocks, own = _most_blocks(signature, shapes), signature.inputs[leader]
    labels: list[str | None] = [None] * len(split)
    homeless = []
    for axis, label in enumerate(own):
        if dims := dims_cutting(split, axis):
            innermost = split[dims[-1]]
            present = (innermost and innermost.blocks) or grid.ranks(dims)
            if label in blocks and blocks[label] % present == 0:
                blocks[label] = present if innermost and innermost.blocks else blocks[label]
                labels = [label if dim in dims else each for dim, each in enumerate(labels)]
            else:
                homeless += dims
    for dim in sorted(homeless):
        for label in (each for each in own if each in blocks and each in signature.output):
            ranks = grid.ranks([dim, *(d for d, each in enumerate(labels) if each == label)])
            if blocks[label] % ranks == 0 or (label == own[0] and blocks[label] >= ranks):
                labels[dim] = label
                break
    return _choice(grid, signature, labels, blocks)


def _choice(
    grid: Grid, signature: Signature, wanted: Sequence[str | None], blocks: Mapping[str, int]
) -> Choice:
    labels = tuple(each if n > 1 else None for each, n in zip(wanted, grid.sizes, strict=True))

    def split_of(own: Labels) -> Split:
        return grid.split(
            Cut(own.index(label), blocks[label]) if label and label in own else None
            for label in labels
        )

    output, needs = split_of(signature.output), []
    for split in map(split_of, signature.inputs):
        # Where the output is split and an input is not, each rank finds a term of its gradient.
        pairs = zip(split, output, strict=True)
        needs.append(Need(split, tuple(cut or (out and TERM) for cut, out in pairs)))
    produced = (cut or (TERM if label else None) for cut, label in zip(output, labels, strict=True))
    return Choice(labels, tuple(needs), tuple(produced), output)
