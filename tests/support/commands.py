"""Running a script or a command as a user would."""

import os
import signal
import subprocess
import sys

import pytest

from support.job import PATIENCE


def run_python(*arguments, patience=PATIENCE, **environment):
    """If it hangs, kill it along with the ranks that it started."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=patience)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def run_isolated(script, patience=100):
    """Return the output of a shell script that has a network of its own, with just this host.

    Whatever it starts ends with it.
    """
    as_user = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    unshare = ["unshare", *as_user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces")
    network = "ip link set lo up; ip address add 10.77.0.1/32 dev lo"
    finished = subprocess.run(
        [*unshare, "sh", "-ec", f"{network}\n{script}"],
        env=os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=patience,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
