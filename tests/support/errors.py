"""Assertions about what a call raises."""

import contextlib
import re

import pytest


@contextlib.contextmanager
def raises(kind, *words, ranks=None):
    """Expect an error that has each of `words`, and that blames and names just `ranks`."""
    with pytest.raises(kind) as caught:
        yield caught
    message = str(caught.value)
    for word in words:
        assert re.search(rf"(?<!\w){re.escape(word)}(?!\w)", message), f"no {word!r} in {message!r}"
    if ranks is not None:
        assert caught.value.ranks == ranks, f"{caught.value.ranks} are blamed in {message!r}"
        for rank in ranks:
            assert f"rank {rank}" in message, f"rank {rank} is not named in {message!r}"
