"""Several calls that torch sees as one."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from plait.errors import Error
from plait.runtime.group import Group


class Pending(Protocol):
    """A `Request`, or a batch of them."""

    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> Any: ...
    def _wait_passively(self, limit: float) -> bool: ...
    def _drop(self) -> None: ...


class Batch:
    def __init__(
        self, parts: Sequence[Pending | None], on_failure: Callable[[], None] = lambda: None
    ) -> None:
        self._on_failure = on_failure
        self._parts = [part for part in parts if part is not None]

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def wait(self, timeout: float | None = None) -> None:
        """A part's error is raised only once no other part still uses its tensors."""
        start = time.monotonic()
        failures = []
        for part in self._parts:
            left = None if timeout is None else max(0, timeout - (time.monotonic() - start))
            try:
                part.wait(left)
            except Error as error:
                if not part.done():
                    raise
                failures.append(error)
                self._on_failure()
        if failures:
            raise failures[0]

    def _wait_passively(self, limit: float) -> bool:
        return all(part._wait_passively(limit) for part in self._parts)

    def _drop(self) -> None:
        for part in self._parts:
            part._drop()


def start_each(
    group: Group,
    name: str,
    start: Callable[..., Any],
    rows: Sequence[Sequence[object]],
    detach: bool,
) -> Any:
    """Call `start(group, *row, detach)` for each row.

    A row that fails does not stop the later ones, as the other ranks are starting theirs.
    """
    if len(rows) == 1:
        return start(group, *rows[0], detach)
    parts, refusals = [], []
    for row in rows:
        before = group._communicator.collectives
        try:
            parts.append(start(group, *row, True))
        except Exception as error:
            group._refuse_unless_started(before, name, error)
            refusals.append(error)
    batch = Batch(parts)
    if refusals or not detach:
        batch.wait()
    if refusals:
        raise refusals[0]
    return batch
