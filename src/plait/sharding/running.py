"""Carries a plan out on a group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from plait import _engine
from plait.calls import options, programs
from plait.calls.dispatch import KIND
from plait.calls.dtypes import engine_dtype
from plait.calls.operands import FLAT, Operand
from plait.errors import UsageError
from plait.runtime.group import Group, Seconds
from plait.schedule.agreement import with_agreement
from plait.sharding.layout import Layout, Shape
from plait.sharding.planning import Plan, dtype_of, plan
from plait.sharding.programs import ZERO_COPY

Index = tuple[Any, ...]


class _Call(NamedTuple):
    """All that a rank's call needs beside its arrays."""

    program: _engine.Program
    before: Shape | None
    after: Shape | None
    """The local shapes; None outside a mesh."""
    boxes: tuple[list[Index], list[Index]]
    offsets: list[list[int]]
    op: str | None
    detail: str


def reshard(
    g: Group,
    x: Any,
    shape: Iterable[int],
    src: Layout,
    dst: Layout,
    *,
    out: Any = None,
    dtype: Any = None,
    method: str | None = None,
    timeout: Seconds = None,
) -> Any:
    """Return this rank's part under `dst` of the array of `shape`, whose part under `src` is `x`.

    All ranks of the group call it. One outside `src` passes None and `out` or `dtype`, and one
    outside `dst` gets None. `method` is "direct", "relayed" or "spread", by default the cheapest.

    `x` is an array or a CPU tensor, with any strides. An `out` that overlaps it costs a copy of it.
    Ranks that disagree on the shape or the layouts get `MismatchError`.
    """
    before = g._communicator.collectives
    try:
        return _reshard(g, x, shape, src, dst, out, dtype, method, timeout)
    except BaseException as error:
        g._refuse_unless_started(before, "reshard", error)
        raise


def _reshard(
    g: Group,
    x: Any,
    shape: Iterable[int],
    src: Layout,
    dst: Layout,
    out: Any,
    dtype: Any,
    method: str | None,
    timeout: Seconds,
) -> Any:
    source = None if x is None else _operand(x, "x", writable=False)
    target = None if out is None else _operand(out, "out", writable=True)
    dtypes = {each.dtype for each in (source, target) if each}
    if len(dtypes := dtypes | ({dtype_of(dtype)} if dtype is not None else set())) != 1:
        found = " and ".join(sorted(map(str, dtypes))) or "none"
        raise UsageError(f"x, out and dtype must give one dtype, and they give {found}")
    whole = plan(shape, dtypes.pop(), src, dst)
    if whole.size > g.size:
        raise UsageError(f"a layout has rank {whole.size - 1}, but the group has {g.size} ranks")
    call = _prepare(whole, g._calls.config, method or whole.method(g.topology))

    given = source.shape if source else None
    if given != call.before and (call.before is not None or (source and source.count)):
        expected = "nothing" if call.before is None else f"the shape {call.before}"
        found = f"the shape {given}" if source else "no value"
        raise UsageError(
            f"x has {found}, but of {whole.shape} under {src} rank {g.rank} holds {expected}"
        )
    source = source or Operand(np.empty(0, whole.dtype), "x", writable=False)
    if call.after is None:
        target = None
    elif target is None:
        target = source.new_like(call.after)
    elif target.shape != call.after:
        raise UsageError(f"out has the shape {target.shape}, but the result has {call.after}")
    data = source.arrays[0].copy() if target and source.may_overlap(target) else source.arrays[0]
    result = target.arrays[0] if target else data

    _engine.start_collective(
        g._communicator,
        KIND["reshard"],
        call.program,
        tuple([data[box] for box in call.boxes[0]]),
        tuple([result[box] for box in call.boxes[1]]),
        engine_dtype(whole.dtype),
        0,
        FLAT,
        options.reduction(call.op, source) if call.op else 0,
        0,
        call.detail,
        call.offsets,
        whole.digest,
        0,
        options.timeout(timeout),
        False,
    )
    return target.given if target else None


def _operand(array: Any, name: str, *, writable: bool) -> Operand:
    if isinstance(array, list | tuple):
        raise UsageError(f"{name} must be one array, not a {type(array).__name__}")
    return Operand(array, name, writable=writable)


@lru_cache(maxsize=1024)
def _prepare(whole: Plan, config: programs.RankConfig, method: str) -> _Call:
    share, rank = whole.share(config.rank, method, config.platform.size), config.rank
    shapes = [
        layout.box(whole.shape, rank)[1] if rank in layout.positions else None
        for layout in (whole.src, whole.dst)
    ]
    # The ellipsis keeps a scalar an array.
    given = [(*(s.in_source for s in b.box.stretches), ...) for b in share.inputs if not b.part]
    taken = [(*(s.in_target for s in b.box.stretches), ...) for b in share.outputs if not b.part]
    offsets = [
        [0, *itertools.accumulate(block.elements * whole.dtype.itemsize for block in blocks)]
        for blocks in (share.inputs, share.outputs)
    ]
    ops = whole.overlay.ops
    op, divisor = next(iter(ops.values()), None), 0
    if len(set(ops.values())) > 1:
        if whole.dtype.kind in "biu":
            raise UsageError(f"op 'avg' is not defined for dtype {whole.dtype}")
        op, divisor = (
            "avg",
            math.prod(whole.src.mesh[d] for d, each in ops.items() if each == "avg"),
        )
    return _Call(
        programs.resharding(
            with_agreement(share.program), method, config, divisor, zero_copy=ZERO_COPY
        ),
        shapes[0],
        shapes[1],
        (given, taken),
        offsets,
        "prod" if op == "product" else op,
        f"shape={whole.shape}, from {repr(whole.src)[:200]} to {repr(whole.dst)[:200]}",
    )
