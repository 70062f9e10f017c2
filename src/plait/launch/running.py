"""Run a command as the ranks of a local job, and relay what they print."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from plait.launch.processes import POLL_SECONDS, STOP_SECONDS, Processes, describe_exit

Output = Callable[[int, bool, bytes], None]  # a rank, whether on standard error, and one line

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")
_LONGEST_LINE = 1 << 20
_SETTLE_SECONDS = 0.3  # for the rank that failed first to finish exiting
_DRAIN_SECONDS = 1.0  # a rank's child may keep its pipes open for ever


class _Relay:
    """Reads the ranks' pipes and hands on whole lines, so that ranks never share one."""

    def __init__(self, processes: Processes, output: Output) -> None:
        self._output = output
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[tuple[int, bool], bytes] = {}
        self._pipes = contextlib.ExitStack()
        for rank, process in enumerate(processes.started):
            for is_error, pipe in ((False, process.stdout), (True, process.stderr)):
                if pipe is not None:
                    self._pipes.enter_context(pipe)
                    self._selector.register(pipe, selectors.EVENT_READ, (rank, is_error))

    def pump(self, seconds: float) -> bool:
        """Relay what comes within `seconds`, and return whether anything did."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if not (data := os.read(key.fd, 1 << 16)):
                self._selector.unregister(key.fileobj)
            data = self._unfinished.pop(key.data, b"") + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            rank, is_error = key.data
            for line in _LINE.findall(data[:end]):
                self._output(rank, is_error, line)
            if len(data) - end > _LONGEST_LINE:
                self._output(rank, is_error, data[end:] + b"\n")
            elif data[end:]:
                self._unfinished[key.data] = data[end:]
        return bool(ready)

    def close(self) -> None:
        with self._selector, self._pipes:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while self.pump(0) and time.monotonic() < deadline:
                pass
            for (rank, is_error), rest in self._unfinished.items():
                self._output(rank, is_error, rest + b"\n")


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_ranks(
    command: Sequence[str],
    size: int,
    *,
    output: Output,
    notice: Callable[[str], None],
    bind: bool = False,
    keep_going: bool = False,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Return the first failing rank's status as a shell would, or 0. Call from the main thread."""
    variables = {"PYTHONUNBUFFERED": "1", **(variables or {})}
    with _catching_signals() as caught, Processes(size, bind=bind) as processes:
        for rank in range(size):
            stdin = subprocess.DEVNULL if rank else None
            processes.start(
                command, variables, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
        with contextlib.closing(_Relay(processes, output)) as relay:
            status = _watch(processes, relay, caught, keep_going, notice)
            # Keep reading while they stop: a rank's last words may fill its pipe.
            signals_seen, deadline = len(caught), time.monotonic() + STOP_SECONDS
            processes.signal(caught[0] if caught else signal.SIGTERM)
            while (
                processes.running() and len(caught) == signals_seen and time.monotonic() < deadline
            ):
                relay.pump(POLL_SECONDS)
            processes.signal(signal.SIGKILL)
    return 128 + caught[0] if caught else status


def _watch(
    processes: Processes,
    relay: _Relay,
    caught: list[int],
    keep_going: bool,
    notice: Callable[[str], None],
) -> int:
    running, settled = dict(enumerate(processes.started)), float("inf")
    first_failures: list[int] = []
    while running and not caught and (keep_going or time.monotonic() < settled):
        relay.pump(POLL_SECONDS)
        for rank, process in list(running.items()):
            if (code := process.poll()) is not None:
                del running[rank]
            if code:
                relay.pump(0)
                notice(f"rank {rank} (pid {process.pid}) {describe_exit(code)}")
                settled = min(settled, time.monotonic() + _SETTLE_SECONDS)
                if time.monotonic() < settled:
                    first_failures.append(code if code > 0 else 128 - code)
    if running:
        notice(f"stopping the {len(running)} still running")
    # A rank's failure raises PeerError in its peers, who may then exit (with 1) before it does.
    return min(first_failures, key=lambda status: status == 1, default=0)
