"""The `plait` command. Each subcommand has a file, which parses, calls the library and prints."""

import functools
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from plait.errors import Error, ScheduleError, Timeout, UsageError
from plait.topology.printable import printable
from plait.utils.version import __version__

_EXAMPLES = {
    "run": "-n 4 train.py --epochs 3",
    "status": "10.0.0.1:40123/3f9a1c2e5b7d4a60",
    "bench": "allgather -n 4 -e 1M --against gloo",
    "calibrate": "-n 4 -o topology.json",
    "explain": "allreduce --bytes 8M --topology dgx1",
    "show": "ring --op allgather -n 4",
    "synth": "allgather --topology ring:4 -o ring.json",
    "verify": "ring.json --topology ring:4",
    "convert": "ring.json --to msccl-xml -o ring.xml",
    "reshard": "--shape 4096,4096 --mesh 2,2 --from S0,S1 --to S1,S0",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"plait {__version__}")
        raise typer.Exit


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


def _app(names: Iterable[str] = tuple(_EXAMPLES)) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_options)
    for name in names:
        app.command(
            epilog=f"Example: plait {name} {_EXAMPLES[name]}",
            context_settings={"allow_interspersed_args": name != "run"},
        )(_guarded(getattr(importlib.import_module(f"plait.cli.{name}"), name)))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale may lack → or µ
    # Importing the other commands would double the time to start.
    names = _EXAMPLES.keys() & sys.argv[1:2] or _EXAMPLES
    try:
        _app(names)(prog_name="plait")
    except Error as error:
        is_one_line = isinstance(error, UsageError | ScheduleError)  # others may quote a traceback
        lines = [str(error)] if is_one_line else str(error).split("\n")
        print("plait:", "\n".join(map(printable, lines)), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 3 if isinstance(error, Timeout) else 1)
