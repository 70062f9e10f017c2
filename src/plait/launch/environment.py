"""What a launcher's environment says about this process's place in the job."""

from __future__ import annotations

import operator
import os

from plait.errors import UsageError

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ADVICE = "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or start with `plait run` or torchrun"
# Slurm's is the step's count: SLURM_NTASKS is also set for a batch script that runs alone.
_FOREIGN_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "mpiexec",
    "PMI_SIZE": "mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}
MAX_SIZE = 1 << 20


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _required(variable: str) -> str:
    if not (text := _text(variable)):
        raise UsageError(f"{variable} is not set: {_ADVICE}")
    return text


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
        return whole_number(variable, _required(variable), low, high)
    return whole_number(name, argument, low, high)


def _foreign_launcher() -> str:
    """Describe the launcher that started several processes without the variables we read."""
    for variable, launcher in _FOREIGN_SIZES.items():
        if (text := _text(variable)).isdecimal() and int(text) > 1:
            return f"{launcher} started this process as one of {text} ({variable})"
    return ""


def under_launcher() -> bool:
    return any(map(_text, _VARIABLES)) or bool(_foreign_launcher())


def place(rank: int | None, size: int | None, *, has_store: bool) -> tuple[int, int]:
    """Return the rank and the size, each from its argument or else from the environment."""
    if rank is None and size is None and not any(map(_text, _VARIABLES)):
        if launcher := _foreign_launcher():
            raise UsageError(f"{launcher}, but RANK and WORLD_SIZE are not set: {_ADVICE}")
        if has_store:
            raise UsageError("store= needs rank= and size=, or else RANK and WORLD_SIZE")
        return 0, 1
    size = _number("size", size, "WORLD_SIZE", 1, MAX_SIZE)
    return _number("rank", rank, "RANK", 0, size - 1), size


def master() -> tuple[str, int]:
    host = _required("MASTER_ADDR").removeprefix("[").removesuffix("]")
    return host, whole_number("MASTER_PORT", _required("MASTER_PORT"), 1, 65535)


def on_one_machine() -> bool:
    return _text("LOCAL_WORLD_SIZE") == _text("WORLD_SIZE") != ""


def agent_holds_port() -> bool:
    return _text("TORCHELASTIC_USE_AGENT_STORE") == "True"
