"""`Datatype`, and the predefined ones."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from plait.mpi import constants, layouts
from plait.mpi.constants import ERR_ARG, ERR_COUNT, ERR_TYPE, ORDER_C, ORDER_F
from plait.mpi.errors import invalid, lacks
from plait.mpi.handles import Reference
from plait.mpi.layouts import Layout, Piece

Constructor = TypeVar("Constructor", bound=Callable[..., Any])


@dataclasses.dataclass(eq=False)
class TypeMap:
    layout: Layout
    size: int
    lb: int
    extent: int
    alignment: int = 1
    is_resized: bool = False
    name: str = ""
    dtype: np.dtype[Any] | None = None
    """What NumPy calls a predefined type."""
    origin: tuple[Any, str, dict[str, Any]] | None = None
    """For a derived one: the older type, the constructor, and its arguments."""

    def span(self, count: int, start: int) -> tuple[int, int]:
        """The bounds of so many in a row."""
        reach = (count - 1) * self.extent
        return start + self.lb + min(reach, 0), start + self.lb + self.extent + max(reach, 0)


def _integers(values: Iterable[int]) -> list[int]:
    return [operator.index(value) for value in values]


def _counts(*values: int) -> list[int]:
    counts = _integers(values)
    if min(counts, default=0) < 0:
        raise invalid(ERR_COUNT, f"a datatype cannot have the count {min(counts)}")
    return counts


def _same_lengths(**lists: Sequence[Any]) -> None:
    if len({len(each) for each in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(each)}" for name, each in lists.items())
        raise invalid(ERR_ARG, f"these must have equally many entries: {lengths}")


def _kept(value: Any) -> Any:
    """A copy that the program cannot change or free."""
    if isinstance(value, Datatype):
        return Datatype(value)
    return [_kept(each) for each in value] if isinstance(value, Iterable) else value


def _recorded(constructor: Constructor) -> Constructor:
    """So that `decode` can tell how the datatype was made."""
    signature = inspect.signature(constructor)
    combiner = constructor.__name__.removeprefix("Create_").upper()

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> Any:
        made, bound = constructor(*args, **kwargs), signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {name: _kept(value) for name, value in bound.arguments.items() if name != "cls"}
        made._live.origin = arguments.pop("self", DATATYPE_NULL), combiner, arguments
        return made

    return construct  # type: ignore[return-value]


class Datatype(Reference[TypeMap]):
    """Says which bytes of a buffer a call takes, and as what."""

    __slots__ = ("_element",)
    _ERROR_CLASS = ERR_TYPE
    _element: np.dtype[Any] | None

    def _refer_to(self, state: TypeMap | None) -> None:
        self._state = state
        self._element = state.layout[0].element if state and state.dtype is not None else None

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self.is_predefined else (self._of, (self._state,))

    def _derived(self, layout: Layout, copies: int, spans: Sequence[tuple[int, int]]) -> Self:
        old = self._live
        low = min((span[0] for span in spans), default=0)
        high = max((span[1] for span in spans), default=0)
        size = copies * old.size
        return self._of(TypeMap(layout, size, low, high - low, old.alignment, old.is_resized))

    @_recorded
    def Dup(self) -> Self:
        return self._of(dataclasses.replace(self._live, name=""))

    @_recorded
    def Create_contiguous(self, count: int) -> Self:
        return self.Create_hvector(1, count, 0)

    @_recorded
    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self.Create_hvector(count, blocklength, operator.index(stride) * self.extent)

    @_recorded
    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        old, stride = self._live, operator.index(stride)
        count, blocklength = _counts(count, blocklength)
        block = layouts.repeated(old.layout, blocklength, old.extent)
        starts = (0, (count - 1) * stride) if count and blocklength else ()
        spans = [old.span(blocklength, start) for start in starts]
        return self._derived(layouts.repeated(block, count, stride), count * blocklength, spans)

    @_recorded
    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        extent = self.extent
        return self.Create_hindexed(blocklengths, [n * extent for n in _integers(displacements)])

    @_recorded
    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        _same_lengths(blocklengths=blocklengths, displacements=displacements)
        old, lengths, starts = self._live, _counts(*blocklengths), _integers(displacements)
        spans = [old.span(n, start) for n, start in zip(lengths, starts, strict=True) if n]
        layout = layouts.blocks(old.layout, old.extent, lengths, starts)
        return self._derived(layout, sum(lengths), spans)

    @_recorded
    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self.Create_indexed([blocklength] * len(displacements), displacements)

    @_recorded
    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self.Create_hindexed([blocklength] * len(displacements), displacements)

    @classmethod
    @_recorded
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence[Datatype],
    ) -> Self:
        _same_lengths(blocklengths=blocklengths, displacements=displacements, datatypes=datatypes)
        fields = [
            datatype.Create_hindexed([length], [start])._live
            for length, start, datatype in zip(blocklengths, displacements, datatypes, strict=True)
            if length
        ]
        # Bounds that were set outrank the others. Without any, a struct is padded as C pads it.
        resized = [field for field in fields if field.is_resized]
        low = min((field.lb for field in resized or fields), default=0)
        extent = max((field.lb + field.extent for field in resized or fields), default=0) - low
        alignment = max((field.alignment for field in fields), default=1)
        extent += 0 if resized else -extent % alignment
        layout = layouts.joined([field.layout for field in fields])
        size = sum(field.size for field in fields)
        return cls._of(TypeMap(layout, size, low, extent, alignment, bool(resized)))

    @_recorded
    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        _same_lengths(sizes=sizes, subsizes=subsizes, starts=starts)
        if order not in (ORDER_C, ORDER_F):
            raise invalid(ERR_ARG, f"order is {order!r}, and neither ORDER_C nor ORDER_F")
        axes = list(zip(_counts(*sizes), _counts(*subsizes), _counts(*starts), strict=True))
        layout, stride, copies = self._live.layout, self.extent, 1
        for size, length, start in reversed(axes) if order == ORDER_C else axes:
            if start + length > size:
                raise invalid(ERR_ARG, f"{length} from {start} on do not fit an axis of {size}")
            layout = layouts.shifted(layouts.repeated(layout, length, stride), start * stride)
            stride, copies = stride * size, copies * length
        return self._derived(layout, copies, []).Create_resized(0, stride)

    @_recorded
    def Create_resized(self, lb: int, extent: int) -> Self:
        old, (lb, extent) = self._live, _integers((lb, extent))
        return self._of(TypeMap(old.layout, old.size, lb, extent, old.alignment, True))

    Create_dup = Dup
    Resized = Create_resized

    def Commit(self) -> Self:
        """A datatype can be used as soon as it is made."""
        _ = self._live
        return self

    def decode(self) -> tuple[Datatype, str, dict[str, Any]]:
        old, combiner, arguments = self._live.origin or (self, "NAMED", {})
        return _kept(old), combiner, {name: _kept(value) for name, value in arguments.items()}

    combiner = property(lambda self: getattr(constants, f"COMBINER_{self.decode()[1]}"))

    def Get_size(self) -> int:
        return self._live.size

    def Get_extent(self) -> tuple[int, int]:
        return self._live.lb, self._live.extent

    def Get_true_extent(self) -> tuple[int, int]:
        low, high = layouts.bounds(self._live.layout)
        return low, high - low

    def Get_name(self) -> str:
        return self._live.name

    def Set_name(self, name: str) -> None:
        self._live.name = name

    size = property(Get_size)
    name = property(Get_name, Set_name)
    lb = property(lambda self: self._live.lb)
    ub = property(lambda self: self.lb + self.extent)
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_extent = property(lambda self: self.Get_true_extent()[1])
    true_ub = property(lambda self: sum(self.Get_true_extent()))

    @property
    def extent(self) -> int:
        return self._live.extent

    @property
    def is_predefined(self) -> bool:
        return self._predefined_name() is not None

    is_named = is_predefined

    @property
    def typechar(self) -> str:
        dtype = self._live.dtype
        return "V" if dtype is None else "c" if dtype.kind == "S" else dtype.char

    @property
    def typestr(self) -> str:
        dtype = self._live.dtype
        return f"V{self.extent}" if dtype is None else dtype.str[1:]

    def tocode(self) -> str:
        if self.typechar == "V":
            raise ValueError(f"{self!r} has no character code")
        return self.typechar

    @classmethod
    def fromcode(cls, code: str) -> Datatype:
        if code not in BY_CODE:
            raise ValueError(f"no datatype has the code {code!r}")
        return BY_CODE[code]


lacks(
    Datatype,
    """Create_darray Create_f90_integer Create_f90_real Create_f90_complex Get_value_index
    Match_size Get_envelope Get_contents envelope contents Pack Unpack Pack_size
    Pack_external Unpack_external Pack_external_size Get_attr Set_attr Delete_attr Create_keyval
    Free_keyval""",
)

DATATYPE_NULL = Datatype._predefined("DATATYPE_NULL", None)
BY_CODE: dict[str, Datatype] = {}
"""By the characters of NumPy, `struct` and `array`, and by NumPy's kind and size."""


