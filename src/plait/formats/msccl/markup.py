"""Reads and writes the XML of MSCCL and RCCL."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from plait.errors import ScheduleError, UsageError
from plait.formats import limits, xml_tree
from plait.formats.msccl import threadblocks
from plait.formats.msccl.threadblocks import (
    KINDS,
    MESSAGE_BYTES,
    MSCCL,
    NO_LIMIT,
    NOBODY,
    NOWHERE,
    RCCL,
    Document,
    Gpu,
    Operation,
    Runtime,
    Threadblock,
)
from plait.formats.xml_tree import Element
from plait.schedule.steps import Buffer, Chunk, Position

_Value = TypeVar("_Value")

_BUFFERS = {"i": Buffer.INPUT, "o": Buffer.OUTPUT, "s": Buffer.SCRATCH}
_COLLECTIVES = {
    theirs: ours
    for runtime in (MSCCL, RCCL)
    for ours, theirs in runtime.collectives.items()
    if theirs != "custom"
}
_MAX_ELEMENTS = 1 << 18
_MAX_THREADBLOCKS = 1024
_MAX_NAME = 63
_MAX_FUSED = 16
# RCCL measures these by one rank's share, and all others by the larger buffer.
_BY_SHARE = ("gather", "scatter")


def parse(text: str) -> Document:
    algo = xml_tree.parse(text, _MAX_ELEMENTS)
    if algo.tag != "algo":
        raise UsageError(f"line {algo.sourceline}: expected <algo>, not <{algo.tag}>")
    size = _number(algo, "ngpus", 1, limits.MAX_RANKS)
    gpus = _children(algo, "gpu", "id", size)
    if len(gpus) != size:
        raise _fault(algo, f"says ngpus={size}, but has {len(gpus)} <gpu>")
    name, in_place = algo.get("name", ""), bool(_number(algo, "inplace", 0, 1))
    collective = _choice(algo, "coll", _COLLECTIVES | {"custom": ""}) or threadblocks.collective_in(
        name
    )
    if collective is None:
        raise _fault(algo, "is a custom collective, and its name does not say which; load its JSON")
    has_limit = "maxBytes" in algo.attrib
    document = Document(
        name,
        collective,
        _number(algo, "nchunksperloop", 1, limits.MAX_CHUNKS),
        [_gpu(gpu, size) for gpu in gpus],
        in_place,
        not in_place or ("outofplace" in algo.attrib and bool(_number(algo, "outofplace", 0, 1))),
        _choice(algo, "proto", {each: each for each in MESSAGE_BYTES}),
        _number(algo, "minBytes", 0, 1 << 63) if "minBytes" in algo.attrib else 0,
        (_number(algo, "maxBytes", 0, 1 << 63) or NO_LIMIT) if has_limit else None,
        _number(algo, "nthreads", 1, 1 << 16) if "nthreads" in algo.attrib else None,
    )
    # The root's buffer shows which of the two the file counts.
    longest = max(max(gpu.lengths[:2]) for gpu in document.gpus)
    if _text(algo, "coll") not in _BY_SHARE or longest == document.length:
        return document
    return document._replace(
        length=document.length * size,
        least_bytes=min(document.least_bytes * size, NO_LIMIT),
        most_bytes=document.most_bytes and min(document.most_bytes * size, NO_LIMIT),
    )


def _gpu(gpu: Element, size: int) -> Gpu:
    inputs, outputs, scratch = (_number(gpu, f"{b}_chunks", 0, limits.MAX_CHUNKS) for b in _BUFFERS)
    elements = _children(gpu, "tb", "id", _MAX_THREADBLOCKS)
    steps = [_children(block, "step", "s", _MAX_ELEMENTS) for block in elements]
    blocks = []
    for element, own in zip(elements, steps, strict=True):
        send, receive = (_number(element, way, NOBODY, size - 1) for way in ("send", "recv"))
        operations = [_operation(step, send, receive, steps) for step in own]
        blocks.append(Threadblock(send, receive, _number(element, "chan", 0, 126), operations))
    return Gpu((inputs, outputs, scratch), blocks)


def _operation(step: Element, send: int, receive: int, steps: list[list[Element]]) -> Operation:
    name = _choice(step, "type", {name: name for name in KINDS})
    kind, after = KINDS[name], None
    if len(step):
        raise _fault(step, "must be empty")
    if (kind.sends and send == NOBODY) or (kind.receives and receive == NOBODY):
        raise ScheduleError(f"line {step.sourceline}: a {name!r} step's <tb> lacks its peer")
    if (lane := _number(step, "depid", -1, len(steps) - 1)) >= 0:
        after = Position(lane, _number(step, "deps", 0, len(steps[lane]) - 1))
        if not _number(awaited := steps[lane][after.step], "hasdep", 0, 1):
            raise ScheduleError(
                f"line {step.sourceline}: the step would wait for ever, as the one on "
                f'line {awaited.sourceline} lacks hasdep="1"'
            )

    def place(side: str, is_used: bool) -> Chunk:
        if not is_used:  # it often holds the peer's offset
            return NOWHERE
        offset = _number(step, f"{side}off", 0, limits.MAX_CHUNKS)
        return Chunk(_choice(step, f"{side}buf", _BUFFERS), offset)

    length = 0 if name == "nop" else _number(step, "cnt", 1, limits.MAX_CHUNKS)
    return Operation(name, place("src", kind.reads), place("dst", kind.stores), length, after)


def _fault(element: Element, what: str) -> UsageError:
    return UsageError(f"line {element.sourceline}: <{element.tag}> {what}")


def _children(parent: Element, tag: str, key: str, most: int) -> list[Element]:
    """In the order of their `key`, which counts from 0."""
    if len(parent) > most:
        raise _fault(parent, f"holds {len(parent)} elements, and the limit is {most}")
    found: dict[int, Element] = {}
    for child in parent:
        if child.tag != tag:
            raise _fault(parent, f"must hold only <{tag}>, unlike line {child.sourceline}")
        if found.setdefault(_number(child, key, 0, len(parent) - 1), child) is not child:
            raise _fault(child, f"has the {key} of an earlier one")
    return [found[number] for number in range(len(found))]


def _text(element: Element, key: str) -> str:
    if (text := element.get(key)) is None:
        raise _fault(element, f"lacks {key}")
    return text.strip()


def _number(element: Element, key: str, least: int, most: int) -> int:
    text = _text(element, key)
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not least <= int(text) <= most:
        raise _fault(element, f"has {key}={text[:40]!r}; expected a number from {least} to {most}")
    return int(text)


def _choice(element: Element, key: str, choices: Mapping[str, _Value]) -> _Value:
    if (text := _text(element, key)) not in choices:
        raise _fault(element, f"has {key}={text[:40]!r}; expected one of {', '.join(choices)}")
    return choices[text]


def render(document: Document, runtime: Runtime) -> bytes:
    """Of a document that is `fitted`. Raises `UsageError` if the runtime could not load it."""
    threadblocks.check_limits(document, runtime)
    blocks = [block for gpu in document.gpus for block in gpu.threadblocks]
    collective = runtime.collectives[document.collective]
    shares = len(document.gpus) if collective in _BY_SHARE else 1
    # The runtimes' parser knows no escapes, and MSCCL runs code of its own for the name "2D".
    name = re.sub(r"""[^ -~]|["&<>]|^(?=2D$)""", "_", document.name)[:_MAX_NAME]
    algo = _add(
        None,
        "algo",
        name=name,
        proto=document.protocol,
        nchannels=max((block.channel for block in blocks), default=0) + 1,
        nchunksperloop=document.length // shares,
        ngpus=len(document.gpus),
        coll=collective,
        inplace=int(document.in_place),
        outofplace=int(document.out_of_place),
        minBytes=document.least_bytes // shares,
        maxBytes=-(-(document.most_bytes or 0) // shares),
        **({"nthreads": document.threads} if document.threads else {}),
    )
    for rank, (lengths, own) in enumerate(document.gpus):
        sizes = {f"{letter}_chunks": lengths[buffer] for letter, buffer in _BUFFERS.items()}
        gpu = _add(algo, "gpu", id=rank, **sizes)
        awaited = {operation.after for block in own for operation in block.operations}
        for lane, (send, receive, channel, operations) in enumerate(own):
            block = _add(gpu, "tb", id=lane, send=send, recv=receive, chan=channel)
            last = set(_last_to_fuse(operations))
            for number, operation in enumerate(operations):
                _add_step(block, number, operation, (lane, number) in awaited or number in last)
    return xml_tree.render(algo)


def _last_to_fuse(operations: list[Operation]) -> Iterator[int]:
    """The steps that need `hasdep` to keep the next from being fused with them.

    The runtimes fuse reductions into one place, whatever their lengths and however many they are.
    """
    fused = 1
    for number, (one, following) in enumerate(itertools.pairwise(operations)):
        is_alike = (one.target, one.source.buffer) == (following.target, following.source.buffer)
        if not (one.kind == following.kind == "re" and is_alike and not following.after):
            fused = 1
        elif fused == _MAX_FUSED or one.length != following.length:
            fused = 1
            yield number
        else:
            fused += 1


def _add_step(block: Element, number: int, operation: Operation, is_awaited: bool) -> None:
    kind, source, target, length, after = operation
    # A side that is not used gets a place that exists, since the runtimes read both.
    source, target = (
        (target if source == NOWHERE else source),
        (source if target == NOWHERE else target),
    )
    lane, step = after or (-1, -1)
    _add(
        block,
        "step",
        s=number,
        type=kind,
        srcbuf="ios"[source.buffer],
        srcoff=source.number,
        dstbuf="ios"[target.buffer],
        dstoff=target.number,
        cnt=length,
        depid=lane,
        deps=step,
        hasdep=int(is_awaited),
    )


def _add(parent: Element | None, tag: str, /, **attributes: object) -> Element:
    element = Element(tag, {key: str(value) for key, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
