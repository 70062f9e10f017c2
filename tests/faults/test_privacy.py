"""What leaves a host can be neither read nor altered."""

import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.commands import run_python
from support.errors import raises
from support.network import INTERFACE
from support.stores import FolderStore
from support.wiretap import end_capture, meddle, stand_in_front, start_capture

import plait
from plait.runtime.endpoint import Endpoint

STREAMED, MULTICAST = b"by a connection.", b"in a datagram..."
DATA, CONTROL = range(1 << 16, 1 << 60), range(1 << 16)


def say_everything(g):
    text = np.frombuffer(STREAMED * 4096, "u1")
    assert g.allgather(text, algorithm="ring").tobytes() == text.tobytes() * g.size
    x = np.frombuffer(bytearray(MULTICAST * 4096 if g.rank == 0 else 16 * 4096), "u1")
    assert g.broadcast(x, algorithm="multicast").tobytes() == MULTICAST * 4096
    with raises(plait.MismatchError):  # the ranks then state their calls in control messages
        g.allreduce(np.ones(1, "int16" if g.rank else "float32"))
    return g.stats()["multicast"]["received"]


@pytest.mark.parametrize("encrypt", ["auto", "off"])
def test_a_capture_shows_nothing_unless_encryption_is_off(launch, encrypt):
    job = launch(2, "mixed", join=False, spares=1, multicast="require", encrypt=encrypt)
    job.run(start_capture, INTERFACE, ranks=[2])
    job.start_joining()
    job.results()
    assert job.run(say_everything)[1] > 0
    [capture] = job.run(end_capture, INTERFACE, ranks=[2])
    assert len(capture) > 1 << 17
    seen = [each in capture for each in (STREAMED, MULTICAST, b"dtype=int16")]
    assert seen == [encrypt == "off"] * 3
    assert b"plait rendezvous" in capture and b"version" not in capture  # it is private either way


def test_repairs_are_private(launch, network):
    job = launch(2, "mixed", spares=1, multicast="auto")
    chain = "chain loss { type filter hook input priority 0; meta l4proto udp drop; }"
    network.hosts[1].run("nft", f"table ip lab {{ {chain}; }}")
    job.run(start_capture, INTERFACE, ranks=[2])
    assert job.run(say_everything) == [0, 0]
    assert job.run(lambda g: g.stats()["multicast"]["repaired"])[1] > 0
    assert MULTICAST not in job.run(end_capture, INTERFACE, ranks=[2])[0]


def test_a_meeting_in_a_store_needs_no_secret_and_only_the_cable_is_encrypted(
    launch, network, tmp_path
):
    def work(_):
        g = plait.init(store=FolderStore(tmp_path), transport="tcp")
        g.allgather(np.frombuffer(STREAMED * 1024, "u1"), algorithm="direct")
        return g

    job = launch(4, "mixed", join=False, spares=1)
    for interface in (INTERFACE, "lo"):
        job.run(start_capture, interface, ranks=[4])
    job.run(work)
    cable, loopback = (job.run(end_capture, name, ranks=[4])[0] for name in (INTERFACE, "lo"))
    assert len(cable) > 1 << 16 and STREAMED not in cable and STREAMED in loopback
    assert not list(Path(network.hosts[0].home).iterdir())


@pytest.mark.processes
def test_a_job_in_shared_memory_does_not_load_openssl(tmp_path):
    code = "import plait; plait.init().barrier(); print('libssl' in open('/proc/self/maps').read())"
    (script := tmp_path / "script.py").write_text(code)
    printed = run_python("-m", "plait", "run", script).stdout
    assert sorted(printed.splitlines()) == ["[0] False", "[1] False"]


@pytest.mark.processes
def test_hosts_that_prefer_different_curves_meet(tmp_path):
    imports = "import plait; from pathlib import Path; from support.stores import FolderStore"

    def run(rank, curves):
        sections = "openssl_conf = a", "[a]", "ssl_conf = b", "[b]", "system_default = c", "[c]"
        (policy := tmp_path / f"{rank}.cnf").write_text(
            "\n".join([*sections, f"Groups = {curves}"])
        )
        joining = (
            f"init(store=FolderStore(Path('{tmp_path}')), rank={rank}, size=2, transport='tcp')"
        )
        code = f"{imports}; plait.{joining}.barrier()"
        return run_python("-c", code, OPENSSL_CONF=str(policy))

    with ThreadPoolExecutor() as pool:
        for done in pool.map(run, range(2), ["P-256", "X25519:P-256"]):
            assert done.returncode == 0, done.stderr


