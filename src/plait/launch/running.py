"""Run a command as this host's ranks of a job, and relay what they print."""

from __future__ import annotations

import contextlib
import math
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from plait.launch.nodes import ONLY_NODE, Node
from plait.launch.processes import POLL_SECONDS, STOP_SECONDS, Processes, describe_exit
from plait.launch.respawning import Respawner
from plait.launch.signals import PASSED_ON, SAVE_SECONDS, Signals

Output = Callable[[int, bool, bytes], None]  # a rank, whether on standard error, and one line

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")
_LONGEST_LINE = 1 << 20
_SETTLE_SECONDS = 0.3  # for the rank that failed first to finish exiting
_DRAIN_SECONDS = 1.0  # a rank's child may keep its pipes open for ever


class _Relay:
    """Reads the ranks' pipes and hands on whole lines, so that ranks never share one."""

    def __init__(self, output: Output, notice: Callable[[str], None]) -> None:
        self.error: OSError | None = None
        """The first failure to write. The pipes are read all the same, so that ranks can save."""
        self._output = self._guarded(output)
        self.notice = self._guarded(notice)
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[selectors.SelectorKey, bytes] = {}

    def watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        for is_error, pipe in ((False, process.stdout), (True, process.stderr)):
            if pipe is not None:
                self._selector.register(pipe, selectors.EVENT_READ, (rank, is_error, pipe))

    def _guarded(self, write: Callable[..., None]) -> Callable[..., None]:
        def guarded(*what: object) -> None:
            try:
                write(*what)
            except OSError as error:
                self.error = self.error or error

        return guarded

    @property
    def has_writers(self) -> bool:
        return bool(self._selector.get_map())

    def pump(self, seconds: float) -> bool:
        """Relay what comes within `seconds`, and return whether anything did."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if not (data := os.read(key.fd, 1 << 16)):
                self._forget(key)
                continue
            data = self._unfinished.pop(key, b"") + data
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            rank, is_error, _ = key.data
            for line in _LINE.findall(data[:end]):
                self._output(rank, is_error, line)
            if len(data) - end > _LONGEST_LINE:
                self._output(rank, is_error, data[end:] + b"\n")
            elif data[end:]:
                self._unfinished[key] = data[end:]
        return bool(ready)

    def _forget(self, key: selectors.SelectorKey) -> None:
        rank, is_error, pipe = key.data
        self._selector.unregister(pipe)
        pipe.close()
        if rest := self._unfinished.pop(key, b""):
            self._output(rank, is_error, rest + b"\n")

    def close(self) -> None:
        with self._selector:
            deadline = time.monotonic() + _DRAIN_SECONDS
            while self.pump(0) and time.monotonic() < deadline:
                pass
            for key in list(self._selector.get_map().values()):
                self._forget(key)


def run_ranks(
    command: Sequence[str],
    size: int,
    *,
    output: Output,
    notice: Callable[[str], None],
    bind: bool = False,
    keep_going: bool = False,
    respawns: int = 0,
    node: Node = ONLY_NODE,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Return the job's status as a shell would give it. Call from the main thread."""
    variables = {"PYTHONUNBUFFERED": "1", **(variables or {})}
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in PASSED_ON if not (number == signal.SIGHUP and under_nohup)]
    with (
        Signals(numbers) as signals,
        contextlib.closing(Respawner(respawns)) as respawner,
        Processes(size, bind=bind, node=node) as processes,
        contextlib.closing(_Relay(output, notice)) as relay,
    ):
        job = _Job(command, variables, processes, relay, signals, respawner)
        for rank in range(processes.first_rank, processes.first_rank + size):
            job.start(rank)
        with signals.witness(command):
            status = job.run(keep_going)
    if relay.error is not None and not signals.ending:
        raise relay.error
    return status


