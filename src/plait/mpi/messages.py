"""Sends, receives and probes, of buffers and of objects."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any, Self

import plait
from plait import _engine
from plait.mpi import regions
from plait.mpi.base import Base
from plait.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_RANK, ERR_UNKNOWN, PROC_NULL
from plait.mpi.context import Context
from plait.mpi.errors import invalid
from plait.mpi.handles import Reference
from plait.mpi.pickling import sendable, snapshot
from plait.mpi.requests import FROM_NOBODY, Persistent, Prequest, Receive, Request, Task
from plait.mpi.status import Status

_plain = _engine.mpi_plain


def _describe(status: Status, found: Any, context: Context) -> None:
    status._set(found.source - context.remote.start, found.tag, found.nbytes)


def _from_nobody(status: Status | None) -> None:
    if status is not None:
        status._set(*FROM_NOBODY)


def _receive(context: Context, buf: Any, source: int | None, **which: Any) -> Task:
    region = regions.whole(buf, writable=True)
    request = context.group.recv(region.data, source, async_op=True, **which)
    return Receive(context, (request,), region.unpack if region.packed else None, True)


def _receive_object(context: Context, source: int | None, **which: Any) -> Task:
    request = context.group.recv_object(source, async_op=True, **which)
    return Receive(context, (request,), None, True, True)


class Messages(Base):
    """A blocking call on a contiguous array goes straight to the group. Others make a `Task`."""

    __slots__ = ()

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._peer_count:
            ranks = len(self._live.remote)
            raise invalid(ERR_RANK, f"there is no rank {rank}: they run from 0 to {ranks - 1}")
        return self._first_peer + operator.index(rank)

    def _source(self, rank: int) -> int | None:
        return None if rank == ANY_SOURCE else self._peer(rank)

    def _send(self, buf: Any, dest: int, tag: int, synchronous: bool = False) -> Task:
        if dest == PROC_NULL:
            return Task(None)
        try:
            if (data := _plain(buf, False, 1)) is None:
                data = regions.whole(buf, writable=False).data
            peer = self._peer(dest)
            request = self._wire.send(data, peer, tag=tag, synchronous=synchronous, async_op=True)
        except plait.Error as error:
            raise self._report(error) from None
        return Task(self._state, (request,))

    def _send_copy(self, buf: Any, dest: int, tag: int) -> Task:
        """The dropped request goes on, and keeps the copy."""
        if dest != PROC_NULL:
            self._send(regions.whole(buf, writable=False).snapshot(), dest, tag)
        return Task(None)

    def _recv(self, buf: Any, source: int, tag: int) -> Task:
        if source == PROC_NULL:
            return Task(None, is_receive=True)
        try:
            peer = None if source == ANY_SOURCE else self._peer(source)
            wanted = None if tag == ANY_TAG else tag
            if (data := _plain(buf, True, 1)) is None:
                return _receive(self._live, buf, peer, tag=wanted)
            request = self._wire.recv(data, peer, tag=wanted, async_op=True)
            return Receive(self._state, (request,), None, True)
        except plait.Error as error:
            raise self._report(error) from None

    def _recv_object(self, source: int, tag: int) -> Task:
        if source == PROC_NULL:
            return Task(None, is_receive=True)
        try:
            peer = self._source(source)
            return _receive_object(self._live, peer, tag=None if tag == ANY_TAG else tag)
        except plait.Error as error:
            raise self._report(error) from None

    def _send_object(self, obj: Any, dest: int, tag: int, synchronous: bool = False) -> Task:
        return self._send(None if dest == PROC_NULL else snapshot(obj), dest, tag, synchronous)

    def _both(self, receive: Task, send: Callable[[], Task]) -> Task:
        try:
            parts = send().parts
        except BaseException:
            for part in receive.parts:
                part.cancel()
            raise
        receive.context, receive.is_receive = self._state, bool(receive.parts)
        receive.parts = (*receive.parts, *parts)
        return receive

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        if dest == PROC_NULL:
            return
        try:
            if (data := _plain(buf, False, 1)) is None:
                data = regions.whole(buf, writable=False).data
            self._wire.send(data, self._peer(dest), tag=tag)
        except plait.Error as error:
            raise self._report(error) from None

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        if source == PROC_NULL or (data := _plain(buf, True, 1)) is None:
            self._recv(buf, source, tag).finish(status)
            return
        found = None if status is None else plait.Status()
        try:
            peer = None if source == ANY_SOURCE else self._peer(source)
            self._wire.recv(data, peer, tag=None if tag == ANY_TAG else tag, status=found)
        except plait.Error as error:
            raise self._report(error) from None
        if status is not None:
            _describe(status, found, self._live)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(buf, dest, tag, True).finish(None)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send_copy(buf, dest, tag)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send(buf, dest, tag))

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send(buf, dest, tag, True))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send_copy(buf, dest, tag))

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return Request._of(self._recv(buf, source, tag))

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages._send, buf, dest, tag)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages._send, buf, dest, tag, True)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._persistent(Messages._send_copy, buf, dest, tag)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._persistent(Messages._recv, buf, source, tag)

    Rsend, Irsend, Rsend_init = Send, Isend, Send_init

    def _persistent(self, start: Callable[..., Task], buf: Any, *envelope: Any) -> Prequest:
        own, spec = Messages._of(self._live), regions.retained(buf)
        return Prequest._of(Persistent(lambda: start(own, spec, *envelope)))

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        data, out = _plain(sendbuf, False, 1), _plain(recvbuf, True, 1)
        if data is None or out is None or PROC_NULL in (dest, source):
            self._sendrecv(sendbuf, dest, sendtag, recvbuf, source, recvtag).finish(status)
            return
        found = None if status is None else plait.Status()
        tag = None if recvtag == ANY_TAG else recvtag
        try:
            to, peer = self._peer(dest), self._source(source)
            self._wire.sendrecv(data, to, out, peer, send_tag=sendtag, recv_tag=tag, status=found)
        except plait.Error as error:
            raise self._report(error) from None
        if status is not None:
            _describe(status, found, self._live)

    def _sendrecv(
        self, sendbuf: Any, dest: int, sendtag: int, recvbuf: Any, source: int, recvtag: int
    ) -> Task:
        receive = self._recv(recvbuf, source, recvtag)
        return self._both(receive, lambda: self._send(sendbuf, dest, sendtag))

    def _replace(self, buf: Any, dest: int, sendtag: int, source: int, recvtag: int) -> Task:
        copy = regions.whole(buf, writable=False).snapshot()
        return self._sendrecv(copy, dest, sendtag, buf, source, recvtag)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._of(self._sendrecv(sendbuf, dest, sendtag, recvbuf, source, recvtag))

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self._replace(buf, dest, sendtag, source, recvtag).finish(status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return Request._of(self._replace(buf, dest, sendtag, source, recvtag))

    def _probe(
        self, source: int, tag: int, status: Status | None, *, block: bool, claim: bool = False
    ) -> Any:
        """Return plait's status, None if nothing has come, or True for `PROC_NULL`."""
        if source == PROC_NULL:
            _from_nobody(status)
            return True
        try:
            peer, wanted = self._source(source), None if tag == ANY_TAG else tag
            found = self._wire.probe(peer, tag=wanted, block=block, claim=claim)
        except plait.Error as error:
            raise self._report(error) from None
        if found is not None and status is not None:
            _describe(status, found, self._live)
        return found

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=True) is not None

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=False) is not None

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        if dest == PROC_NULL:
            return
        try:
            self._wire.send_object(sendable(obj), self._peer(dest), tag=tag)
        except plait.Error as error:
            raise self._report(error) from error.__cause__

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            warnings.warn("recv needs no buffer, and ignores it", UserWarning, stacklevel=2)
        if source == PROC_NULL:
            _from_nobody(status)
            return None
        found = None if status is None else plait.Status()
        try:
            peer = None if source == ANY_SOURCE else self._peer(source)
            obj = self._wire.recv_object(peer, tag=None if tag == ANY_TAG else tag, status=found)
        except plait.Error as error:
            raise self._report(error) from error.__cause__
        if status is not None:
            _describe(status, found, self._live)
        return obj

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send_object(obj, dest, tag, True).finish(None)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send_object(obj, dest, tag)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send_object(obj, dest, tag))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return Request._of(self._send_object(obj, dest, tag, True))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        self._send_object(obj, dest, tag)
        return Request._of(Task(None))

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """The object may have any size, whatever `buf` is."""
        return Request._of(self._recv_object(source, tag))

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        send = self._send_object(sendobj, dest, sendtag)
        obj = self._recv_object(source, recvtag).finish(status)
        send.finish(None)
        return obj