def code_of(datatype: Datatype) -> str | None:
    return None if datatype.typechar == "V" else datatype.typechar


def alignment_of(datatype: Datatype) -> int | None:
    return None if datatype._live.dtype is None else datatype._live.alignment


def _named(name: str, code: Any) -> Datatype:
    dtype = np.dtype(code, align=True)
    element = np.dtype(f"u{dtype.itemsize}") if dtype.kind in "SU" else dtype
    size = sum(dtype[field].itemsize for field in dtype.names or ()) or dtype.itemsize
    layout = (Piece(element),)
    state = TypeMap(layout, size, 0, dtype.itemsize, dtype.alignment, False, f"MPI_{name}", dtype)
    made = Datatype._predefined(name, state)
    if dtype.names is None:
        BY_CODE.setdefault(code, made)
        BY_CODE.setdefault(dtype.str[1:], made)
    return made


def _pair(name: str, code: str) -> Datatype:
    return _named(name, [("value", code), ("index", "i")])


CHAR = _named("CHAR", "c")
WCHAR = _named("WCHAR", "U1")
INT8_T = SINT8_T = _named("INT8_T", "i1")
INT16_T = SINT16_T = _named("INT16_T", "i2")
INT32_T = SINT32_T = _named("INT32_T", "i4")
INT64_T = SINT64_T = _named("INT64_T", "i8")
UINT8_T = _named("UINT8_T", "u1")
UINT16_T = _named("UINT16_T", "u2")
UINT32_T = _named("UINT32_T", "u4")
UINT64_T = _named("UINT64_T", "u8")
SIGNED_CHAR = _named("SIGNED_CHAR", "b")
SHORT = SIGNED_SHORT = _named("SHORT", "h")
INT = SIGNED_INT = F_INT = _named("INT", "i")
LONG = SIGNED_LONG = _named("LONG", "l")
LONG_LONG = SIGNED_LONG_LONG = _named("LONG_LONG", "q")
UNSIGNED_CHAR = _named("UNSIGNED_CHAR", "B")
UNSIGNED_SHORT = _named("UNSIGNED_SHORT", "H")
UNSIGNED = UNSIGNED_INT = _named("UNSIGNED", "I")
UNSIGNED_LONG = _named("UNSIGNED_LONG", "L")
UNSIGNED_LONG_LONG = _named("UNSIGNED_LONG_LONG", "Q")
BYTE = _named("BYTE", "B")
PACKED = _named("PACKED", "B")
AINT = _named("AINT", "p")
OFFSET = _named("OFFSET", "q")
COUNT = _named("COUNT", "q")
BOOL = C_BOOL = CXX_BOOL = _named("C_BOOL", "?")
FLOAT16_T = _named("FLOAT16_T", "e")
FLOAT = FLOAT32_T = F_FLOAT = _named("FLOAT", "f")
DOUBLE = FLOAT64_T = F_DOUBLE = _named("DOUBLE", "d")
LONG_DOUBLE = _named("LONG_DOUBLE", "g")
C_COMPLEX = C_FLOAT_COMPLEX = CXX_FLOAT_COMPLEX = _named("C_FLOAT_COMPLEX", "F")
C_DOUBLE_COMPLEX = CXX_DOUBLE_COMPLEX = _named("C_DOUBLE_COMPLEX", "D")
C_LONG_DOUBLE_COMPLEX = CXX_LONG_DOUBLE_COMPLEX = _named("C_LONG_DOUBLE_COMPLEX", "G")

