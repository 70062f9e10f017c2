"""What a rank can learn about, and do to, its own process."""

import contextlib
import ctypes
import gc
import logging
import os
import re
import signal
import struct
import time
from pathlib import Path

from support.job import PATIENCE


def until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def die(_group=None):
    os.kill(os.getpid(), signal.SIGKILL)


def signal_after(seconds, number):
    """Have the kernel send the signal, which needs no GIL and reaches a stopped process.

    Return what cancels it.
    """
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = struct.pack("Pii48x", 0, number, 0)  # a sigevent with SIGEV_SIGNAL
    once = struct.pack("4l", 0, 0, *divmod(max(1, int(seconds * 1e9)), 10**9))
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) or (
        library.timer_settime(timer, 0, once, None)
    ):
        raise OSError(ctypes.get_errno(), "cannot set a timer")
    return lambda: library.timer_delete(timer)


def memory(field="VmRSS"):
    gc.collect()
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def threads():
    return len(list(Path("/proc/self/task").iterdir()))


def descriptors(pid="self"):
    """What each open descriptor refers to."""
    targets = []
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(link.readlink()))
    return targets


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:")


@contextlib.contextmanager
def logged_warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("plait").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("plait").removeHandler(handler)
