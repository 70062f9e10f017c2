"""Both kinds of rendezvous on their own, with threads for ranks and made-up cards."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.process import logged_warnings
from support.stores import Rank

from plait.errors import Error, MismatchError, PeerError, Timeout, UsageError
from plait.launch import rendezvous, store, wire
from plait.launch.roster import Roster, Table
from plait.runtime.channel import Channel


class DictStore:
    def __init__(self):
        self.values, self.lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]

    def check(self, keys):
        return all(key in self.values for key in keys)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def port():
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def over_tcp(port):
    return lambda rank: rendezvous.meet(rank, rendezvous.Venue("127.0.0.1", [port]))


def over_store(shared):
    return lambda rank: store.meet(rank, shared, "127.0.0.1")


@pytest.fixture(params=["tcp", "store"])
def meet(request, port):
    return over_tcp(port) if request.param == "tcp" else over_store(DictStore())


def outcomes(meet, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        futures = [pool.submit(meet, rank) for rank in ranks]
    return [future.exception() or future.result() for future in futures]


def connect(port):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), 10)
        time.sleep(0.005)
    raise AssertionError("rank 0 never listened")


@pytest.mark.parametrize("secret", ["", "sesame"])
def test_all_get_one_table_and_a_new_key_each_time(meet, secret):
    def repeatedly(rank):
        return [meet(Rank(rank, 5, secret=secret)) for _ in range(10)]

    first, *others = outcomes(repeatedly, range(5))
    assert others == [first] * 4
    assert all(table.peers == [b"card %d" % r for r in range(5)] for table in first)
    assert len({table.key for table in first}) == 10
    assert {len(table.key) for table in first} == {32}


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_named(meet, absent):
    for error in outcomes(meet, [Rank(r, 3, timeout=0.5) for r in range(3) if r != absent]):
        assert isinstance(error, Timeout)
        assert error.ranks == [absent]
        assert f"rank {absent} " in str(error)


def test_the_earliest_deadline_ends_it_for_all(meet):
    errors = outcomes(meet, [Rank(0, 3, timeout=float("inf")), Rank(1, 3, timeout=0.5)])
    assert [error.ranks for error in errors] == [[2], [2]]


@pytest.mark.parametrize("twice", [0, 1])
def test_a_rank_claimed_twice_is_named(meet, twice):
    for error in outcomes(meet, [Rank(r, 3, timeout=0.6) for r in (0, twice, 1)]):
        assert isinstance(error, MismatchError)
        assert f"rank {twice} is claimed by 2" in str(error)


def test_terms_and_sizes_must_agree(meet):
    ranks = [Rank(r, 3, transport="tcp" if r == 1 else "auto") for r in range(3)]
    for error in outcomes(meet, ranks):
        assert isinstance(error, MismatchError)
        assert "transport: auto on ranks 0, 2; tcp on rank 1" in str(error)
    for error in outcomes(meet, [Rank(0, 2, timeout=0.5), Rank(1, 3)]):
        assert "the size: 2 on rank 0; 3 on rank 1" in str(error)


@pytest.mark.parametrize(("ours", "theirs"), [("a", "b"), ("a", ""), ("", "b")])
def test_a_wrong_secret_is_refused_and_the_job_goes_on(meet, ours, theirs):
    with ThreadPoolExecutor() as pool:
        host = pool.submit(meet, Rank(0, 2, secret=ours))
        with pytest.raises(MismatchError, match="secret"):
            meet(Rank(1, 2, secret=theirs))
        assert meet(Rank(1, 2, secret=ours)) == host.result()


def test_ranks_on_loopback_learn_the_masters_outside_address(meet):
    tables = outcomes(meet, [Rank(0, 2), Rank(1, 2, master="192.0.2.7")])
    assert [table.outside_master for table in tables] == ["192.0.2.7"] * 2


def test_junk_and_silence_do_not_stop_the_job(port):
    meet = over_tcp(port)
    junk = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, b"\x05", wire.pack(b""), wire.pack(b"abc")]
    junk.append(wire.pack(wire.pack(b"", Rank(7, 2).hello("127.0.0.1").encode())))
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as strangers:
        host = pool.submit(meet, Rank(0, 2))
        for data in [b""] * 280 + junk:
            strangers.enter_context(connect(port)).sendall(data)
        assert meet(Rank(1, 2)) == host.result()


def test_a_rank_that_leaves_is_named(port):
    with ThreadPoolExecutor() as pool:
        host = pool.submit(over_tcp(port), Rank(0, 3, secret="a"))
        with connect(port) as connection:
            channel, deadline = Channel(connection), time.monotonic() + 10
            channel.receive(deadline)
            channel.secure(wire.client("a"))
            channel.send(Rank(2, 3).hello("127.0.0.1").encode(), deadline)
            assert channel.receive(deadline) == wire.ADMITTED
    assert isinstance(host.exception(), PeerError)
    assert host.exception().ranks == [2]


def test_a_port_held_by_something_else(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(UsageError, match="MASTER_PORT"):
        over_tcp(port)(Rank(0, 2))


def test_rank_0_binds_only_the_masters_address(port):
    with contextlib.ExitStack() as stack:
        listeners, _ = rendezvous._listen(stack, ["127.0.0.1"], port, distrust_loopback=False)
        assert [each.getsockname() for each in listeners] == [("127.0.0.1", port)]


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.thinned
def test_every_rank_says_whom_it_waits_for(meet, absent):
    present = [rank for rank in range(3) if rank != absent]
    with logged_warnings() as warnings:
        outcomes(meet, [Rank(rank, 3, timeout=3) for rank in present])
    for rank in present:
        own = [each for each in warnings if each.startswith(f"init: rank {rank} has waited")]
        assert f"s for rank {absent} " in own[0]


def test_a_prompt_meeting_warns_of_nothing_and_makes_no_file(meet, tmp_path):
    with logged_warnings() as warnings:
        first, second = outcomes(meet, [Rank(rank, 2, timeout=60) for rank in range(2)])
    assert first == second
    assert (warnings, list(tmp_path.iterdir())) == ([], [])


def test_the_first_id_that_comes_is_the_jobs():
    roster = Roster(Rank(0, 4), "127.0.0.1")

    def admit(rank, *job):
        hello = Rank(rank, 4, whose={"job": job}).hello("127.0.0.1")
        return roster.admit(hello.encode()).rank

    assert admit(1, "SLURM_JOB_ID=1", "SLURM_STEP_ID=0") == 1
    for other in (["SLURM_JOB_ID=2"], ["SLURM_JOB_ID=1", "SLURM_STEP_ID=1"], ["PBS_JOBID=1"]):
        with pytest.raises(wire.Malformed, match="job"):
            admit(2, *other)
    assert [admit(2, "SLURM_JOB_ID=1"), admit(3)] == [2, 3]


def test_users_may_differ_only_between_hosts(meet):
    def rank(number, place, user):
        return Rank(number, 2, whose={"place": place, "user": user})

    with ThreadPoolExecutor() as pool:
        host = pool.submit(meet, rank(0, "a", 1000))
        with pytest.raises(MismatchError, match="different users"):
            meet(rank(1, "a", 1001))
        assert meet(rank(1, "b", 1001)) == host.result()


@pytest.mark.parametrize("doubter", ["MainThread", "host"])
def test_each_side_asks_the_kernel_who_the_other_is(port, monkeypatch, doubter):
    """The hellos claim one user, but one side's own number is not what the kernel reports."""
    user = os.geteuid()

    def geteuid():
        return user + threading.current_thread().name.startswith(doubter)

    with ThreadPoolExecutor(thread_name_prefix="host") as pool:
        host = pool.submit(over_tcp(port), Rank(0, 2))
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", geteuid)
            with pytest.raises(MismatchError, match="different users"):
                over_tcp(port)(Rank(1, 2))
        assert over_tcp(port)(Rank(1, 2)) == host.result()


