"""What files have in common: a limit, their text, JSON's header, and errors that name the file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from plait.errors import ScheduleError, UsageError

FilePath = str | os.PathLike[str]
MAX_FILE_BYTES = 32 << 20
VERSION = 1

_Content = TypeVar("_Content")


class _Header(msgspec.Struct):
    format: str = ""
    version: int | None = None
    msccl_type: str = ""
    sccl_type: str = ""


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Put the file's name before the message of any error."""
    try:
        yield
    except (UsageError, ScheduleError) as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None


def read(path: FilePath) -> str:
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"the file is not Unicode text: {error}") from None
    if not text.strip():
        raise UsageError("the file is empty")
    return text


def parse(text: str, layout: type[_Content]) -> _Content:
    try:
        return msgspec.json.decode(text, type=layout)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"the file is not valid: {error}") from None


def tag_of(text: str) -> str:
    """What a JSON file says that it is. msccl-tools was once called SCCL."""
    header = parse(text, _Header)
    return header.format or header.msccl_type or header.sccl_type


def decode(text: str, kind: str, layout: type[_Content]) -> _Content:
    """A file of plait's own."""
    if (version := parse(text, _Header).version) != VERSION:
        found = "no version" if version is None else f"version {version}"
        raise UsageError(f"the file has {found}, and this plait reads version {VERSION} of {kind}")
    return parse(text, layout)


def encode(content: msgspec.Struct) -> bytes:
    """One field a line, and one line for each object in a list."""
    fields = msgspec.to_builtins(content)
    lines = [f"  {_line(name)}: {_lines(value)}" for name, value in fields.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def write(path: FilePath, content: bytes) -> None:
    with blaming(path):
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"it would be larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        Path(path).write_bytes(content)


def check_target(path: Path) -> None:
    """Refuse before a long task what would fail after it."""
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"cannot write {path}: it must be a file in a folder that exists")


def _lines(value: Any, indent: str = "  ") -> str:
    inner = indent + "  "
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _line(item) for item in value) + f"\n{indent}]"
    if isinstance(value, dict) and len(value) > 4:
        fields = (f"{inner}{_line(name)}: {_lines(each, inner)}" for name, each in value.items())
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
    return _line(value)


def _line(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
