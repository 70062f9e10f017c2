"""The secret of a job that spans hosts and was given none: a file in the home that they share.

To change the key, delete the file while no job is starting.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path

from plait.errors import UsageError

_NAME = ".plait-key"
_KEY_BYTES = 32
_MAX_FILE_BYTES = 4096
_CACHE_SECONDS = 3.0  # NFS may remember for a while that a file was not there


def secret(*, make: bool = True) -> str:
    """Return the user's key, which is made on first use. Without `make`, it is empty until then."""
    where = f"~/{_NAME}"
    try:
        if not (path := Path(where).expanduser()).is_absolute():
            raise RuntimeError("HOME is not an absolute path")
        where = str(path)
        with contextlib.suppress(FileNotFoundError):
            return _read(path)
        return _make(path) if make else ""
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"init: a job that spans hosts needs a secret, and the key file {where} cannot serve: "
            f"{getattr(error, 'strerror', None) or error}. "
            "Set PLAIT_SECRET to the same long random text on all ranks"
        ) from None


def _read(path: Path) -> str:
    # Without O_NONBLOCK, a pipe of that name would hang the job.
    with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise RuntimeError("it is not a regular file")
        if status.st_uid != os.geteuid():
            raise RuntimeError(f"it belongs to another user, uid {status.st_uid}")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise RuntimeError(
                f"its mode, {stat.S_IMODE(status.st_mode):o}, lets others at it; "
                "delete it, and plait makes a private one"
            )
        key = file.read(_MAX_FILE_BYTES).strip()
    if len(key) < _KEY_BYTES:
        raise RuntimeError("it is too short for a key; delete it, and plait makes another")
    return os.fsdecode(key)


def _make(path: Path) -> str:
    """Of ranks that race, one links its finished draft into place, and all read that one."""
    draft = path.with_name(f"{_NAME}.{os.urandom(8).hex()}")
    try:
        with open(draft, "xb", opener=lambda name, how: os.open(name, how, 0o600)) as file:
            file.write(os.urandom(_KEY_BYTES).hex().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    deadline = time.monotonic() + _CACHE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            return _read(path)
        time.sleep(0.05)
    return _read(path)
