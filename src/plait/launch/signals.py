"""Passing a launcher's signals on to its ranks, once each, and giving them time to save.

Each rank has a session of its own, so what a terminal sends reaches the launcher alone. But Slurm
and systemd signal every process of a job, and a second copy would interrupt a rank's handler. So
a witness, an idle process that looks like a rank, reports what it gets: that is not passed on.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from plait.launch.processes import Processes

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)
SAVE_SECONDS = 30.0
_ECHO_SECONDS = 0.1  # `timeout` and a closing terminal send their signal twice
_SWEEP_SECONDS = 0.25  # for a scheduler to reach every process

# It starts with the signals blocked, so that none kills it before it has its handlers.
_WITNESS = f"""
import os, signal
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in {[*map(int, PASSED_ON)]}:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.read(0, 1)
"""


class _Arrival(NamedTuple):
    number: int
    time: float


class Signals:
    """A context that catches these signals. Only the main thread can name any."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.ending = 0
        """The signal that ends the job, once one has come."""
        self._numbers = list(numbers)
        self._previous: dict[int, Any] = {}
        self._saving_until = -math.inf
        self._latest: dict[int, float] = {}
        self._unsent: deque[_Arrival] = deque()
        self._witnessed: list[_Arrival] = []
        self._reports: int | None = None

    def __enter__(self) -> Self:
        for number in self._numbers:
            self._previous[number] = signal.signal(number, lambda caught, _: self.catch(caught))
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def ranks_may_save(self) -> bool:
        """Whether a signal came so lately that the ranks must be left alone."""
        return time.monotonic() < self._saving_until

    @property
    def time_is_up(self) -> bool:
        return bool(self.ending) and not self.ranks_may_save

    def catch(self, number: int) -> None:
        now = time.monotonic()
        if now - self._latest.get(number, -math.inf) < _ECHO_SECONDS:
            return
        self._latest[number] = now
        if self.ending and number == signal.SIGINT:
            self._saving_until = -math.inf
            return
        self._unsent.append(_Arrival(number, now))
        if not self.ending:
            self._saving_until = now + _SWEEP_SECONDS + SAVE_SECONDS
            self.ending = number if number in ENDING else 0

    @contextlib.contextmanager
    def witness(self, command: Sequence[str]) -> Iterator[None]:
        """Enter once the ranks have started. With their command, `pkill -f` finds all or none."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with process:
            try:
                assert process.stdout is not None
                self._reports = process.stdout.fileno()
                os.set_blocking(self._reports, False)
                yield
            finally:
                self._reports = None
                process.kill()

    def pass_on(self, processes: Processes) -> None:
        """Send the ranks what they have not had. Call it many times a second."""
        now = time.monotonic()
        if self._reports is not None:
            with contextlib.suppress(BlockingIOError):
                self._witnessed += [_Arrival(n, now) for n in os.read(self._reports, 256)]
        while self._unsent and now >= self._unsent[0].time + _SWEEP_SECONDS:
            arrival = self._unsent.popleft()
            if not self._was_witnessed(arrival):
                processes.signal(arrival.number)
            if arrival.number in ENDING:
                processes.signal(signal.SIGCONT)

    def _was_witnessed(self, arrival: _Arrival) -> bool:
        earliest = arrival.time - _SWEEP_SECONDS
        self._witnessed = [each for each in self._witnessed if each.time >= earliest]
        for each in self._witnessed:
            if each.number == arrival.number:
                self._witnessed.remove(each)
                return True
        return False
