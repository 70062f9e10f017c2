"""How a rank that `plait run --respawn` has started again finds the running job.

The launcher holds an anonymous file, to which its ranks append lines:

    RANK ADDRESS ...    this rank is in a group, whose members have these addresses
    RANK                this rank was started again, and has found none of them alive
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from plait.launch.launchers import text
from plait.utils import memfd

PATH, RESPAWNS = "PLAIT_RUN_BULLETIN", "PLAIT_RESPAWNS"
_ADDRESSES_A_LINE, _MOST_ADDRESSES = 16, 64


def is_kept() -> bool:
    return bool(text(PATH))


def post(addresses: Sequence[str]) -> None:
    """Of a large group, a few members from all over it are enough."""
    if is_kept():
        sample = addresses[:: len(addresses) // _ADDRESSES_A_LINE + 1]
        # A rank in a container may not see its launcher, and the job can run all the same.
        with contextlib.suppress(OSError), open(text(PATH), "a") as file:  # noqa: PTH123
            file.write(" ".join([text("RANK"), *sample]) + "\n")


def addresses() -> list[str]:
    """The newest first."""
    with open(text(PATH)) as file:  # noqa: PTH123 (pathlib loads slowly)
        lines = file.readlines()
    newest = dict.fromkeys(address for line in lines[::-1] for address in line.split()[1:])
    return list(newest)[:_MOST_ADDRESSES]


class Bulletin:
    """The launcher's side. Only its user can open the file."""

    def __init__(self) -> None:
        self._file = open(memfd.create("plait-bulletin"))  # noqa: PTH123, SIM115
        os.fchmod(self._file.fileno(), 0o600)
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._stranded: set[int] = set()

    def stranded(self) -> set[int]:
        """The ranks that have found no member, and wait for all ranks to start afresh."""
        for words in map(str.split, self._file.readlines()):
            if words and words[0].isdecimal():
                (self._stranded.discard if words[1:] else self._stranded.add)(int(words[0]))
        return self._stranded

    def close(self) -> None:
        self._file.close()
