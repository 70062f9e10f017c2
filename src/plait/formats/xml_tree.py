"""XML as a tree whose elements know their lines, for errors that point at them."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING
from xml.etree import ElementTree
from xml.parsers import expat

from plait.errors import UsageError

_MAX_DEPTH = 256


class Element(ElementTree.Element):
    sourceline = 0
    parent: Element | None = None

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Element]: ...
        def iter(self, tag: str | None = None) -> Generator[Element]: ...
        def iterfind(self, path: str) -> Generator[Element]: ...  # type: ignore[override]


def parse(text: str, max_elements: int) -> Element:
    """The root, without text and comments. A file may define no entity, so none is ever fetched."""
    if len(re.findall(r"<\w", text)) > max_elements:
        raise UsageError(f"the file has more than the limit of {max_elements:,} elements")
    parser = expat.ParserCreate("utf-8")
    path = [document := Element("")]

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(path) > _MAX_DEPTH:
            raise UsageError(f"line {parser.CurrentLineNumber}: the depth is over {_MAX_DEPTH}")
        element = Element(tag, attributes)
        element.sourceline, element.parent = parser.CurrentLineNumber, path[-1]
        path[-1].append(element)
        path.append(element)

    def refuse_entity(name: str, *_: object) -> None:
        raise UsageError(f"line {parser.CurrentLineNumber}: entities, as {name!r}, are not allowed")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _tag: path.pop()
    parser.EntityDeclHandler = refuse_entity
    try:
        # The text is decoded by now, and a pasted declaration may follow blank lines.
        parser.Parse(re.sub(r"<\?xml\s[^>]*>", "", text, count=1).encode(), True)
    except expat.ExpatError as error:
        raise UsageError(f"the file is not valid XML: {error}") from None
    return next(iter(document))


def render(root: Element) -> bytes:
    """One element a line."""
    ElementTree.indent(root)
    return ElementTree.tostring(root).replace(b" />", b"/>") + b"\n"
