"""Two throw-away hosts: network namespaces joined by a cable or two, which no packet can leave."""

import ctypes
import os
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

INTERFACE = "cable"
CABLES = INTERFACE, "second"


class NotPermitted(Exception):
    pass


class Host(NamedTuple):
    holder: int
    """The process that keeps the host's namespaces alive."""
    address: str
    home: str
    """The hosts share it, as a cluster's do, and plait makes its key file there."""

    def prefix(self):
        enter = ["nsenter", f"--target={self.holder}", "--user", "--net", "--preserve-credentials"]
        return [*enter, "env", f"HOME={self.home}"]

    def run(self, *command):
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        subprocess.run([*self.prefix(), *command], check=True, env=os.environ | {"PATH": path})

    def ip(self, arguments):
        self.run("ip", *arguments.split())

    def enter(self):
        """Move this process, which must have one thread, to the host."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net", "uts"):
            with Path(f"/proc/{self.holder}/ns/{kind}").open("rb") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        # Both hosts get one name, which resolves to loopback: neither fact may mislead plait.
        socket.sethostname("localhost")
        os.environ["HOME"] = self.home


class Network:
    def __init__(self):
        self._holders = []
        self._has_second_cable = False
        self._home = tempfile.TemporaryDirectory(prefix="plait-home-")
        try:
            first = self._add_host(["unshare", "--map-root-user"], "10.77.0.1")
            second = self._add_host([*first.prefix(), "unshare"], "10.77.0.2")
            self.hosts = [first, second]
            first.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second.holder}")
            for host in self.hosts:
                host.ip(f"address add {host.address}/24 dev {INTERFACE}")
                host.ip(f"link set {INTERFACE} up")
                host.ip("link set lo up")
        except BaseException:
            self.close()
            raise

    def _add_host(self, unshare, address):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*unshare, "--net", "--uts", "sh", "-c", "echo ready; read _"]
        holder = subprocess.Popen(command, text=True, **pipes)
        self._holders.append(holder)
        if not holder.stdout.readline():
            raise NotPermitted(holder.stderr.read().strip())
        return Host(holder.pid, address, self._home.name)

    def add_second_cable(self):
        if not self._has_second_cable:
            name, far = CABLES[1], self.hosts[1].holder
            self.hosts[0].ip(f"link add {name} type veth peer name {name} netns {far}")
            for number, host in enumerate(self.hosts, 1):
                host.ip(f"address add 10.77.1.{number}/24 dev {name}")
                host.ip(f"link set {name} up")
            # The kernel may take a second to call a link running, and libfabric lists no other.
            is_up = "[ $(ip -brief link | grep -c ' UP ') -ge 2 ]"
            for host in self.hosts:
                host.run("timeout", "10", "sh", "-c", f"until {is_up}; do sleep 0.02; done")
        self._has_second_cable = True

    def unplug(self, cable=INTERFACE):
        """The second host drops off: packets to it vanish, and no connection is reset."""
        self.hosts[1].ip(f"link set {cable} down")

    def close(self):
        for holder in self._holders:
            holder.communicate()
        self._home.cleanup()
