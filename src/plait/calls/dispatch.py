"""Starting checked calls on a group's context in the engine."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait import _engine
from plait.calls import options, programs
from plait.calls.blocks import Blocks
from plait.calls.operands import Operand, engine_dtype
from plait.cost import choice
from plait.cost.tuning import BULK_FROM_BYTES
from plait.errors import UsageError
from plait.schedule import Schedule

KIND = {name: number for number, name in enumerate(_engine.KINDS)}

_MAX_TAG = (1 << 32) - 1


class Dispatcher:
    def __init__(self, context: _engine.Context, place: programs.Place) -> None:
        self._context = context
        self._place = place
        self._routes: dict[tuple[str, bool, int], list[tuple[int, int, programs.Runnable]]] = {}

    def collective(
        self,
        name: str,
        blocks: Blocks,
        op: int,
        root: int,
        algorithm: object,
        timeout: Any,
        detached: bool,
    ) -> _engine.Operation:
        source, target = blocks.source, blocks.target
        dtype = engine_dtype(blocks.data.dtype)
        runnable = self._runnable(name, blocks, dtype.is_half, root, algorithm)
        inputs = source.arrays if source else ()
        outputs = target.arrays if target else ()
        if blocks.read_only:
            # A built-in only copies the root's input onto itself, which is skipped if it is flat.
            if isinstance(algorithm, Schedule) or not blocks.data.is_flat():
                outputs = (np.empty(blocks.count, blocks.data.dtype),)
        elif source and target:
            needs_copy = not runnable.in_place if blocks.in_place else source.may_overlap(target)
            if needs_copy:
                inputs = tuple(array.copy() for array in inputs)
        return self._context.collective(
            KIND[name],
            runnable.program,
            inputs,
            outputs,
            dtype,
            blocks.count,
            op,
            root,
            blocks.detail,
            blocks.offsets(),
            blocks.detail_hash,
            blocks.balance,
            options.timeout(timeout),
            detached,
        )

    def transfer(
        self, name: str, data: Operand, peer: int | None, tag: Any, timeout: Any, detached: bool
    ) -> _engine.Operation:
        return self._context.transfer(
            KIND[name],
            data.arrays,
            engine_dtype(data.dtype),
            data.count,
            peer,
            options.integer(tag, "tag", 0, _MAX_TAG),
            options.timeout(timeout),
            detached,
        )

    def _runnable(
        self, name: str, blocks: Blocks, half: bool, root: int, algorithm: object
    ) -> programs.Runnable:
        uneven = blocks.lengths is not None
        block_bytes = blocks.count * blocks.data.dtype.itemsize
        bulk = block_bytes >= BULK_FROM_BYTES
        if algorithm is None and uneven and name == "alltoall":
            # No rank knows all the counts, so they cannot guide the choice.
            runnable = programs.built_in(name, "direct", root, self._place, False)
            self._context.route_uneven_alltoall(runnable.program)
            return runnable
        if algorithm is None:
            chosen = self._chosen(name, half, root, block_bytes)
            if chosen.uneven or not uneven:
                return chosen
            algorithm = "direct"
        if isinstance(algorithm, str):
            runnable = programs.built_in(name, algorithm, root, self._place, bulk)
        elif isinstance(algorithm, Schedule):
            runnable = programs.from_schedule(algorithm, name, root, self._place, bulk)
        else:
            raise UsageError(f"algorithm must be a name or a Schedule, not {algorithm!r}")
        if uneven and not runnable.uneven:
            raise UsageError(f"the {name} algorithm {runnable.name!r} cannot take uneven counts")
        return runnable

    def _chosen(self, name: str, half: bool, root: int, block_bytes: int) -> programs.Runnable:
        routes = self._routes.setdefault((name, half, root), [])
        for least, most, runnable in routes:
            if least <= block_bytes <= most:
                return runnable
        algorithm, least, most = choice.choose(name, self._place.shape, block_bytes, half=half)
        runnable = programs.built_in(name, algorithm, root, self._place, least >= BULK_FROM_BYTES)
        routes.append((least, most, runnable))
        self._context.add_route(KIND[name], half, root, least, most, runnable.program)
        return runnable
