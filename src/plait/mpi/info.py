"""`Info` and `Errhandler`."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, Self

from plait.mpi.constants import ERR_ARG, ERR_INFO
from plait.mpi.handles import Reference


class Info(Reference[dict[str, str]], MutableMapping[str, str]):
    """Hints, which MPI allows a library to ignore. plait ignores all."""

    __slots__ = ()
    _ERROR_CLASS = ERR_INFO

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        return cls._of(dict(items or ()))

    def Dup(self) -> Self:
        return self.Create(self._live)

    def __getitem__(self, key: str) -> str:
        return (self._state or {})[key]

    def __setitem__(self, key: str, value: str) -> None:
        self._live[key] = value

    def __delitem__(self, key: str) -> None:
        del self._live[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state or ())

    def __len__(self) -> int:
        return len(self._state or ())

    def Get(self, key: str) -> str | None:
        return self._live.get(key)

    def Get_nthkey(self, n: int) -> str:
        return list(self._live)[n]

    def Set(self, key: str, value: str) -> None:
        self[key] = value

    def Delete(self, key: str) -> None:
        del self[key]

    Get_nkeys = __len__
    copy = Dup


class Errhandler(Reference[str]):
    """Whether a communicator's errors are raised or end the job."""

    __slots__ = ()
    _ERROR_CLASS = ERR_ARG

    def Free(self) -> None:
        self._refer_to(None)


INFO_NULL = Info._predefined("INFO_NULL", None)
INFO_ENV = Info._predefined("INFO_ENV", {})
ERRHANDLER_NULL = Errhandler._predefined("ERRHANDLER_NULL", None)
ERRORS_RETURN = Errhandler._predefined("ERRORS_RETURN", "return")
ERRORS_ARE_FATAL = Errhandler._predefined("ERRORS_ARE_FATAL", "fatal")
ERRORS_ABORT = Errhandler._predefined("ERRORS_ABORT", "abort")
