"""`spawn`. Its machinery is in `workers`, which `import plait` does not load."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

_Result = TypeVar("_Result")


@overload
def spawn(
    work: Callable[..., _Result],
    n: int,
    *args: Any,
    keep_going: Literal[False] = False,
    **settings: Any,
) -> list[_Result]: ...


@overload
def spawn(
    work: Callable[..., _Result], n: int, *args: Any, keep_going: bool, **settings: Any
) -> list[_Result | BaseException]: ...


def spawn(
    work: Callable[..., Any], n: int, *args: Any, keep_going: bool = False, **settings: Any
) -> list[Any]:
    """Run `work(group, *args)` on `n` new local processes and return their values, by rank.

    The first failure stops the other ranks and is raised here, with its rank and traceback as a
    note. With `keep_going` the others go on, and a failed rank's entry is its exception.
    `settings` are those of `init`.

    Each rank has the caller's `sys.path`. A cause is preferred to the `PeerError` or
    `MismatchError` that it brings about elsewhere, and a rank that dies gives `PeerError`. From the
    main thread, signals that the caller does not handle are passed on as by `plait run`.
    """
    from plait.launch.workers import run_workers

    return run_workers(work, n, args, keep_going, settings)
