"""Where the ranks of an `srun` step meet: on its first node, at a port that follows from its id."""

from __future__ import annotations

import re
import zlib

from plait.errors import UsageError
from plait.launch import environment, launchers
from plait.launch.rendezvous import Venue
from plait.utils.interfaces import PORTS

_TRIES = 8


def first_node(nodes: str) -> str:
    """Of a list such as `rack[2-3]node[07-09,12],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def venue(rank: int, size: int) -> Venue:
    """MASTER_ADDR and MASTER_PORT each stand over what Slurm gives."""
    job = launchers.slurm_job(environment.required("SLURM_JOB_ID"))
    step = f"{job}.{environment.required('SLURM_STEP_ID')}"
    if launchers.text("MASTER_ADDR"):
        host = environment.master_host()
    elif rank == 0 and launchers.text("SLURM_NODEID") not in ("", "0"):
        raise UsageError("srun did not put rank 0 on the step's first node: set MASTER_ADDR")
    else:
        host = first_node(environment.required("SLURM_STEP_NODELIST"))
    if launchers.text("MASTER_PORT"):
        ports = [environment.master_port()]
    else:
        ports = [PORTS[zlib.crc32(f"{step}/{n}".encode()) % len(PORTS)] for n in range(_TRIES)]
    return Venue(host, ports, environment.on_one_machine(launchers.SLURM, size), f"step {step}")