@pytest.mark.parametrize("secret", ["", "sesame"])
def test_the_store_never_holds_the_key_or_a_card(secret):
    shared = DictStore()
    table, _ = outcomes(over_store(shared), [Rank(rank, 2, secret=secret) for rank in range(2)])
    stored = b"".join(value for value in shared.values.values() if isinstance(value, bytes))
    assert len(stored) > 500
    assert not any(each in stored for each in (table.key, b"card", b"sesame"))


@pytest.mark.parametrize("replayed", [False, True], ids=["forged", "replayed"])
@pytest.mark.parametrize("name", ["call/1/1", "answer/1/1", "verdict"])
def test_what_is_forged_or_replayed_in_the_store_is_not_believed(name, replayed):
    class Meddler(DictStore):
        def set(self, key, value):
            if key == f"plait/2/{name}":
                forged = value[:-1] + bytes([value[-1] ^ 1])
                value = self.values[f"plait/1/{name}"] if replayed else forged
            super().set(key, value)

    meet = over_store(Meddler())
    first, second = outcomes(meet, [Rank(rank, 2, secret="a") for rank in range(2)])
    assert first == second
    _, error = outcomes(meet, [Rank(rank, 2, secret="a", timeout=0.5) for rank in range(2)])
    assert isinstance(error, Error)
    assert "link between rank 1 and rank 0 (through the store)" in str(error)


def test_a_round_left_open_in_the_store_misleads_nobody():
    shared = DictStore()
    shared.add("plait/round", 1)
    meet = over_store(shared)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(meet, Rank(1, 2))
        while not shared.check(["plait/1/call/1/0"]):
            time.sleep(0.005)
        assert meet(Rank(0, 2)) == early.result()


def test_rank_0_keeps_its_store_until_all_have_read():
    class SlowStore(DictStore):
        def get(self, key):
            time.sleep(0.1 if key.endswith("verdict") else 0)
            return super().get(key)

    def meet_and_exit(rank):
        table = over_store(shared)(rank)
        if rank.rank == 0:
            shared.values = None
        return table

    shared = SlowStore()
    tables = outcomes(meet_and_exit, [Rank(r, 3) for r in range(3)])
    assert [type(table) for table in tables] == [Table] * 3
    with pytest.raises(Error, match="the store failed"):
        over_store(shared)(Rank(1, 3))
