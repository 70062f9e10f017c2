"""What MSCCL and RCCL would refuse, misread or hang on is not written."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from support import corpus
from support.errors import raises
from support.msccl import assert_loads, interpret

import plait
from plait import algorithms
from plait.formats import convert, save_schedule

TARGETS = ("msccl-xml", "rccl-xml")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new.xml"


def step(kind, source="i0", target="o0", count=1, after=(-1, -1), awaited=0):
    return (
        f'type="{kind}" srcbuf="{source[0]}" srcoff="{source[1:]}" dstbuf="{target[0]}" '
        f'dstoff="{target[1:]}" cnt="{count}" depid="{after[0]}" deps="{after[1]}" '
        f'hasdep="{awaited}"'
    )


def xml(blocks, *, size=2, chunks=2, coll="allgather", scratch=0, more=""):
    """`blocks` gives a rank's threadblocks: the peers, and the steps. Buffers say 0 chunks."""
    text = (
        f'<algo name="x" proto="Simple" nchannels="1" nchunksperloop="{chunks}" ngpus="{size}" '
        f'coll="{coll}" inplace="0" {more}>'
    )
    for rank in range(size):
        text += f'<gpu id="{rank}" i_chunks="0" o_chunks="0" s_chunks="{scratch}">'
        for number, (send, receive, steps) in enumerate(blocks(rank)):
            text += f'<tb id="{number}" send="{send}" recv="{receive}" chan="0">'
            text += "".join(f'<step s="{n}" {each}/>' for n, each in enumerate(steps)) + "</tb>"
        text += "</gpu>"
    return text + "</algo>"


def converted(path, text, target="msccl-xml"):
    """Whether the steps are the same afterwards."""
    (source := path.with_name("old.xml")).write_text(text)
    convert(source, path, to=target)
    assert_loads(path, target)
    return re.findall(r'type="\w+"', text) == re.findall(r'type="\w+"', path.read_text())


def assert_gathers(path, chunks):
    inputs = list(np.arange(chunks, dtype=float).reshape(2, -1))
    for output in interpret(path, inputs, [chunks] * 2, False, np.random.default_rng(0)):
        assert output.tolist() == list(range(chunks))


def exchange(count):
    def blocks(rank):
        steps = [step("s", count=count), step("r", target=f"o{count * (1 - rank)}", count=count)]
        return [(1 - rank, 1 - rank, [*steps, step("cpy", "i0", f"o{count * rank}", count)])]

    return blocks


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("count", "is_kept"), [(2, True), (3, False), (4, False)])
def test_a_connection_holds_two_large_chunks(path, caplog, target, count, is_kept):
    assert converted(path, xml(exchange(count), chunks=2 * count), target) == is_kept
    assert ("deadlock" in caplog.text) != is_kept
    assert_gathers(path, 2 * count)


def test_a_file_for_small_calls_keeps_its_long_steps(path):
    assert converted(path, xml(exchange(4), chunks=8, more='minBytes="8" maxBytes="65536"'))
    assert 'minBytes="8" maxBytes="65536"' in path.read_text()


def test_a_race_between_the_parts_of_steps(path):
    """The echo of the first chunk may land on the second before that is sent."""

    def blocks(rank):
        if rank:
            return [(0, 0, [step("rcs", target="o0", count=2)])]
        sending = [step("cpy", count=2), step("cpy", "i0", "s0", 2), step("s", "s0", count=2)]
        return [(1, -1, sending), (-1, 1, [step("r", target="s1", count=2)])]

    (source := path.with_name("old.xml")).write_text(
        text := xml(blocks, coll="broadcast", scratch=3)
    )
    convert(source, path, to="rccl-xml", same_root=True)
    assert "rcs" in text and "rcs" not in path.read_text()


WAIT = step("nop", count=0, after=(0, 1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ([WAIT], (0, 1), True),
        ([WAIT], (-1, -1), False),
        ([step("nop", count=0)], (0, 1), False),
        ([step("nop", count=0, after=(0, 1), awaited=1)], (1, 1), False),
    ],
)
def test_nops(path, target, before, after, is_kept):
    def blocks(rank):
        last = step("cpy", "s0", f"o{1 - rank}", after=after)
        return [
            (1 - rank, 1 - rank, [step("s"), step("r", target="s0", awaited=1)]),
            (-1, -1, [step("cpy", target=f"o{rank}"), *before, last]),
        ]

    assert converted(path, xml(blocks, scratch=1), target) == is_kept
    assert_gathers(path, 2)


