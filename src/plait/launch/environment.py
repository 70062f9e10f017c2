"""What a launcher's environment says about this process's place in the job."""

from __future__ import annotations

import operator
import os
from typing import NamedTuple

from plait.errors import UsageError

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ADVICE = (
    "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, "
    "or start with `plait run`, torchrun, mpiexec or srun"
)
MAX_SIZE = 1 << 20


class Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_size: str


PLAIN = Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
OPEN_MPI = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
HYDRA = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
# The step's count: SLURM_NTASKS is also set for a batch script that runs alone.
SLURM = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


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
    # srun can speak PMI too, but it does not set Hydra's own variables.
    order = (HYDRA, SLURM) if text(HYDRA.local_size) else (SLURM, HYDRA)
    for each in () if text(PLAIN.rank) else (OPEN_MPI, *order):
        if text(each.size) and text(PLAIN.size) in ("", text(each.size)):
            return each
    return PLAIN


def under_launcher() -> bool:
    found = launcher()
    return any(map(text, _VARIABLES)) if found is PLAIN else text(found.size) != "1"


def place(rank: int | None, size: int | None, *, has_store: bool) -> tuple[int, int, Launcher]:
    """Return the rank and the size, each from its argument or else from the environment."""
    is_given = rank is not None or size is not None
    found = PLAIN if is_given else launcher()
    if found is PLAIN and not is_given and not any(map(text, _VARIABLES)):
        if has_store:
            raise UsageError("store= needs rank= and size=, or else RANK and WORLD_SIZE")
        return 0, 1, PLAIN
    size = _number("size", size, found.size, 1, MAX_SIZE)
    return _number("rank", rank, found.rank, 0, size - 1), size, found


def master_host() -> str:
    return required("MASTER_ADDR").removeprefix("[").removesuffix("]")


def master_port() -> int:
    return whole_number("MASTER_PORT", required("MASTER_PORT"), 1, 65535)


def on_one_machine(found: Launcher) -> bool:
    return text(found.local_size) == text(found.size) != ""


def agent_holds_port() -> bool:
    return text("TORCHELASTIC_USE_AGENT_STORE") == "True"
