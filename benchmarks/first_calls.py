"""What starting and waiting cost: plait run -n 2 --bind benchmarks/first_calls.py"""

import importlib
import time
from typing import Any

import numpy as np


def of_all_ranks(g: Any, value: float) -> np.ndarray:
    return g.allgather(np.array([value]))


def share_of_a_core_in_a_wait(g: Any) -> str:
    """Rank 0 comes half a second late."""
    x = np.ones(2, "f4")
    of_all_ranks(g, 0.0)
    cpu, wall = time.process_time(), time.perf_counter()
    if g.rank == 0:
        time.sleep(0.5)
    g.allreduce(x)
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return f"{of_all_ranks(g, share).max():.1%} of a core"


def main() -> None:
    started = time.perf_counter()
    plait = importlib.import_module("plait")
    imported = time.perf_counter()
    g = plait.init()
    of_all_ranks(g, 0.0)
    answered = time.perf_counter()
    figures = {
        "import plait, after NumPy": f"{of_all_ranks(g, imported - started).max() * 1e3:.0f} ms",
        # The last rank to arrive waited for nobody.
        "from init to a first result": f"{of_all_ranks(g, answered - imported).min() * 1e3:.0f} ms",
        "a wait in a collective's first call": share_of_a_core_in_a_wait(g),
        "a wait in a later call": share_of_a_core_in_a_wait(g),
    }
    if g.rank == 0:
        print(*(f"{name}: {figure}" for name, figure in figures.items()), sep="\n")


if __name__ == "__main__":
    main()
