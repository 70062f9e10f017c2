"""`plait synth`, `verify` and `convert`."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "formats" / "saved"


def test_from_a_topology_to_each_format(plait):
    found = plait("synth alltoall --topology dgx1 --chunks 8 --steps 3 --rounds 3 -o a.json --json")
    assert (found["status"], found["least_rounds_per_chunk"]) == ("found", "8/3")
    for target in ("plait", "msccl-json", "msccl-xml", "rccl-xml"):
        plait(f"convert a.json --to {target} -o b")
        assert plait("verify b --topology dgx1 --json")["valid"]
    assert plait("verify a.json --json")["useless_sends"] == 0
    assert plait("show a.json --json")["rounds"] == 3
    assert "no such link" in plait("verify a.json --topology ring:8 --json", 1)["error"]
    names = [
        c["name"]
        for c in plait("explain alltoall --topology dgx1 --schedule b --json")["candidates"]
    ]
    assert "b" in names


def test_the_frontier_has_a_file_for_each_point(plait):
    points = plait("synth allgather --topology line:3 --pareto -o f.json --json")
    assert points[-1]["file"] == "f.json" and all(Path(p["file"]).exists() for p in points)


def test_a_collective_from_a_file(plait):
    assert "(1,2,2)" in plait(
        f"synth {SAVED / 'collective-1.json'} --topology ring:4 --steps 2 -o c.json"
    )
    assert "correct custom" in plait("verify c.json") and "rank 3" in plait("show c.json")


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("synth alltoall --topology dgx1 --chunks 8 --steps 2 --rounds 2 -o a", 1, "infeasible"),
        ("synth allgather --topology dgx1 --steps 3 --time-limit 1e-6 -o a", 3, "out of time"),
        ("synth allgather --topology dgx1 --pareto --steps 3 -o a", 2, "takes neither"),
        ("synth allgather --topology dgx1 -o no/a", 2, "cannot write"),
        ("synth allgather --topology ring:4096 -o a", 2, "the limit is 2048"),
        ("synth allgather --topology ring:2000 -o a", 2, "the limit is 2,097,152"),
        ("synth allgather --topology ring:600 --steps 300 -o a", 2, "the limit is 512"),
        ("verify nowhere.xml", 2, "No such file"),
        (f"verify {SAVED / 'topology-1.json'}", 2, "is a topology"),
        (f"convert {SAVED / 'ring.xml'} --to yaml -o a", 2, "choose from"),
    ],
)
def test_statuses(plait, command, status, words):
    assert words in plait(command, status)
    assert not Path("a").exists()
