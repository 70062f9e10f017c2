"""The files of topologies and schedules."""

import json
import re
from pathlib import Path

import pytest

import plait
from plait import algorithms
from plait.formats import (
    files,
    load_collective,
    load_schedules,
    load_topology,
    save_schedule,
    save_topology,
    topology_file,
)
from plait.schedule.collectives import COLLECTIVES
from plait.topology import Processor, Topology

SAVED = Path(__file__).with_name("saved")
PAGE = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
TOPOLOGY, SCHEDULE, COLLECTIVE = re.findall(r"```json\n(.*?)\n```", PAGE, re.DOTALL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mine.json"


def test_every_version_of_every_format_has_a_saved_file():
    listed = re.findall(r"^\| .* \| `plait.(\w+)` \| (\d+) \|", PAGE, re.MULTILINE)
    versions = {name: int(version) for name, version in listed}
    assert versions.pop("adasum") == 2 and versions.pop("topology") == topology_file.VERSION
    assert versions == {"schedule": 2, "collective": files.VERSION, "sharding": 2}
    for name, latest in listed:
        for version in range(1, int(latest) + 1):
            assert list(SAVED.glob(f"{name}*-{version}.*")), f"no {name} of version {version}"


def test_files_of_version_1_open():
    topology = load_topology(SAVED / "topology-1.json")
    assert (topology.size, topology.cores) == (8, (2,))
    assert topology.link(0, 3).bandwidth == pytest.approx(12e6, rel=0.02)
    assert topology.processor[-6:] == Processor()[-6:]
    schedule = plait.load_schedule(SAVED / "schedule-1.json")
    assert (schedule.collective, schedule.size, schedule.programs[0].chunks) == ("allreduce", 4, 4)
    timetable = plait.load_schedule(SAVED / "schedule-1-timetable.json").timetable
    assert (len(timetable.steps), timetable.sends, len(timetable.widths.links)) == (4, 24, 8)
    assert load_collective(SAVED / "collective-1.json")[0].pieces(4, 0)[1] == ({1}, {0, 3})


def test_a_topology_of_version_2_opens_and_is_saved_as_such(path):
    saved = json.loads((SAVED / "topology-2.json").read_text())
    save_topology(load_topology(SAVED / "topology-2.json"), path)
    again = json.loads(path.read_text())
    assert again["version"] >= 2 and again["processor"].items() >= saved["processor"].items()
    assert saved["processor"]["setup"] > 0


def test_a_schedule_of_version_2_opens():
    plain, deflated = (plait.load_schedule(SAVED / f"schedule-{n}.json") for n in (1, 2))
    assert deflated.programs == plain.programs


def test_a_topology_of_version_3_has_switches():
    topology = load_topology(SAVED / "topology-3.json")
    assert (topology.switches, topology.link(3, 0)) == (("left", "right"), (4e-6, 12.5e9, 0))


@pytest.mark.parametrize(
    "name", ["dgx1", "cluster:3x2", "full:4", *sorted(SAVED.glob("topology-*"))]
)
def test_a_topology_comes_back_whole(path, name):
    save_topology(load_topology(name), path)
    assert load_topology(path) == load_topology(name)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_a_schedule_comes_back_whole(path, collective):
    for name in algorithms.names(collective):
        save_schedule(schedule := algorithms.find(collective, name).schedule(5, 2), path)
        loaded = plait.load_schedule(path)
        assert (loaded.name, loaded.digest) == ("mine", schedule.digest)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_files_as_editors_save_them(path, encoding):
    path.write_text(f"\n{TOPOLOGY}\n\n", encoding, newline="\r\n")
    topology = load_topology(path)
    assert (topology.name, topology.link(1, 0), topology.link(1, 2).bandwidth) == (
        "mine",
        (30e-6, 3e9, 0),
        1.2e9,
    )
    save_topology(topology, path)
    assert load_topology(path) == topology
    path.write_text(SCHEDULE, encoding, newline="\r\n")
    assert plait.load_schedule(path).proof.identical_bits
    path.write_text(COLLECTIVE, encoding, newline="\r\n")
    assert load_collective(path)[0].reduces


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 4}, "version 4, and this plait reads versions 1 to 3"),
        ({"format": "plait-schedule"}, "expected a topology"),
        ({"ranks": 10**9}, "ranks"),
        ({"rank": 4}, "unknown field `rank`"),
        ({"card": 0}, "card must be at least"),
        ({"remote": {"bandwidth": 1e308}}, "bandwidth must be at most"),
        ({"cores": 10**400}, "cores must be at most"),
        ({"hosts": [0, 1]}, "2 entries for 4 ranks"),
        ({"remote": None}, "no links lead from rank 0 to rank 2"),
        ({"remote": {"latency": -1}}, "latency must be zero or more"),
        ({"links": [{"from": 0, "to": 4}]}, "4 is not one of the ranks"),
        ({"links": [{"from": 0, "to": 1}] * 2}, "given twice"),
        ({"links": [{"from": 0, "to": "hub"}]}, "with switches, describe remote"),
        ({"processor": {"copy": [[2, 1e9], [1, 1e9]]}}, "rising order"),
    ],
)
def test_a_bad_topology_names_its_file_and_its_fault(path, change, words):
    path.write_text(json.dumps(json.loads(TOPOLOGY) | change))
    with pytest.raises(plait.UsageError, match=f"mine.json: .*{words}"):
        load_topology(path)


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b"null"])
@pytest.mark.parametrize("load", [load_topology, plait.load_schedule])
def test_junk_is_a_usage_error(path, load, content):
    path.write_bytes(content)
    with pytest.raises(plait.UsageError, match=r"mine\.json"):
        load(path)


