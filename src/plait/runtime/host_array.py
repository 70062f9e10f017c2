"""`Group.shared`: one array for the ranks of each host.

A host's first rank makes the memory and posts its descriptor to a socket of each of the others.
No rank ever waits on a socket. All waiting is in the group's own calls, which notice a death.
"""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from plait import _engine
from plait.calls.dtypes import named_dtype
from plait.calls.operands import Array
from plait.errors import Error, MismatchError, UsageError
from plait.runtime.free_memory import free_bytes
from plait.runtime.job import Job
from plait.utils import memfd

_TEXT_BYTES = 200
_TOKEN_BYTES = 16
# A socket's name is there for all to see. The token, which comes with the descriptor, is not.
_TERMS = np.dtype(
    [
        ("digest", "V16"),
        ("text", f"S{_TEXT_BYTES}"),
        ("socket", "S48"),
        ("token", f"V{_TOKEN_BYTES}"),
    ]
)
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Participant(NamedTuple):
    """What is needed of the group."""

    job: Job
    members: Sequence[int]
    rank: int
    communicator: _engine.Communicator
    allgather: Callable[[Array], Array]


def create(group: Participant, shape: Any, dtype: Any) -> Array:
    model = _model(shape, dtype)
    try:
        with ExitStack() as opened:
            return _Handover(group, model, opened).run()
    except (Error, MemoryError):
        raise
    except BaseException:  # such as Ctrl-C between two steps, which leaves the ranks out of step
        group.communicator.abort([group.rank], "interrupted")
        raise


def _model(shape: Any, dtype: Any) -> Array:
    """An array with the shape and dtype that `np.zeros` would give, and no memory to speak of."""
    try:
        if isinstance(dtype, str) and dtype.startswith(("bfloat16", "float8")):
            dtype = named_dtype(dtype, 0)
        item = np.empty((), dtype)
        extents = tuple(shape) if np.iterable(shape) else (shape,)
        model = np.broadcast_to(item, extents + item.shape)
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise UsageError(f"no array has shape {shape!r} and dtype {dtype!r}: {error}") from None
    if model.dtype.hasobject:
        raise UsageError(f"dtype {model.dtype} holds Python objects, which ranks cannot share")
    return model


class _Handover:
    """One rank's part in one call."""

    def __init__(self, group: Participant, model: Array, opened: ExitStack) -> None:
        self._group = group
        self._model = model
        self._opened = opened
        self._problem = ""
        self._call = f"shared(shape={model.shape}, dtype={model.dtype})"
        # Where the ranks really run, whatever a topology file says.
        hosts = group.job.assumed_topology(group.members).hosts
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[group.rank]]

    def run(self) -> Array:
        first, *others = self._neighbours
        is_first = self._group.rank == first
        name = f"plait-array-{os.urandom(16).hex()}".encode()
        if not is_first:
            with self._noting_failure():
                listener = self._listen(name)
        terms = self._compare_terms(name)
        if not self._model.nbytes:
            return np.zeros(self._model.shape, self._model.dtype)
        self._raise_any_failure()
        token = terms["token"][first].tobytes()

        if is_first:
            with self._noting_failure():
                descriptor = self._allocate()
                for rank in others:
                    _post(descriptor, terms["socket"][rank], token, rank)
        self._raise_any_failure()

        # In a list that is emptied, so that the traceback of an error does not hold the memory.
        mapped: list[Array] = []
        self._opened.callback(mapped.clear)
        with self._noting_failure():
            if not is_first:
                descriptor = self._collect(listener, token)
            mapped.append(_engine.map_host_memory(descriptor, self._model.nbytes))
        self._raise_any_failure()
        return np.ndarray(self._model.shape, self._model.dtype, mapped[0])

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError, Error) as error:
            self._problem = getattr(error, "strerror", "") or str(error) or "out of memory"

    def _raise_any_failure(self) -> None:
        own = np.array([self._problem.encode(errors="replace")], f"S{_TEXT_BYTES}")
        for rank, problem in enumerate(self._group.allgather(own)):
            if problem:
                host = self._group.job.peers[self._group.members[rank]].hostname
                raise Error(
                    f"{self._call}: rank {rank} on host {host} cannot get {self._model.nbytes} "
                    f"bytes of shared memory: {problem.decode(errors='replace')}"
                )

    def _compare_terms(self, socket_name: bytes) -> Array:
        text = self._call.encode(errors="replace")
        digest = hashlib.blake2b(text, digest_size=16).digest()
        own = np.array([(digest, text, socket_name, os.urandom(_TOKEN_BYTES))], _TERMS)
        terms = self._group.allgather(own)
        if len(differing := np.flatnonzero(terms["digest"] != terms["digest"][0])):
            calls = (
                f"rank {rank} called {terms['text'][rank].decode(errors='replace')}"
                for rank in (0, differing[0])
            )
            raise MismatchError(f"the ranks disagree about a shared array: {', but '.join(calls)}")
        return terms

    def _listen(self, name: bytes) -> socket.socket:
        listener = self._opened.enter_context(socket.socket(socket.AF_UNIX))
        listener.setblocking(False)
        listener.bind(b"\0" + name)
        listener.listen()
        return listener

    def _allocate(self) -> int:
        size = self._model.nbytes
        # The kernel would not refuse too much: it would kill a process.
        if size > (free := free_bytes()):
            raise OSError(errno.ENOMEM, f"only {free} bytes are free")
        descriptor = memfd.create("plait-host-array")
        self._opened.callback(os.close, descriptor)
        os.posix_fallocate(descriptor, 0, size)  # now, so that no later write can fail
        memfd.seal_size(descriptor)
        return descriptor

    def _collect(self, listener: socket.socket, token: bytes) -> int:
        """The first rank has posted already, so its connection is among those that wait."""
        while True:
            connection, _ = listener.accept()
            with connection, suppress(BlockingIOError, ConnectionError):
                if not _is_own_user(connection):
                    continue
                connection.setblocking(False)
                message, descriptors, _, _ = socket.recv_fds(connection, _TOKEN_BYTES, 1)
                for descriptor in descriptors:
                    self._opened.callback(os.close, descriptor)
                    os.set_inheritable(descriptor, False)
                if message == token:
                    if not descriptors:  # the kernel drops one that there is no room for
                        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                    return descriptors[0]


def _post(descriptor: int, name: bytes, token: bytes, rank: int) -> None:
    # This fails if the rank has died, and the next step then raises `PeerError`.
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(b"\0" + name)
        if not _is_own_user(connection):
            raise OSError(errno.EACCES, f"rank {rank} belongs to another user")
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
        connection.sendmsg([token], [rights], socket.MSG_NOSIGNAL)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user == os.geteuid()
