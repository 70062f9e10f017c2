"""The `plait` command. Each subcommand has a file, which parses, calls the library and prints."""

import io
import sys

import typer

from plait.cli.bench import bench
from plait.cli.calibrate import calibrate
from plait.cli.convert import convert
from plait.cli.explain import explain
from plait.cli.reshard import reshard
from plait.cli.run import run
from plait.cli.show import show
from plait.cli.synth import synth
from plait.cli.verify import verify
from plait.errors import Error, Timeout, UsageError

_app = typer.Typer(
    help="Fast, checked collective communication between processes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command(context_settings={"allow_interspersed_args": False})(run)
for _command in (bench, calibrate, explain, show, synth, verify, convert, reshard):
    _app.command()(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale may lack → or µ
    try:
        _app(prog_name="plait")
    except Error as error:
        print(f"plait: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 3 if isinstance(error, Timeout) else 1)
