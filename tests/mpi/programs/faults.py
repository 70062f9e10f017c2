"""Mistakes on which an MPI hangs, crashes or corrupts. Three ranks run it; one is then killed."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

import numpy as np
from mpi4py import MPI

import plait

world = MPI.COMM_WORLD
rank = world.rank


@contextlib.contextmanager
def raises(kind, *words, error_class=None):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), error
        assert error_class is None or error.Get_error_class() == error_class
    else:
        raise AssertionError(f"nothing raised {words}")


def refused(*words, by=1):
    return raises(plait.UsageError if rank == by else plait.MismatchError, *words)


x, every = np.ones(2), np.zeros(6)
for _ in range(2):  # without a route, and with one
    with raises(MPI.Exception, "rank 1", "int64", error_class=MPI.ERR_NOT_SAME):
        world.Allreduce(MPI.IN_PLACE, x.astype("q") if rank == 1 else x)
with raises(plait.MismatchError, "barrier", "broadcast"):
    world.Barrier() if rank else world.Bcast(x)
for _ in range(2):
    with raises(plait.MismatchError, "Gatherv", "2 int64", "2 float64"):
        world.Gatherv(x.astype("q") if rank == 1 else x, [every, [2, 2, 2]])
with raises(plait.MismatchError, "Scatterv", "1 float64"):
    world.Iscatterv(every, x[:1] if rank == 1 else x).Wait()
with raises(plait.MismatchError, "Gatherv with root 0", "Gatherv with root 1"):
    world.Gatherv(x[:0], every[:0], root=rank % 2)
with raises(plait.MismatchError, "rank 2 gave"):
    world.Create_cart([3], periods=[rank == 2])
with refused("int64", "float64"):
    world.Allgather(x, every.astype("q") if rank == 1 else every)
with refused("reach from byte 0 to 24"):
    world.Bcast([x, 3 if rank == 1 else 2, MPI.DOUBLE])
with refused("read-only"):
    world.Bcast(bytes(2) if rank == 1 else bytearray(2))
with refused("not contiguous"):
    world.Bcast(every[::3] if rank == 1 else x)
with refused("cannot use the address"):
    world.Bcast([MPI.BOTTOM, 2, MPI.DOUBLE] if rank == 1 else x)
with refused("root is 3"):
    world.bcast(None, root=3 if rank == 1 else 0)
with refused("cannot be pickled"):
    world.allgather(sys.stdin if rank == 1 else None)
with refused("cannot form a grid of [4]"):
    world.Create_cart([4 if rank == 1 else 3])
grid = world.Create_cart([3])
with refused("not contiguous"):
    grid.Neighbor_allgather(x[:1], every[::3] if rank == 1 else x.copy())
assert world.allreduce(1) == grid.allreduce(1) == 3

request = world.Isend(every, rank)
with raises(MPI.Exception, error_class=MPI.ERR_TRUNCATE):
    world.Recv(x, rank)
request.Wait()
with raises(MPI.Exception, "no rank 3", error_class=MPI.ERR_RANK):
    world.send(None, 3)
grid.Free()
with raises(MPI.Exception, "freed", error_class=MPI.ERR_COMM):
    grid.Barrier()

# A receive from a rank that has finished is an error only if nothing else is waited for.
comm = world.Dup()
if rank == 0:
    comm.irecv(source=1)
    requests = [comm.irecv(source=source) for source in (1, 1, 2)]
    with raises(plait.PeerError, "rank 1"):
        comm.recv(source=1)
    assert not requests[0].Test()
    comm.send(None, 2)
    assert MPI.Request.waitany(requests) == (2, "late")
    requests[0].Cancel()
    assert requests[0].Wait(status := MPI.Status()) and status.cancelled
    with raises(plait.PeerError, "rank 1"):
        MPI.Request.Waitsome(requests)
elif rank == 2:
    comm.recv(source=0)
    comm.send("late", 0)
comm.Free()

# Persistent calls that start in different orders do not take each other's data.
sums = np.full((2, 1), [[1.0], [10.0]])
requests = [world.Allreduce_init(MPI.IN_PLACE, row) for row in sums]
MPI.Prequest.Startall(requests[:: 1 if rank else -1])
MPI.Request.Waitall(requests)
assert sums.tolist() == [[3], [30]]

assert not hasattr(MPI, "Win") and not hasattr(world, "Spawn")
for use in (
    lambda: MPI.File,
    lambda: MPI._addressof(world),
    lambda: MPI.__pyx_capi__,
    lambda: ctypes.c_int(world.py2f()),
    lambda: int(world.handle),
):
    with raises(plait.UsageError, "plait.mpi has no", "compiled extensions"):
        use()

if rank == 0:
    child = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1"
    subprocess.run([sys.executable, "-c", child], check=True)
assert world.to_plait().allreduce(1) == 3

if rank == 2:
    world.Recv(None, 0)
    world.Recv(None, 1)
    os.kill(os.getpid(), signal.SIGKILL)
world.Send(None, 2)
with raises(plait.PeerError, "rank 2", error_class=MPI.ERR_PROC_FAILED):
    world.Allreduce(MPI.IN_PLACE, x)
print("survivors", world.Shrink().allgather(rank))
