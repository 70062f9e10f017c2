"""Real ranks under remote control: a test sends them functions and signals.

`plait.spawn` would not do, as these tests need ranks that outlive one another's faults. A rank
stays alive after it has answered, so that a peer's error is never a side effect of its exit.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import cloudpickle

import plait
import plait.runtime.settings
from support.network import CABLES

# It only tells a hang from an answer, and a group's own timeout lies far beyond it.
PATIENCE = 90 if os.environ.get("PLAIT_TEST_SANITIZER") else 30
PATIENCE = int(os.environ.get("PLAIT_TEST_PATIENCE", PATIENCE))

TRANSPORTS = {
    "shm": {},
    "staged": {"peer_memory": "off"},
    "tcp": {"transport": "tcp"},
    "fabric": {"transport": "tcp", "network": "libfabric"},
    "mixed": {},
    "rails": {"interface": ",".join(CABLES)},
    "fabric-rails": {"interface": ",".join(CABLES), "network": "libfabric"},
}
ON_TWO_HOSTS = ["mixed", "rails", "fabric-rails"]

# The server does not take over `sys.path`. Idle threads of OpenBLAS would spin in every process.
_PATH = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[1])]
os.environ.update(PYTHONPATH=os.pathsep.join(_PATH), OPENBLAS_NUM_THREADS="1")

# Ranks are forked from a server that has imported these, and so start in milliseconds.
PRELOADED = [
    "cloudpickle",
    "ml_dtypes",
    "numpy.random",
    "numpy.testing",
    "plait",
    "plait.algorithms",
    "plait.launch",
    "pytest",
    "support.warm",
    "support.warm_networks",
]
multiprocessing.set_forkserver_preload(PRELOADED)


class Hang(AssertionError):
    pass


class Outcome(NamedTuple):
    value: object = None
    failure: str = ""


@contextlib.contextmanager
def reserved_port():
    """A port that a listener may take, and that the kernel hands to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _serve(connection, environment, host):
    gc.freeze()  # or its collections would copy the pages of all that its parent has imported
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background shells ignore it
    for setting in plait.runtime.settings.TABLE:
        os.environ.pop(setting.variable, None)
    os.environ.setdefault("FI_PROVIDER", "^verbs")  # it reads all of /proc/kallsyms to start
    os.environ.update(environment)
    if host:
        host.enter()
    group = None
    while True:
        try:
            work, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            value = work(group, *arguments)
            if isinstance(value, plait.Group):  # it is the one that later work gets
                group, value = value, None
            connection.send(Outcome(value))
        except SystemExit:
            raise
        except BaseException:
            connection.send(Outcome(failure=traceback.format_exc()))


def _join(_, settings):
    return plait.init(**settings)


def end(process, connection):
    process.kill()
    process.join()
    connection.close()


class Job:
    """`size` processes that have formed a group, unless `join` is false.

    With `start="spawn"`, each is a new interpreter, which is slower but exits as a script does.
    With "fork" it has all that the test has imported. The `spares` follow the ranks, and have no
    group until they join one. On a network, they take turns on the two hosts.
    """

    def __init__(
        self,
        size,
        transport="shm",
        *,
        network=None,
        start="forkserver",
        join=True,
        spares=0,
        port=None,
        **settings,
    ):
        self.size = size
        self.transport = transport
        self.settings = TRANSPORTS[transport] | settings
        self._processes, self._connections = [], []
        if transport.endswith("rails"):
            network.add_second_cable()
        context = multiprocessing.get_context(start)
        with contextlib.ExitStack() as self._cleanup:
            self.port = port or self._cleanup.enter_context(reserved_port())
            for rank in range(size + spares):
                self._start_rank(context, rank, network)
            if join:
                self.start_joining()
                self.results()
            self._cleanup = self._cleanup.pop_all()

    def _start_rank(self, context, rank, network):
        environment = {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": network.hosts[0].address if network else "127.0.0.1",
            "MASTER_PORT": str(self.port),
        }
        place = 2 * rank // self.size if rank < self.size else (rank - self.size + 1) % 2
        self._start_process(context, environment, network.hosts[place] if network else None)
        self._cleanup.callback(self._end_process, rank)

    def _start_process(self, context, environment, host):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, environment, host), daemon=True)
        with theirs:
            process.start()
        self._processes.append(process)
        self._connections.append(ours)

    def _end_process(self, rank):
        end(self._processes[rank], self._connections[rank])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _chosen(self, ranks):
        return range(self.size) if ranks is None else ranks

    def without(self, *ranks):
        return [rank for rank in range(self.size) if rank not in ranks]

    def start_joining(self, ranks=None):
        self.start(_join, self.settings, ranks=ranks)

    def start(self, work, *arguments, ranks=None):
        """Have `ranks`, by default all, begin `work(group, *arguments)`."""
        if work.__module__.rpartition(".")[2].startswith("test_"):  # ranks cannot import these
            cloudpickle.register_pickle_by_value(sys.modules[work.__module__])
        order = cloudpickle.dumps((work, arguments))
        for rank in self._chosen(ranks):
            self._connections[rank].send_bytes(order)

    def results(self, ranks=None, patience=PATIENCE):
        """What their work returned. Fails if any of them raised, died or hangs."""
        waiting = {self._connections[rank]: rank for rank in self._chosen(ranks)}
        values, failures = {}, []
        deadline = time.monotonic() + patience
        while waiting and (left := deadline - time.monotonic()) > 0:
            for connection in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(connection)
                values[rank], failure = self._receive(rank)
                if failure:  # the others may now wait for it for ever
                    failures.append(f"--- rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 0.5)
        silence = [f"no answer from ranks {sorted(waiting.values())}"] if waiting else []
        if failures:
            raise AssertionError("\n".join(failures + silence))
        if silence:
            raise Hang(f"{silence[0]} in {patience} s; the others gave {values}")
        return [values[rank] for rank in self._chosen(ranks)]

    def _receive(self, rank):
        try:
            return self._connections[rank].recv()
        except (EOFError, ConnectionError):
            return Outcome(failure=f"ended with status {self.exit_status(rank)}")

    def run(self, work, *arguments, ranks=None, patience=PATIENCE):
        self.start(work, *arguments, ranks=ranks)
        return self.results(ranks, patience)

    def has_answered(self, rank):
        return self._connections[rank].poll()

    def pid(self, rank):
        return self._processes[rank].pid

    def signal(self, rank, number):
        assert self._processes[rank].is_alive(), f"rank {rank} has already ended"
        os.kill(self.pid(rank), number)

    def kill(self, rank):
        self.signal(rank, signal.SIGKILL)
        self.exit_status(rank)

    def exit_status(self, rank):
        self._processes[rank].join(PATIENCE)
        if self._processes[rank].exitcode is None:
            raise Hang(f"rank {rank} has not ended in {PATIENCE} s")
        return self._processes[rank].exitcode
