"""What the parts of `Comm` share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from plait.mpi import context
from plait.mpi.constants import ERR_COMM
from plait.mpi.context import Context
from plait.mpi.errors import Absent, invalid, translated
from plait.mpi.handles import Reference
from plait.runtime.group import Group


class _NoGroup:
    """Stands where a group would, so that a usual call need not ask whether there is one."""

    def __init__(self, error: Callable[[], Exception]) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error()


def _unusable() -> Exception:
    if context.Process.world is None:
        return context.not_running()
    return invalid(ERR_COMM, "this communicator is COMM_NULL, or was freed")


_NULL: Any = _NoGroup(_unusable)
_BETWEEN: Any = _NoGroup(lambda: Absent("such collective on an intercommunicator"))


class Base(Reference[Context]):
    __slots__ = ("_first_peer", "_group", "_peer_count", "_wire")
    _ERROR_CLASS = ERR_COMM
    _CLASSES: ClassVar[dict[str, Any]] = {}
    """The class for each kind of context."""
    _KINDS: ClassVar[tuple[str, ...]] = ("intra", "cart", "graph", "dist_graph", "inter")

    _group: Group
    """For collectives."""
    _wire: Group
    """For messages."""

    def __init_subclass__(cls, kinds: tuple[str, ...] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        if kinds:
            cls._KINDS = kinds
            cls._CLASSES.update(dict.fromkeys(kinds, cls))

    @classmethod
    def _can_refer_to(cls, other: object) -> bool:
        return isinstance(other, Base) and (not other._state or other._state.kind in cls._KINDS)

    @classmethod
    def _wrap(cls, state: Context | None) -> Any:
        return cls._CLASSES[state.kind if state else "intra"]._of(state)

    def _refer_to(self, state: Context | None) -> None:
        self._state = state
        self._wire = state.group if state else _NULL
        self._group = _BETWEEN if state and state.kind == "inter" else self._wire
        self._first_peer = state.remote.start if state else 0
        self._peer_count = len(state.remote) if state else 0

    @property
    def _live(self) -> Context:
        if self._state is None:
            raise _unusable()
        return self._state

    @contextlib.contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        """A collective with a bad argument still takes its turn, so that the others learn of it."""
        group = self._group
        before = group._communicator.collectives
        try:
            yield
        except Exception as error:
            group._refuse_unless_started(before, what, error)
            raise

    def _report(self, error: BaseException) -> BaseException:
        return self._state.report(error) if self._state else translated(error)
