"""What is particular to libfabric. The conformance, fault and chaos tests run over it too."""

import contextlib
import ctypes
import logging
import mmap
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
from support.cases import assert_usable
from support.errors import raises

import plait
from plait.runtime import fabric, hosts, network
from plait.runtime.fabric import Device
from plait.runtime.nics import Nic
from plait.runtime.settings import Settings
from plait.runtime.tuning_inputs import assumed_topology

ROOT = Path(__file__).parents[2]
LONG = 1 << 19


def test_the_declarations_match_the_headers():
    command = ["c++", "-std=c++20", "-fsyntax-only", "-Inative", "tests/native/fabric_abi.cpp"]
    subprocess.run(command, cwd=ROOT, check=True)


def test_its_absence_says_what_to_install():
    program = (
        "import plait.runtime.fabric as f; f._LIBRARY = 'absent.so'; import plait; plait.init()"
    )
    variables = os.environ | {"PLAIT_NETWORK": "libfabric"}
    ended = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert b"UsageError" in ended.stderr and b"apt install libfabric1" in ended.stderr
    assert b"was found" not in ended.stderr


def test_one_that_cannot_be_loaded_says_why(tmp_path):
    (tmp_path / "broken.so").write_text("no library")
    program = "import plait.runtime.fabric as f; f._LIBRARY = 'broken.so'; f.load()"
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert b"One was found, but" in ended.stderr and b"file too short" in ended.stderr


def test_the_systems_library_serves_and_leaves_the_signal_handlers_alone(launch):
    def work(_):
        def handlers():
            actions = [ctypes.create_string_buffer(256) for _ in range(2)]
            for number, action in zip((signal.SIGINT, signal.SIGSEGV), actions, strict=True):
                ctypes.CDLL(None).sigaction(number, None, action)
            return [action.raw[:8] for action in actions]

        before = handlers()
        with plait.init(transport="tcp", network="libfabric") as g:
            assert (g.allreduce(np.ones(LONG)) == 2).all()
        assert handlers() == before

    launch(2, join=False, start="spawn").run(work)


def test_long_messages_are_not_copied_and_shared_arrays_are_registered_once(launch):
    def counted(g, x):
        before = g.stats()["network"]
        g.broadcast(x)
        return [
            g.stats()["network"][key] - before[key] for key in ("zero_copy_bytes", "registrations")
        ]

    def work(g):
        shared = plait.zeros(LONG)
        return counted(g, np.zeros(LONG)), counted(g, shared), counted(g, shared)

    ordinary, first, again = launch(2, "fabric").run(work)[0]
    assert ordinary[0] == 8 * LONG and ordinary[1] >= 4
    assert (first, again) == ([8 * LONG, 1], [8 * LONG, 0])