class _Job:
    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        processes: Processes,
        relay: _Relay,
        signals: Signals,
        respawner: Respawner,
    ) -> None:
        self._command, self._variables, self._respawner = command, variables, respawner
        self._processes, self._relay, self._signals = processes, relay, signals
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._unmended: dict[int, int] = {}
        """The status with which each rank that is started again has last failed."""
        self._is_short_of_a_rank = False
        self._first_failures: list[int] = []
        self._settled = math.inf

    def start(self, rank: int) -> None:
        self._running[rank] = self._processes.start(
            self._command,
            {**self._variables, **self._respawner.variables(rank)},
            rank=rank,
            stdin=subprocess.DEVNULL if rank else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._relay.watch(rank, self._running[rank])

    def run(self, keep_going: bool) -> int:
        signals, respawner = self._signals, self._respawner
        while (self._running or respawner.due) and not self._must_end(keep_going):
            for rank in respawner.take_due():
                self.start(rank)
            self._step(may_respawn=True)
            self._end_the_stranded()
        if self._running and not signals.ending:
            self._stop_the_rest()
        if signals.ending:
            self._let_ranks_save()
        self._processes.signal(signal.SIGKILL)
        # A rank's failure raises PeerError in its peers, who may then exit (with 1) before it does.
        failure = min(self._first_failures, key=lambda status: status == 1, default=0)
        if signals.ending and (signals.ending == signal.SIGINT or not 1 < failure < 128):
            return 128 + signals.ending
        return failure

    def _must_end(self, keep_going: bool) -> bool:
        if self._signals.ending:
            return True
        if keep_going and self._relay.error is None:
            return False
        return time.monotonic() >= self._settled and not self._signals.ranks_may_save

    def _step(self, *, may_respawn: bool = False) -> None:
        self._relay.pump(POLL_SECONDS)
        self._signals.pass_on(self._processes)
        if self._signals.ending:
            # A shell script dies at once, and leaves behind the program that has something to save.
            self._processes.follow_children()
        for rank, process in list(self._running.items()):
            if (code := process.poll()) is None:
                continue
            del self._running[rank]
            if code and -code != self._signals.ending:
                self._relay.pump(0)
                self._relay.notice(f"rank {rank} (pid {process.pid}) {describe_exit(code)}")
                status = code if code > 0 else 128 - code
                is_wanted = may_respawn and not self._signals.ending
                if is_wanted and self._respawner.takes(rank, self._relay.notice):
                    self._processes.kill_family(rank)
                    self._unmended[rank] = status
                    continue
                if self._signals.ending or time.monotonic() < self._settled:
                    self._first_failures.append(status)
            self._is_short_of_a_rank = True
        if self._first_failures or self._relay.error is not None:
            self._settled = min(self._settled, time.monotonic() + _SETTLE_SECONDS)

    def _end_the_stranded(self) -> None:
        """They wait for all ranks to start afresh, which one that has ended never will."""
        for rank in self._respawner.stranded() & self._running.keys():
            if self._is_short_of_a_rank:
                self._relay.notice(f"the job has ended without rank {rank}")
                self._processes.kill_family(rank)
                del self._running[rank]
                self._first_failures.append(self._unmended[rank])

    def _stop_the_rest(self) -> None:
        if self._relay.error is None:
            self._relay.notice(f"stopping the {len(self._running)} still running")
        self._running.clear()  # how they end says nothing more
        self._processes.signal(signal.SIGTERM)
        self._processes.signal(signal.SIGCONT)
        deadline = time.monotonic() + STOP_SECONDS
        # Keep reading while they stop: a rank's last words may fill its pipe.
        while self._processes.running() and time.monotonic() < deadline:
            if self._signals.ending:
                return
            self._step()

    def _let_ranks_save(self) -> None:
        processes, relay = self._processes, self._relay
        name = signal.Signals(self._signals.ending).name
        relay.notice(f"{name}: the ranks have {SAVE_SECONDS:g} s to exit; Ctrl-C kills them")
        self._step()
        while (processes.children_running() and relay.has_writers) or processes.running():
            if self._signals.time_is_up:
                relay.notice("killing the ranks that are left")
                break
            self._step()
        self._step()  # for the status of the last to exit
