"""When `plait run --respawn` starts a failed rank again, and when it gives the rank up."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from plait.launch import bulletin

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 8.0


class Respawner:
    def __init__(self, most: int) -> None:
        """Each rank is started again at most `most` times."""
        self._most = most
        self._counts: Counter[int] = Counter()
        self._bulletin = bulletin.Bulletin() if most else None
        self.due: dict[int, float] = {}
        """When each failed rank is to start."""

    def variables(self, rank: int) -> dict[str, str]:
        if self._bulletin is None:
            return {}
        return {bulletin.PATH: self._bulletin.path, bulletin.RESPAWNS: str(self._counts[rank])}

    def takes(self, rank: int, notice: Callable[[str], None]) -> bool:
        """Whether this failed rank gets another life. The second comes at once, others later."""
        if (count := self._counts[rank]) == self._most:
            if count:
                notice(f"giving up rank {rank}, which has failed {count + 1} times")
            return False
        notice(f"starting rank {rank} again ({count + 1} of {self._most})")
        self._counts[rank] += 1
        pause = min(_PAUSE_SECONDS * count**2, _LONGEST_PAUSE_SECONDS)
        self.due[rank] = time.monotonic() + pause
        return True

    def take_due(self) -> list[int]:
        ranks = [rank for rank, when in self.due.items() if when <= time.monotonic()]
        self.due = {rank: when for rank, when in self.due.items() if rank not in ranks}
        return ranks

    def stranded(self) -> set[int]:
        return self._bulletin.stranded() if self._bulletin else set()

    def close(self) -> None:
        if self._bulletin:
            self._bulletin.close()
