"""`plait explain` and `cost.explain` name the algorithm that a real job runs."""

import json

import numpy as np
import pytest
from support.errors import raises
from typer.testing import CliRunner

import plait
from plait import cli
from plait.cost import explain
from plait.topology import Topology

RANKS = 4
CALLS = [
    (collective, nbytes)
    for collective in ("allreduce", "allgather", "broadcast")
    for nbytes in (64, 32 << 10, 256 << 10, 4 << 20)
]


def explained(collective, nbytes):
    arguments = ["explain", collective, "--bytes", str(nbytes), "-n", str(RANKS), "--json"]
    return json.loads(CliRunner().invoke(cli._app(), arguments).stdout)["chosen"]


@pytest.mark.processes
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"transport": "tcp"},
        {"peer_memory": "off"},
        {"topology": f"host:{RANKS}"},
        {"topology": f"host:{RANKS}", "transport": "tcp"},
        {"multicast": "auto"},
    ],
    ids=str,
)
def test_the_command_follows_the_settings(settings, monkeypatch):
    def work(g):
        names = []
        for collective, nbytes in CALLS:
            count = nbytes // 4 // (g.size if collective == "allgather" else 1)
            getattr(g, collective)(np.ones(count, "f4"))
            names.append(g.stats()["algorithm"])
        return names

    for name, value in settings.items():
        monkeypatch.setenv(f"PLAIT_{name.upper()}", value)
    assert [explained(*call) for call in CALLS] == plait.spawn(work, RANKS)[0]


def test_float16_across_hosts(launch):
    def work(g):
        differs = False
        for power in range(6, 23):
            g.allreduce(x := np.ones(1 << power, "f2"))
            float16, bfloat16 = (
                explain("allreduce", x.nbytes, g.topology, half=half).chosen
                for half in ("float16", "bfloat16")
            )
            assert g.stats()["algorithm"] == float16
            differs |= float16 != bfloat16
        assert differs

    launch(RANKS, "mixed").run(work)


def test_half_must_name_a_half_precision_dtype():
    with raises(plait.UsageError, "'float32'"):
        explain("allreduce", 64, Topology.named("host:2"), half="float32")
