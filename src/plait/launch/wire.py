"""The bytes of a rendezvous: lists of fields, and the TLS sessions that carry them."""

from __future__ import annotations

from collections.abc import Callable

from plait import _engine
from plait.runtime import keys
from plait.runtime.channel import LENGTH

NAME_BYTES = 16
GREETING = b"plait rendezvous 3\n"
ADMITTED, NEWS, VERDICT = b"admitted", b"n", b"v"
ANSWER_SECONDS = 5.0  # to connect, or to be greeted, before trying afresh
_KEY_NAME = "plait rendezvous"


class Malformed(ValueError):
    """These bytes were not written by a rank of this job."""


def pack(*fields: bytes | str | float) -> bytes:
    encoded = (f if isinstance(f, bytes) else str(f).encode(errors="replace") for f in fields)
    return b"".join(LENGTH.pack(len(field)) + field for field in encoded)


def unpack(data: bytes) -> list[bytes]:
    fields, start = [], 0
    while start < len(data):
        body = start + LENGTH.size
        if body > len(data) or (end := body + LENGTH.unpack_from(data, start)[0]) > len(data):
            raise Malformed("a field runs past the end of its message")
        fields.append(data[body:end])
        start = end
    return fields


def local_name(name: bytes) -> str:
    """The abstract Unix socket at which rank 0 receives the ranks of its own host."""
    return f"\0plait-init-{name.hex()}"


def key_of(secret: str) -> bytes:
    """Anybody knows that of the empty secret. TLS then keeps out listeners, and nobody else."""
    return keys.of_secret(secret, b"rendezvous")


def client(secret: str) -> _engine.TlsSession:
    return _engine.TlsSession.client(_KEY_NAME, key_of(secret))


def server(secret: Callable[[], str]) -> _engine.TlsSession:
    """`secret` is called once the client has shown itself to be plait's."""
    return _engine.TlsSession.server(
        lambda name: key_of(secret()) if name == _KEY_NAME.encode() else None
    )