def test_idle_peers_odd_threads_and_a_reserved_name_are_mended(path):
    def blocks(rank):
        return [*exchange(1)(rank), (rank, 1 - rank, [])]

    assert converted(path, xml(blocks, more='nthreads="100"').replace('"x"', '"2D"'))
    assert 'name="_2D"' in path.read_text()
    assert converted(path, xml(blocks, more='nthreads="128"'))
    assert 'nthreads="128"' in path.read_text()


@pytest.mark.parametrize("counts", [[1] * 19, [2, 1, 2]])
def test_reductions_are_fused_only_where_that_is_right(path, counts):
    """Rank 0 adds up the inputs. Where a count is 1, it adds the second chunk last."""
    size = len(counts) + 1

    def blocks(rank):
        if rank:
            return [(0, 0, [step("s", count=2), step("r", count=2)])]
        peers = list(enumerate(counts, 1))
        waits = [step("nop", count=0, after=(peer, 0)) for peer, _ in peers[1:]]
        adding = [step("cpy", count=2, after=(1, 0))]
        adding += [step("re", f"s{2 * peer}", "o0", count) for peer, count in peers]
        adding += [step("re", f"s{2 * peer + 1}", "o1") for peer, count in peers if count == 1]
        adding[-1] = adding[-1].replace('hasdep="0"', 'hasdep="1"')
        result = step("s", "o0", count=2, after=(0, len(waits + adding) - 1))
        return [
            (-1, -1, waits + adding),
            *((p, p, [step("r", "i0", f"s{2 * p}", 2, awaited=1), result]) for p, _ in peers),
        ]

    assert converted(path, xml(blocks, size=size, coll="allreduce", scratch=2 * size))


def test_an_empty_range_of_sizes_is_refused(path):
    with raises(plait.UsageError, "minBytes is 9"):
        converted(path, xml(exchange(1), more='minBytes="9" maxBytes="8"'))


def test_a_rank_without_steps_has_a_threadblock(path):
    assert converted(path, xml(lambda _: [], size=1).replace('inplace="0"', 'inplace="1"'))


@pytest.mark.parametrize("collective", ["broadcast", "reduce", "gather", "scatter"])
def test_a_rooted_file_takes_no_call_with_another_root(path, tmp_path, collective):
    schedule = algorithms.find(collective, "direct").schedule(4, 2)
    save_schedule(schedule, promised := tmp_path / "a.xml", to="rccl-xml", same_root=True)
    assert f'coll="{collective}"' in promised.read_text()
    for write, given in ((save_schedule, schedule), (convert, promised)):
        with raises(plait.UsageError, "any root", "--same-root"):
            write(given, path, to="rccl-xml")
        write(given, path, to="msccl-xml")
        assert_loads(path, "msccl-xml")
        loaded = plait.load_schedule(path)
        assert 'coll="custom"' in path.read_text()
        assert (loaded.collective, loaded.root) == (collective, 2)


@pytest.mark.parametrize("collective", ["gather", "scatter"])
def test_rccl_counts_a_ranks_share(path, tmp_path, collective):
    schedule = algorithms.find(collective, "tree").schedule(4, 1)
    with raises(plait.UsageError, "no in-place form in MSCCL"):
        save_schedule(schedule, path, to="msccl-xml", in_place=True)
    save_schedule(schedule, path, to="rccl-xml", instances=2, same_root=True)
    assert ElementTree.parse(path).getroot().get("nchunksperloop") == "2"
    digest = plait.load_schedule(path).digest
    # Some files count the whole vector. They are read, and converting mends them.
    path.write_text(path.read_text().replace('nchunksperloop="2"', 'nchunksperloop="8"'))
    assert plait.load_schedule(path).digest == digest
    convert(path, path, to="rccl-xml", same_root=True)
    assert 'nchunksperloop="2"' in path.read_text()
    convert(path, path, to="msccl-xml")
    assert 'nchunksperloop="8"' in path.read_text() and ' inplace="0"' in path.read_text()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("row", corpus.rows(".xml"))
def test_the_corpus_converts(path, row, target):
    if row["expected"].startswith("INVALID"):
        with raises(plait.ScheduleError, row["file"]):
            convert(corpus.path(row["file"]), path, to=target)
        return
    convert(corpus.path(row["file"]), path, to=target)
    assert_loads(path, target)
    assert plait.load_schedule(path).collective == row["collective"]
