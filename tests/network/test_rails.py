"""Several NICs: how they pair up, how they share the data, and the loss of one."""

import itertools
import logging
import random
import time

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises
from support.job import Job
from support.network import CABLES

import plait
from plait.runtime import hosts, nics
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology
from plait.topology.parts import GIGABIT


def host(*addresses, mbit=1000):
    return [Nic(f"eth{i}", ip, 24, mbit, mbit) for i, ip in enumerate(addresses)]


@pytest.mark.parametrize(
    ("own", "peer", "expected"),
    [
        (host("10.0.0.1", "10.0.1.1"), host("10.0.1.2", "10.0.0.2"), [(0, 1, 1000), (1, 0, 1000)]),
        (host("10.0.0.1", "10.0.1.1"), [Nic("eth0", "10.0.1.2", 0, 100, 100)], [(1, 0, 100)]),
        (host("10.0.0.1", "10.0.0.2"), host("10.0.0.3", mbit=1500), [(0, 0, 750), (1, 0, 750)]),
        (host("10.1.0.1", "10.2.0.1"), host("10.3.0.1", "10.4.0.1"), [(0, 0, 1000), (1, 1, 1000)]),
        (
            host("10.0.0.1", "10.0.1.1"),
            host("10.0.0.2", "10.0.1.2", mbit=0),
            [(0, 0, 0), (1, 1, 0)],
        ),
        (host("fd00::1", "10.1.0.1"), host("10.2.0.1"), [(1, 0, 1000)]),
    ],
    ids=["by-subnet", "one-reachable", "two-to-one", "routed", "unknown-speed", "families"],
)
def test_nics_pair_up(own, peer, expected):
    assert nics.rails(own, peer, is_lower=True) == expected


def test_both_ends_list_the_same_rails():
    draw = random.Random(0)
    for _ in range(300):
        first, second = (
            host(*(f"10.0.{draw.randrange(4)}.{n}" for n in range(draw.randint(1, 8))))
            for _ in range(2)
        )
        back = nics.rails(second, first, is_lower=False)
        assert nics.rails(first, second, is_lower=True) == [(j, i, mbit) for i, j, mbit in back]
        assert 1 <= len(back) <= 8


def test_the_model_counts_the_nics_that_reach_another_host():
    own = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)

    def topology(*of_hosts):
        peers = [own._replace(machine=str(i), nics=tuple(each)) for i, each in enumerate(of_hosts)]
        return assumed_topology(hosts.decode_peers(peer.encode() for peer in peers), Settings())

    both = topology(host("10.0.0.1", "10.0.1.1"), host("10.0.0.2", "10.0.1.2"))
    assert (both.card, both.name) == (2 * GIGABIT, "2 cards a host, 2 Gbit/s in all")
    assert topology(host("10.0.0.1", "10.0.1.1"), host("10.0.0.2", "10.0.2.2")).card == GIGABIT


def received_in_a_broadcast(g):
    x = np.arange(1 << 19) * (g.rank == 0)
    g.barrier()
    time.sleep(0.2)  # for the other rail's handshake
    before = g.stats()["network"]["received"]
    assert (g.broadcast(x) == np.arange(1 << 19)).all()
    return [count - before[name] for name, count in g.stats()["network"]["received"].items()]


@pytest.mark.parametrize("transport", ["rails", "fabric-rails"])
def test_long_messages_are_striped_by_speed(network, transport):
    network.add_second_cable()
    for each, (cable, mbit) in itertools.product(
        network.hosts, zip(CABLES, (900, 300), strict=True)
    ):
        each.run(*f"tc qdisc add dev {cable} root tbf rate {mbit}mbit burst 64k latency 1s".split())
    with Job(2, transport, network=network) as job:
        fast, slow = job.run(received_in_a_broadcast)[1]
        assert 1 <= (fast + slow) / (4 << 20) < 1.02
        assert 2.3 < fast / slow < 3.7
        assert job.run(lambda g: g._job._topology.card) == [pytest.approx(1.2 * GIGABIT)] * 2


@pytest.mark.parametrize("transport", ["rails", "fabric-rails"])
def test_a_host_may_have_fewer_nics(network, transport):
    network.add_second_cable()
    network.hosts[0].ip(f"address flush dev {CABLES[1]}")
    with Job(2, transport, network=network) as job:
        of_one, of_two = job.run(received_in_a_broadcast)
        assert len(of_one) == 1 and of_two[0] > 4 << 20 and of_two[1] == 0


def test_names_that_no_host_has(launch):
    def join(_, interface):
        with raises(plait.UsageError, "eht0", "does not exist"):
            plait.init(interface="eht0,eht1")
        warnings = []
        logging.getLogger("plait").addFilter(lambda record: warnings.append(record.getMessage()))
        plait.init(interface=interface).barrier()
        return warnings

    of_first, of_second = launch(2, "mixed", join=False).run(join, f"{CABLES[0]}, eht1")
    assert "no host uses all of" in of_first[0] and not of_second


def keep_summing(g):
    """Until a rank has been warned."""
    warnings = []
    logging.getLogger("plait").addFilter(lambda record: warnings.append(record.getMessage()))
    ramp = np.arange(1 << 17)
    while not g.allreduce(np.array([len(warnings)]))[0]:
        ramp += 1
        assert (g.allreduce(ramp.copy()) == 2 * ramp).all()
    return warnings


@pytest.mark.parametrize(("cable", "encrypt"), [(CABLES[0], "auto"), (CABLES[1], "off")])
def test_the_loss_of_a_nic_in_a_call_costs_only_speed(network, cable, encrypt):
    def wait_for_the_rail(g):
        while not g.allreduce(np.array([min(received_in_a_broadcast(g)) > 1 << 20]), op="max")[0]:
            pass

    def lose_the_peer(g):
        with raises(plait.PeerError, ranks=[1]):
            g.barrier()

    with Job(2, "rails", network=network, encrypt=encrypt) as job:
        job.run(wait_for_the_rail)
        job.start(keep_summing)
        time.sleep(0.1)
        network.unplug(cable)
        assert f"nothing gets through on {cable}" in " ".join(itertools.chain(*job.results()))
        if encrypt == "off":
            network.hosts[1].ip(f"link set {cable} up")
            job.run(wait_for_the_rail)
        job.kill(1)
        job.run(lose_the_peer, ranks=[0])


def test_a_message_arrives_although_its_rail_is_lost_and_its_sender_idle(network):
    def receive(g):
        g.recv(x := np.zeros(5000, int), 0)
        assert (x == np.arange(5000)).all()

    with Job(2, "rails", network=network) as job:
        job.run(received_in_a_broadcast)
        network.unplug(CABLES[0])
        job.run(lambda g: g.send(np.arange(5000), 1), ranks=[0])
        job.run(receive, ranks=[1])


def test_ranks_connect_although_the_first_nic_is_lost_before(network):
    with Job(2, "rails", network=network) as job:
        network.unplug(CABLES[0])
        job.run(assert_usable)
