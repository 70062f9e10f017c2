"""A resharding as a collective, for the verifier and the cost model."""

from __future__ import annotations

from collections.abc import Sequence

from plait.schedule import Schedule
from plait.schedule.collectives import Collective, Volume, bits_of
from plait.schedule.steps import Buffer, Peer, Step
from plait.sharding.layout import Shape
from plait.sharding.overlay import Overlay
from plait.sharding.programs import Block, Share

_LINE_BYTES, _PAGE_BYTES = 64, 4096


class Resharding(Collective):
    """Each block of an output must be that part of that box, with each of its terms once."""

    def __init__(self, overlay: Overlay, shares: Sequence[Share], item_bytes: int) -> None:
        super().__init__("reshard", reduces=len(overlay.terms) > 1)
        self.has_in_place_form, self.has_counts = False, True
        self._overlay, self._item_bytes = overlay, item_bytes
        self.is_uncached = True  # it moves what a layer has made, or a checkpoint holds, once
        self.in_lockstep = True  # no rank knows all programs, so none could size a window
        self._blocks = [[share.inputs for share in shares], [share.outputs for share in shares]]
        self._numbers: dict[tuple[int, ...], int] = {}
        self._shapes = [
            [layout.box(overlay.shape, rank)[1] for rank in range(len(shares))]
            for layout in (overlay.source, overlay.target)
        ]
        every = (block.elements for side in self._blocks for own in side for block in own)
        self.longest = max(every, default=1)
        """In elements. The model counts the others as shares of it."""

    def schedule(self, name: str, shares: Sequence[Share]) -> Schedule:
        lengths = self.blocks(Buffer.INPUT, 0), self.blocks(Buffer.OUTPUT, 0), 0
        return Schedule(name, self, (share.program._replace(lengths=lengths) for share in shares))

    def _number(self, block: Block) -> int:
        key = *block.box.corner, block.replica, block.part, block.elements
        return self._numbers.setdefault(key, len(self._numbers))

    def blocks(self, buffer: Buffer, size: int) -> int:
        return max(map(len, self._blocks[buffer]))

    def held(self, buffer: Buffer, rank: int, size: int, root: int) -> int:
        return len(self._blocks[buffer][rank])

    def count_of(self, buffer: Buffer, rank: int, block: int) -> tuple[int, ...]:
        return (self._blocks[buffer][rank][block].elements,)

    def given(self, rank: int, block: int) -> tuple[int, int]:
        return rank, self._number(self._blocks[Buffer.INPUT][rank][block])

    def origin(self, rank: int, block: int, size: int, root: int) -> tuple[int, int]:
        wanted = self._blocks[Buffer.OUTPUT][rank][block]
        return bits_of(self._overlay.givers(wanted.box, wanted.replica)), self._number(wanted)

    def volume(self, rank: int, step: Step) -> Volume:
        if not step.like:
            return Volume(0)
        [like] = step.like
        share = self._blocks[like.buffer][rank][like.first].elements / self.longest
        strided = row_starts = 0.0
        for runs in (*step.sources, step.into):
            for run in () if isinstance(runs, Peer) else runs:
                block, shape = (
                    self._blocks[run.buffer][rank][run.first],
                    self._shapes[run.buffer][rank],
                )
                if (row := _row_elements(block, shape)) < block.box.elements:
                    # Starting a row costs what an element-wise copy of a cache line does.
                    strided += share * min(_LINE_BYTES / (row * self._item_bytes), 1)
                    if runs is not step.into:  # a load waits for memory, and a store does not
                        row_starts += share * min(_PAGE_BYTES / (row * self._item_bytes), 1)
        return Volume(share, strided, strided > 0, row_starts)


def _row_elements(block: Block, local_shape: Shape) -> int:
    """That lie side by side, in a contiguous local array."""
    row = 1
    for stretch, length in zip(block.box.stretches[::-1], local_shape[::-1], strict=True):
        row *= stretch.length
        if stretch.length < length:
            break
    return row
