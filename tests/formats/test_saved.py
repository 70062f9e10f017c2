"""Files that plait 0.1.0 wrote lose no field, and their schedules run."""

import json
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.formats import load_topology, save_schedule
from plait.topology import Link, Processor, Shared, Topology

SAVED = Path(__file__).with_name("saved")


def test_every_field_of_a_topology():
    pairs = [(a, b) for a in range(4) for b in range(4) if (a - b) % 2]
    assert load_topology(SAVED / "topology-1-every-field.json") == Topology(
        [0, 1, 0, 2],
        name="é all",
        machines=[0, 0, 0, 1],
        cores=[2, 5],
        local=Link(1e-6, 5e10, 3),
        remote=None,
        links={(a, b): Link(1e-5 * (a + 1), 1e9 * (b + 1), 100 * a) for a, b in pairs},
        card=3e9,
        card_burst=1e4,
        card_contention=0.2,
        shared=[Shared("up", {0, 1}, {3}, 1e8, 5e3)],
        processor=Processor(call=1e-6, copy=((1e3, 1e9), (1e6, 5e8)), memory_bus=9e9),
        shared_memory=False,
        unit=5e8,
    )


@pytest.mark.parametrize("kind", ["custom", "switches", "from-xml"])
def test_a_schedule_is_saved_again_as_it_was(tmp_path, kind):
    saved, again = SAVED / f"schedule-1-{kind}.json", tmp_path / "again.json"
    save_schedule(plait.load_schedule(saved), again)
    assert json.loads(again.read_text()) == json.loads(saved.read_text())


def test_schedules_run(launch):
    def work(g):
        inputs = np.arange(48).reshape(4, 12) ** 2
        own, neighbours = inputs[g.rank], sorted([(g.rank - 1) % 4, (g.rank + 1) % 4])
        for name in ("schedule-1-custom.json", "exported-custom.json"):
            halo = g.custom(plait.load_schedule(SAVED / name), own)
            assert halo.tolist() == inputs[neighbours].ravel().tolist()
        switches = plait.load_schedule(SAVED / "schedule-1-switches.json")
        part = g.reduce_scatter(own, algorithm=switches)
        assert part.tolist() == inputs.sum(0).reshape(4, 3)[g.rank].tolist()
        exported = plait.load_schedule(SAVED / "exported-gather.xml")
        gathered = g.gather(own, root=1, algorithm=exported)
        assert g.rank != 1 or gathered.tolist() == inputs.ravel().tolist()

    launch(4).run(work)
