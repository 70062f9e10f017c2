"""Count the store operations and TCP connections of jobs with more and more real ranks.

python benchmarks/start_up.py [--ranks N ...]

The ranks use TCP alone. Reads of the store are polls, so they also grow with the time that ranks
wait for each other.
"""

import argparse
import multiprocessing
import threading
import time
from collections import Counter
from multiprocessing.managers import BaseManager
from pathlib import Path

import numpy as np
from harness import emit

import plait


class CountingStore:
    def __init__(self) -> None:
        self._values, self._counts, self._lock = {}, Counter(), threading.Lock()

    def _count(self, *, writes: bool) -> None:
        self._counts["writes" if writes else "reads"] += 1

    def set(self, key: str, value: bytes) -> None:
        with self._lock:
            self._count(writes=True)
            self._values[key] = value

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            self._count(writes=amount != 0)
            self._values[key] = self._values.get(key, 0) + amount
            return self._values[key]

    def get(self, key: str) -> bytes:
        with self._lock:
            self._count(writes=False)
            return self._values[key]

    def check(self, keys: list[str]) -> bool:
        with self._lock:
            self._count(writes=False)
            return all(key in self._values for key in keys)

    def counts(self) -> Counter:
        return self._counts


class Manager(BaseManager):
    pass


Manager.register("Store", CountingStore)


def connection_ends() -> int:
    own = {str(link.readlink()) for link in Path("/proc/self/fd").iterdir() if link.exists()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    established = "01"
    return sum(row[3] == established and f"socket:[{row[9]}]" in own for row in rows)


def work(store: CountingStore, rank: int, size: int, together, results) -> None:
    together.wait()
    start = time.perf_counter()
    with plait.init(store=store, rank=rank, size=size, transport="tcp") as g:
        figures = [time.perf_counter() - start, connection_ends()]
        together.wait()
        assert g.allreduce(np.array([rank]))[0] == size * (size - 1) // 2
        together.wait()
        results.put([*figures, connection_ends()])
        together.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64])
    for size in parser.parse_args().ranks:
        with Manager() as manager:
            store, together = manager.Store(), multiprocessing.Barrier(size)
            results = multiprocessing.Queue()
            ranks = [
                multiprocessing.Process(target=work, args=(store, rank, size, together, results))
                for rank in range(size)
            ]
            for process in ranks:
                process.start()
            seconds, before, after = zip(*(results.get(timeout=120) for _ in ranks), strict=True)
            for process in ranks:
                process.join()
            counts = store.counts()
        connections = {"after_init": sum(before) // 2, "after_allreduce": sum(after) // 2}
        emit(ranks=size, init_s=max(seconds), store=dict(counts), connections=connections)


if __name__ == "__main__":
    main()
