"""A program for mpi4py that prints what its calls give, which must not depend on the library."""

import array
import json
import pickle

import numpy as np
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor
from mpi4py.util import dtlib, pkl5

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size


def own(*shape, dtype="d"):
    return (np.arange(np.prod(shape)).reshape(shape) + 100 * rank).astype(dtype)


def forms(comm, name, *arguments):
    """Each form of a collective, on fresh arguments. The second is the one that it writes."""
    for form in (name, f"I{name.lower()}", f"{name}_init"):
        fresh = pickle.loads(pickle.dumps(arguments[:2]))
        if request := getattr(comm, form)(*fresh, *arguments[2:]):
            if form.endswith("_init"):
                request.Start()
            request.Wait()
            request.free()
        yield fresh[1][0] if isinstance(fresh[1], list) else fresh[1]


def even_collectives():
    for name in ("Allgather", "Gather"):
        yield from forms(world, name, own(2, 3), np.zeros((size, 6)))
        yield from forms(world, name, [own(5), 2, MPI.DOUBLE], [np.zeros(9), 2, MPI.DOUBLE])
    yield from forms(world, "Scatter", own(2, size), np.zeros(2), 1)
    yield from forms(world, "Alltoall", own(2, size, dtype="i"), np.zeros((size, 2), "i"))
    yield from forms(world, "Reduce_scatter_block", own(2 * size), np.zeros(2), MPI.MAX)
    yield from forms(world, "Reduce_scatter", own(6), np.zeros(rank + 1), [1, 2, 3])
    for name in ("Allreduce", "Scan", "Reduce"):
        yield from forms(world, name, np.asfortranarray(own(2, 3)), np.zeros(6))
    yield from forms(world, "Allreduce", own(4, dtype="i") % 3, np.zeros(4, "i"), MPI.LXOR)
    yield list(forms(world, "Exscan", own(3), np.zeros(3)))[: 3 * bool(rank)]
    yield from forms(world, "Allreduce", array.array("i", [rank, 2]), array.array("i", [0, 0]))
    for _ in range(2):  # the second call has a route, and so runs without Python
        x, y, z = own(2, 3) if rank else own(3, 2), np.zeros(6, "f"), own(2 * size)
        world.Bcast(x, root=1)
        world.Allreduce(recvbuf=[y, 4, MPI.FLOAT], sendbuf=own(4, dtype="f"), op=MPI.MIN)
        world.Allgather(MPI.IN_PLACE, z)
        world.Alltoall(MPI.IN_PLACE, z)
        world.Allreduce(MPI.IN_PLACE, (z, MPI.DOUBLE))
        world.Gather([own(2), MPI.BYTE], [w := np.zeros(2 * size), MPI.BYTE], 2)
        yield x.ravel(), y, z, w


