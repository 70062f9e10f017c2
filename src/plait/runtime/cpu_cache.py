"""Keeps this machine's measurement in the user's cache folder, so that one rank makes it, once."""

# ruff: noqa: PTH103, PTH105, PTH111, PTH117, PTH118, PTH120, PTH123 (pathlib loads slowly)

import contextlib
import fcntl
import json
import os
import time
import zlib
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from plait import _engine
from plait.cost.tuning import Cpu, KiB, MiB
from plait.errors import Error
from plait.runtime import cpu_measurement
from plait.runtime.cpu_measurement import CpuProfile
from plait.utils import logs

_VERSION = 1  # it goes up when the kernels or the trials change
_MEASURING_SECONDS = 0.24  # giving the memory back takes a little more
_WAITING_SECONDS = 0.28
_SETTLED_KEEPS_SECONDS = 7 * 24 * 3600
_UNSETTLED_KEEPS_SECONDS = 3600
_PROCESSOR_FIELDS = {"vendor_id", "cpu family", "model", "model name", "stepping", "cache size"}
_PROCESSOR_FIELDS |= {"CPU implementer", "CPU variant", "CPU part"}


class _Entry(NamedTuple):
    profile: CpuProfile
    is_fresh: bool


class CpuCache:
    def __init__(self, *, peer_memory: bool) -> None:
        self._peer_memory = peer_memory
        self._key = f"{_machine()}; peer memory: {peer_memory}"
        folder = os.environ.get("XDG_CACHE_HOME", "")
        folder = folder if os.path.isabs(folder) else os.path.expanduser("~/.cache")
        name = f"cpu-{_VERSION}-{zlib.crc32(self._key.encode()):08x}.json"
        self.path = os.path.join(folder, "plait", name) if os.path.isabs(folder) else ""
        self._entry = self._load()

    @property
    def profile(self) -> CpuProfile:
        """As last measured, or the defaults."""
        return self._entry.profile

    @property
    def is_due(self) -> bool:
        return bool(self.path) and not self._entry.is_fresh

    def refresh(self, cores: Sequence[int] | None) -> None:
        """Measures on these two cores if that is due, or sleeps while another process does.

        Nothing is measured that cannot be kept: every start would pay for it.
        """
        if not cores or not self.is_due:
            return
        began = time.monotonic()
        try:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                is_locked = _lock(lock, began + _WAITING_SECONDS)
                self._entry = self._load()
                if is_locked and not self._entry.is_fresh:
                    self._measure(cores, began + _MEASURING_SECONDS)
            finally:
                os.close(lock)
        except (OSError, MemoryError, Error) as error:
            logs.debug("the ways of copying are not measured: %s", error)

    def _measure(self, cores: Sequence[int], deadline: float) -> None:
        from plait.runtime.free_memory import free_bytes

        if time.monotonic() > deadline or free_bytes() < 4 * cpu_measurement.MEMORY_BYTES:
            return
        draft = f"{self.path}.new"  # the lock's holder alone writes it
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "w") as file:
            file.write("\n")
            file.flush()  # a full disk shows before the time is spent
            contests = cpu_measurement.Contests(cores, deadline)
            profile = cpu_measurement.measure(contests, peer_memory=self._peer_memory)
            self._entry = _Entry(profile, True)
            stored = {
                "version": _VERSION,
                "key": self._key,
                "time": time.time(),
                "settled": contests.are_settled,
                "uncached_copy": profile.uncached_copy.name,
                "cached_copy": profile.cached_copy.name,
                "copies_after_reducing": profile.copies_after_reducing,
                **profile.cpu._asdict(),
            }
            json.dump(stored, file, indent=2)
        os.replace(draft, self.path)

    def _load(self) -> _Entry:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, ArithmeticError):
            stored = json.loads(_read(self.path))
            cpu = Cpu(
                int(stored["uncached_from_bytes"]),
                int(stored["cached_message_bytes"]),
                bool(stored["stages_slowly"]),
                bool(stored["stages_cached_slowly"]),
            )
            profile = CpuProfile(
                _engine.CopyMethod[stored["uncached_copy"]],
                _engine.CopyMethod[stored["cached_copy"]],
                bool(stored["copies_after_reducing"]),
                cpu,
            )
            if (stored["version"], stored["key"]) == (_VERSION, self._key) and _is_sound(profile):
                keeps = _SETTLED_KEEPS_SECONDS if stored["settled"] else _UNSETTLED_KEEPS_SECONDS
                return _Entry(profile, abs(time.time() - stored["time"]) < keeps)
        return _Entry(CpuProfile(), False)


def _is_sound(profile: CpuProfile) -> bool:
    return (
        MiB <= profile.cpu.uncached_from_bytes <= 1024 * MiB
        and profile.cpu.cached_message_bytes in (128 * KiB, 256 * KiB)
        and "non_temporal" not in profile.cached_copy.name
    )


def _lock(descriptor: int, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        else:
            return True


def _read(path: str) -> str:
    """The start of a file, or nothing. It is too short to nest deeply enough to trouble `json`."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 900).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


@cache
def _machine() -> str:
    """What the speed of a copy depends on. Like hosts that share a home share a measurement."""
    fields = (line.partition(":") for line in _read("/proc/cpuinfo").split("\n\n")[0].splitlines())
    processor = [value.strip() for name, _, value in fields if name.strip() in _PROCESSOR_FIELDS]
    huge_pages = _read("/sys/kernel/mm/transparent_hugepage/enabled").strip()
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION")
    except (OSError, ValueError):
        libc = "not glibc"
    system = os.uname()
    facts = system.machine, *processor, f"{os.cpu_count()} cores", _engine.KERNELS, system.release
    return "; ".join(map(str, (*facts, libc, huge_pages)))
