"""Run the distributed test suite that ships inside PyTorch against any CPU backend.

    python upstream_suite.py --backend plait [--import plait] [--world-size 3]
                             [-k all_reduce,barrier] [--shard 0/4] [--tests FILE]

The suite picks its skips while it is being imported, so it is imported as if the backend
were Gloo and pointed at the real backend afterwards: whatever Gloo must pass on CPU, the
backend under test must pass too. Two more CPU families are switched on: the all-to-all tests
reserved for MPI, and the subgroup tests that ask for 8 ranks but need only 3. Ranks are forked
from this process, which is quick but means interpreter shutdown is not exercised.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import types
import unittest
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any


def with_globals(function: Any, **names: object) -> types.FunctionType:
    """Copy `function` so that it alone sees other values for some globals."""
    scope = {**function.__globals__, **names}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def load_suite(backend: str, world_size: int, modules: list[str], profiler: bool) -> Any:
    """Import the suite with Gloo's set of tests enabled, then aim it at `backend`."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.disable()  # the imports leave little garbage
    # DDP and the optimisers import dynamo lazily; pay for that once, before forking.
    for module in ["torch", "torch._dynamo", *modules]:
        importlib.import_module(module)
    common: Any = importlib.import_module("torch.testing._internal.common_distributed")
    # These would start ranks only to find that they have no GPU.
    common.skip_if_no_gpu = unittest.skip("it needs a GPU")
    common.skip_if_lt_x_gpu = lambda count: unittest.skip(f"it needs {count} GPUs")
    if world_size >= 3:
        common.skip_if_small_worldsize = lambda test: test
    suite: Any = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.BACKEND = os.environ["BACKEND"] = backend
    if profiler:
        suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)

    # This method builds its CPU model only for backend names that it knows.
    base, method = suite.DistributedTest._DistTestBase, "_test_accumulate_gradients_no_sync"
    setattr(base, method, with_globals(getattr(base, method), BACKEND="gloo"))
    # The suite's file barrier polls ten times a second, which dominates short tests.
    clock = types.SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(0.005))
    suite.Barrier.sync = classmethod(with_globals(suite.Barrier.sync.__func__, time=clock))
    gc.freeze()  # or each rank's collections would copy the pages of all this
    gc.enable()
    return suite