def test_no_buffer_meets_the_registration_of_one_that_was_freed(launch):
    def work(g):
        anchor, places = plait.zeros(1), set()  # it keeps the heap's mapping in its place
        makers = (
            lambda: plait.empty(LONG),
            lambda: np.empty(LONG),
            lambda: np.frombuffer(mmap.mmap(-1, 8 * LONG)),
        )
        for turn in range(12):
            x = makers[turn // 4]()
            places.add(x.ctypes.data)
            x[:] = turn if g.rank == turn % 2 else -1
            assert (g.broadcast(x, root=turn % 2) == turn).all()
            del x
        return len(places) + int(anchor[0])

    assert max(launch(2, "fabric").run(work)) < 12  # or no address was used twice


def test_read_only_pages_can_be_sent(launch):
    def work(g):
        x = np.frombuffer(mmap.mmap(-1, 8 * LONG, prot=mmap.PROT_READ))
        return g.allgather(x).any()

    assert launch(2, "fabric").run(work) == [False, False]


@pytest.mark.parametrize("stopped", [0, 1], ids=["sender", "receiver"])
def test_no_peer_touches_a_buffer_once_its_call_has_raised(launch, stopped):
    """The frames are offered, and one rank stops. The other gives up, and reuses its buffer."""

    def begin(g):
        kept = plait.kept = types.SimpleNamespace()
        g.allreduce(np.ones(LONG))
        kept.doomed, kept.x = g.subgroup([0, 1]), np.full(4 * LONG, 1.0 - g.rank)
        kept.doomed.barrier()
        if g.rank == 0:
            kept.request = kept.doomed.broadcast(
                kept.x, timeout=0.5 + 60 * (stopped == 0), async_op=True
            )
            time.sleep(0.1)

    def give_up(g):
        kept = plait.kept
        with raises(plait.Timeout):
            kept.request.wait() if g.rank == 0 else kept.doomed.broadcast(kept.x, timeout=0.5)
        kept.x[:] = 7

    def go_on(g):
        kept = plait.kept
        if g.rank == stopped:
            with contextlib.suppress(plait.Timeout):
                kept.request.wait() if g.rank == 0 else kept.doomed.broadcast(kept.x)
        assert (g.allreduce(np.ones(LONG)) == 2).all()  # another group is not harmed
        return set(np.unique(kept.x))

    job = launch(2, "fabric")
    job.run(begin)
    job.signal(stopped, signal.SIGSTOP)
    job.run(give_up, ranks=[1 - stopped])
    job.signal(stopped, signal.SIGCONT)
    values = job.run(go_on)
    assert values[1 - stopped] == {7} and 7 not in values[stopped]


def test_a_failure_in_one_group_leaves_the_transfers_of_another_whole(launch):
    def work(g):
        other, ramp = g.subgroup(range(3)), np.arange(2 * LONG)
        for turn in range(4):
            request = other.allreduce(ramp + turn, async_op=True)
            with raises(plait.MismatchError):
                g.allgather(np.ones(LONG + (g.rank == turn % 3)))
            assert (request.wait() == 3 * (ramp + turn)).all()
        assert_usable(g)

    launch(3, "fabric").run(work)


VERBS = [Device("verbs;ofi_rxm", f"mlx5_{i}", f"192.0.2.{i}", 2 * 10**11) for i in range(2)]
CXI = [Device("cxi", f"cxi{i}", "", 2 * 10**11) for i in range(2)]
TCP = [Device("tcp", "lo", "127.0.0.1", 0)]


@pytest.mark.parametrize(
    ("devices", "names", "chosen"),
    [
        (VERBS + TCP, [], ["mlx5_0"]),
        (VERBS + TCP, ["lo", "mlx5_1"], ["mlx5_1"]),
        (CXI + TCP, ["lo"], ["cxi0", "cxi1"]),
        (CXI + TCP, ["cxi1"], ["cxi1"]),
        (TCP, [], ["lo"]),
    ],
)
def test_devices_of_the_best_provider_are_chosen(monkeypatch, devices, names, chosen):
    monkeypatch.setattr(fabric, "devices", lambda: devices)
    assert [nic.name for nic in fabric.choose(names, "127.0.0.1")] == chosen


def on_two_hosts(*providers):
    own = hosts.PeerInfo.of_this_process("", "127.0.0.1", 0)
    return [
        own._replace(machine=str(i), nics=(Nic("a", "", 0, 200_000, 200_000, 0, provider),))
        for i, provider in enumerate(providers)
    ]


def test_hosts_must_have_the_same_provider():
    with raises(plait.MismatchError, "efa for rank 0", "tcp for rank 1", "FI_PROVIDER"):
        network.review(Settings(), 0, on_two_hosts("efa", "tcp"))


def test_rdma_is_priced_apart():
    by_rdma, by_tcp = (assumed_topology(on_two_hosts(p, p), Settings()) for p in ("cxi", "tcp"))
    assert by_rdma.name == "cards of 200 Gbit/s, by libfabric's cxi"
    assert by_rdma.remote.latency < by_tcp.remote.latency
    assert by_rdma.processor.tcp_overhead < by_tcp.processor.tcp_overhead


@pytest.mark.parametrize(("provider", "is_told"), [("", True), ("tcp", True), ("efa", False)])
def test_the_log_tells_of_unused_hardware(monkeypatch, tmp_path, caplog, provider, is_told):
    (tmp_path / "mlx5_0").mkdir()
    monkeypatch.setattr(network, "_RDMA_CLASSES", [str(tmp_path), str(tmp_path / "absent")])
    with caplog.at_level(logging.INFO, "plait"):
        network.review(Settings(), 0, on_two_hosts(provider, provider))
    assert ("RDMA hardware that is unused: mlx5_0" in caplog.text) == is_told
