"""The bytes of a rendezvous: lists of fields, and the proof that their writer has the secret."""

from __future__ import annotations

import os
import struct

from plait import _engine

LENGTH = struct.Struct("<I")
NONCE_BYTES = 32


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


def nonce() -> bytes:
    return os.urandom(NONCE_BYTES)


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
        if len(fields := unpack(message)) != 2:
            raise Malformed("not a sealed message")
        tag, body = fields
        if self._secret:
            if len(tag) == NONCE_BYTES and _engine.same_digest(tag, self._tag(purpose, body)):
                return body
        elif not tag:
            return body
        raise WrongSecret("its secret differs")

    def job_key(self, salt: bytes) -> bytes:
        """Derive the key from the secret; without one, rank 0's random salt is the key."""
        return self._tag("key", salt) or salt
