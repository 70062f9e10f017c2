"""Heat spreads over a plate that a grid of ranks shares. It is a program for mpi4py.

    plait run -n 4 --replace mpi4py examples/halo_exchange.py

Each rank keeps a tile, with a halo of its neighbours' edges. The result is the same on any grid.
"""

import numpy as np
from mpi4py import MPI

SIDE, STEPS = 48, 200


def main() -> None:
    world = MPI.COMM_WORLD
    grid = world.Create_cart(MPI.Compute_dims(world.size, 2))
    rows, columns = (
        np.array_split(np.arange(SIDE), parts)[place]
        for parts, place in zip(grid.dims, grid.coords, strict=True)
    )
    tile = np.zeros((len(rows) + 2, len(columns) + 2))
    inside = tile[1:-1, 1:-1]
    if rows[0] == 0:
        tile[0] = 100.0  # beyond the plate's edge is PROC_NULL, so this halo stays hot

    def line(axis: int, index: int) -> list[object]:
        """One row or column of the tile, which travels from where it lies."""
        lengths, starts = list(inside.shape), [1, 1]
        lengths[axis], starts[axis] = 1, index % tile.shape[axis]
        return [tile, 1, MPI.DOUBLE.Create_subarray(tile.shape, lengths, starts).Commit()]

    exchange = []
    for axis in range(2):
        before, after = grid.Shift(axis, 1)
        exchange += [
            grid.Recv_init(line(axis, 0), before),
            grid.Recv_init(line(axis, -1), after),
            grid.Send_init(line(axis, 1), before),
            grid.Send_init(line(axis, -2), after),
        ]

    for _ in range(STEPS):
        MPI.Prequest.Startall(exchange)
        MPI.Request.Waitall(exchange)
        inside[:] = (tile[:-2, 1:-1] + tile[2:, 1:-1] + tile[1:-1, :-2] + tile[1:-1, 2:]) / 4

    heat = grid.reduce(inside.sum(), op=MPI.SUM, root=0)
    if grid.rank == 0:
        print(f"mean temperature {heat / SIDE**2:.9f}")


if __name__ == "__main__":
    main()
