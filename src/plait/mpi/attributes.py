"""A communicator's name, error handler and cached attributes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from plait.mpi import constants
from plait.mpi.base import Base
from plait.mpi.errors import invalid
from plait.mpi.handles import PREDEFINED
from plait.mpi.info import Errhandler

_FIXED = {
    constants.TAG_UB: (1 << 31) - 1,
    constants.IO: constants.ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: False,
    constants.UNIVERSE_SIZE: None,
    constants.APPNUM: 0,
}


class _Key(NamedTuple):
    copy: Callable[[Any, int, Any], Any] | bool | None
    delete: Callable[[Any, int, Any], object] | None


_keys: dict[int, _Key] = {}
_key_numbers = itertools.count(max(_FIXED) + 1)


def _key(keyval: int) -> _Key:
    if keyval not in _keys:
        raise invalid(constants.ERR_KEYVAL, f"{keyval!r} is no key from Create_keyval")
    return _keys[keyval]


class Attributes(Base):
    __slots__ = ()

    def Get_name(self) -> str:
        return self._live.name

    def Set_name(self, name: str) -> None:
        self._live.name = name

    name = property(Get_name, Set_name)

    def Get_errhandler(self) -> Errhandler:
        handlers = (each for each in PREDEFINED.values() if isinstance(each, Errhandler))
        return next(Errhandler(each) for each in handlers if each._state == self._live.errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._live.errhandler = errhandler._live

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        """`copy_fn` may be True, or return NotImplemented so that a duplicate gets no value."""
        _keys[keyval := next(_key_numbers)] = _Key(copy_fn, delete_fn)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """The values that were set keep their callbacks."""
        _key(keyval)
        return constants.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        if keyval in _FIXED:
            return _FIXED[keyval]
        _key(keyval)
        return self._live.attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._live.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        delete, attributes = _key(keyval).delete, self._live.attributes
        if keyval in attributes:
            if delete is not None:
                delete(self, keyval, attributes[keyval])
            del attributes[keyval]

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._live.attributes)):
            self.Delete_attr(keyval)

    def _copied_attributes(self) -> dict[int, Any]:
        copies = {
            keyval: copy(self, keyval, value) if callable(copy) else value
            for keyval, value in self._live.attributes.items()
            if (copy := _keys[keyval].copy)
        }
        return {keyval: value for keyval, value in copies.items() if value is not NotImplemented}
