"""How fast a network card is, by what the kernel says of it, its parts and its traffic shaper."""

import array
import fcntl
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SYSFS = Path("/sys/class/net")
_SIOCGIFHWADDR, _SIOCETHTOOL = 0x8927, 0x8946
_ETHTOOL_GSET, _ETHTOOL_GDRVINFO = 1, 3
_RTM_NEWQDISC, _RTM_GETQDISC, _DUMP_REQUEST = 36, 38, 0x301
_TC_H_ROOT, _TCA_KIND, _TCA_OPTIONS, _TCA_TBF_PARMS, _TCA_TBF_RATE64 = 0xFFFF_FFFF, 1, 2, 1, 4
_HEADER, _QDISC, _ATTRIBUTE = struct.Struct("IHH8x"), struct.Struct("4xi4xI4x"), struct.Struct("HH")

# In Mbit/s. For "unknown", drivers also say -1, 0, 10 and 65535.
_BELIEVABLE = range(100, 3_200_001)
# These are virtual or emulated, and report one speed whatever carries their packets.
_PRETENDERS = ("veth", "netkit", "vmxnet3", "e1000", "8139cp", "pcnet32")


class Speed(NamedTuple):
    """In Mbit/s, and 0 if it is unknown."""

    total: int = 0
    stream: int = 0
    """Of one connection, which most bonds keep on one of their cards."""


def speed_of(interface: str) -> Speed:
    speed = _from_sysfs(interface) if _is_in_sysfs(interface) else _from_driver(interface)
    if limit := _shaped_to(interface):
        return Speed(*(min(each or limit, limit) for each in speed))
    return speed


def _is_in_sysfs(interface: str) -> bool:
    """/sys shows the network namespace in which it was mounted, and that may be another."""
    try:
        with socket.socket() as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFHWADDR, interface.encode().ljust(40, b"\0"))
        index = socket.if_nametoindex(interface)
    except OSError:
        return False
    is_same_card = _read(interface, "address").startswith(answer[18:24].hex(":"))
    return is_same_card and _read(interface, "ifindex") == str(index)


def _read(interface: str, name: str) -> str:
    try:
        return (_SYSFS / interface / name).read_text().strip()
    except OSError:
        return ""


def _from_sysfs(interface: str) -> Speed:
    """A bond, a bridge or a VLAN is as fast as the cards below it."""
    below = [link.name.removeprefix("lower_") for link in (_SYSFS / interface).glob("lower_*")]
    if not below:
        reported = _read(interface, "speed")
        return _believed(interface, int(reported) if reported.isdecimal() else 0)
    in_use = [name for name in below if _read(name, "bonding_slave/state") != "backup"]
    speeds = [speed for speed in map(_from_sysfs, in_use) if speed.total]
    if not (mode := _read(interface, "bonding/mode")) or mode.startswith("broadcast"):
        return min(speeds, default=Speed())
    total = sum(speed.total for speed in speeds)
    one_card = min((speed.stream for speed in speeds), default=0)
    return Speed(total, total if mode.startswith("balance-rr") else one_card)


def _from_driver(interface: str) -> Speed:
    low, high = struct.unpack_from("12xH14xH", _ethtool(interface, _ETHTOOL_GSET))
    return _believed(interface, high << 16 | low)


def _believed(interface: str, mbit: int) -> Speed:
    driver = _ethtool(interface, _ETHTOOL_GDRVINFO)[4:36].partition(b"\0")[0].decode("latin-1")
    is_true = mbit in _BELIEVABLE and mbit != 0xFFFF and driver not in _PRETENDERS
    return Speed(mbit, mbit) if is_true else Speed()


def _ethtool(interface: str, command: int) -> bytes:
    """The driver's answer, which is zeros if it has none."""
    answer = array.array("I", [command, *[0] * 63])
    try:
        with socket.socket() as probe:
            request = struct.pack("16sP16x", interface.encode(), answer.buffer_info()[0])
            fcntl.ioctl(probe, _SIOCETHTOOL, request)
    except OSError:
        pass
    return answer.tobytes()


def _shaped_to(interface: str) -> int:
    """The Mbit/s of a token bucket through which all that the interface sends must pass."""
    try:
        own = socket.if_nametoindex(interface), _TC_H_ROOT
        for qdisc in _qdiscs():
            attributes = _attributes(qdisc[_QDISC.size :])
            if _QDISC.unpack_from(qdisc) == own and attributes[_TCA_KIND] == b"tbf\0":
                options = _attributes(attributes[_TCA_OPTIONS])
                if _TCA_TBF_RATE64 in options:
                    (rate,) = struct.unpack("Q", options[_TCA_TBF_RATE64])
                else:
                    (rate,) = struct.unpack_from("8xI", options[_TCA_TBF_PARMS])
                return min(max(round(int(rate) * 8 / 1e6), 1), _BELIEVABLE[-1])
    except OSError:  # a sandbox may have no netlink
        pass
    return 0


def _qdiscs() -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(1)
        header = _HEADER.pack(_HEADER.size + _QDISC.size, _RTM_GETQDISC, _DUMP_REQUEST)
        kernel.send(header + bytes(_QDISC.size))
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, _ = _HEADER.unpack_from(data)
                if kind != _RTM_NEWQDISC:
                    return
                yield data[_HEADER.size : length]
                data = data[_aligned(length) :]


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while len(data) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(data)
        found[kind & 0x3FFF] = data[_ATTRIBUTE.size : length]  # the top bits are flags
        data = data[max(_aligned(length), _ATTRIBUTE.size) :]
    return found


def _aligned(length: int) -> int:
    return (length + 3) & ~3
