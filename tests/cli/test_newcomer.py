"""What somebody meets who tries the commands for the first time."""

import os
import re
import subprocess
import sys

import pytest
import typer.main

import plait as package
from plait import cli

COMMANDS = typer.main.get_command(cli._app()).commands


def test_the_version(plait):
    assert plait("--version") == f"plait {package.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option_and_a_wrong_one_is_bad_usage(plait, name):
    assert f"Example: plait {name} " in plait(f"{name} --help")
    assert [each.name for each in COMMANDS[name].params if not each.help] == []
    assert "--nonsense" in plait(f"{name} --nonsense", status=2)


def test_the_examples_in_the_help_run(plait):
    for name in ("explain", "show", "synth", "verify", "convert", "reshard"):
        assert plait(re.fullmatch("Example: plait (.*)", COMMANDS[name].epilog)[1])


def into(output, command):
    return subprocess.run(
        [sys.executable, "-m", "plait", *command.split()],
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
        timeout=60,
    )


@pytest.mark.parametrize("command", ["show dgx1 --json", "show ring -n 64", "run yes"])
def test_a_reader_that_has_gone_ends_a_command_quietly(command):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        done = into(pipe, command)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_full_disk_is_named():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = into(full, "show dgx1")
    assert (done.returncode, done.stderr) == (2, "plait: [Errno 28] No space left on device\n")


def test_a_misspelt_setting_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setenv("PLAIT_THREAD", "2")
    monkeypatch.setenv("PLAIT_PEERS", "not plait's")
    package.init().close()
    assert caplog.messages == [
        "PLAIT_THREAD is no setting, and is ignored. Did you mean PLAIT_THREADS?"
    ]
