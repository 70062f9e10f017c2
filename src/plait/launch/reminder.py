"""The warning by which a rank that waits in `init` says whom it waits for."""

from __future__ import annotations

import time

from plait.launch.launchers import text
from plait.utils import logs

TICK = 0.25
"""No wait blocks for longer than this without a look at its reminder."""

_FIRST_SECONDS = 10.0


class Reminder:
    """Warns after ten seconds, or a quarter of the time that is left, and then ever more rarely."""

    def __init__(self, rank: int, deadline: float) -> None:
        self._rank = rank
        self._started = time.monotonic()
        self.delay = min(_FIRST_SECONDS, max(TICK, (deadline - self._started) / 4))

    def is_due(self) -> bool:
        return time.monotonic() - self._started >= self.delay

    def waiting_for(self, awaited: str) -> None:
        if self.is_due():
            waited = time.monotonic() - self._started
            self.delay = 4 * waited
            logs.warn(self.warning(awaited, waited))

    def warning(self, awaited: str, waited: float) -> str:
        message = f"init: rank {self._rank} has waited {waited:.1f} s for {awaited}"
        if self._rank == 0 and text("SLURM_PTY_PORT") and not text("RANK"):
            message += (
                ". In a shell from `srun --pty`, start the ranks with srun, "
                "or set RANK=0 and WORLD_SIZE=1 to run alone"
            )
        return message
