"""`MPI.Exception`, plait's errors as its subclasses, and the one error for all that is absent."""

from __future__ import annotations

from typing import NoReturn

from plait import errors
from plait.mpi import constants


def Get_error_class(errorcode: int) -> int:
    return errorcode


def Get_error_string(errorcode: int) -> str:
    codes = vars(constants).items()
    names = (name for name, code in codes if name.startswith("ERR_") and code == errorcode)
    return "MPI_" + next(names, "ERR_UNKNOWN" if errorcode else "SUCCESS")


class MPIError(errors.Error, RuntimeError):
    """`MPI.Exception`. Those that plait raises are also of one of its own classes."""

    error_code = constants.ERR_OTHER

    def __init__(self, ierr: int | str = constants.SUCCESS) -> None:
        if isinstance(ierr, int):
            self.error_code, ierr = ierr, Get_error_string(ierr)
        super().__init__(ierr)

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_string(self) -> str:
        return str(self)

    Get_error_class = Get_error_code
    error_class = property(Get_error_code)
    error_string = property(Get_error_string)


class UsageError(MPIError, errors.UsageError):
    error_code = constants.ERR_ARG


class MismatchError(MPIError, errors.MismatchError):
    error_code = constants.ERR_NOT_SAME


class PeerError(MPIError, errors.PeerError):
    error_code = constants.ERR_PROC_FAILED


class Timeout(errors.Timeout, MPIError):
    pass


_COUNTERPARTS: dict[type[BaseException], type[MPIError]] = {
    errors.Error: MPIError,
    errors.UsageError: UsageError,
    errors.MismatchError: MismatchError,
    errors.PeerError: PeerError,
    errors.Timeout: Timeout,
}


def invalid(error_class: int, message: str) -> UsageError:
    error = UsageError(message)
    error.error_code = error_class
    return error


def translated(error: BaseException) -> BaseException:
    """The same error, which `except MPI.Exception` catches too if it is plait's."""
    if (counterpart := _COUNTERPARTS.get(type(error))) is None:
        return error
    made = counterpart(str(error))
    vars(made).update(vars(error))
    if "the message is dropped" in str(error):
        made.error_code = constants.ERR_TRUNCATE
    made.__cause__ = error.__cause__
    return made.with_traceback(error.__traceback__)


class Absent(errors.UsageError, AttributeError):
    """An `AttributeError`, so that `hasattr` tells what there is."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"plait.mpi has no {what}. It is not an MPI library: it lacks windows, files, "
            "spawning, and the handles that compiled extensions need. Run a program that needs "
            "those with mpiexec and mpi4py"
        )

    def __reduce__(self) -> tuple[type[AttributeError], tuple[str]]:
        return AttributeError, (str(self),)


class Lacking:
    """An attribute that mpi4py has. Unlike `__getattr__`, it slows no other attribute down."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise Absent(f"{owner.__name__}.{self._name}")


def lacks(owner: type, names: str) -> None:
    for name in names.split():
        setattr(owner, name, Lacking(name))