@pytest.mark.parametrize(
    ("load", "text", "key"),
    [
        (load_topology, TOPOLOGY, "latency"),
        (load_topology, '{"msccl_type": "topology", "links": [[0]]}', "links"),
        (plait.load_schedule, SCHEDULE, "like"),
        (load_collective, COLLECTIVE, "after"),
        (files.tag_of, (SAVED / "sharding-1.json").read_text(), "ranks"),
    ],
)
def test_a_repeated_key_is_refused(path, load, text, key):
    value = re.search(rf'"{key}": (\[.*?\]+|[^,]*)', text)[0]
    path.write_text(text := text.replace(value, f"{value}, {value}", 1))
    with pytest.raises(plait.UsageError, match=f"'{key}' is given twice"):
        load(text if load is files.tag_of else path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("{", "// racks\n{", 2),
        ("4,", "4", 5),
        ("1.2e9", "NaN", 5),
        ('"links"', "'links'", 6),
        ("]\n}", "]\n\n", 10),
    ],
)
def test_a_syntax_error_has_its_line(path, old, new, line, newline):
    text = TOPOLOGY.replace('"version"', f'"name": "{"é" * 99}", "version"')
    path.write_text(text.replace(old, new, 1), "utf-8", newline=newline)
    with pytest.raises(plait.UsageError, match=f"mine.json: line {line}: "):
        load_topology(path)


def test_a_wrong_schedule_is_refused_on_loading(path):
    path.write_text(SCHEDULE.replace('[{"rank": 0}, [["input", 0]]]', '[{"rank": 0}]'))
    with pytest.raises(plait.ScheduleError, match=r"mine\.json: rank 1"):
        plait.load_schedule(path)


def test_a_huge_schedule_is_refused_before_it_is_verified(path):
    path.write_text(SCHEDULE.replace("[[[\n", '[[[{"repeat": 1000000000, "steps": [{}]},'))
    with pytest.raises(plait.UsageError, match="the limit is"):
        plait.load_schedule(path)


def test_folders_of_schedules(tmp_path):
    with pytest.raises(plait.UsageError, match=r"no \.json file"):
        load_schedules([tmp_path])
    for name in ("b", "a"):
        (tmp_path / f"{name}.json").write_text(SCHEDULE)
    assert [s.name for s in load_schedules([tmp_path, "", tmp_path / "a.json"])] == ["a", "b"]
    (tmp_path / "ring.json").write_text(SCHEDULE)
    with pytest.raises(plait.UsageError, match="named 'ring'"):
        load_schedules([tmp_path])


def test_a_name_is_no_file():
    assert load_topology("ring:4") == Topology.named("ring:4")
    with pytest.raises(plait.UsageError, match="nor a name like dgx1"):
        load_topology("rng:4")
