"""Both sides of `spawn`: the parent that gathers outcomes, and the rank that reports one."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

from plait.errors import Error, MismatchError, PeerError, UsageError
from plait.launch import shipping
from plait.launch.environment import whole_number
from plait.launch.joining import init
from plait.launch.launchers import MAX_SIZE
from plait.launch.processes import POLL_SECONDS, Processes, describe_exit
from plait.launch.signals import PASSED_ON, Signals
from plait.runtime.settings import resolve

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from plait.launch.workers import serve; serve(int(sys.argv[1]))"
)
_ROOT_CAUSE_SECONDS = 1.0
_EXIT_SECONDS = 30.0  # for exit handlers, once every rank has reported


class _Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    is_symptom: bool = False  # an error that another rank's failure may have caused


def run_workers(
    work: Callable[..., Any],
    n: int,
    args: tuple[Any, ...],
    keep_going: bool,
    settings: Mapping[str, Any],
) -> list[Any]:
    if not callable(work):
        raise UsageError(f"spawn: work={work!r} is not callable")
    n = whole_number("n", n, 1, MAX_SIZE)
    resolve(settings)
    try:
        task = shipping.dumps((work, args, dict(settings), sys.argv))
    except Exception as error:
        raise UsageError(f"spawn: cannot pickle the function or its arguments: {error}") from error
    signals = Signals(_unhandled_signals())
    with signals, contextlib.ExitStack() as pipes, Processes(n) as processes:
        pending = {rank: pipes.enter_context(_start(processes)) for rank in range(n)}
        with signals.witness(_command(0)):
            for connection in pending.values():
                with contextlib.suppress(OSError):  # its death is reported below
                    connection.send_bytes(task)
            try:
                outcomes = _gather(processes, signals, pending, keep_going)
            except (KeyboardInterrupt, SystemExit) as stop:  # from a handler of the caller's
                signals.catch(signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT)
                _gather(processes, signals, pending, keep_going)
                raise
    if signals.ending:
        signal.raise_signal(signals.ending)  # for its usual effect, now that the ranks are gone
        sys.exit(128 + signals.ending)  # a container's first process is immune to it
    failures = [outcome for outcome in outcomes.values() if outcome.error is not None]
    failures.sort(key=lambda outcome: outcome.is_symptom)
    if failures and failures[0].error is not None and not keep_going:
        raise failures[0].error
    return [o.value if o.error is None else o.error for _, o in sorted(outcomes.items())]


def _unhandled_signals() -> list[int]:
    """Those that would end the caller. The ones that it handles or ignores stay its own."""
    if threading.current_thread() is not threading.main_thread():
        return []
    # Unlike `signal.getsignal`, this sees handlers that C code has set, as faulthandler does.
    handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return [
        number
        for number in PASSED_ON
        if not handler_of(number) or signal.getsignal(number) is signal.default_int_handler
    ]


def _command(descriptor: int) -> list[str]:
    return [sys.executable, "-c", _BOOTSTRAP, str(descriptor), *map(str, sys.path)]


def _start(processes: Processes) -> Connection:
    ours, theirs = Pipe()
    with theirs:
        command = _command(theirs.fileno())
        # Unbuffered, so that what a rank printed is not lost when it is stopped.
        variables = {"PYTHONUNBUFFERED": "1"}
        processes.start(command, variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return ours


def _gather(
    processes: Processes, signals: Signals, pending: dict[int, Connection], keep_going: bool
) -> dict[int, _Outcome]:
    """Return outcomes in their order of arrival: all, or enough to know why the job failed."""
    outcomes: dict[int, _Outcome] = {}
    deadline = math.inf
    while pending or processes.running():
        if signals.time_is_up:
            processes.signal(signal.SIGKILL)
            break
        if time.monotonic() >= deadline and not signals.ranks_may_save:
            break
        if pending:
            wait(list(pending.values()), POLL_SECONDS)
        else:
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
            processes.wait(POLL_SECONDS)
        signals.pass_on(processes)
        for rank, connection in list(pending.items()):
            # Watch the process too: a child that it forked keeps the pipe open.
            if processes.started[rank].poll() is None and not connection.poll():
                continue
            outcome = outcomes[rank] = _receive(rank, connection, processes.started[rank])
            del pending[rank]
            if outcome.error is not None and not keep_going:
                patience = _ROOT_CAUSE_SECONDS if outcome.is_symptom else 0
                deadline = min(deadline, time.monotonic() + patience)
    return outcomes


def _receive(rank: int, connection: Connection, process: subprocess.Popen[bytes]) -> _Outcome:
    report = b""
    with contextlib.suppress(EOFError, OSError):
        report = connection.recv_bytes() if connection.poll() else b""
    if not report:
        ending = describe_exit(process.wait())
        message = f"spawn: rank {rank} (pid {process.pid}) {ending} before it returned"
        return _Outcome(error=PeerError(message, [rank]))
    try:
        value, error, remote_traceback = pickle.loads(report)
    except Exception as cause:
        return _Outcome(error=Error(f"spawn: cannot unpickle what rank {rank} sent: {cause!r}"))
    if error is not None:
        error.add_note(f"Raised on rank {rank}:\n{remote_traceback.rstrip()}")
    return _Outcome(value, error, isinstance(error, PeerError | MismatchError))


def serve(descriptor: int) -> None:
    """Be one rank: read the task, join the group, work, and report."""
    os.set_inheritable(descriptor, False)
    pid, group = os.getpid(), None
    with Connection(descriptor) as connection, contextlib.ExitStack() as groups:
        try:
            work, args, settings, sys.argv = pickle.loads(connection.recv_bytes())
            group = init(**settings)
            value = work(group, *args)
            if os.getpid() == pid:
                group.close()  # which may raise the error of a dropped request
            report = shipping.dumps((value, None, ""))
        except BaseException as error:
            if os.getpid() != pid:  # a child that the work forked does not speak for the rank
                raise
            if group:  # it is closed after the report, so that a cause arrives before its effects
                groups.callback(group.__exit__, type(error), error, None)
            report = shipping.dumps((None, shipping.portable(error), traceback.format_exc()))
        if os.getpid() == pid:
            connection.send_bytes(report)
