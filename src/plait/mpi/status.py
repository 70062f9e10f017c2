"""`Status`."""

from __future__ import annotations

from plait.mpi import layouts
from plait.mpi.constants import ANY_SOURCE, ANY_TAG, SUCCESS, UNDEFINED
from plait.mpi.datatypes import BYTE, Datatype


class Status:
    """Where a message came from, with which tag, and its `count` of bytes."""

    __slots__ = ("cancelled", "count", "error", "source", "tag")

    def __init__(self, status: Status | None = None) -> None:
        self._set(ANY_SOURCE, ANY_TAG, 0)
        for name in Status.__slots__ if status is not None else ():
            setattr(self, name, getattr(status, name))

    def _set(self, source: int, tag: int, nbytes: int, cancelled: bool = False) -> None:
        self.source = source
        self.tag = tag
        self.count = nbytes
        self.cancelled = cancelled
        self.error = SUCCESS

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Status):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in Status.__slots__)

    def __repr__(self) -> str:
        return f"<plait.mpi.Status: source {self.source}, tag {self.tag}, {self.count} bytes>"

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = flag

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        return self._in_units_of(layouts.nbytes(datatype._live.layout))

    def Get_elements(self, datatype: Datatype) -> int:
        return self._in_units_of(_element_bytes(datatype))

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * _element_bytes(datatype)

    def _in_units_of(self, nbytes: int) -> int:
        return 0 if not nbytes else UNDEFINED if self.count % nbytes else self.count // nbytes


def _element_bytes(datatype: Datatype) -> int:
    return next((piece.element.itemsize for piece in datatype._live.layout), 0)
