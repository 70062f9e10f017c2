"""Reading and writing the files of msccl-tools, MSCCL and RCCL."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import corpus
from support.cases import Case, Reference
from support.errors import raises
from support.msccl import assert_loads, interpret

import plait
from plait import algorithms
from plait.formats import convert, load_collective, load_topology, save_schedule
from plait.schedule import Custom
from plait.schedule.collectives import COLLECTIVES
from plait.schedule.steps import Buffer
from plait.synth import synthesize
from plait.topology.widths import Widths

RING = Path(__file__).with_name("saved") / "ring.xml"
XML = RING.read_text(encoding="utf-8")
WITH_DATA = [name for name in COLLECTIVES if name != "barrier"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mine"


def assert_the_runtime_computes_it(path, schedule, instances=1):
    text, size = path.read_text(), schedule.size
    chunks = schedule.programs[0].chunks * instances
    reference = Reference(Case(schedule.collective, (chunks,), "float64", root=schedule.root), size)
    lengths = [
        [len(schedule.held(b, r)) * instances for r in range(size)] for b in list(Buffer)[:2]
    ]
    inputs = [reference.input(rank)[: lengths[0][rank]] for rank in range(size)]
    for in_place in [p for p in (True, False) if f'{"in" if p else "outof"}place="1"' in text]:
        outputs = interpret(path, inputs, lengths[1], in_place, np.random.default_rng(size))
        for rank in (rank for rank in range(size) if lengths[1][rank]):
            assert outputs[rank].tolist() == reference.result(rank).tolist()


def assert_round_trips(path, schedule, targets, instances=1):
    for target in targets:
        save_schedule(schedule, path, to=target, instances=instances, same_root=True)
        loaded = plait.load_schedule(path)
        assert (loaded.collective, loaded.size, loaded.root) == (
            schedule.collective,
            schedule.size,
            schedule.root,
        )
        if target.endswith("xml"):
            assert_loads(path, target)
            assert_the_runtime_computes_it(path, schedule, instances)
        elif schedule.timetable:
            assert loaded.digest == schedule.digest
            assert loaded.timetable.widths.shape == schedule.timetable.widths.shape


@pytest.mark.parametrize("collective", WITH_DATA)
def test_every_built_in_becomes_xml_that_computes_it(path, collective):
    rng = np.random.default_rng(0)
    for name in algorithms.names(collective):
        size, instances = int(rng.integers(2, 7)), int(rng.integers(1, 4))
        schedule = algorithms.find(collective, name).schedule(size, int(rng.integers(size)))
        assert_round_trips(
            path, schedule, ["msccl-xml", "rccl-xml"][: 1 + (collective != "scan")], instances
        )


@pytest.mark.parametrize("collective", [name for name in WITH_DATA if name != "scan"])
def test_what_is_synthesized_goes_through_every_format(path, collective):
    chunks = 10 if collective in ("allreduce", "alltoall") else 2
    schedule = synthesize(collective, "ring:5", chunks=chunks, steps=4, root=3).schedule
    assert_round_trips(path, schedule, ["plait", "msccl-json", "msccl-xml", "rccl-xml"])


@pytest.mark.parametrize("collective", WITH_DATA)
def test_a_built_in_becomes_msccl_json(path, collective):
    name = algorithms.names(collective)[0]
    assert_round_trips(path, algorithms.find(collective, name).schedule(4, 1), ["msccl-json"])


@pytest.mark.parametrize("reduces", [False, True])
def test_a_custom_collective_keeps_its_definition(path, reduces):
    custom = Custom(4, [([0, 1], [2, 3]), ([3], [0])], reduces=reduces)
    schedule = synthesize(custom, "ring:4", chunks=1).schedule
    assert_round_trips(path, schedule, ["plait", "msccl-json"])
    path.write_text(json.dumps(json.loads(path.read_text())["collective"]))
    assert repr(load_collective(path)[0]) == repr(custom)


def test_msccl_json_under_its_old_tag_and_as_a_topology(path):
    one_way = Widths(3, {(0, 1): 2, (1, 2): 1, (2, 0): 3})
    save_schedule(
        synthesize("allgather", one_way.topology(), steps=2).schedule, path, to="msccl-json"
    )
    path.write_text(text := path.read_text().replace("msccl_type", "sccl_type"))
    assert json.loads(text)["topology"]["links"] == [[0, 0, 3], [2, 0, 0], [0, 1, 0]]
    assert plait.load_schedule(path).collective == "allgather"
    path.write_text(json.dumps(json.loads(text)["topology"]))
    assert Widths.of(load_topology(path)).links == one_way.links


@pytest.mark.parametrize("collective", ["allreduce", "reduce_scatter", "scatter"])
def test_packed_trees_go_through_every_format(path, collective):
    schedule = synthesize(collective, "rails:3x2", nbytes=1 << 32, root=3).schedule
    assert schedule.timetable is None
    for target in ("plait", "msccl-json", "msccl-xml", "rccl-xml"):
        save_schedule(schedule, path, to=target, same_root=True)
        loaded = plait.load_schedule(path)
        assert (loaded.collective, loaded.root) == (collective, schedule.root)


def test_many_peers_are_spread_over_channels(path):
    schedule = synthesize("scatter", "switch:40", chunks=1, nbytes=1 << 32).schedule
    save_schedule(schedule, path, to="msccl-xml", instances=2, same_root=True)
    assert 'nchannels="4"' in path.read_text() and plait.load_schedule(path).size == 40


def test_a_long_connection_is_spread_over_channels(path):
    with raises(plait.UsageError, "RCCL allows 64"):
        save_schedule(algorithms.find("alltoall", "direct").schedule(33), path, to="rccl-xml")
    assert not path.exists()
    schedule = synthesize("allreduce", "line:2", chunks=80, steps=2).schedule
    assert_round_trips(path, schedule, ["rccl-xml"])
    assert 'nchannels="2"' in path.read_text()


@pytest.mark.parametrize(
    ("collective", "options", "words"),
    [
        ("scan", {"to": "rccl-xml"}, ["RCCL has no scan"]),
        ("barrier", {"to": "msccl-json"}, ["no barrier"]),
        ("alltoall", {"to": "msccl-xml", "in_place": True}, ["no in-place form"]),
        ("allreduce", {"to": "msccl-xml", "instances": 33}, ["32"]),
        ("allreduce", {"to": "plait", "instances": 2}, ["instances"]),
        ("allreduce", {"to": "yaml"}, ["rccl-xml"]),
    ],
)
def test_what_cannot_be_written_is_refused(path, collective, options, words):
    with raises(plait.UsageError, *words):
        save_schedule(
            algorithms.find(collective, algorithms.names(collective)[0]).schedule(2),
            path,
            **options,
        )


def test_xml_keeps_its_threadblocks_in_the_other_dialect(path):
    schedule = convert(RING, path, to="rccl-xml")
    assert plait.load_schedule(path).digest == schedule.digest
    assert re.search('outofplace="0" minBytes="0" maxBytes="[0-9]{12}', path.read_text())
    assert_the_runtime_computes_it(path, schedule)


def test_a_name_stays_text(path):
    schedule = plait.load_schedule(RING).unmapped('a "<b>"\x01&é')
    assert_round_trips(path, schedule, ["msccl-json", "msccl-xml"])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (XML.replace("\n", "\r\n"), "utf-8-sig"),
        ('<?xml version="1.0" encoding="UTF-16"?>\n' + XML, "utf-16"),
        ('\n  <?xml version="1.0"?><!-- é -->' + XML.replace("<tb", "<!-- a --><tb"), "utf-8"),
        (re.sub(r'(s="\d") (type="\w+")', r"\2 \1", XML).replace('"', "'"), "utf-8"),
        (
            XML.replace(
                'type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="0"',
                'type="s" srcbuf="i" srcoff="0" dstbuf="s" dstoff="99"',
            ),
            "utf-8",
        ),
    ],
)
def test_ordinary_variants_read_the_same(path, text, encoding):
    assert text != XML
    path.write_bytes(text.encode(encoding))
    assert plait.load_schedule(path).digest == plait.load_schedule(RING).digest


READER = """<tb id="1" send="-1" recv="-1" chan="0"><step s="0" type="cpy" srcbuf="i" srcoff="0"
dstbuf="s" dstoff="0" cnt="1" depid="{}" deps="2" hasdep="0"/></tb>"""


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        (' ngpus="2"', "", plait.UsageError, ["line 1", "lacks ngpus"]),
        ('ngpus="2"', 'ngpus="9999"', plait.UsageError, ["4096"]),
        ('"rrcs"', '"ra"', plait.UsageError, ["line 5", "type='ra'"]),
        ('cnt="1"', 'cnt="one"', plait.UsageError, ["line 4", "cnt='one'"]),
        (' s="1"', ' s="0"', plait.UsageError, ["line 5", "earlier"]),
        ("</algo>", "", plait.UsageError, ["not valid XML"]),
        ("<tb", "<a>" * 1000 + "<tb", plait.UsageError, ["depth"]),
        ("<tb", "<a/>" * 300_000 + "<tb", plait.UsageError, ["limit"]),
        ('coll="allreduce"', 'coll="custom"', plait.UsageError, ["its name does not say"]),
        ('nchunksperloop="2"', 'nchunksperloop="4000000"', plait.UsageError, ["the limit is"]),
        ('"rrcs"', '"rcs"', plait.ScheduleError, ["lacks the contribution"]),
        ('srcoff="1"', 'srcoff="2"', plait.ScheduleError, ["lane 0, step 1", "chunk 2"]),
        ('send="1"', 'send="-1"', plait.ScheduleError, ["line 4", "lacks its peer"]),
        ("</tb>", "</tb>" + READER.format(-1), plait.ScheduleError, ["race"]),
        ("</tb>", "</tb>" + READER.format(0), plait.ScheduleError, ["wait for ever"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_xml_names_the_place_and_the_cause(path, old, new, kind, words):
    path.write_text(XML.replace(old, new, 1))
    with raises(kind, str(path), *words):
        plait.load_schedule(path)


def test_entities_are_not_fetched(path, tmp_path):
    (gpus := tmp_path / "gpus.xml").write_text(XML[XML.index("<gpu") : XML.index("</algo>")])
    head = XML[: XML.index("<gpu")]
    path.write_text(f'<!DOCTYPE algo [<!ENTITY e SYSTEM "{gpus.as_uri()}">]>{head}&e;</algo>')
    with raises(plait.UsageError, "entities", "not allowed"):
        plait.load_schedule(path)


@pytest.mark.parametrize("row", corpus.rows(".json", ".xml"))
def test_the_corpus_gets_its_verdicts(row):
    if row["expected"].startswith("INVALID"):
        with raises(plait.ScheduleError, row["file"]):
            plait.load_schedule(corpus.path(row["file"]))
        return
    schedule = plait.load_schedule(corpus.path(row["file"]))
    assert (schedule.collective, schedule.size) == (row["collective"], int(row["ranks"]))
    if useless := re.search(r"(\d+) of (\d+) sends are useless", row["expected"]):
        whole = schedule.timetable
        assert (whole.sends - whole.pruned().sends, whole.sends) == tuple(
            map(int, useless.groups())
        )
