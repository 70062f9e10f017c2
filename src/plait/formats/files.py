"""What plait's own JSON files have in common: a header, limits, and errors that name the file."""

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


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Put the file's name before the message of any error."""
    try:
        yield
    except (UsageError, ScheduleError) as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None


def read(path: FilePath) -> bytes:
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def format_of(path: FilePath) -> str:
    with blaming(path):
        return _parse(read(path), _Header).format


def _parse(data: bytes, layout: type[_Content]) -> _Content:
    try:
        if not (text := data.decode(json.detect_encoding(data)).strip()):
            raise UsageError("the file is empty")
        return msgspec.json.decode(text, type=layout)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"the file is not valid: {error}") from None


def decode(data: bytes, kind: str, layout: type[_Content]) -> _Content:
    header = _parse(data, _Header)
    if header.format != kind:
        found = f"says {header.format!r}" if header.format else "has none"
        raise UsageError(f'expected "format": "{kind}", but the file {found}')
    if header.version != VERSION:
        found = "no version" if header.version is None else f"version {header.version}"
        raise UsageError(f"the file has {found}, and this plait reads version {VERSION}")
    return _parse(data, layout)


def encode(content: msgspec.Struct) -> bytes:
    """One field a line, and one line for each object in a list."""
    fields = msgspec.to_builtins(content)
    lines = [f"  {_line(name)}: {_lines(value)}" for name, value in fields.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def write(path: FilePath, content: msgspec.Struct) -> None:
    with blaming(path):
        Path(path).write_bytes(encode(content))


def _lines(value: Any) -> str:
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(f"    {_line(item)}" for item in value) + "\n  ]"
    if isinstance(value, dict) and len(value) > 4:
        return "{\n" + ",\n".join(f"    {_line(k)}: {_line(v)}" for k, v in value.items()) + "\n  }"
    return _line(value)


def _line(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