def uneven_collectives():
    counts, starts = [2, 0, 3], [4, 0, 0]
    mine = own(counts[rank], dtype="i") if counts[rank] else np.array([])  # of another dtype
    for name in ("Gatherv", "Allgatherv"):
        yield from forms(world, name, mine, [np.full(7, -1, "i"), counts, starts, MPI.INT])
        yield from forms(world, name, mine, [np.full(5, -1, "i"), counts])
    yield from forms(world, "Scatterv", [own(7, dtype="i"), (counts, starts)], mine, 2)
    yield from forms(world, "Scatterv", own(8), np.zeros(3 - rank // 2))
    sent, received = [rank + 1] * size, [1, 2, 3]
    yield from forms(world, "Alltoallv", [own(9), sent], [np.zeros(8), received, [7, 4, 0], "d"])
    yield from forms(
        world, "Alltoallv", [own(9), sent], [np.zeros(8), (received, None), MPI.DOUBLE]
    )
    for _ in range(2):  # with a route, and on rank 0 in a spelling that goes through Python
        spread = [own(7), [1, 2, 3], [0, 1, 3], MPI.DOUBLE if rank else "d"]
        yield from forms(world, "Scatterv", spread, np.zeros(rank + 1), 1)
        yield from forms(world, "Gatherv", [own(rank + 1), spread[3]], spread, 2)
        yield from forms(world, "Allgatherv", own(rank + 1), spread)
    every = own(7)
    world.Gatherv(MPI.IN_PLACE if rank == 2 else own(counts[rank]), [every, (counts, starts)], 2)
    yield every


def random_datatype(random, depth):
    if not depth:
        return [MPI.SHORT, MPI.DOUBLE][random.integers(2)]
    old, n = (
        random_datatype(random, depth - 1),
        int(random.choice([1, 2, 3, 40], p=[0.3] * 3 + [0.1])),
    )
    lengths, starts = random.integers(1, 3, n).tolist(), (3 * random.permutation(n)).tolist()
    match random.integers(6):
        case 0:
            return old.Create_contiguous(n)
        case 1:
            return old.Create_vector(n, 2, 3)
        case 2:
            return old.Create_indexed(lengths, starts)
        case 3:
            order = [MPI.ORDER_C, MPI.ORDER_F][random.integers(2)]
            return old.Create_subarray([4, 3], [2, 2], [1, n % 2], order)
        case 4:
            return old.Create_resized(0, old.ub + 8)
    first = MPI.INT.Create_resized(0, 8)
    fields = MPI.Datatype.Create_struct([1, 2], [0, 8], [first, old])
    return fields.Create_resized(0, 8 + old.ub + old.extent)


def datatypes():
    random = np.random.default_rng(0)
    for case in range(60):
        datatype = random_datatype(random, 1 + case % 3).Commit()
        sent = random.integers(1, 256, datatype.ub + 2 * datatype.extent, np.uint8)
        moved, spread = np.zeros_like(sent), sent * (rank == 0)
        world.Sendrecv(
            [sent, 2, datatype], after, 0, [moved, 3, datatype], before, 0, s := MPI.Status()
        )
        world.Bcast([spread, 3, datatype])
        packed = np.zeros(2 * datatype.size, np.uint8)
        world.Sendrecv([sent, 2, datatype], after, 0, [packed, MPI.BYTE], before)
        digests = [int(each @ np.arange(each.size)) for each in (moved, spread, packed)]
        yield datatype.size, datatype.Get_extent(), s.Get_count(datatype), digests
        datatype.Free()
    plane, turned = own(size, 2 * size), np.zeros((size * size, 2))
    columns = [MPI.DOUBLE.Create_subarray(plane.shape, (size, 2), (0, 2 * r)) for r in range(size)]
    rows = MPI.DOUBLE.Create_contiguous(2 * size).Commit()
    starts = [rows.extent * r for r in range(size)]
    world.Alltoallw([plane, [c.Commit() for c in columns]], [turned, [1] * 3, starts, [rows] * 3])
    column = MPI.DOUBLE.Create_vector(size, 1, 2 * size).Commit()
    world.Sendrecv_replace([plane[0, 1:], 1, column], after, source=before)
    memory = MPI.buffer.fromaddress(MPI.Get_address(turned), 0)  # as for a tensor
    world.Bcast([memory, 2, MPI.DOUBLE], 1)
    yield turned, plane
    records = np.zeros(2, np.dtype("i1, (2,)f8", align=True))
    records["f1"] = own(2, 2)
    world.Bcast([records, dtlib.from_numpy_dtype(records.dtype).Commit()], 2)
    yield records["f1"], dtlib.to_numpy_dtype(dtlib.from_numpy_dtype(records.dtype)).descr


def operators():
    def product(lower, higher, datatype):
        a, b = (np.frombuffer(each).reshape(-1, 2, 2) for each in (lower, higher))
        b[:] = a @ b

    matrix, op, y = MPI.DOUBLE.Create_contiguous(4).Commit(), MPI.Op.Create(product), np.zeros(8)
    world.Allreduce([own(8), matrix], [y, matrix], op)
    pairs = np.array([(rank % 2, rank), (-rank, rank)], np.dtype("d, i", align=True))
    world.Allreduce(MPI.IN_PLACE, [pairs, MPI.DOUBLE_INT], MPI.MINLOC)
    yield y, pairs


def objects():
    given = [rank]
    yield [world.bcast(given) is given, world.allgather(given)[rank] is given]
    yield world.gather(given, 1), world.scatter(range(size)), world.alltoall([given] * size)
    yield world.allreduce(given), world.scan(given), world.exscan(given), world.reduce(0.1 * rank)
    yield world.allreduce((rank % 2, rank), MPI.MAXLOC), world.allreduce(rank, MPI.LAND)
    long = own(5000)
    yield world.allreduce(long)[-1], world.allreduce(long if rank else 1)[-1], long[-1]
    yield np.sum(world.reduce(long, root=1)), np.sum(world.reduce(long if rank else 1, root=1))
    request = world.isend(long, after)
    long[:] = 0
    yield world.recv(source=before)[-1], request.wait()
    world.Barrier()
    MPI.pickle.__init__(lambda obj: json.dumps(obj).encode(), lambda data: json.loads(bytes(data)))
    yield world.bcast((1, 2)) == [1, 2], world.sendrecv((rank,), after) == [before]
    MPI.pickle.__init__()


def messages():
    comm, status = world.Dup(), MPI.Status()
    request = comm.Issend(own(rank + 1), after, tag=rank)
    message = comm.Mprobe(status=status)
    message.Recv(y := np.zeros(status.Get_count(MPI.DOUBLE)))
    yield y, status.source, status.tag, request.Wait(), bool(request), comm.Iprobe(tag=9)
    (request := comm.Irecv(y, tag=9)).Cancel()
    yield request.Wait(status), status.Is_cancelled()
    comm.Recv(y, MPI.PROC_NULL, status=status)
    yield status.source == MPI.PROC_NULL, status.count
    requests = [comm.irecv(source=before, tag=tag) for tag in (5, 6)]
    comm.send("second", after, 6)
    yield MPI.Request.waitany(requests), MPI.Request.testall(requests)
    comm.Barrier()
    comm.ssend("first", after, 5)
    comm.Free()
    yield MPI.Request.waitall(requests), MPI.Request.waitsome(requests), comm == MPI.COMM_NULL


def communicators():
    group = world.group.Incl([2, 0])
    for comm in world.Create(group), world.Split(rank / 2, -rank), world.Create_group(group):
        yield comm.allgather(rank) if comm else None
    yield world.Split_type(MPI.COMM_TYPE_SHARED).size, group.Translate_ranks(None, world.group)
    yield MPI.Group.Union(group, world.group.Range_excl([(0, 2, 2)])).Compare(world.group)
    yield [MPI.Compute_dims(n, dims) for n in (1, 12, 72, 360) for dims in (2, 3, [0, 1, 0])]
    grid = world.Create_cart([size, 1], periods=[False, True])
    yield grid.Shift(0, 1), grid.Sub([False, True]).topo, grid.neighbor_allgather(rank)
    yield from forms(grid, "Neighbor_alltoall", own(4, 2), np.zeros(8))
    graph = world.Create_dist_graph_adjacent([before, after], [after, before])
    yield from forms(graph, "Neighbor_allgatherv", own(2), [np.zeros(5), [2, 2], [3, 0], "d"])
    deleted = []
    key = MPI.Comm.Create_keyval(lambda c, k, v: v + 1, lambda c, k, v: deleted.append(v))
    grid.Set_attr(key, 1)
    grid.Dup().Free()
    yield deleted, grid.Get_attr(key), type(MPI.Comm.f2py(grid.py2f())).__name__


def above_the_module():
    with MPICommExecutor(world, root=1) as executor:
        yield executor and list(executor.map(abs, range(-5, 0)))
    comm, given = pkl5.Intracomm(world), {"long": own(40_000)}
    received = [comm.bcast(given, 1), comm.sendrecv(given, after), *comm.allgather(given)]
    yield [each["long"][-1] for each in received]


PARTS = even_collectives, uneven_collectives, datatypes, operators, objects, messages
for part in (*PARTS, communicators, above_the_module):
    results = [json.dumps(each, default=lambda array: array.tolist()) for each in part()]
    for number, row in enumerate(zip(*(world.gather(results) or ()), strict=True)):
        print(part.__name__, number, *row)
