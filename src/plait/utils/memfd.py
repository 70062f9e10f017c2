"""Files in memory. conda's Pythons lack `os.memfd_create` and the seals, so this asks the libc."""

import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS = 1033
_SEAL_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


def create(name: str) -> int:
    import ctypes  # `import plait` must be quick

    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def seal_size(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SEALS | _SEAL_SHRINK | _SEAL_GROW)
