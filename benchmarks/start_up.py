"""Count the store operations and TCP connections of jobs with more and more real ranks.

python benchmarks/start_up.py [RANKS ...]
"""

import multiprocessing
import sys
import threading
import time
from collections import Counter
from multiprocessing.managers import BaseManager
from pathlib import Path

import numpy as np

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
    print("ranks  init s  store writes  reads  connections after init  after an allreduce  pairs")
    for size in map(int, sys.argv[1:] or (8, 16, 32, 64)):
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
        print(
            f"{size:5}{max(seconds):8.2f}{counts['writes']:14}{counts['reads']:7}"
            f"{sum(before) // 2:24}{sum(after) // 2:20}{size * (size - 1) // 2:7}"
        )


if __name__ == "__main__":
    main()
