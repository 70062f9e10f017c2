"""A script that ties its process to the parent's life, binds it, and becomes the command.

    python tether.py PARENT_PID CORE,CORE...|- COMMAND...

Doing this between fork and exec instead would not be safe in a parent with threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def _main(parent: str, cores: str, *command: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(parent):
        sys.exit(1)
    if cores != "-":
        os.sched_setaffinity(0, map(int, cores.split(",")))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    _main(*sys.argv[1:])
