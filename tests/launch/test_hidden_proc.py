"""Jobs whose /proc is mounted `subset=pid`, as systemd's `ProcSubset=pid` does."""

import shlex
import subprocess
import sys

import pytest

from plait.launch import joining
from plait.launch.roster import Table
from plait.runtime import hosts

pytestmark = pytest.mark.processes
HIDE = "mount -t proc -o subset=pid proc /proc"
CARD = (
    "from plait.runtime.hosts import PeerInfo; "
    "print(PeerInfo.of_this_process('', '::1', 0).encode().hex())"
)


def python(*arguments, after=HIDE, namespaces=()):
    unshare = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", *namespaces]
    script = f"{after} && {shlex.join([sys.executable, *map(str, arguments)])}"
    done = subprocess.run([*unshare, "sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def card(**options):
    return bytes.fromhex(python("-c", CARD, **options))


@pytest.mark.parametrize("hide", [HIDE, "mount -t tmpfs none /proc"])
def test_a_job_shares_memory(tmp_path, hide):
    (script := tmp_path / "job.py").write_text(
        "import numpy, plait\n"
        "g = plait.init()\n"
        "total = g.allreduce(numpy.ones(1 << 20)).sum()\n"
        "print(total == 2 << 20, g.topology.host_count, g.stats()['bytes_sent']['shm'] > 0)\n"
    )
    lines = python("-m", "plait", "run", script, after=hide).splitlines()
    assert sorted(lines) == ["[0] True 1 True", "[1] True 1 True"]


def test_hosts_are_told_apart():
    plain = hosts.PeerInfo.of_this_process("", "::1", 0).encode()
    renamed = card(namespaces=["--uts", "--time", "--monotonic=77"], after=f"hostname b && {HIDE}")
    same = [card(), renamed]
    assert hosts.on_one_host(hosts.decode_peers(same))
    assert hosts.on_one_host(hosts.decode_peers([*same, plain]))
    first, other_network = hosts.decode_peers([same[0], card(namespaces=["--net"])])
    assert first.machine == other_network.machine
    assert first.host != other_network.host
    later = str(int(first.boot_time) + 1)
    other_machine = first._replace(machine=later, boot_time=later).encode()
    assert not hosts.on_one_host(hosts.decode_peers([plain, other_machine]))


def test_ipv6_addresses_are_found():
    code = "from plait.utils.interfaces import addresses; print(*(a.ip for a in addresses()))"
    setup = f"ip link set lo up && ip address add fd00::5/64 dev lo && {HIDE}"
    assert "fd00::5" in python("-c", code, after=setup, namespaces=["--net"]).split()


def test_a_rank_that_cannot_read_the_boot_id_is_not_stranded_on_loopback():
    plain = hosts.PeerInfo.of_this_process("", "::1", 0).encode()
    assert not joining._stranded(Table(b"", [plain, card()], ""))
