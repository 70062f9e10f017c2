"""Which of libfabric's devices a rank uses."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plait import _engine
from plait.errors import UsageError
from plait.runtime import nics

_LIBRARY = "libfabric.so.1"
# After the loader's own search: a conda environment, and where AWS's installer puts it.
_FOLDERS = (f"{sys.prefix}/lib", "/opt/amazon/efa/lib", "/opt/amazon/efa/lib64")


class Device(NamedTuple):
    provider: str
    """Such as "verbs;ofi_rxm": the core provider, and any layer over it."""
    domain: str
    ip: str
    """Empty where the provider has addresses of its own, as efa and cxi do."""
    bits_per_second: int


def load() -> str:
    """Returns libfabric's version."""
    # Without shared receive queues, verbs connections exchange credits. Up to 2.6, libfabric
    # crashes if one is still unread when its connection ends, as when a peer fails or dies.
    os.environ.setdefault("FI_OFI_RXM_USE_SRX", "1")
    try:
        return _engine.load_libfabric([_LIBRARY, *(f"{f}/{_LIBRARY}" for f in _FOLDERS)])
    except RuntimeError as error:
        # The others say only that a path has no file.
        causes = [
            line for line in str(error).splitlines() if f"{_LIBRARY}: cannot open" not in line
        ]
        raise UsageError(
            f"network='libfabric' needs {_LIBRARY}, version 1.11 or later. Install it by "
            "`apt install libfabric1`, `dnf install libfabric` or `conda install -c conda-forge "
            "libfabric`, or add the folder of your cluster's to LD_LIBRARY_PATH"
            + "".join(f". One was found, but {cause}" for cause in causes[:1])
        ) from None


def devices() -> list[Device]:
    """The best first."""
    load()
    found = (Device(*each) for each in _engine.fabric_devices())
    # The layer over datagrams is meant for tests, and shm reaches no other host.
    usable = (each for each in found if each.provider != "shm")
    return sorted(usable, key=lambda each: each.provider.endswith("ofi_rxd"))


def interfaces_among(names: Sequence[str]) -> list[str]:
    """Leaves out those such as mlx5_0 or cxi0, which only libfabric knows."""
    domains = {each.domain for each in devices()} - {name for _, name in socket.if_nameindex()}
    return [name for name in names if name not in domains]


def choose(names: Sequence[str], address: str) -> list[nics.Nic]:
    """`address` is where the rank listens for control connections."""
    ips = nics.addresses_of(interfaces_among(names))
    found = _choose_devices({name: ips.get(name, "") for name in names}, address)
    chosen = []
    for device in found:
        nic = nics.at(device.ip, with_prefix=len(found) > 1)
        if nics.is_rdma(device.provider) and (mbit := device.bits_per_second // 10**6):
            nic = nic._replace(mbit=mbit, stream_mbit=mbit)
        chosen.append(nic._replace(name=device.domain, provider=device.provider))
    return chosen


def _choose_devices(named: Mapping[str, str], address: str) -> list[Device]:
    """Devices of the best provider. `named` has the user's names, each with its address or none."""
    found = devices()
    best = [each for each in found if each.provider == found[0].provider]

    def first_with(name: str, ip: str) -> Device | None:
        return next((d for d in best if (d.ip == ip if ip and d.ip else d.domain == name)), None)

    wanted = [first_with(name, ip) for name, ip in named.items()]
    if chosen := list(filter(None, wanted)) or list(filter(None, [first_with("", address)])):
        return list(dict.fromkeys(chosen))
    if not best or not nics.is_rdma(best[0].provider):
        listed = ", ".join(dict.fromkeys(f"{d.provider} on {d.domain}" for d in found)) or "none"
        raise UsageError(
            f"libfabric {load()} has no device with reliable messages and RMA for {address}; it "
            f"has {listed}. FI_PROVIDER and FI_TCP_IFACE narrow them, and `fi_info` lists them"
        )
    # Ports with IP addresses may be on networks that do not meet. The others all reach each other.
    by_domain = {each.domain: each for each in reversed(best)}
    return best[:1] if best[0].ip else sorted(by_domain.values())[: _engine.MAX_RAILS]
