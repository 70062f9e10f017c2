"""Which part of a job one `plait run` starts, by its options and the environment that it finds."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from plait.errors import UsageError
from plait.launch import environment
from plait.launch.addresses import LOOPBACK
from plait.launch.launchers import MAX_SIZE, PLAIN, text
from plait.utils.interfaces import is_loopback

_USUAL_PORT = 29500  # as torchrun's
_REMEDY = (
    "For one job on several hosts, pass --nnodes, --node-rank and --master-addr. "
    "For a job on this host alone, pass --nnodes 1"
)


class Node(NamedTuple):
    rank: int = 0
    of: int = 1
    """How many nodes the job has."""
    master: str = LOOPBACK
    port: int = 0
    """With 0, a free one is reserved."""


ONLY_NODE = Node()


def find_node(
    ranks: int,
    nodes: int | None,
    node_rank: int | None,
    master: str | None,
    port: int | None,
    notice: Callable[[str], None],
) -> Node:
    """Each node has `ranks` ranks. An option that was not given is None."""
    if nodes is None:
        if node_rank:
            raise UsageError(f"--node-rank {node_rank} needs --nnodes")
        _refuse_to_split_a_job(ranks, master, notice)
    if nodes is None or (nodes == 1 and not node_rank):
        return Node(port=port or 0)
    if nodes * ranks > MAX_SIZE:
        raise UsageError(f"{nodes} nodes of {ranks} ranks are more than {MAX_SIZE} ranks")
    if not (master or text("MASTER_ADDR")):
        raise UsageError(f"--nnodes {nodes} needs --master-addr, the name or address of node 0")
    if port is None:
        port = environment.master_port() if text("MASTER_PORT") else _USUAL_PORT
    master = (master or text("MASTER_ADDR")).removeprefix("[").removesuffix("]")
    return Node(_node_rank(node_rank, nodes), nodes, master, port)


def _node_rank(given: int | None, nodes: int) -> int:
    if given is not None:
        return environment.whole_number("--node-rank", given, 0, nodes - 1)
    for variable in ("NODE_RANK", "SLURM_NODEID"):
        if text(variable):
            return environment.whole_number(variable, text(variable), 0, nodes - 1)
    raise UsageError(f"--nnodes {nodes} needs --node-rank, this host's number from 0")


def _refuse_to_split_a_job(ranks: int, master: str | None, notice: Callable[[str], None]) -> None:
    """Run on each of several hosts, the command would make as many jobs, and each would succeed."""
    if master and _is_elsewhere(master):
        raise UsageError(f"--master-addr {master} needs --nnodes. {_REMEDY}")
    size = text(PLAIN.size)
    if size in ("", "1"):
        outer = environment.launcher()
        if outer is not PLAIN and environment.under_launcher():
            notice(f"each copy that {outer.name} starts is a job of its own. {_REMEDY}")
    elif size != str(ranks) or text(PLAIN.rank) or _is_elsewhere(text("MASTER_ADDR")):
        raise UsageError(f"WORLD_SIZE={size} is set, but this would be a job of its own. {_REMEDY}")
    else:
        notice(f"WORLD_SIZE={size} is set, and all those ranks start on this host. {_REMEDY}")


def _is_elsewhere(master: str) -> bool:
    return master not in ("", "localhost") and not is_loopback(master)
