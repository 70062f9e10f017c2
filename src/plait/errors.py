"""The errors that plait raises."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error that plait raises."""

    _cause = ""  # if the engine raised it; native/engine/core/failure.hpp has the names


class UsageError(Error, ValueError):
    """A bad argument or setting. No data was sent."""


class MismatchError(Error):
    """Ranks disagreed about a call. The group stays usable."""


class ScheduleError(Error):
    """A schedule is malformed or does not carry out its collective."""


class _RanksError(Error):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = sorted(ranks)


class PeerError(_RanksError):
    """The ranks in ``ranks`` died, left or aborted."""


class Timeout(_RanksError, TimeoutError):
    """Time ran out while waiting for the ranks in ``ranks``."""
