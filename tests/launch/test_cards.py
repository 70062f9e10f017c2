"""Reading a card's speed, and choosing algorithms for it."""

import array
import fcntl
import os
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
from support.errors import raises
from support.network import INTERFACE

import plait
from plait.cost import explain
from plait.runtime import hosts
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology, with_cards_of
from plait.topology import Topology
from plait.topology.parts import GIGABIT
from plait.utils import cards

SIZES = [1 << power for power in range(6, 21, 2)]


def tc(host, arguments):
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    command = [*host.prefix(), "tc", *arguments.split()]
    subprocess.run(command, check=True, env=os.environ | {"PATH": path})


def shape(host, rate, interface=INTERFACE):
    tc(host, f"qdisc replace dev {interface} root tbf rate {rate} burst 4m latency 200ms")


def algorithms_run(g):
    names = []
    for nbytes in SIZES:
        g.allreduce(np.ones(nbytes // 4, "f4"))
        names.append(g.stats()["algorithm"])
    return names


def test_a_job_chooses_for_its_slowest_card(launch, network):
    def work(g):
        return g.topology.name, g.topology.card, algorithms_run(g)

    def chosen_at(gigabits):
        topology = usual.replace(card=gigabits * GIGABIT)
        return [explain("allreduce", nbytes, topology).chosen for nbytes in SIZES]

    [usual] = launch(4, "mixed").run(lambda g: g.topology, ranks=[0])
    assert (usual.name, usual.card) == ("assumed", 10 * GIGABIT)
    shape(network.hosts[0], "40gbit")
    shape(network.hosts[1], "500mbit")
    assert chosen_at(0.5) != chosen_at(10)
    expected = "cards of 0.5 Gbit/s", 0.5 * GIGABIT, chosen_at(0.5)
    assert launch(4, "mixed").run(work) == [expected] * 4
    given = launch(4, "mixed", topology="cluster:2x2@25")
    assert given.run(lambda g: g.topology.card) == [25 * GIGABIT] * 4


@pytest.mark.processes
def test_explain_asks_the_job_that_it_is_started_in(network):
    shape(network.hosts[1], "100mbit")
    command = [sys.executable, "-m", "plait", "explain", "allreduce"]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": network.hosts[0].address, "MASTER_PORT": "29500"}
    ranks = [
        subprocess.Popen(
            [*host.prefix(), *command],
            env=os.environ | job | {"RANK": str(rank), "PLAIT_TIMEOUT": "30"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(network.hosts)
    ]
    first, second = (rank.communicate()[0] for rank in ranks)
    assert first.startswith("allreduce of 1 MiB on cards of 0.1 Gbit/s, 2 ranks\n") and not second


def set_speed(interface, mbit):
    """As `ethtool -s` does."""
    settings = array.array("H", [1, *[0] * 31])
    request = struct.pack("16sP16x", interface.encode(), settings.buffer_info()[0])
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8946, request)
        settings[0], (settings[14], settings[6]) = 2, divmod(mbit, 1 << 16)
        fcntl.ioctl(probe, 0x8946, request)


def test_the_driver_is_asked_where_sysfs_shows_another_namespace(launch, network):
    def speeds(_, reports):
        # Its name is that of a card in many machines' own /sys.
        return [set_speed("eth0", mbit) or cards.speed_of("eth0").total for mbit in reports]

    network.hosts[0].ip("tuntap add eth0 mode tap")
    job = launch(1, "mixed", join=False)
    assert job.run(speeds, [1000, 200_000, 10, 65535, 2**32 - 1]) == [[1000, 200_000, 0, 0, 0]]
    shape(network.hosts[0], "100gbit", "eth0")
    assert job.run(speeds, [1000, 200_000, 10]) == [[1000, 100_000, 100_000]]
    assert job.run(lambda _: cards.speed_of(INTERFACE)) == [(0, 0)]


def bond(mode, **more):
    slaves = {"lower_a": "", "lower_b": ""}
    return {"top": {"bonding/mode": mode, "speed": "50000", **slaves}} | {
        name: {"speed": "25000", "bonding_slave/state": "active"} | more.get(name, {})
        for name in "ab"
    }


@pytest.mark.parametrize(
    ("files", "speed"),
    [
        ({"top": {"speed": "25000"}}, (25000, 25000)),
        ({"top": {"speed": "-1"}}, (0, 0)),
        ({"top": {}}, (0, 0)),
        (bond("802.3ad 4"), (50000, 25000)),
        (bond("balance-rr 0"), (50000, 50000)),
        (bond("broadcast 3"), (25000, 25000)),
        (bond("active-backup 1", b={"bonding_slave/state": "backup"}), (25000, 25000)),
        (bond("balance-xor 2", b={"speed": "-1"}), (25000, 25000)),
        (
            {"bond": bond("802.3ad 4")["top"], "a": {"speed": "1000"}, "b": {"speed": "1000"}}
            | {
                "top": {"speed": "10000", "lower_bond": "", "lower_tap": ""},
                "tap": {"speed": "10"},
            },
            (2000, 1000),
        ),
    ],
)
def test_what_sysfs_shows(tmp_path, monkeypatch, files, speed):
    for interface, own in files.items():
        for name, text in own.items():
            (path := tmp_path / interface / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
    monkeypatch.setattr(cards, "_SYSFS", tmp_path)
    monkeypatch.setattr(cards, "_is_in_sysfs", lambda _: True)
    assert cards.speed_of("top") == speed


def test_sysfs_is_read_where_it_shows_this_namespace():
    assert cards._is_in_sysfs("lo") and not cards._is_in_sysfs("no-such-card")


def test_a_bonds_connection_and_a_host_that_reports_nothing():
    own = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)
    peers = [
        own._replace(machine=str(host), nics=(Nic("eth0", "", 0, card, stream),))
        for host, (card, stream) in enumerate([(50_000, 25_000), (100_000, 100_000), (0, 0)])
    ]
    topology = assumed_topology(hosts.decode_peers(map(type(own).encode, peers)), Settings())
    assert (topology.card, topology.remote.bandwidth) == (50 * GIGABIT, 25 * GIGABIT)
    assert with_cards_of(peers[1:], topology.restricted([1, 2])).card == 100 * GIGABIT


@pytest.mark.parametrize("speed", ["", "0", "fast", "1e400", "1@2"])
def test_a_named_cluster_needs_a_sensible_speed(speed):
    with raises(plait.UsageError, "Gbit/s"):
        Topology.named(f"cluster:2x2@{speed}")
