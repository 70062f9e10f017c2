"""What MPI's objects share: each is a reference to a state, or null once it is freed."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

from plait.errors import UsageError
from plait.mpi import constants
from plait.mpi.errors import Absent, invalid

State = TypeVar("State")

PREDEFINED: dict[str, Any] = {}
_NO_HANDLE = "MPI handle for compiled code"


class Handle:
    """What `py2f` and its kin give. `f2py` takes it back, but it refuses to become a number.

    Compiled code would hand a number to an MPI library that knows nothing of it, and crash.
    """

    __slots__ = ("owner",)

    def __init__(self, owner: Reference[Any]) -> None:
        self.owner = owner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self.owner == other.owner

    def __hash__(self) -> int:
        return hash(self.owner)

    def __repr__(self) -> str:
        return f"<{Absent(_NO_HANDLE)}>"

    def __index__(self) -> NoReturn:
        raise UsageError(str(Absent(_NO_HANDLE)))  # ctypes would swallow an AttributeError

    _as_parameter_ = property(__index__)


class Reference(Generic[State]):
    """`Kind()` is null, and `Kind(other)` is a second reference to the state of `other`."""

    # A module that cimports mpi4py loads each of its types in turn. With the spare slots, ours are
    # large enough for it to go on to one that is absent, whose error says what is wrong.
    __slots__ = ("__weakref__", "_spare1", "_spare2", "_spare3", "_state")
    _ERROR_CLASS: ClassVar[int] = constants.ERR_ARG
    _state: State | None

    def __new__(cls, other: Any = None, *args: Any, **kwargs: Any) -> Self:
        if other is not None and not cls._can_refer_to(other):
            raise TypeError(f"cannot make a {cls.__name__} of {other!r}")
        return cls._of(None if other is None else other._state)

    @classmethod
    def _can_refer_to(cls, other: object) -> bool:
        return isinstance(other, Reference) and other._ERROR_CLASS == cls._ERROR_CLASS

    @classmethod
    def _of(cls, state: State | None) -> Self:
        made = object.__new__(cls)
        made._refer_to(state)
        return made

    @classmethod
    def _predefined(cls, name: str, state: State | None) -> Self:
        made = PREDEFINED[name] = cls._of(state)
        return made

    def _refer_to(self, state: State | None) -> None:
        self._state = state

    @property
    def _live(self) -> State:
        if self._state is None:
            raise invalid(self._ERROR_CLASS, f"this {type(self).__name__} is null, or was freed")
        return self._state

    def _predefined_name(self) -> str | None:
        return next((name for name, each in PREDEFINED.items() if each == self), None)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Reference):
            return NotImplemented
        return self._state is other._state and self._ERROR_CLASS == other._ERROR_CLASS

    def __hash__(self) -> int:
        return hash(id(self._state))

    def __bool__(self) -> bool:
        return self._state is not None

    def __repr__(self) -> str:
        return f"<plait.mpi.{self._predefined_name() or type(self).__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._predefined_name()) is None:
            raise ValueError(f"this {type(self).__name__} belongs to its process: it has no pickle")
        return _predefined, (name,)

    def Free(self) -> None:
        _ = self._live
        if name := self._predefined_name():
            raise invalid(self._ERROR_CLASS, f"{name} is predefined, and cannot be freed")
        self._refer_to(None)

    def free(self) -> None:
        """As `Free`, but it leaves a null or predefined object alone."""
        if self and not self._predefined_name():
            self.Free()

    def py2f(self) -> Handle:
        return Handle(self._of(self._state))

    @classmethod
    def f2py(cls, arg: Handle) -> Any:
        if not isinstance(arg, Handle):
            raise Absent(_NO_HANDLE)
        return arg.owner._of(arg.owner._state)

    @classmethod
    def fromhandle(cls, handle: Handle) -> Any:
        return cls.f2py(handle)

    toint = py2f
    fromint = f2py
    handle = property(py2f)


def _predefined(name: str) -> Any:
    return PREDEFINED[name]
