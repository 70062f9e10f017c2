"""Every format that plait reads or writes. A file is known by its content, never by its suffix."""

import importlib
import re

from plait.errors import UsageError
from plait.formats import files
from plait.formats.format import Format

# Each ends with its `FORMATS`.
_MODULES = (
    "schedule_file",
    "topology_file",
    "collective_file",
    "msccl.algorithm",
    "nccl_xml",
    "msccl.runtimes",
    "link_table",
    "slurm",
    "nvidia_smi",
)
_FORMATS: tuple[Format, ...] = tuple(
    each for name in _MODULES for each in importlib.import_module(f"plait.formats.{name}").FORMATS
)

WRITERS = dict(each.writer for each in _FORMATS if each.writer)


def format_of(text: str) -> Format:
    if not text.lstrip().startswith("{"):
        for each in _FORMATS:
            if each.matches and each.matches(text):
                return each
        if brace := re.search(r'[\r\n][ \t]*\{\s*"', text):
            line = len(text[: brace.start() + 1].splitlines()) + 1
            raise UsageError(f"line {line}: JSON begins here; remove the text around it")
        others = ", nor ".join(each.what for each in _FORMATS if each.matches)
        raise UsageError(f"the file is neither a JSON object, nor {others}")
    tag = files.tag_of(text)
    for each in _FORMATS:
        if tag and each.tag == tag:
            return each
    found = f"says {tag[:40]!r}" if tag else "has neither"
    raise UsageError(f'expected a "format" or "msccl_type" that plait knows; the file {found}')
