"""The `plait` command. Each subcommand has a file, which parses, calls the library and prints."""

import functools
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from plait.cli.bench import bench
from plait.cli.calibrate import calibrate
from plait.cli.convert import convert
from plait.cli.explain import explain
from plait.cli.reshard import reshard
from plait.cli.run import run
from plait.cli.show import show
from plait.cli.status import status
from plait.cli.synth import synth
from plait.cli.verify import verify
from plait.errors import Error, ScheduleError, Timeout, UsageError
from plait.topology.printable import printable
from plait.utils.version import __version__

_EXAMPLES: dict[Callable[..., None], str] = {
    run: "-n 4 train.py --epochs 3",
    status: "10.0.0.1:40123/3f9a1c2e5b7d4a60",
    bench: "allgather -n 4 -e 1M --against gloo",
    calibrate: "-n 4 -o topology.json",
    explain: "allreduce --bytes 8M --topology dgx1",
    show: "ring --op allgather -n 4",
    synth: "allgather --topology ring:4 -o ring.json",
    verify: "ring.json --topology ring:4",
    convert: "ring.json --to msccl-xml -o ring.xml",
    reshard: "--shape 4096,4096 --mesh 2,2 --from S0,S1 --to S1,S0",
}

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"plait {__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fast, checked collective communication between processes."""


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Typer would end a failed write with status 1, which here means that the answer is no."""

    @functools.wraps(command)
    def guarded(**arguments: object) -> None:
        try:
            try:
                command(**arguments)
            finally:
                print(end="", flush=True)
        except Error:  # a Timeout is an OSError too
            raise
        except MemoryError as error:
            error.__traceback__ = None  # its frames hold the memory
            raise UsageError("there is not enough memory for this input") from None
        except OSError as error:
            if error.filename is None:  # or Python would try to flush again at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if isinstance(error, BrokenPipeError):
                raise typer.Exit(128 + signal.SIGPIPE) from None
            raise UsageError(str(error)) from None

    return guarded


for _command, _example in _EXAMPLES.items():
    _app.command(
        epilog=f"Example: plait {_command.__name__} {_example}",
        context_settings={"allow_interspersed_args": _command is not run},
    )(_guarded(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale may lack → or µ
    try:
        _app(prog_name="plait")
    except Error as error:
        is_one_line = isinstance(error, UsageError | ScheduleError)  # others may quote a traceback
        lines = [str(error)] if is_one_line else str(error).split("\n")
        print("plait:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 3 if isinstance(error, Timeout) else 1)
