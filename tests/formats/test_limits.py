"""A small file cannot ask for much work."""

import gc
import json
import tracemalloc

import pytest
from support.errors import raises

import plait
from plait import algorithms
from plait.formats import limits, load_topology, save_schedule, schedule_file
from plait.topology import Link, Topology

IN = [["input", 0]]


def copy(length=1, into="output", move=0):
    runs = [["input", 0, length]]
    return {"sources": [runs], "into": [[into, 0, length, move]], "like": runs}


def repeat(times, *steps):
    return {"repeat": times, "steps": steps}


def schedule(*ranks, collective="allreduce", **fields):
    """Each rank is its lanes."""
    programs = [{"scratch": 4000 * bool(lanes), "phases": [lanes]} for lanes in ranks]
    head = {"format": "plait-schedule", "version": 1, "collective": collective}
    return json.dumps(head | fields | {"programs": programs})


def xml(chunks):
    return (
        f'<algo proto="LL" nchunksperloop="{chunks}" ngpus="1" coll="allreduce" inplace="1">'
        '<gpu id="0" i_chunks="0" o_chunks="0" s_chunks="0"/></algo>'
    )


def send(peer):
    return {"sources": [IN], "to": [{"rank": peer}], "like": IN}


def receive(peer):
    return {"sources": [{"rank": peer}], "into": [["scratch", 3999]], "like": IN}


FILL = repeat(3000, copy(into="scratch", move=1))
SMALL_FILES = {
    "steps": schedule([[repeat(1 << 20, copy())]]),
    "signals": schedule([[repeat(4_000_000, {})]]),
    "chunks": schedule([[copy(1 << 20)]], chunks=1 << 20),
    "buffers": schedule([], chunks=1 << 21),
    "ranks": schedule(*[[]] * 1448, collective="alltoall").replace('"scratch": 0, ', ""),
    "waits": schedule([[copy()], [repeat(30_000, {"after": [[0, 0]] * 500})]]),
    "clocks": schedule([[{}], *([{"after": [[lane, 0]]}] for lane in range(2500))]),
    "orders by messages": schedule(
        [[FILL, repeat(3000, send(1))], [receive(1), FILL]], [[repeat(3000, receive(0)), send(0)]]
    ),
    "timetable": schedule(chunks=1 << 20, timetable={"ranks": 2, "links": [], "steps": []}),
    "xml": xml(1 << 20),
    "padded": xml(1 << 20) + " " * 1_000_000,
}


@pytest.mark.parametrize("name", SMALL_FILES)
def test_it_is_refused(tmp_path, name):
    (path := tmp_path / "small").write_text(SMALL_FILES[name])
    with raises(plait.UsageError, "the limit is"):
        plait.load_schedule(path)
    assert gc.isenabled()


def test_the_densest_built_in_is_allowed_at_its_largest():
    text = schedule_file.write(algorithms.find("alltoall", "direct").schedule(915)).decode()
    with limits.work_for(text):
        assert schedule_file.read_schedule(text, "dense").size == 915


def test_what_a_runtime_cannot_hold_is_refused_before_it_is_written(tmp_path):
    (path := tmp_path / "wide").write_text(schedule([[copy(5000)]], chunks=5000))
    with raises(plait.UsageError, "4095 XML elements", "5000 or more"):
        save_schedule(plait.load_schedule(path), path, to="msccl-xml")


def test_routes_between_large_hosts_take_little_memory(tmp_path):
    fields = {"format": "plait-topology", "version": 1, "ranks": 4096, "ranks_per_host": 2048}
    fields |= {"remote": None, "links": [{"from": 1, "to": 3000, "both_ways": True}]}
    (path := tmp_path / "two").write_text(json.dumps(fields))
    tracemalloc.start()
    try:
        assert load_topology(path).route(0, 4095) == (0, 1, 3000, 4095)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_route_enters_a_host_by_its_widest_link():
    links = {(0, 1): Link(bandwidth=1e6), (0, 2): Link(bandwidth=1e9)}
    assert Topology([0, 1, 1, 1], remote=None, links=links).route(0, 3) == (0, 2, 3)
