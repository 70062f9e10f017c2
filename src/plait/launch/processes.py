"""The processes of one job on this machine: their environment, their start and their end."""

from __future__ import annotations

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from plait.launch import bulletin
from plait.launch.addresses import LOOPBACK
from plait.launch.nodes import ONLY_NODE, Node
from plait.runtime.cgroups import cpu_limit
from plait.runtime.settings import resolve

POLL_SECONDS = 0.02
STOP_SECONDS = 3.0  # after a failure, between asking the other ranks to stop and killing them
_OF_AN_OUTER_JOB = "TORCHELASTIC_", bulletin.PATH, bulletin.RESPAWNS
_TETHER = str(Path(__file__).with_name("tether.py"))


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {int(member): member.name for member in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"


def _signal_group(leader: subprocess.Popen[bytes], number: int) -> bool:
    try:
        os.killpg(leader.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Processes:
    """A context that no rank outlives. Ranks also die with the thread that started them."""

    def __init__(self, size: int, *, bind: bool = False, node: Node = ONLY_NODE) -> None:
        """`size` is the number of ranks on each node."""
        self.started: list[subprocess.Popen[bytes]] = []
        self.first_rank = node.rank * size
        self._cores = sorted(os.sched_getaffinity(0)) if bind else []
        self._cores_each = max(1, int(min(resolve({}).threads, cpu_limit() / size))) if bind else 0
        self._followed: set[subprocess.Popen[bytes]] = set()
        # Bound but not listening: the kernel gives the port to no other job, yet rank 0 can listen
        # on it, with plait's rendezvous or with torch's store.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if not node.port:
            self._reservation.bind((LOOPBACK, 0))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OF_AN_OUTER_JOB)}
        self._environment = inherited | {
            "WORLD_SIZE": str(node.of * size),
            "LOCAL_WORLD_SIZE": str(size),
            "GROUP_RANK": str(node.rank),
            "GROUP_WORLD_SIZE": str(node.of),
            "MASTER_ADDR": node.master,
            "MASTER_PORT": str(node.port or self._reservation.getsockname()[1]),
        }
        if self._environment.pop("PLAIT_SECRET_SOURCE", "") == "launcher":  # an outer job's
            self._environment.pop("PLAIT_SECRET", None)
        if node.of == 1 and not self._environment.get("PLAIT_SECRET", "").strip():
            made = {"PLAIT_SECRET": secrets.token_hex(32), "PLAIT_SECRET_SOURCE": "launcher"}
            self._environment |= made

    def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        rank: int | None = None,
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        """Start the next rank, or again one that has ended. `options` go to `Popen`."""
        local_rank = len(self.started) if rank is None else rank - self.first_rank
        places = range(local_rank * self._cores_each, (local_rank + 1) * self._cores_each)
        cores = ",".join(str(self._cores[place % len(self._cores)]) for place in places) or "-"
        own = {"RANK": str(self.first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", _TETHER, str(os.getpid()), cores, *command],
            env={**self._environment, **own, **variables},
            start_new_session=True,  # so that a signal reaches a rank once, and its children too
            **options,
        )
        self.started[local_rank : local_rank + 1] = [process]
        return process

    def kill_family(self, rank: int) -> None:
        """Call it while the rank runs, or just after its end: its id is soon free for reuse."""
        _signal_group(self.started[rank - self.first_rank], signal.SIGKILL)

    def running(self) -> bool:
        return None in [process.poll() for process in self.started]

    def follow_children(self) -> None:
        """Go on signalling the children of the running ranks after these ranks have exited."""
        self._followed |= {process for process in self.started if process.returncode is None}

    def children_running(self) -> bool:
        """Whether a followed rank's process group has members. If not, its id is free for reuse."""
        self._followed = {process for process in self._followed if _signal_group(process, 0)}
        return bool(self._followed)

    def signal(self, number: int) -> None:
        for process in self.started:
            # Until a rank is reaped, its id is still its own.
            if process.returncode is None or process in self._followed:
                _signal_group(process, number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            self.wait(STOP_SECONDS)
        finally:
            self.signal(signal.SIGKILL)
            for process in self.started:
                process.wait()
            self._reservation.close()