Claim = tuple[Context | None, Any]
_NO_CLAIM: Claim = (None, None)


class Message(Reference[Claim]):
    """A message that a probe has claimed, so that no other receive can take it."""

    __slots__ = ()
    _ERROR_CLASS = ERR_UNKNOWN

    @classmethod
    def _claimed(cls, comm: Messages, found: Any) -> Self:
        return cls._of(_NO_CLAIM if found is True else (comm._live, found))

    @classmethod
    def Probe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        return cls._claimed(comm, comm._probe(source, tag, status, block=True, claim=True))

    @classmethod
    def Iprobe(
        cls,
        comm: Messages,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        found = comm._probe(source, tag, status, block=False, claim=True)
        return None if found is None else cls._claimed(comm, found)

    probe, iprobe = Probe, Iprobe

    def _take(self, receive: Callable[..., Task], *buf: Any) -> Task:
        context, found = self._live
        task = Task(None, is_receive=True)
        if context is not None:
            try:
                task = receive(context, *buf, None, message=found)
            except plait.Error as error:
                raise context.report(error) from None
        if self is not MESSAGE_NO_PROC:
            self._state = None
        return task

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self._take(_receive, buf).finish(status)

    def Irecv(self, buf: Any) -> Request:
        return Request._of(self._take(_receive, buf))

    def recv(self, status: Status | None = None) -> Any:
        return self._take(_receive_object).finish(status)

    def irecv(self) -> Request:
        return Request._of(self._take(_receive_object))


MESSAGE_NULL = Message._predefined("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._predefined("MESSAGE_NO_PROC", _NO_CLAIM)
