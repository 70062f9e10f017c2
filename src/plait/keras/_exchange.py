"""What the ranks exchange, as NumPy arrays. Inputs belong to the backend, and are only read."""

from __future__ import annotations

import enum
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from plait.calls.operands import Array
from plait.errors import MismatchError, PeerError, UsageError
from plait.launch.roster import name_ranks
from plait.runtime.group import Group
from plait.utils import logs

_ALIGNMENT = 64  # TensorFlow and JAX adopt such an array, and copy any other
_SAMPLES = 16
UNEVEN = "All ranks must take the same number of steps, so give them as many batches each"


class Stage(enum.IntEnum):
    STEP = 0
    LOSS_SCALING = 1
    END = 2


_DOING = ["taking a step", "checking for an overflow", "ending training"]


def checked_group(group: object) -> Group:
    if not isinstance(group, Group):
        raise UsageError(f"expected the plait.Group that plait.init() returns, not {group!r}")
    return group


def _empty_like(array: Array, dtype: str | None = None) -> Array:
    kind = np.dtype(dtype or array.dtype)
    memory = np.empty(array.size * kind.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(array.shape, kind, memory, -memory.ctypes.data % _ALIGNMENT)


def _by_dtype(arrays: Iterable[Array]) -> Iterable[list[Array]]:
    kinds: dict[object, list[Array]] = {}
    for array in arrays:
        kinds.setdefault(array.dtype, []).append(array)
    return kinds.values()


def _fingerprint(arrays: Iterable[Array]) -> int:
    """Of a few entries each: enough to notice weights that were loaded or drawn separately."""
    return zlib.crc32(b"".join(x.flat[:: x.size // _SAMPLES | 1].tobytes() for x in arrays))


def broadcast(group: Group, root: int, arrays: Sequence[Array]) -> list[Array]:
    results = list(map(_empty_like, arrays))
    for alike, out in zip(_by_dtype(arrays), _by_dtype(results), strict=True):
        group.broadcast(alike, root=root, out=out)
    return results


class Exchange:
    """One optimizer's calls. A traced step holds on to it, and so follows a change of group."""

    def __init__(self, op: str, transfer_dtype: str | None) -> None:
        self.group: Group | None = None
        self.op = op
        self.transfer_dtype = transfer_dtype
        self._is_in_step = True
        self._has_warned = False

    def required_group(self) -> Group:
        if self.group is None:
            raise UsageError(
                "this AdasumOptimizer has no group: load the model with plait.keras.load_model, "
                "or set the optimizer's `group`"
            )
        return self.group

    def _meet(self, stage: Stage, value: int = 0) -> Array:
        """Every rank's value, once it is known that all are at the same stage."""
        group, self._is_in_step = self.required_group(), False
        try:
            stages, values = group.allgather(np.array([[stage, value]], np.int64)).T
        except MismatchError as error:
            raise MismatchError(f"{error}\n{UNEVEN}") from None
        except PeerError as error:
            raise PeerError(f"{error}\nDid it run out of data? {UNEVEN}", error.ranks) from None
        if (stages != stage).any():
            doing = [
                f"{_DOING[each]} on {name_ranks(np.flatnonzero(stages == each).tolist())}"
                for each in np.unique(stages)
            ]
            raise MismatchError(f"Adasum is {', but '.join(doing)}. {UNEVEN}")
        self._is_in_step = True
        return np.asarray(values)

    def all_finite(self, arrays: list[Array]) -> list[Array]:
        return [np.array(self._meet(Stage.LOSS_SCALING, bool(arrays[0])).all())]

    def end(self) -> None:
        # On JAX, `fit` also ends after an error, which the other ranks have had too.
        if self.group is not None and self._is_in_step:
            self._meet(Stage.END)

    def step(self, arrays: list[Array]) -> list[Array]:
        """From the variables before this rank's step and then after it, their new values."""
        old, stepped = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        with np.errstate(invalid="ignore", over="ignore"):
            deltas = list(map(self._delta, old, stepped))
            old = self._equalized(old)
            for alike in _by_dtype(deltas):
                self.required_group().allreduce(alike, op=self.op)
            return [
                np.add(x, delta, out=delta if delta.dtype == x.dtype else _empty_like(x))
                for x, delta in zip(old, deltas, strict=True)
            ]

    def _delta(self, old: Array, stepped: Array) -> Array:
        delta = _empty_like(old, self.transfer_dtype)
        np.subtract(stepped, old, out=delta, casting="unsafe")
        if not np.isfinite(delta.sum()):
            # An entry such as a mask's -inf stays. Its delta is NaN, and would spoil the weights.
            delta[~np.isfinite(old)] = 0
        return delta

    def _equalized(self, old: list[Array]) -> list[Array]:
        fingerprints = self._meet(Stage.STEP, _fingerprint(old))
        if not (others := np.flatnonzero(fingerprints != fingerprints[0]).tolist()):
            return old
        group = self.required_group()
        old = broadcast(group, 0, old)
        if group.rank == 0 and not self._has_warned:
            self._has_warned = True
            logs.warn(
                f"the variables of {name_ranks(others)} differed from rank 0's, and now are rank "
                "0's; call plait.keras.broadcast_variables after setting them on some ranks"
            )
        return old
