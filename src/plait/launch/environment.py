"""What a launcher's environment says about this process's place in the job."""

from __future__ import annotations

import math
import operator

from plait.errors import UsageError
from plait.launch import launchers
from plait.launch.launchers import ALONE, MAX_SIZE, PLAIN, Launcher, text

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ADVICE = (
    "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
    "or start with `plait run`, torchrun, mpiexec or srun"
)


def required(variable: str) -> str:
    if not (value := text(variable)):
        raise UsageError(f"{variable} is not set: {_ADVICE}")
    return value


def whole_number(name: str, value: int | str, low: int, high: int) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = low - 1
    if not low <= number <= high:
        raise UsageError(f"{name}={value!r} is not valid: expected an integer, {low} to {high}")
    return number


def _number(name: str, argument: int | None, variable: str, low: int, high: int) -> int:
    if argument is None:
        return whole_number(variable, required(variable), low, high)
    return whole_number(name, argument, low, high)


def launcher() -> Launcher:
    """The innermost one: torchrun may run under mpiexec, and both under Slurm."""
    wanted, found = text(PLAIN.size), [] if text(PLAIN.rank) else launchers.present()
    # A WORLD_SIZE of 1 may be left over, and must not make rank 0 of many run alone.
    if found and not text(found[0].size) and wanted != "1":
        return found[0]
    return next(
        (each for each in found if text(each.size) and wanted in ("", text(each.size))), PLAIN
    )


def under_launcher() -> bool:
    if (found := launcher()) is PLAIN:
        return any(map(text, _VARIABLES)) or bool(launchers.remote_shell())
    return text(found.size) != "1"


def place(
    rank: int | None, size: int | None, *, has_store: bool, deadline: float = math.inf
) -> tuple[int, int, Launcher]:
    """Return the rank and the size, each from its argument or else from the environment."""
    is_given = rank is not None or size is not None
    found = PLAIN if is_given else launcher()
    if found is PLAIN and not is_given and not any(map(text, _VARIABLES)):
        if has_store:
            raise UsageError("store= needs rank= and size=, or else RANK and WORLD_SIZE")
        if tool := launchers.remote_shell():
            raise UsageError(
                f"{tool} started this process, but gave it no rank: "
                f"set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or {ALONE}"
            )
        return 0, 1, PLAIN
    variable = found.size if text(found.size) else PLAIN.size
    if found is not PLAIN and not text(variable):
        from plait.launch import mpi

        rank = _number("rank", None, found.rank, 0, MAX_SIZE - 1)
        return rank, mpi.size_of_world(found, rank, deadline), found
    size = _number("size", size, variable, 1, MAX_SIZE)
    return _number("rank", rank, found.rank, 0, size - 1), size, found


def master_host() -> str:
    return required("MASTER_ADDR").removeprefix("[").removesuffix("]")


def master_port() -> int:
    return whole_number("MASTER_PORT", required("MASTER_PORT"), 1, 65535)


def on_one_machine(found: Launcher, size: int) -> bool:
    """The launcher's counts say nothing of a group that has another size than its job."""
    return text(found.local_size) == str(size) and text(found.size) in ("", str(size))


def on_several_machines(found: Launcher, size: int) -> bool:
    local = text(found.local_size)
    return local.isdecimal() and int(local) < size and text(found.size) in ("", str(size))


def has_fellows() -> bool:
    """Whether a launcher started other ranks beside this one."""
    return (text(launcher().size) or text(PLAIN.size)) not in ("", "1")


def agent_holds_port() -> bool:
    return text("TORCHELASTIC_USE_AGENT_STORE") == "True"
