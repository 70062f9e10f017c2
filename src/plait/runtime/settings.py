"""Every setting, in one table: an argument of `plait.init` and an environment variable each."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from plait import _engine
from plait.errors import UsageError
from plait.utils import logs
from plait.utils.durations import seconds

_MAX_THREADS = 256


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (choice := str(value).lower()) not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choice

    return parse


def _slice_bytes(value: Any) -> int:
    if not str(value).isdecimal() or int(value) % 16:
        raise ValueError("a number of bytes that is a multiple of 16")
    return int(value)


def _threads(value: Any) -> int:
    if not (str(value).isdecimal() and 1 <= int(value) <= _MAX_THREADS):
        raise ValueError(f"a whole number from 1 to {_MAX_THREADS}")
    return int(value)


def _paths(value: Any) -> tuple[str, ...]:
    paths = value if isinstance(value, list | tuple) else os.fspath(value).split(":")
    return tuple(filter(None, map(os.fspath, paths)))


class Settings(NamedTuple):
    transport: str = "auto"
    network: str = "tcp"
    peer_memory: str = "auto"
    multicast: str = "off"
    encrypt: str = "auto"
    slice_bytes: int = 0
    topology: str = ""
    schedules: tuple[str, ...] = ()
    interface: str = ""
    timeout: float = 1800.0
    secret: str = ""
    log: str = ""
    trace: str = ""
    threads: int = 1

    @property
    def shares_memory(self) -> bool:
        return self.transport == "auto"

    def __repr__(self) -> str:
        shown = self._asdict() | {"secret": "..." if self.secret else ""}
        return f"Settings({shown})"


class Setting(NamedTuple):
    name: str
    parse: Callable[[Any], Any]
    help: str
    must_agree: bool = False

    @property
    def variable(self) -> str:
        return f"PLAIT_{self.name.upper()}"


TABLE = (
    Setting(
        "transport",
        _one_of("auto", "tcp"),
        "`tcp` uses no shared memory.",
        must_agree=True,
    ),
    Setting(
        "network",
        _one_of(*_engine.NETWORKS),
        "Between ranks that share no memory: `libfabric` uses RDMA, and does not encrypt.",
        must_agree=True,
    ),
    Setting(
        "peer_memory",
        _one_of("auto", "off"),
        "`off` stages all ordinary arrays, as where `process_vm_readv` is forbidden.",
        must_agree=True,
    ),
    Setting(
        "multicast",
        _one_of("off", "auto", "require"),
        "`auto` multicasts where the network allows it; `require` raises where it does not.",
        must_agree=True,
    ),
    Setting(
        "encrypt",
        _one_of("auto", "off"),
        "`auto` encrypts all that leaves the machine; `off` is for a trusted network.",
        must_agree=True,
    ),
    Setting("threads", _threads, "How many threads of a rank share long copies and reductions."),
    Setting(
        "slice_bytes",
        _slice_bytes,
        "An upper limit on a slice, for tests and tuning; 0 leaves it to plait.",
        must_agree=True,
    ),
    Setting(
        "topology", os.fspath, "A file from `plait calibrate`, for which algorithms are chosen."
    ),
    Setting(
        "schedules",
        _paths,
        "Files or folders, separated by colons, whose schedules join the candidates.",
    ),
    Setting(
        "interface",
        str,
        "The network interface, if not the one that reaches the store; or several, with commas.",
    ),
    Setting("timeout", seconds, "Seconds allowed for start-up, and by default for each call."),
    Setting("secret", str, "The job's key, in place of the key file and the job's id."),
    Setting(
        "log",
        _one_of("debug", "info", "warning", "error"),
        "Prints the `plait` logger to standard error from this level: `debug`, `info`, ...",
    ),
    Setting("trace", os.fspath, "A folder in which each rank leaves a trace for Perfetto."),
)


def warn_of_misspellings() -> None:
    """Other programs may have variables that start alike, so only near misses count."""
    known = ["REPLACE", *(setting.name.upper() for setting in TABLE)]
    for variable in os.environ:
        if variable.startswith("PLAIT_") and (name := variable.removeprefix("PLAIT_")) not in known:
            import difflib

            for meant in difflib.get_close_matches(name.upper(), known, 1, cutoff=0.8):
                logs.warn(f"{variable} is no setting, and is ignored. Did you mean PLAIT_{meant}?")


def resolve(arguments: Mapping[str, Any]) -> Settings:
    """Take each setting from `arguments`, else from the environment, else its default."""
    if unknown := sorted(set(arguments) - set(Settings._fields)):
        known = ", ".join(Settings._fields)
        raise UsageError(f"unknown setting {unknown[0]!r}; the settings are {known}")
    values = {}
    for setting in TABLE:
        origin, value = setting.name, arguments.get(setting.name)
        if value is None:
            origin, value = setting.variable, os.environ.get(setting.variable, "").strip()
        if value != "":
            try:
                values[setting.name] = setting.parse(value)
            except (TypeError, ValueError) as error:
                raise UsageError(f"{origin}={value!r} is not valid: expected {error}") from None
    return Settings(**values)