CHARACTER = _named("CHARACTER", "c")
LOGICAL = F_BOOL = _named("LOGICAL", "i")
INTEGER = _named("INTEGER", "i")
INTEGER1 = _named("INTEGER1", "i1")
INTEGER2 = _named("INTEGER2", "i2")
INTEGER4 = _named("INTEGER4", "i4")
INTEGER8 = _named("INTEGER8", "i8")
REAL = _named("REAL", "f")
REAL4 = _named("REAL4", "f")
REAL8 = _named("REAL8", "d")
DOUBLE_PRECISION = _named("DOUBLE_PRECISION", "d")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _named("COMPLEX", "F")
COMPLEX8 = _named("COMPLEX8", "F")
COMPLEX16 = _named("COMPLEX16", "D")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _named("DOUBLE_COMPLEX", "D")

SHORT_INT = _pair("SHORT_INT", "h")
INT_INT = TWOINT = _pair("INT_INT", "i")
LONG_INT = _pair("LONG_INT", "l")
FLOAT_INT = _pair("FLOAT_INT", "f")
DOUBLE_INT = _pair("DOUBLE_INT", "d")
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", "g")

BY_CODE |= {"S": CHAR, "s": CHAR, "U": WCHAR, "w": WCHAR, "M": INT64_T, "m": INT64_T}
BY_CODE |= {"Zf": C_COMPLEX, "Zd": C_DOUBLE_COMPLEX, "Zg": C_LONG_DOUBLE_COMPLEX}
