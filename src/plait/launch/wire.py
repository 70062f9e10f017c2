"""The bytes of a rendezvous: lists of fields, and the proof that their writer has the secret."""

from __future__ import annotations

import os
import socket
import struct

from plait import _engine

LENGTH = struct.Struct("<I")
NONCE_BYTES = 32
GREETING = b"plait rendezvous 2\n"
ADMITTED, NEWS, VERDICT = b"admitted", b"n", b"v"
ANSWER_SECONDS = 5.0  # to connect, or to be greeted, before trying afresh
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Malformed(ValueError):
    """These bytes were not written by a rank of this job."""


class WrongSecret(Malformed):
    """These bytes were sealed with another secret, or with none."""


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


def parts(message: bytes) -> tuple[bytes, bytes]:
    """The tag and the body of a sealed message."""
    if len(fields := unpack(message)) != 2:
        raise Malformed("not a sealed message")
    return fields[0], fields[1]


def nonce() -> bytes:
    return os.urandom(NONCE_BYTES)


def local_name(challenge: bytes) -> str:
    """The abstract Unix socket at which rank 0 receives the ranks of its own host."""
    return f"\0plait-init-{challenge.hex()}"


def is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Seal:
    """Authenticates the messages of one rendezvous, which rank 0's fresh challenge sets apart."""

    def __init__(self, secret: str, challenge: bytes) -> None:
        self._secret = os.fsencode(secret)
        # The engine's HMAC takes a key of one length. Python's would load OpenSSL, which is slow.
        self._key = _engine.hmac(bytes(NONCE_BYTES), self._secret)
        self.challenge = challenge

    def _tag(self, purpose: str, body: bytes) -> bytes:
        if not self._secret:
            return b""
        return _engine.hmac(self._key, pack("plait", purpose, self.challenge, body))

    def close(self, purpose: str, body: bytes) -> bytes:
        return pack(self._tag(purpose, body), body)

    def open(self, purpose: str, message: bytes) -> bytes:
        tag, body = parts(message)
        if self._secret:
            if len(tag) == NONCE_BYTES and _engine.same_digest(tag, self._tag(purpose, body)):
                return body
        elif not tag:
            return body
        raise WrongSecret("its secret differs")

    def job_key(self, salt: bytes) -> bytes:
        """Derive the key from the secret; without one, rank 0's random salt is the key."""
        return self._tag("key", salt) or salt
