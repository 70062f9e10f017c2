"""Every collective and algorithm against NumPy, over transports, rank counts and sizes."""

import time
from itertools import cycle, product

import pytest
from support.arrays import BOOL, COMPLEX, FLOATS, INTEGERS, LAYOUTS, ONLY_MOVED, REDUCTIONS
from support.cases import (
    COLLECTIVES,
    IN_PLACE,
    MOVING,
    REDUCING,
    ROOTED,
    Case,
    block_for,
    check,
    forms,
)

import plait.algorithms
from plait.cost.tuning import Cpu
from plait.runtime.cpu_cache import CpuCache
from plait.runtime.cpu_measurement import CpuProfile

EVERY_LAYOUT = [(*LAYOUTS[first:], *LAYOUTS[:first]) for first in range(len(LAYOUTS))]


def every_form(shapes_of, two_level=False, **fields):
    """Roots and `out=` take turns, as their full product would be too slow."""
    turns = cycle(product([False, True], range(5)))
    return [
        Case(name, shape, algorithm=algorithm, uneven=uneven, out=out, root=root, **fields)
        for name in COLLECTIVES
        for algorithm, uneven in forms(name, two_level=two_level)
        for shape, (out, root) in zip(shapes_of(name), turns, strict=False)
    ]


@pytest.mark.unthinned
def test_every_algorithm_at_awkward_sizes(every_job):
    lengths = sorted({0, 1, every_job.size - 1, every_job.size, every_job.size + 1, 67, 4099})

    def shapes(name):
        return [(length,) for length in lengths] + [(1, 0, 2), () if name in IN_PLACE else (2, 3)]

    every_job.run(check, every_form(shapes))


@pytest.mark.unthinned
def test_every_algorithm_on_a_few_mebibytes(every_job):
    every_job.run(check, every_form(lambda name: [block_for(5 << 19, name, every_job.size)]))


@pytest.mark.unthinned
def test_blocks_that_are_bound_by_memory(job):
    """They are tuned apart: zero-copy, and with non-temporal stores."""
    names = ["allgather", "alltoall", "broadcast", "gather", "scatter", "reduce_scatter"]
    job.run(check, [Case(name, (7 << 20 | 5,), "uint8", root=1) for name in names])


@pytest.mark.parametrize(
    "processor",
    [
        Cpu(stages_slowly=True, uncached_from_bytes=4 << 20, cached_message_bytes=128 << 10),
        Cpu(stages_slowly=True, stages_cached_slowly=True),
        Cpu(),
    ],
    ids=["short-slices", "peer-read", "default"],
)
def test_long_exchanges_as_each_measurement_tunes_it(launch, processor):
    def pretend(_):
        CpuCache.profile = CpuProfile(cpu=processor)

    job = launch(2, join=False)
    job.run(pretend)
    job.start_joining()
    job.results()
    layouts = [("contiguous",), EVERY_LAYOUT[1]]
    calls = [("alltoall", 4 << 20 | 5), ("alltoall", 1 << 20 | 5), ("allgather", 1 << 20 | 5)]
    cases = [Case(name, (n,), "uint8", layouts=each) for name, n in calls for each in layouts]
    job.run(check, cases)


@pytest.mark.unthinned
def test_every_algorithm_with_shrunken_slices(sliced_job):
    sliced_job.run(check, every_form(lambda _: [(1,), (4,), (16,), (17,), (37, 3)], dtype="int32"))


@pytest.mark.parametrize(
    ("transport", "slice_bytes"),
    [("mixed", 0), ("mixed", 16), pytest.param("tcp", 0, marks=pytest.mark.exhaustive)],
)
@pytest.mark.unthinned
def test_two_levels_on_unequal_hosts_in_any_order(launch, transport, slice_bytes):
    def work(g, cases):
        for ranks in ([0, 1, 2, 3, 4], [3, 0, 1, 4, 2], [0, 4, 1, 2], [1, 0, 4, 3]):
            if g.rank in ranks:
                with g.subgroup(ranks) as team:
                    check(team, cases)

    shapes = [(0,), (1,), (7,), (67, 3), *[(150_001,)] * (not slice_bytes)]
    cases = every_form(lambda _: shapes, two_level=True)
    cases += every_form(lambda _: [(33,)], two_level=True, op="avg", layouts=EVERY_LAYOUT[1])
    launch(5, transport, slice_bytes=slice_bytes).run(work, cases)