def test_all_ranks_must_agree_on_encryption(launch):
    def work(_):
        with raises(plait.MismatchError, "encrypt", "auto on rank 0", "off on rank 1"):
            plait.init(encrypt="off" if os.environ["RANK"] == "1" else None)

    launch(2, "mixed", join=False).run(work)


def once(change):
    def make():
        turns = itertools.count()
        return lambda record: [record] if next(turns) else change(record)

    return make


def flip(place):
    def change(record):
        altered = bytearray(record)
        altered[place] ^= 1
        return [altered]

    return once(change)


def swap():
    held = []

    def change(record):
        held.append(record)
        return [] if len(held) == 1 else held[::-1] if len(held) == 2 else [record]

    return change


MISCHIEF = {
    "flipped": flip(9),
    "lengthened": flip(3),
    "replayed": once(lambda record: [record, record]),
    "dropped": once(lambda record: []),
    "reordered": swap,
}


@pytest.fixture
def meddled(launch):
    """Two hosts that have their connections, through a proxy."""

    def connect(g):
        g.allreduce(np.ones(1 << 15))
        with raises(plait.MismatchError):  # it is settled by control messages
            g.allreduce(np.ones(1 + g.rank))
        g.barrier()

    job = launch(2, "mixed", join=False)
    job.run(stand_in_front)
    job.start_joining()
    job.results()
    job.run(connect)
    return job


def naming_the_link():
    return raises(plait.PeerError, "the link between", "integrity check", ranks=[0, 1])


@pytest.mark.parametrize("count", [1, 1 << 16])
@pytest.mark.parametrize("mischief", MISCHIEF)
def test_altered_data_gives_both_ends_an_error_and_no_result(meddled, mischief, count):
    def work(g):
        with naming_the_link():
            for step in range(4):
                x = np.arange(count) + step
                assert (g.allreduce(x.copy()) == 2 * x).all()

    meddled.run(meddle, MISCHIEF[mischief], DATA)
    meddled.run(work)


def test_an_altered_message_fails_its_receive_and_a_shrink(meddled):
    def work(g):
        with naming_the_link():
            g.recv(np.ones(9), 0) if g.rank else g.send(np.ones(9), 1)
            g.recv(np.ones(9), 1 - g.rank)
        with naming_the_link():  # or each end would go on alone
            g.shrink()

    meddled.run(meddle, MISCHIEF["flipped"], DATA)
    meddled.run(work)


@pytest.mark.parametrize("mischief", ["flipped", "replayed"])
def test_an_altered_control_message_gives_both_ends_an_error(meddled, mischief):
    def work(g):
        with naming_the_link():
            for _ in range(50):
                time.sleep(0.1 * g.rank)
                g.barrier()

    meddled.run(meddle, MISCHIEF[mischief], CONTROL)
    meddled.run(work)


def test_altered_handshakes_give_an_error(launch):
    def work(g):
        with raises(plait.PeerError, "no TLS handshake with it succeeds"):
            g.barrier()

    job = launch(2, "mixed", join=False)
    job.run(stand_in_front, flip(-1))
    job.start_joining()
    job.results()
    job.run(work)


def test_a_rank_with_another_key_gets_no_connection(launch):
    def work(_):
        usual = Endpoint.join
        Endpoint.join = lambda self, rank, size, _, *rest: usual(
            self, rank, size, bytes([rank] * 32), *rest
        )
        g = plait.init()
        with raises(plait.PeerError, "no TLS handshake with it succeeds"):
            g.barrier()
        return g

    launch(2, "mixed", join=False).run(work)


def test_an_altered_rendezvous_gives_an_error(launch):
    class Meddled(socket.socket):
        """Flips a bit of what comes after the handshake."""

        has_said_hello = False

        def send(self, data, *flags):
            self.has_said_hello = data[0] == 23  # an encrypted record
            return super().send(data, *flags)

        def recv(self, count):
            data = super().recv(count)
            return data[:9] + bytes([data[9] ^ 1]) + data[10:] if self.has_said_hello else data

    def work(_):
        socket.socket = Meddled
        with raises(plait.Error, "the link between rank 1 and rank 0", "integrity check"):
            plait.init()

    job = launch(2, "mixed", join=False)
    job.start_joining(ranks=[0])
    job.run(work, ranks=[1])
