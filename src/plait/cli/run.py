"""`plait run`"""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, TextIO

import typer

import _plait_torch
from plait.errors import UsageError
from plait.launch import replacing
from plait.launch.nodes import find_node
from plait.launch.running import run_ranks
from plait.runtime.settings import resolve

_USUAL_RESPAWNS = 3


def run(
    program: Annotated[str, typer.Argument(help="A Python script, or any executable.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on as they are.")] = None,
    ranks: Annotated[
        int,
        typer.Option(
            *("--ranks", "-n", "--nproc-per-node", "--nproc_per_node"),
            min=1,
            metavar="N",
            help="How many to start on this host.",
        ),
    ] = 2,
    nodes: Annotated[
        int | None,
        typer.Option(
            "--nnodes",
            min=1,
            metavar="N",
            help="How many hosts run this command; 1 means a job of its own, even within another.",
        ),
    ] = None,
    node_rank: Annotated[
        int | None,
        typer.Option("--node-rank", "--node_rank", min=0, metavar="N", help="This host's number."),
    ] = None,
    master: Annotated[
        str | None,
        typer.Option("--master-addr", "--master_addr", metavar="HOST", help="Where node 0 is."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            *("--master-port", "--master_port"),
            min=1,
            max=65535,
            metavar="PORT",
            help="Where the ranks meet on node 0.",
        ),
    ] = None,
    bind: Annotated[
        bool, typer.Option("--bind", help="Bind each rank to a core, or to PLAIT_THREADS of them.")
    ] = False,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Let the others go on when a rank fails.")
    ] = False,
    replace: Annotated[
        str, typer.Option(metavar="gloo,mpi4py", help="Run these libraries' calls on plait.")
    ] = "",
    respawn: Annotated[
        bool, typer.Option("--respawn", help="Start a failed rank again, to rejoin the others.")
    ] = False,
    max_respawns: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How often for each rank; 3 with --respawn alone."),
    ] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="PROGRAM is a module, as for python -m.")
    ] = False,
) -> None:
    """Run a program as this host's ranks of a job.

    The exit status is the first failing rank's, or 128 plus the signal that killed it. Among ranks
    that fail together, any status wins over 1, which an uncaught PeerError gives. After a signal
    that ends the job it is 128 plus that signal, unless a rank gives 2 to 127 and it was not
    Ctrl-C.

    For 30 s after a signal is passed on, SIGUSR1 and SIGUSR2 too, one rank's failure does not stop
    the others. A failure stops only this host's ranks; those elsewhere get PeerError.

    With --respawn, the new process's first plait.init() returns once the others call grow. If they
    have not met yet, or have all failed too, it meets them as at the start. If they have finished,
    it is ended, and its failure counts; otherwise one that was made good does not. A rank that
    fails once too often ends the job, unless --keep-going is given. An init with a store, and
    torch.distributed, do not rejoin.
    """
    resolve({})  # report a bad setting once, not on every rank
    _ask_to_replace(replace or os.environ.get("PLAIT_REPLACE", ""))
    command = [sys.executable, "-m", program] if module else _command(program)
    node = find_node(ranks, nodes, node_rank, master, port, _notice)
    width = len(str(node.of * ranks - 1))

    def output(rank: int, is_error: bool, line: bytes) -> None:
        _write(sys.stderr if is_error else sys.stdout, b"[%*d] %s" % (width, rank, line))

    status = run_ranks(
        [*command, *(args or [])],
        ranks,
        output=output,
        notice=_notice,
        bind=bind,
        keep_going=keep_going,
        respawns=max_respawns or _USUAL_RESPAWNS * respawn,
        node=node,
    )
    raise typer.Exit(status)


def _ask_to_replace(listed: str) -> None:
    try:
        names = _plait_torch.replaced(listed)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if "gloo" in names and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise UsageError("cannot replace Gloo: TORCH_DEVICE_BACKEND_AUTOLOAD keeps plait unloaded")
    os.environ["PLAIT_REPLACE"] = listed
    if "mpi4py" in names:
        os.environ["PYTHONPATH"] = replacing.python_path()


def _notice(text: str) -> None:
    _write(sys.stderr, f"plait run: {text}\n".encode())


def _write(stream: TextIO, data: bytes) -> None:
    """Unbuffered: what a closed terminal refuses must not fail again at exit."""
    while data:
        data = data[os.write(stream.fileno(), data) :]


def _command(program: str) -> list[str]:
    if not program.endswith(".py") and (executable := shutil.which(program)):
        return [executable]
    try:
        Path(program).open("rb").close()
    except OSError as error:
        raise UsageError(f"cannot run {program}: {error.strerror}") from None
    return [sys.executable, program]