def test_every_root(job):
    cases = [
        Case(name, (7,), root=root, algorithm=algorithm, uneven=uneven)
        for name in ROOTED
        for algorithm, uneven in forms(name)
        for root in range(job.size)
    ]
    job.run(check, cases)


@pytest.mark.unthinned
def test_sizes_around_each_power_of_two(job):
    """Choices of algorithm, slice and protocol change at such sizes."""
    lengths = [2**power + step for power in range(3, 21) for step in (-1, 0, 1)]
    names = cycle(COLLECTIVES[1:])
    cases = [Case(name, (n,), "uint8") for n in lengths for name in ("allreduce", next(names))]
    job.run(check, cases)


def test_every_dtype_with_every_operator(every_job):
    layouts = cycle([("contiguous",), ("misaligned",), ("contiguous", "misaligned")])
    cases = [
        Case(name, (131,), dtype, op, root=-1, layouts=next(layouts))
        for dtype, op in REDUCTIONS
        for name in REDUCING
    ]
    every_job.run(check, cases)


def test_every_algorithm_averages_and_takes_narrow_and_wide_elements(sliced_job):
    kinds = [("float16", "avg"), ("float64", "avg"), ("complex128", "prod"), ("int8", "min")]
    cases = [
        Case(name, (19,), dtype, op, root=1, algorithm=algorithm, uneven=uneven)
        for name in REDUCING
        for algorithm, uneven in forms(name)
        for dtype, op in kinds
    ]
    sliced_job.run(check, cases)


def moves_of_every_dtype(shape):
    dtypes = [*INTEGERS, BOOL, *FLOATS, *COMPLEX, *ONLY_MOVED]
    layouts = cycle([("contiguous",), *EVERY_LAYOUT])
    return [Case(name, shape, dtype, layouts=next(layouts)) for dtype in dtypes for name in MOVING]


def test_any_dtype_moves_bit_for_bit(job):
    job.run(check, moves_of_every_dtype((11, 3)))


def test_elements_that_straddle_slices_move_bit_for_bit(sliced_job):
    sliced_job.run(check, moves_of_every_dtype((3, 2)))


def strided_cases(shapes):
    return [
        Case(name, shape, root=1, layouts=layouts, out=out, uneven=out and name not in IN_PLACE)
        for name, shape, layouts, out in product(COLLECTIVES, shapes, EVERY_LAYOUT, [False, True])
    ]


def test_strides_may_differ_by_rank(job):
    job.run(check, strided_cases([(9,), (2, 2), (3, 5, 2)]))


def test_strides_with_shrunken_slices(sliced_job):
    sliced_job.run(check, strided_cases([(7, 5)]))


def test_large_strided_arrays_meet_contiguous_ones(job):
    layouts = cycle(EVERY_LAYOUT[:5])
    cases = [
        Case(name, (301, 331), layouts=next(layouts), out=out)
        for name, out in product(COLLECTIVES, [False, True])
    ]
    job.run(check, cases)


def test_every_barrier_holds_all_ranks_until_the_last_arrives(every_job, tmp_path):
    def work(g):
        for turn, algorithm in enumerate([None, *plait.algorithms.names("barrier")]):
            for late in range(g.size):
                arrived = tmp_path / f"{turn}-{late}"
                if g.rank == late:
                    time.sleep(0.005)
                    arrived.touch()
                assert g.barrier(algorithm=algorithm) is None
                assert arrived.exists(), f"{algorithm} did not wait for rank {late}"

    every_job.run(work)
