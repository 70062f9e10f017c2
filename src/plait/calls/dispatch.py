"""Starting checked calls on a group's communicator in the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from plait import _engine
from plait.calls import options, programs
from plait.calls.blocks import Blocks
from plait.calls.dtypes import engine_dtype
from plait.calls.operands import Operand
from plait.calls.pickles import Message
from plait.cost.candidate import BuiltIn, Candidate, multicasts
from plait.cost.candidates import laid, named
from plait.cost.choice import Choice, choose
from plait.cost.tuning import ANY_SIZE, BULK_FROM_BYTES, Platform
from plait.errors import UsageError
from plait.schedule import Schedule
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Topology

KIND = {name: number for number, name in enumerate(_engine.KINDS)}

_FULL_PRECISION, _BFLOAT16, _FLOAT16 = range(3)
_MAX_TAG = (1 << 32) - 1
_FIRST_ADASUM = _engine.OPERATORS.index("adasum")
# One rank writes the output, or all write the same values and no others.
_WRITE_ALIKE = frozenset(["broadcast", "allgather", "gather", "reduce"])
_MAX_TENSORS = 1 << 15  # their dot products travel in one frame


class Dispatcher:
    def __init__(
        self,
        communicator: _engine.Communicator,
        config: programs.RankConfig,
        topology: Topology,
        schedules: tuple[Schedule, ...],
        has_neighbours: Callable[[], bool],
    ) -> None:
        self._has_neighbours = has_neighbours
        self.rank = config.rank
        self.platform = config.platform
        self.topology = topology
        self.schedules = schedules
        self._candidates: dict[tuple[str, str, int], Candidate] = {}
        self._communicator = communicator
        self.config = config
        self._routes: dict[
            tuple[str, int, int, str | None], list[tuple[int, int, programs.Runnable]]
        ] = {}

    def collective(
        self,
        name: str,
        blocks: Blocks,
        op: int,
        root: int,
        algorithm: object,
        timeout: Any,
        is_async: bool,
    ) -> _engine.Operation:
        source, target = blocks.source, blocks.target
        dtype = engine_dtype(blocks.data.dtype)
        if op >= _FIRST_ADASUM:
            runnable = self._adasum(name, blocks, _engine.OPERATORS[op], algorithm)
        elif name == "exscan":
            runnable = self._exscan(blocks, _engine.OPERATORS[op], algorithm)
        else:
            runnable = self._runnable(name, blocks, dtype.precision, root, algorithm)
        inputs = source.arrays if source else ()
        outputs = target.arrays if target else ()
        if name not in _WRITE_ALIKE and _engine.has_host_memory(outputs) and self._has_neighbours():
            raise UsageError(
                f"the output of {name} lies in an array of g.shared, so the ranks of a host would "
                "overwrite each other; pass an array of this rank's own as out="
            )
        if blocks.read_only:
            # A built-in only copies the root's input onto itself, which is skipped if it is flat.
            if not runnable.is_built_in or not blocks.data.is_flat():
                outputs = (np.empty(blocks.count, blocks.data.dtype),)
        elif source and target:
            needs_copy = not runnable.in_place if blocks.in_place else source.may_overlap(target)
            if needs_copy:
                inputs = tuple(array.copy() for array in inputs)
        return _engine.start_collective(
            self._communicator,
            KIND[name],
            runnable.program,
            inputs,
            outputs,
            dtype,
            blocks.count,
            blocks.shape,
            op,
            root,
            blocks.detail,
            blocks.offsets(),
            blocks.detail_hash,
            blocks.balance,
            options.timeout(timeout),
            is_async,
        )

    def message(
        self,
        name: str,
        data: Operand | None,
        peer: int | None,
        tag: Any,
        timeout: Any,
        is_async: object,
        dtype: _engine.DType | None = None,
        **particulars: Any,
    ) -> _engine.Message:
        """A send, a receive or a probe, ready to start. A receive without `data` allocates."""
        takes_any_tag = tag is None and name != "send"
        return _engine.Message(
            self._communicator,
            KIND[name],
            data.arrays if data else None,
            dtype or (engine_dtype(data.dtype) if data else _engine.ANY_DTYPE),
            data.count if data else 0,
            data.compared_shape() if data else (),
            peer,
            None if takes_any_tag else options.integer(tag, "tag", 0, _MAX_TAG),
            options.timeout(timeout),
            bool(is_async),
            **particulars,
        )

    def transfer(
        self, name: str, data: Operand, peer: int | None, tag: Any, timeout: Any, is_async: bool
    ) -> _engine.Operation:
        return self.message(name, data, peer, tag, timeout, is_async).start()

    def on_objects(
        self,
        group: object,
        name: str,
        messages: list[Message],
        root: int,
        timeout: Any,
        given: object = None,
    ) -> Any:
        first, first_root = ("allgather", 0) if name == "gather" else (name, root)
        runnable = self._routed(first, _FULL_PRECISION, first_root, None, _engine.OBJECT_SLOT_BYTES)
        limit = options.timeout(timeout) or 0.0
        return _engine.run_on_objects(
            group, self._communicator, KIND[name], runnable.program, messages, given, root, limit
        )

    def _runnable(
        self, name: str, blocks: Blocks, precision: int, root: int, algorithm: object
    ) -> programs.Runnable:
        uneven = blocks.lengths is not None
        block_bytes = blocks.count * blocks.data.dtype.itemsize
        if algorithm is None and uneven and name == "alltoall":
            # No rank knows all the counts, so they cannot guide the choice.
            direct = self._named(name, "direct", root)
            runnable = programs.runnable(direct, name, root, self.config, False)
            self._communicator.route_uneven_alltoall(runnable.program)
            return runnable
        bulk = block_bytes >= BULK_FROM_BYTES
        if isinstance(algorithm, Schedule):
            algorithm = laid(algorithm, self.topology)
        if isinstance(algorithm, BuiltIn | Schedule):
            runnable = programs.runnable(algorithm, name, root, self.config, bulk)
        elif algorithm is None or isinstance(algorithm, str):
            runnable = self._routed(name, precision, root, algorithm, block_bytes)
        else:
            raise UsageError(f"algorithm must be a name or a Schedule, not {algorithm!r}")
        if uneven and not runnable.uneven:
            if algorithm is None:
                return self._routed(name, precision, root, "direct", block_bytes)
            raise UsageError(f"the {name} algorithm {runnable.name!r} cannot take uneven counts")
        return runnable

    def _adasum(self, name: str, blocks: Blocks, op: str, algorithm: object) -> programs.Runnable:
        if name != "allreduce":
            raise UsageError(f"op {op!r} is for allreduce only: it needs whole vectors")
        if algorithm not in (None, "vhdd"):
            raise UsageError(f"op {op!r} has one algorithm, 'vhdd', and not {algorithm!r}")
        if (count := len(blocks.data.arrays)) > _MAX_TENSORS:
            raise UsageError(f"op {op!r} fuses at most {_MAX_TENSORS} arrays, not {count}")
        bulk = blocks.count * blocks.data.dtype.itemsize >= BULK_FROM_BYTES
        return programs.adasum(op, self.topology.hosts, self.config, bulk)

    def _exscan(self, blocks: Blocks, op: str, algorithm: object) -> programs.Runnable:
        from plait.algorithms import exscan  # few jobs need it

        if op == "avg":
            raise UsageError("exscan has no op 'avg'")
        block_bytes = blocks.count * blocks.data.dtype.itemsize
        precision = engine_dtype(blocks.data.dtype).precision
        name = algorithm
        if algorithm is None:
            name = exscan.usual(
                self.platform.size,
                block_bytes,
                is_half=precision != _FULL_PRECISION,
                is_one_host=self.topology.host_count == 1,
            )
        if not isinstance(name, str) or name not in exscan.WRITERS:
            names = ", ".join(exscan.WRITERS)
            raise UsageError(f"unknown algorithm {name!r} for exscan; choose from {names}")
        schedule = exscan.schedule(name, self.platform.size)
        bulk = block_bytes >= BULK_FROM_BYTES
        runnable = programs.runnable(schedule, "exscan", 0, self.config, bulk)
        most, key = exscan.MOST_SHORT_BYTES, ("exscan", precision, 0, None)
        is_usual = algorithm is None and block_bytes <= most
        if is_usual and runnable.in_place and key not in self._routes:
            self._routes[key] = [(0, most, runnable)]
            self._communicator.add_route(
                KIND["exscan"], precision, 0, 0, most, runnable.program, "", False
            )
        return runnable

    def _named(self, name: str, algorithm: str, root: int) -> Candidate:
        if (key := (name, algorithm, root)) not in self._candidates:
            self._candidates[key] = named(
                algorithm, name, self.topology, root, self.schedules, self.platform.multicast
            )
        return self._candidates[key]

    def _choose(
        self, name: str, precision: int, root: int, block_bytes: int, platform: Platform
    ) -> Choice:
        return choose(
            name,
            self.topology,
            block_bytes,
            platform=platform,
            half=precision != _FULL_PRECISION,
            widens=precision == _FLOAT16,
            root=root,
            schedules=self.schedules,
        )

    def _routed(
        self, name: str, precision: int, root: int, algorithm: str | None, block_bytes: int
    ) -> programs.Runnable:
        """Also registers the choice with the engine, whose fast path then skips Python."""
        for least, most, runnable in self._routes.get((name, precision, root, algorithm), ()):
            if least <= block_bytes <= most:
                return runnable
        bulk, fallback = block_bytes >= BULK_FROM_BYTES, None
        if algorithm is None:
            candidate, least, most = self._choose(name, precision, root, block_bytes, self.platform)
        else:
            candidate, least, most = self._named(name, algorithm, root), 0, ANY_SIZE
        if algorithm is None and multicasts(candidate):
            other = self._choose(
                name, precision, root, block_bytes, self.platform._replace(multicast=None)
            )
            least, most = max(least, other.least), min(most, other.most)
            fallback = programs.runnable(other.candidate, name, root, self.config, bulk)
        least, most = (
            (max(least, BULK_FROM_BYTES), most) if bulk else (least, min(most, BULK_FROM_BYTES - 1))
        )
        runnable = programs.runnable(candidate, name, root, self.config, bulk, fallback)
        self._routes.setdefault((name, precision, root, algorithm), []).append(
            (least, most, runnable)
        )
        # The fast path assumes that a program may run in place, so others stay off it.
        if runnable.in_place or COLLECTIVES[name].per_rank:
            self._communicator.add_route(
                KIND[name],
                precision,
                root,
                least,
                most,
                runnable.program,
                algorithm or "",
                runnable.uneven,
            )
        return runnable
