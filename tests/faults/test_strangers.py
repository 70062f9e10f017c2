"""Where a job listens, and what it does with clients that are not its ranks."""

import contextlib
import random
import socket
import struct
from pathlib import Path

import pytest
from support.cases import assert_usable
from support.process import descriptors

JUNK = [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", bytes(4096), b"\xff" * 4096, b"p"]
JUNK += [random.Random(0).randbytes(length) for length in (32, 64, 100_000)]


def own_listeners(_):
    """The family, type and address of each socket on which this very process listens."""
    owned = {name[8:-1] for name in descriptors() if name.startswith("socket:")}

    def rows(name):
        table = Path("/proc/self/net", name)
        return map(str.split, table.read_text().splitlines()[1:] if table.exists() else [])

    found = []
    for name, family in [("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)]:
        for row in rows(name):
            if row[3] == "0A" and row[9] in owned:
                host, port = row[1].split(":")
                words = struct.iter_unpack(">I", bytes.fromhex(host))
                host = socket.inet_ntop(family, b"".join(struct.pack("=I", *w) for w in words))
                found.append((family, socket.SOCK_STREAM, (host, int(port, 16))))
    for row in rows("unix"):
        if row[3] == "00010000" and row[6] in owned:
            found.append((socket.AF_UNIX, int(row[4], 16), row[7].replace("@", "\0")))
    return found


def tcp_hosts(listeners):
    return {address[0] for family, _, address in listeners if family != socket.AF_UNIX}


@pytest.mark.unthinned
def test_a_job_on_one_machine_listens_only_on_loopback(launch, transport):
    for listeners in launch(3, transport).run(own_listeners):
        assert listeners
        assert tcp_hosts(listeners) <= {"127.0.0.1", "::1"}
        assert all(name[0] == "\0" for family, _, name in listeners if family == socket.AF_UNIX)


def test_a_job_on_two_hosts_listens_only_on_the_addresses_that_join_them(launch, network):
    for rank, listeners in enumerate(launch(4, "mixed").run(own_listeners)):
        assert tcp_hosts(listeners) - {"127.0.0.1"} == {network.hosts[rank // 2].address}


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.thinned
def test_junk_and_silent_clients_get_nothing_and_stop_nothing(launch, transport, connected):
    job = launch(3, transport)
    if connected:
        job.run(assert_usable)
    listeners = [listener for found in job.run(own_listeners) for listener in found]
    assert listeners
    with contextlib.ExitStack() as stack:
        clients = []
        for family, kind, address in listeners:
            for junk in [*JUNK, *[None] * 40]:
                client = stack.enter_context(socket.socket(family, kind))
                client.settimeout(5)
                client.connect(address)
                clients.append(client)
                with contextlib.suppress(ConnectionError, TimeoutError):
                    if junk:
                        client.sendall(junk)
        job.run(assert_usable)
        job.run(lambda g: assert_usable(g.shrink()))
        for client in (client for client in clients if client.family == socket.AF_UNIX):
            client.setblocking(False)
            with contextlib.suppress(BlockingIOError, ConnectionError):
                while (reply := socket.recv_fds(client, 65536, 8))[0]:
                    assert not reply[1], "a stranger was handed a descriptor"
    job.run(assert_usable)
