"""Judge the cost model on the job that runs this: its predictions, its choices, and cliffs.

    plait run -n 2 --bind benchmarks/model_accuracy.py
    python benchmarks/netlab.py --hosts 4 --mbit 1000 -- python benchmarks/model_accuracy.py -e 8M

It calibrates, and then times every candidate at sizes that calibration does not use. --cliffs
also times again each size that takes over 2.5 times as long as half of it, beside a plain copy or
a raw socket: a message that outgrows a cache, or the shaper's burst, slows those as much.
"""

import argparse
import functools
import itertools
import math
import os
import socket
import statistics
import tempfile
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import emit

import plait
from plait.bench.plan import parse_bytes
from plait.bench.trials import measure
from plait.calibration import calibrate
from plait.cost import explain, price
from plait.formats import save_topology

OPS = "allreduce,allgather,reduce_scatter,broadcast,alltoall"


class Cell(NamedTuple):
    op: str
    nbytes: int
    chosen: str
    predicted: dict[str, float]
    measured: dict[str, float]

    @property
    def loss(self) -> float:
        return self.measured[self.chosen] / min(self.measured.values()) - 1

    def error(self, name: str) -> float:
        return abs(self.predicted[name] / self.measured[name] - 1)


def judge(g: plait.Group, op: str, nbytes: int, shared: bool) -> Cell:
    explanation = explain(op, nbytes, g.topology, shared=shared)
    predicted = {entry.name: entry.price.seconds for entry in explanation.candidates}
    times = measure(g, op, nbytes, list(predicted), seconds=0.04, shared=shared)
    return Cell(op, nbytes, explanation.chosen, predicted, dict(zip(predicted, times, strict=True)))


def copy_seconds(nbytes: int) -> float:
    x, y = np.ones((2, nbytes), "u1")
    return statistics.median(timeit.repeat(lambda: np.copyto(y, x), number=1, repeat=9))


def raw_connection(g: plait.Group) -> socket.socket | None:
    """Between ranks 0 and 1."""
    port, connection = np.zeros(1, int), None
    with socket.create_server(
        (os.environ["MASTER_ADDR"] if g.rank == 0 else "127.0.0.1", 0)
    ) as own:
        port[0] = own.getsockname()[1]
        g.broadcast(port)
        if g.rank == 0:
            connection = own.accept()[0]
        elif g.rank == 1:
            connection = socket.create_connection((os.environ["MASTER_ADDR"], int(port[0])))
    if connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def socket_seconds(g: plait.Group, connection: socket.socket | None, nbytes: int) -> float:
    """There and back, one way at a time."""
    data, times = bytearray(nbytes), []
    for _ in range(9 if connection else 0):
        start = time.perf_counter()
        for turn in range(2):
            if turn == g.rank:
                connection.sendall(data)
            else:
                connection.recv_into(data, nbytes, socket.MSG_WAITALL)
        times.append(time.perf_counter() - start)
    g.barrier()
    return statistics.median(times or [1.0])


def report(sizes: str, cells: list[Cell], tolerance: float) -> None:
    if cells:
        worst = max(cells, key=lambda cell: cell.loss)
        emit(
            sizes=sizes,
            cells=len(cells),
            error=statistics.median(cell.error(name) for cell in cells for name in cell.measured),
            error_of_chosen=statistics.median(cell.error(cell.chosen) for cell in cells),
            tolerance=tolerance,
            within=sum(cell.loss <= tolerance for cell in cells),
            worst={"op": worst.op, "bytes": worst.nbytes, "loss": worst.loss},
        )


def drift(g: plait.Group) -> float:
    """The time of a tiny call over its price. A hypervisor may move the cores to other dies."""
    nbytes = 20 * g.size  # one of calibration's own calls, so its price is what it took then
    [seconds] = measure(g, "allgather", nbytes, ["direct"], seconds=0.002)
    return seconds / price("direct", g.topology, nbytes, collective="allgather").seconds


def report_cliffs(g: plait.Group, cells: list[Cell]) -> None:
    """The sweep's steepest steps are timed again by turns, since the machine's speed drifts."""
    steps = [
        (after.measured[after.chosen] / before.measured[before.chosen], after)
        for before, after in itertools.pairwise(cells)
        if (before.op, 2 * before.nbytes) == (after.op, after.nbytes)
    ]
    steps.sort(key=lambda step: -step[0])
    rival, yardstick = "plain_copy", copy_seconds
    if g.topology.host_count > 1:
        rival, yardstick = "raw_socket", functools.partial(socket_seconds, g, raw_connection(g))
    for in_sweep, cell in [step for step in steps if step[0] > 2.5] or steps[:1]:
        own, plain = [], []
        for _ in range(5):
            whole, half = cell.nbytes, cell.nbytes // 2
            own.append(measure(g, cell.op, whole, [None])[0] / measure(g, cell.op, half, [None])[0])
            plain.append(yardstick(whole) / yardstick(half))
        if g.rank == 0:
            ratios = {"in_sweep": in_sweep, "by_turns": statistics.median(own)}
            emit(op=cell.op, bytes=cell.nbytes, **ratios, **{rival: statistics.median(plain)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", default=OPS)
    parser.add_argument("-b", type=parse_bytes, default=8, help="the first size")
    parser.add_argument("-e", type=parse_bytes, default="64M", help="the last size")
    parser.add_argument("-f", type=int, default=2, help="the factor between sizes")
    parser.add_argument("--topology", help="a file to use, instead of calibrating")
    parser.add_argument("--shared", action="store_true", help="on shared arrays")
    parser.add_argument("--cliffs", action="store_true", help="on ordinary arrays")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if not (path := options.topology):
            with plait.init() as g:
                start = time.perf_counter()
                save_topology(calibrate(g), path := Path(folder, "calibrated.json"))
                if g.rank == 0:
                    emit(calibration_s=time.perf_counter() - start)
        g = plait.init(topology=path)
    count = int(math.log(options.e / options.b, options.f) + 1e-9) + 1
    cells, drifts = [], []
    for op, power in itertools.product(options.ops.split(","), range(count)):
        cells.append(cell := judge(g, op, options.b * options.f**power, options.shared))
        drifts.append(drift(g))
        if g.rank == 0:
            pairs = (
                f"{name} {cell.predicted[name] * 1e6:.4g}/{seconds * 1e6:.4g}"
                for name, seconds in cell.measured.items()
            )
            print(f"{op} {cell.nbytes} B, {cell.loss:+.0%}; µs predicted/measured:", *pairs)
    if g.rank == 0:
        shaped = 1 << 20 if g.topology.host_count > 1 else math.inf
        report("from 1 MiB", [cell for cell in cells if cell.nbytes >= shaped], 0.1)
        rest = [cell for cell in cells if cell.nbytes < shaped]
        report("all" if len(rest) == len(cells) else "below 1 MiB", rest, 0.3)
        if g.topology.host_count == 1:
            steady = [c for c, each in zip(cells, drifts, strict=True) if abs(each - 1) < 0.2]
            report("those after which the cores' latency was within 20% of its price", steady, 0.3)
    if options.cliffs:
        report_cliffs(g, cells)


if __name__ == "__main__":
    main()
