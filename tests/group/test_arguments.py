"""The forms that arguments may take: `out=`, `stack=`, lists, and arrays that are not NumPy's."""

import array
import ctypes
from itertools import product

import numpy as np
from numpy.testing import assert_array_equal
from support.arrays import LAYOUTS, Guarded, total, values
from support.cases import COLLECTIVES, WITH_COUNTS, Case, Reference, assert_same, forms, naming


def check_overlap(g, case, place):
    """Run a case whose input and output share memory, at the offsets that `place` gives."""
    reference = Reference(case, g.size)
    given, expected = reference.input(g.rank), reference.result(g.rank)
    input_at, output_at = place(reference)
    memory = np.zeros(input_at + output_at + 2 * g.size * (case.shape[0] + 1), case.dtype)
    x = memory[input_at:][: given.size]
    x[:] = given
    wanted, out = memory.copy(), None
    if expected is not None:
        out = memory[output_at:][: expected.size]
        wanted[output_at:][: expected.size] = expected
    if case.collective == "scatter" and g.rank != reference.root:
        x = None
    with naming(f"{case} with input at {input_at} and output at {output_at}"):
        assert getattr(g, case.collective)(x, out=out, **reference.options(g.rank)) is out
        assert_same(memory, wanted)


def check_own_parts(g, lengths):
    def own_part(reference):
        start = sum(reference.counts()[: g.rank])
        if reference.case.collective in ("allgather", "gather"):
            return start, 0
        return 0, start if reference.case.collective in ("scatter", "reduce_scatter") else 0

    for seed, (name, length) in enumerate(product(COLLECTIVES, lengths)):
        for algorithm, uneven in forms(name):
            case = Case(name, (length,), "int32", "sum", 1, algorithm, uneven, seed=seed)
            check_overlap(g, case, own_part)


def test_input_and_output_may_be_the_ranks_part_of_one_another(job):
    job.run(check_own_parts, [5, 70_001])


def test_own_parts_with_shrunken_slices(sliced_job):
    sliced_job.run(check_own_parts, [37])


def test_input_and_output_may_overlap_anyhow(job):
    def work(g):
        places = [(0, 1), (1, 0), (3, 7), (0, 0), (g.rank, 1)]
        for seed, (name, length, place) in enumerate(product(COLLECTIVES, [9, 70_001], places)):
            uneven = name in WITH_COUNTS and seed % 2 == 1
            case = Case(name, (length,), "int32", uneven=uneven, seed=seed)
            check_overlap(g, case, lambda _, place=place: place)

    job.run(work)


def test_output_may_be_the_input_with_other_strides(job):
    def work(g):
        for side in (4, 300):
            x = values(g.rank, (side, side)).copy()
            g.allreduce(x, out=x.T)
            assert_array_equal(x.T, total(range(g.size), (side, side)))

    job.run(work)