def run_rank(suite: Any, case: Any, rank: int, orders: Connection) -> None:
    """Body of one forked rank, which answers each test with the code that it would exit with."""
    environment, debug_level = dict(os.environ), suite.dist.get_debug_level()
    faulthandler.register(signal.SIGUSR1, file=2)
    while True:
        name, root = orders.recv()
        with (root / f"{rank}.log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.environ.clear()
        os.environ.update(
            environment, TEMP_DIR=str(root), INIT_METHOD=(root / "init_dir/init").as_uri()
        )
        suite.dist.set_debug_level(debug_level)
        suite.Barrier.barrier_id = 0
        own_end, _open_end = multiprocessing.Pipe()
        try:
            case._run(rank, name, str(root / "store"), own_end)
        except SystemExit as ending:
            sys.stdout.flush()
            orders.send(ending.code)


class Ranks:
    """Forking torch costs more than most tests, so ranks go on for as long as their tests pass."""

    def __init__(self, suite: Any, case: Any, size: int) -> None:
        self._suite, self._case, self._size = suite, case, size
        self._processes: dict[Connection, Any] = {}

    def _start(self) -> None:
        fork = multiprocessing.get_context("fork")
        for rank in range(self._size):
            ours, theirs = fork.Pipe()
            self._processes[ours] = fork.Process(target=self._be_rank, args=(rank, theirs))
            with theirs:
                self._processes[ours].start()

    def _be_rank(self, rank: int, orders: Connection) -> None:
        for connection in self._processes:  # or it would not notice its parent's end
            connection.close()
        run_rank(self._suite, self._case, rank, orders)

    def run(self, name: str, root: Path, limit: float, harmless: set[int]) -> list[Any]:
        """Each rank's exit code, or None where it was still running."""
        if not self._processes:
            self._start()
        codes: dict[Any, Any] = dict.fromkeys(self._processes)
        for connection in codes:
            connection.send((name, root))
        waiting, deadline = set(codes), time.monotonic() + limit
        while waiting and (left := deadline - time.monotonic()) > 0:
            for connection in wait(waiting, left):
                waiting.remove(connection)
                codes[connection] = self._answer(connection)
            if not set(codes.values()) <= {None, *harmless}:
                break
        for connection in waiting:
            os.kill(self._processes[connection].pid, signal.SIGUSR1)  # it logs its Python stacks
            self._processes[connection].join(0.2)
        if set(codes.values()) != {0}:
            self.close()
        return list(codes.values())

    def _answer(self, connection: Any) -> Any:
        try:
            return connection.recv()
        except (EOFError, ConnectionError):
            self._processes[connection].join()
            return f"died with {self._processes[connection].exitcode}"

    def close(self) -> None:
        for connection, process in self._processes.items():
            process.kill()
            process.join()
            connection.close()
        self._processes.clear()


def run_test(suite: Any, case: Any, name: str, ranks: Ranks, limit: float) -> tuple[str, str]:
    """Return the verdict (passed, failed or skipped) and the text that explains it."""
    test = getattr(case, name)
    reason = getattr(test, "__unittest_skip_why__", "")
    if reason and not reason.startswith("Only MPI supports"):
        return "skipped", reason
    skips = {skip.exit_code: skip.message for skip in suite.TEST_SKIPS.values()}
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for child in ("barrier", "test_dir", "init_dir"):
            (root / child).mkdir()
        codes = ranks.run(name, root, limit, harmless={0, *skips})
        if all(code == 0 for code in codes):
            return "passed", ""
        if all(code == 0 or code in skips for code in codes):
            return "skipped", next(skips[code] for code in codes if code)
        logs = [
            f"--- rank {log.stem}\n{log.read_text(errors='replace')[-3000:]}"
            for log in sorted(root.glob("*.log"))
        ]
        return "failed", "\n".join([f"exit codes {codes} (None: still running)", *logs])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", required=True)
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        help="module that registers the backend; may be repeated",
    )
    parser.add_argument("--world-size", type=int, default=3)
    parser.add_argument("-k", default="", help="comma-separated parts of test names to run")
    parser.add_argument("--skip", default="", help="comma-separated parts of names to leave out")
    parser.add_argument("--tests", type=Path, help="run only the tests named in this file")
    parser.add_argument("--shard", default="0/1", help="INDEX/COUNT, counting from 0")
    parser.add_argument("--timeout", type=float, default=60, help="seconds per test")
    parser.add_argument(
        "--profiler",
        action="store_true",
        help="also demand '<backend>:<op>' profiler events, as Gloo emits",
    )
    parser.add_argument("-v", action="store_true", help="print the rank logs of failed tests")
    args = parser.parse_args()

    suite = load_suite(args.backend, args.world_size, args.modules, args.profiler)
    case = type("Suite", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    names = list(unittest.TestLoader().getTestCaseNames(case))
    if args.tests:
        listed = {line.partition(" ")[0] for line in args.tests.read_text().splitlines()}
        names = [name for name in names if name in listed]
    names = [name for name in names if any(part in name for part in args.k.split(","))]
    names = [name for name in names if not any(p and p in name for p in args.skip.split(","))]
    index, count = map(int, args.shard.split("/"))

    totals: collections.Counter[str] = collections.Counter()
    with contextlib.closing(Ranks(suite, case, args.world_size)) as ranks:
        for name in names[index::count]:
            start = time.monotonic()
            verdict, why = run_test(suite, case, name, ranks, args.timeout)
            totals[verdict] += 1
            note = why if args.v else why.partition("\n")[0]
            seconds = time.monotonic() - start
            print(f"{verdict:7} {seconds:6.2f}s {name} {note}".rstrip(), flush=True)
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in ("passed", "failed", "skipped")))
    return 1 if totals["failed"] or not totals else 0


if __name__ == "__main__":
    sys.exit(main())
