"""How each library's ranks are started, with the settings under which it is fastest."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from plait.bench.plan import require
from plait.errors import UsageError
from plait.runtime import fabric
from plait.runtime.hosts import usable_cores
from plait.runtime.settings import resolve
from plait.utils.extras import require_extra

_NEEDS = {"gloo": ("torch", "torch"), "mpi": ("mpi4py", "mpi")}  # a module and its extra

# With glibc's defaults, an MPI's long reduction mostly times the page faults of fresh scratch.
_ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.hugetlb=1"


class Launch(NamedTuple):
    library: str
    prefix: list[str]  # an outside launcher's command, if plait does not start the ranks itself
    variables: dict[str, str]


PLAIT = Launch("plait", [], {})


def common_variables() -> dict[str, str]:
    """For every library. The user's own tunables come last, and so prevail."""
    tunables = filter(None, [_ALLOCATOR, os.environ.get("GLIBC_TUNABLES")])
    return {"OMP_NUM_THREADS": "1", "GLIBC_TUNABLES": ":".join(tunables)}


def launches_of(peers: list[str], ranks: int) -> dict[str, Launch]:
    """By the names of their columns. A peer is `gloo`, `mpi`, or the folder of an MPI."""
    launches = {}
    for peer in peers:
        if "/" not in peer:
            require("library", peer, tuple(_NEEDS))
        folder = Path(peer).expanduser().absolute() if "/" in peer else None
        name, library = (folder.name, "mpi") if folder else (peer, peer)
        if name in launches or name == "plait":
            raise UsageError(f"--against {peer}: another library is named {name} too")
        require_extra(f"--against {peer}", *_NEEDS[library])
        if library == "gloo":
            launches[name] = Launch(library, [], {"GLOO_SOCKET_IFNAME": "lo"})
        else:
            launches[name] = _mpi_launch(folder, ranks)
    return launches


def _mpi_launch(folder: Path | None, ranks: int) -> Launch:
    # The mpiexec beside this Python comes first: mpi4py loads the library beside it too.
    programs = str(folder / "bin") if folder else sysconfig.get_path("scripts")
    variables = {"PATH": os.pathsep.join([programs, os.environ.get("PATH", "")])}
    if (mpiexec := shutil.which("mpiexec", path=programs if folder else variables["PATH"])) is None:
        raise UsageError(
            f"{folder} is not the folder of an MPI: it has no bin/mpiexec"
            if folder
            else "--against mpi needs an MPI with its mpiexec: pip install mpich"
        )
    if folder:
        variables["MPI4PY_LIBMPI"] = str(folder / "lib")
    version = subprocess.run(
        [mpiexec, "--version"], capture_output=True, text=True, env=os.environ | variables
    ).stdout
    settings = resolve({})
    tcp, crowded = not settings.shares_memory, ranks > usable_cores()
    flags, tuning = _mpi_options(version, folder or Path(sys.prefix), tcp=tcp, crowded=crowded)
    if tcp and settings.network == "libfabric":  # those that use it get plait's provider
        provider = fabric.devices()[0].provider.partition(";")[0]
        tuning |= {"FI_PROVIDER": provider, "FI_TCP_IFACE": "lo"}
    variables |= {name: os.environ.get(name, value) for name, value in tuning.items()}
    return Launch("mpi", [mpiexec, *flags.split(), "-n", str(ranks)], variables)


def _mpi_options(
    version: str, folder: Path, *, tcp: bool, crowded: bool
) -> tuple[str, dict[str, str]]:
    """Bind ranks to cores, use plait's transport, and yield where ranks outnumber cores."""
    if "Open MPI" in version or "OpenRTE" in version:
        flags = "--allow-run-as-root --mca pml ob1 --mca btl_tcp_if_include lo"
        flags += " --mca btl self,tcp" if tcp else " --mca btl ^tcp"
        flags += " --bind-to core:overload-allowed --map-by core:oversubscribe"
        return flags + (" --mca mpi_yield_when_idle 1" if crowded else ""), {}
    variables = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"} if tcp else {}
    if "Intel" in version:
        variables["I_MPI_FABRICS"] = "ofi" if tcp else "shm"
        if (fabric := folder / "lib/libfabric").is_dir():  # as installed from PyPI
            variables["I_MPI_ROOT"], variables["FI_PROVIDER_PATH"] = str(folder), str(fabric)
            variables["LD_LIBRARY_PATH"] = f"{fabric.parent}:{fabric}"
        if tcp:
            variables["I_MPI_COLL_INTRANODE"] = "pt2pt"
        if crowded:
            variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
        return "-launcher fork", variables
    if tcp:
        variables |= {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
    if crowded:
        throttle = "MPIR_CVAR_CH4_PROGRESS_THROTTLE"
        variables |= {throttle: "1", f"{throttle}_NO_PROGRESS_COUNT": "1"}
    return "-launcher fork -bind-to core" if "HYDRA" in version else "", variables
