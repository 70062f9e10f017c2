"""What files have in common: a limit, their text, JSON's header, and errors that name the file."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from plait.errors import ScheduleError, UsageError
from plait.topology.printable import printable, printable_json

FilePath = str | os.PathLike[str]
MAX_FILE_BYTES = 32 << 20
VERSION = 1

_AS_TEXT = 'Save it as UTF-8; in a spreadsheet, as "CSV UTF-8"'
_Content = TypeVar("_Content")


class _Header(msgspec.Struct):
    format: str = ""
    version: int | None = None
    msccl_type: str = ""
    sccl_type: str = ""


@contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Put the file's name before the message of any error, and keep that to one line."""
    try:
        yield
    except (UsageError, ScheduleError) as error:
        raise type(error)(printable(f"{path}: {error}")) from None
    except OSError as error:
        raise UsageError(printable(f"{path}: {error.strerror or error}")) from None


def read(path: FilePath) -> str:
    with Path(path).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"the file is not Unicode text: {error}. {_AS_TEXT}") from None
    if not text.strip():
        raise UsageError("the file is empty")
    return text


def parse(text: str, layout: type[_Content]) -> _Content:
    try:
        return msgspec.json.decode(text, type=layout)
    except (msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"the file is not valid: {error}") from None
    except msgspec.DecodeError as error:
        cause, _, place = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        before = text.rstrip().encode()[: int(place[:-1]) if place else None]
        line = len(re.findall(rb"\r\n?|\n", before)) + 1
        raise UsageError(f"line {line}: the file is not valid JSON: {cause}") from None


def tag_of(text: str) -> str:
    """What a JSON file says that it is. msccl-tools was once called SCCL."""
    header = parse(text, _Header)
    try:  # msgspec lets the last of two equal keys win
        json.loads(text, object_pairs_hook=_check_keys, parse_int=len, parse_float=len)
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno}: the file is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UsageError("the file is nested too deeply") from None
    return header.format or header.msccl_type or header.sccl_type


def _check_keys(fields: list[tuple[str, object]]) -> None:
    if len(dict(fields)) < len(fields):
        [(key, _)] = Counter(key for key, _ in fields).most_common(1)
        raise UsageError(f"the key {key[:40]!r} is given twice in one object")


def decode(text: str, kind: str, layout: type[_Content], latest: int = VERSION) -> _Content:
    """A file of plait's own. `layout` serves every version up to `latest`."""
    if (version := parse(text, _Header).version) not in range(1, latest + 1):
        found = "no version" if version is None else f"version {version}"
        known = "version 1" if latest == 1 else f"versions 1 to {latest}"
        raise UsageError(f"the file has {found}, and this plait reads {known} of {kind}")
    return parse(text, layout)


def encode(content: msgspec.Struct) -> bytes:
    """One field a line, and one line for each object in a list."""
    fields = msgspec.to_builtins(content)
    lines = [f"  {_line(name)}: {_lines(value)}" for name, value in fields.items()]
    return printable_json("{\n" + ",\n".join(lines) + "\n}\n").encode()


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
