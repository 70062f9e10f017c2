"""Names come from other people's files, so no character of theirs may act on a terminal."""

import re

# Controls, line separators, marks that reorder text, and what XML or UTF-8 cannot hold.
_ACTIVE = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"


def printable(text: str) -> str:
    """On one line, with each such character written as its escape."""
    return re.sub(rf"[\x00-\x1f{_ACTIVE}]", lambda found: ascii(found[0])[1:-1], text)


def printable_json(text: str) -> str:
    """The same value. An encoder has escaped the controls below the space already."""
    return re.sub(f"[{_ACTIVE}]", lambda found: f"\\u{ord(found[0]):04x}", text)
