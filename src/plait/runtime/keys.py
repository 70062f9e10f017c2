"""Keys, each of 32 bytes, and the library that they are used with."""

import os
from _blake2 import blake2b  # hashlib would load OpenSSL, which a job on one host does without
from importlib.machinery import PathFinder

from plait import _engine

KEY_BYTES = 32

# Python's own OpenSSL is there even where the system has none, and is often newer.
if (_spec := PathFinder.find_spec("_ssl")) and _spec.origin:
    _engine.prefer_openssl(_spec.origin)


def fresh() -> bytes:
    return os.urandom(KEY_BYTES)


def derive(key: bytes, label: bytes) -> bytes:
    """A key for one use. It tells nothing of `key`, or of the key for another label."""
    return blake2b(label, key=key, digest_size=KEY_BYTES).digest()


def of_secret(secret: str, use: bytes) -> bytes:
    return derive(blake2b(os.fsencode(secret), person=b"plait secret").digest(), use)
