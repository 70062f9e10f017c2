"""Sends, receives and probes."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait import _engine
from plait.calls import options, pickles
from plait.calls.dtypes import engine_dtype
from plait.calls.operands import Operand
from plait.errors import UsageError
from plait.runtime.member import Member, Seconds
from plait.runtime.methods import fast as _fast
from plait.runtime.request import Receipt, Request, Status


class Messages(Member):
    __slots__ = ()

    @_fast
    def send(
        self,
        x: Any,
        destination: int,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Send `x` to a rank.

        Up to 64 KiB, this returns without waiting for the receive, unless it is `synchronous`. It
        can still wait for the peer's next call of any kind, once the link's buffers are full. A
        rank may send to itself.
        """
        data = Operand(x, "x", writable=False)
        return self._send(data, None, destination, tag, synchronous, timeout, async_op)

    @_fast
    def send_object(
        self,
        obj: Any,
        destination: int,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Send an object of any size, as one message. Its large arrays are read where they lie."""
        data = Operand(pickles.arrays_of(pickles.encode(obj, "the object")), "obj", writable=False)
        return self._send(data, _engine.PICKLE, destination, tag, synchronous, timeout, async_op)

    @_fast
    def recv(
        self,
        x: Any,
        source: int | None = None,
        *,
        tag: int | None = 0,
        exact: bool = True,
        dtype: Any = None,
        status: Status | None = None,
        message: Status | None = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `x` from the next message with this source and tag, and return its source.

        None takes any source, or any tag. Unless `exact`, the message may be shorter than `x` or of
        another shape, and uint8 on either side matches any dtype. If `x` is None, this returns a
        new flat array of the message's length instead; `dtype` is then needed only for one that is
        not a number. `status` is filled in, and `message` is one that `probe` has claimed. A
        receive that times out before its message begins fails alone, and does not break the group.
        """
        incoming = self._incoming(x, dtype, source, tag, exact, status, message, timeout, async_op)
        return self._receipt(incoming.start(), async_op)

    @_fast
    def recv_object(
        self,
        source: int | None = None,
        *,
        tag: int | None = 0,
        status: Status | None = None,
        message: Status | None = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return the object of the next message with this source and tag. See `recv`."""
        peer, tag, claimed = self._sought(source, tag, message)
        incoming = self._calls.message(
            "recv",
            None,
            peer,
            tag,
            timeout,
            async_op,
            _engine.PICKLE,
            claimed=claimed,
            status=_checked(status),
        )
        return self._receipt(incoming.start(), async_op)

    @_fast
    def sendrecv(
        self,
        x: Any,
        destination: int,
        out: Any,
        source: int | None = None,
        *,
        send_tag: int = 0,
        recv_tag: int | None = 0,
        exact: bool = True,
        status: Status | None = None,
        timeout: Seconds = None,
    ) -> Any:
        """Send `x` while receiving into `out`, and return what `recv` does. `out` may be `x`."""
        peer = options.rank(destination, "destination", self.size)
        data = Operand(x, "x", writable=False)
        if out is not None and data.may_overlap(Operand(out, "out", writable=True)):
            data.arrays = tuple(array.copy() for array in data.arrays)
        incoming = self._incoming(out, None, source, recv_tag, exact, status, None, timeout, False)
        return self._calls.message("send", data, peer, send_tag, timeout, False).exchange(incoming)

    @_fast
    def probe(
        self,
        source: int | None = None,
        *,
        tag: int | None = 0,
        block: bool = True,
        claim: bool = False,
        status: Status | None = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Return the `Status` of the message that such a receive would get, and leave it waiting.

        Without `block`, return None if none has come. With `claim`, the message is set aside for a
        receive that is given this status as its `message`. It raises `PeerError` where a receive
        would; without `block`, only for a rank that has died.
        """
        if async_op and not block:
            raise UsageError("a probe with block=False returns at once, so it has no async_op")
        peer, tag, _ = self._sought(source, tag, None)
        probe = self._calls.message(
            "probe", None, peer, tag, timeout, async_op, claims=bool(claim), status=_checked(status)
        )
        return self._receipt(probe.start(), async_op) if block else probe.peek()

    def _send(
        self,
        data: Operand,
        dtype: _engine.DType | None,
        destination: int,
        tag: int,
        synchronous: bool,
        timeout: Seconds,
        async_op: bool,
    ) -> Request[None] | None:
        peer = options.rank(destination, "destination", self.size)
        operation = self._calls.message(
            "send", data, peer, tag, timeout, async_op, dtype, synchronous=bool(synchronous)
        ).start()
        return Request(operation, self, None) if async_op else None

    def _incoming(
        self,
        x: Any,
        dtype: Any,
        source: int | None,
        tag: int | None,
        exact: bool,
        status: Status | None,
        message: Status | None,
        timeout: Seconds,
        async_op: bool,
    ) -> _engine.Message:
        peer, tag, claimed = self._sought(source, tag, message)
        if x is not None and dtype is not None:
            raise UsageError("dtype is for a receive into None: an array has its own")
        data = None if x is None else Operand(x, "x", writable=True)
        wanted = None if dtype is None else _dtype_of_new(dtype)
        return self._calls.message(
            "recv",
            data,
            peer,
            tag,
            timeout,
            async_op,
            None if wanted is None else engine_dtype(wanted),
            loose=not exact,
            claimed=claimed,
            status=_checked(status),
            numpy_dtype=wanted,
        )

    def _sought(
        self, source: int | None, tag: int | None, message: Status | None
    ) -> tuple[int | None, int | None, int | None]:
        """The source, the tag, and the number of a message that has been claimed."""
        claimed = None
        if message is not None:
            if not isinstance(message, Status) or message._claimed is None:
                raise UsageError(f"message must be from probe(claim=True), not {message!r}")
            source, tag, claimed = message.source, message.tag, message._claimed
        return None if source is None else options.rank(source, "source", self.size), tag, claimed

    def _receipt(self, operation: _engine.Operation, async_op: bool) -> Any:
        return Receipt(operation, self, None) if async_op else operation.received()


def _checked(status: object) -> Status | None:
    if status is None or isinstance(status, Status):
        return status
    raise UsageError(f"status must be a plait.Status, not {status!r}")


def _dtype_of_new(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError as error:
        raise UsageError(f"dtype={given!r} is not valid: {error}") from None
    if dtype.hasobject or dtype.shape or not dtype.itemsize:
        raise UsageError(f"dtype {dtype} is not that of an array's elements of a fixed size")
    return dtype
