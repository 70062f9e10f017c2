"""Running a script or a command as a user would."""

import os
import signal
import subprocess
import sys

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
