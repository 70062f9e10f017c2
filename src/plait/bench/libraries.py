"""plait, Gloo and MPI behind one face, each called as its own users would call it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from plait.bench.plan import COLLECTIVES, INTEGERS, TORCH_DTYPES, Plan, names_a_file
from plait.bench.values import Array
from plait.cost.bounds import lower_bound
from plait.formats import load_schedule
from plait.launch import init

Call = Callable[[], object]


class Library(Protocol):
    rank: int
    size: int

    def bind(self, op: str, x: Array, y: Array, root: int) -> Call:
        """Return the call to time, with all preparation done."""

    def barrier(self) -> object: ...

    def share(self, values: Array) -> Array:
        """Return every rank's float64 values, a row each."""

    def describe(self) -> str:
        """Name what ran the last call."""

    def describe_network(self) -> str:
        """Name what carries the data between hosts, unless that is TCP on one NIC."""
        return ""

    def bound_us(self, op: str, nbytes: int) -> float | None:
        """The time that no algorithm can beat, if the library knows it."""
        return None

    def close(self) -> None: ...


def supports(library: str, plan: Plan, op: str) -> bool:
    if library == "plait":
        return True
    operator = plan.operator if COLLECTIVES[op].reduces else "sum"
    if operator == "avg":
        return False
    if library == "mpi":
        return plan.dtype in (*INTEGERS, "float32", "float64", "complex64", "complex128")
    return op != "scan" and plan.dtype in TORCH_DTYPES


class Plait(Library):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._group = plan, init()
        self.rank, self.size = self._group.rank, self._group.size
        name = plan.algorithm
        self._algorithm = load_schedule(name) if name and names_a_file(name) else name

    def bound_us(self, op: str, nbytes: int) -> float:
        return 1e6 * lower_bound(op, self._group.topology, nbytes).seconds

    def bind(self, op: str, x: Array, y: Array, root: int) -> Call:
        g, how = self._group, self._plan.operator
        name, is_root = self._algorithm, self.rank == root
        gathered, scattered = (y, x) if is_root else (None, None)
        calls: dict[str, Call] = {
            "allreduce": lambda: g.allreduce(x, op=how, algorithm=name),
            "allgather": lambda: g.allgather(x, out=y, algorithm=name),
            "reduce_scatter": lambda: g.reduce_scatter(x, op=how, out=y, algorithm=name),
            "broadcast": lambda: g.broadcast(x, root=root, algorithm=name),
            "alltoall": lambda: g.alltoall(x, out=y, algorithm=name),
            "reduce": lambda: g.reduce(x, op=how, root=root, algorithm=name),
            "gather": lambda: g.gather(x, root=root, out=gathered, algorithm=name),
            "scatter": lambda: g.scatter(scattered, root=root, out=y, algorithm=name),
            "scan": lambda: g.scan(x, op=how, algorithm=name),
            "barrier": lambda: g.barrier(algorithm=name),
        }
        return calls[op]

    def barrier(self) -> None:
        self._group.barrier()

    def share(self, values: Array) -> Array:
        return np.asarray(self._group.allgather(values, stack=True))

    def describe(self) -> str:
        return str(self._group.stats()["algorithm"])

    def describe_network(self) -> str:
        return self._group._job.describe_network(self._group._members)

    def close(self) -> None:
        self._group.close()


class Mpi(Library):
    def __init__(self, plan: Plan) -> None:
        importlib.import_module("mpi4py").rc.thread_level = "funneled"  # spares MPI its locks
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self._type = self._mpi.Datatype.fromcode(plan.element.char)
        self._operator = getattr(self._mpi, plan.operator.upper(), None)
        self.rank, self.size = self._world.rank, self._world.size

    def bind(self, op: str, x: Array, y: Array, root: int) -> Call:
        world, how, in_place = self._world, self._operator, self._mpi.IN_PLACE
        a, b = (x, self._type), (y, self._type)
        source, target = (in_place, a) if self.rank == root else (a, None)
        calls: dict[str, Call] = {
            "allreduce": lambda: world.Allreduce(in_place, a, how),
            "allgather": lambda: world.Allgather(a, b),
            "reduce_scatter": lambda: world.Reduce_scatter_block(a, b, how),
            "broadcast": lambda: world.Bcast(a, root),
            "alltoall": lambda: world.Alltoall(a, b),
            "reduce": lambda: world.Reduce(source, target, how, root),
            "gather": lambda: world.Gather(a, b, root),
            "scatter": lambda: world.Scatter(a, b, root),
            "scan": lambda: world.Scan(in_place, a, how),
            "barrier": lambda: world.Barrier(),
        }
        return calls[op]

    def barrier(self) -> None:
        self._world.Barrier()

    def share(self, values: Array) -> Array:
        self._world.Allgather(values, shared := np.empty((self.size, values.size)))
        return shared

    def describe(self) -> str:
        vendor, version = self._mpi.get_vendor()
        return f"{vendor} {'.'.join(map(str, version))}"

    def close(self) -> None:
        self._mpi.Finalize()


class Torch(Library):
    def __init__(self, plan: Plan, backend: str) -> None:
        self._backend = backend
        self._torch = importlib.import_module("torch")
        self._dist = importlib.import_module("torch.distributed")
        self._torch.set_num_threads(1)
        self._dist.init_process_group(backend)
        self._type = getattr(self._torch, plan.dtype)
        name = {"prod": "product"}.get(plan.operator, plan.operator)
        self._operator = getattr(self._dist.ReduceOp, name.upper())
        self.rank, self.size = self._dist.get_rank(), self._dist.get_world_size()

    def _tensor(self, array: Array) -> Any:
        if not array.size:
            return self._torch.empty(0, dtype=self._type)
        return self._torch.from_numpy(array.view(np.uint8)).view(self._type)

    def bind(self, op: str, x: Array, y: Array, root: int) -> Call:
        dist, how, a, b = self._dist, self._operator, self._tensor(x), self._tensor(y)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        whole = b if op == "gather" else a
        parts = list(whole.tensor_split(self.size)) if self.rank == root else None
        calls: dict[str, Call] = {
            "allreduce": lambda: dist.all_reduce(a, how),
            "allgather": lambda: gather(b, a),
            "reduce_scatter": lambda: scatter(b, a, how),
            "broadcast": lambda: dist.broadcast(a, root),
            "alltoall": lambda: dist.all_to_all_single(b, a),
            "reduce": lambda: dist.reduce(a, root, how),
            "gather": lambda: dist.gather(a, parts, root),
            "scatter": lambda: dist.scatter(b, parts, root),
            "barrier": lambda: dist.barrier(),
        }
        return calls[op]

    def barrier(self) -> None:
        self._dist.barrier()

    def share(self, values: Array) -> Array:
        shared, wrap = np.empty((self.size, values.size)), self._torch.from_numpy
        self._dist.all_gather(list(wrap(shared)), wrap(values))
        return shared

    def describe(self) -> str:
        version = self._torch.__version__
        return f"Gloo of torch {version}" if self._backend == "gloo" else f"torch-{version}"

    def close(self) -> None:
        self._dist.destroy_process_group()


def _plait(plan: Plan) -> Library:
    return Torch(plan, "plait") if plan.through_torch else Plait(plan)


def _gloo(plan: Plan) -> Library:
    # Under the batch policy, Gloo's threads do not preempt each other at every message.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return Torch(plan, "gloo")


LIBRARIES: dict[str, Callable[[Plan], Library]] = {"plait": _plait, "gloo": _gloo, "mpi": Mpi}