def test_output_may_have_any_shape_of_the_right_count(job):
    def work(g):
        for name, layout in product(COLLECTIVES, LAYOUTS):
            reference = Reference(Case(name, (6, 2), "int64"), g.size)
            expected = reference.result(g.rank)
            out = None
            if expected is not None:
                out = Guarded(np.zeros((3, expected.size // 3), "int64"), layout).array
            x = None if name == "scatter" and g.rank else reference.input(g.rank)
            with naming((name, layout)):
                assert getattr(g, name)(x, out=out) is out
                if out is not None:
                    assert_array_equal(out.ravel(), expected.ravel())

    job.run(work)


def test_output_given_off_the_root_is_left_alone(job):
    def work(g):
        for call, count in [(g.reduce, 4), (g.gather, 4 * g.size)]:
            out = np.full(count, -1, "float32")
            result = call(values(g.rank, 4), out=out)
            assert result is (None if g.rank else out)
            assert (out == -1).all() == (g.rank != 0)

    job.run(work)


def test_a_broadcast_view_is_a_fine_input(job):
    def work(g):
        x = np.broadcast_to(values(g.rank, 3), (4, 3))
        expected = np.broadcast_to(total(range(g.size), 3), (4, 3))
        assert_array_equal(g.allreduce(x, out=np.empty((4, 3), "float32")), expected)

    job.run(work)


def test_stack_adds_an_axis(job):
    def work(g):
        for shape in [(), (0,), (3,), (2, 3), (1, 0, 2)]:
            expected = np.stack([values(rank, shape) for rank in range(g.size)])
            with naming(shape):
                assert_same(g.allgather(values(g.rank, shape), stack=True), expected)
                gathered = g.gather(values(g.rank, shape), root=g.size - 1, stack=True)
                if g.rank == g.size - 1:
                    assert_same(gathered, expected)
                else:
                    assert gathered is None

    job.run(work)


def test_counts_may_be_any_sequence_and_change_at_every_call(job):
    def work(g):
        for step, kind in enumerate([list, tuple, np.array, lambda c: np.array(c, "int32")] * 3):
            counts = [(step + 2 * rank) % 4 for rank in range(g.size)]
            blocks = [values(rank, (count, 2), seed=step) for rank, count in enumerate(counts)]
            assert_same(g.allgather(blocks[g.rank], counts=kind(counts)), np.concatenate(blocks))
        nothing = np.empty((0, 2), "float32")
        assert g.allgather(nothing, counts=[0] * g.size).shape == (0, 2)

    job.run(work)


def check_fused(g, shapes):
    for async_op, op in [(False, "sum"), (True, "sum"), (False, "max")]:
        inputs = [
            [values(rank, shape, seed=seed) for rank in range(g.size)]
            for seed, shape in enumerate(shapes)
        ]
        buffers = [
            Guarded(by_rank[g.rank], LAYOUTS[(g.rank + index) % len(LAYOUTS)])
            for index, by_rank in enumerate(inputs)
        ]
        arrays = [buffer.array for buffer in buffers]
        calls = g.stats()["calls"]
        result = g.allreduce(arrays, op=op, async_op=async_op)
        assert (result.wait() if async_op else result) is arrays
        assert g.stats()["calls"] == calls + 1
        for buffer, by_rank in zip(buffers, inputs, strict=True):
            assert_array_equal(buffer.array, getattr(np, op)(by_rank, axis=0))
            assert buffer.surroundings_are_intact()


def test_a_list_is_fused_into_one_call(job):
    job.run(check_fused, [(3,)])
    job.run(check_fused, [(3,), (), (0,), (4, 5), (1,), (300, 1001), (2, 0), (7,)])
    job.run(check_fused, [(length % 7,) for length in range(200)])


def test_fused_lists_with_shrunken_slices(sliced_job):
    sliced_job.run(check_fused, [(3,), (), (0,), (4, 5), (1,), (67,), (7,)])


class OnlyDLPack:
    def __init__(self, content):
        self._content = content

    def __dlpack__(self, **options):
        return self._content.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._content.__dlpack_device__()


def test_buffer_protocol_arrays(job):
    def work(g):
        mine, ranks = values(g.rank, 6, "int32"), range(g.size)
        spaced = memoryview(np.repeat(mine, 2))[::2]
        for x in [array.array("i", mine), (ctypes.c_int32 * 6)(*mine), spaced]:
            with naming(type(x)):
                assert g.allreduce(x) is x
                assert list(x) == list(total(ranks, 6, "int32"))
        text = bytearray(b"from %d" % g.rank)
        assert g.broadcast(text, root=g.size - 1) == b"from %d" % (g.size - 1)
        assert bytes(g.allgather(b"<%d>" % g.rank)) == b"".join(b"<%d>" % rank for rank in ranks)

    job.run(work)


def test_dlpack_arrays(job):
    def work(g):
        for dtype, layout in product(["float16", "int64"], ["contiguous", "transposed", "strided"]):
            mine = values(g.rank, (4, 3), dtype)
            x, out = Guarded(mine, layout), np.empty((g.size, 4, 3), dtype)
            # One rank's plain array must match the others' foreign ones.
            given = OnlyDLPack(x.array) if g.rank != 1 else x.array
            with naming((dtype, layout)):
                g.allgather(given, out=OnlyDLPack(out))
                assert_array_equal(out, [values(rank, (4, 3), dtype) for rank in range(g.size)])
                assert g.allreduce(given) is given
                assert_array_equal(x.array, total(range(g.size), (4, 3), dtype))
                assert x.surroundings_are_intact()

    job.run(work)
