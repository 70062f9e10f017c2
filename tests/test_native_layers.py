"""The folders of native/ are layers: a file includes only its own folder and those below it."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "native"

# From the top. Folders on one line do not know each other.
LAYERS = [
    ["bindings"],
    ["engine"],
    ["engine/progress"],
    ["engine/faults"],
    ["engine/collective", "engine/p2p"],
    ["engine/core"],
    ["control"],
    ["transport/shm", "transport/tcp", "transport/fabric", "transport/multicast"],
    ["transport"],
    ["memory", "crypto"],
    ["kernels"],
    ["system"],
]
DEPTH = {folder: depth for depth, folders in enumerate(LAYERS) for folder in folders}

INCLUDES = {
    path.relative_to(NATIVE): [Path(n) for n in re.findall(r'#include "(.+)"', path.read_text())]
    for path in NATIVE.rglob("*.[ch]pp")
}


def test_includes_point_down():
    assert {str(path.parent) for path in INCLUDES} == set(DEPTH)
    upward = [
        f"{path} includes {header}"
        for path, headers in INCLUDES.items()
        for header in headers
        if header.parent != path.parent and DEPTH[str(header.parent)] <= DEPTH[str(path.parent)]
    ]
    assert not upward


def test_headers_form_no_circle():
    assert set(TopologicalSorter(INCLUDES).static_order()) == set(INCLUDES)


def test_only_the_bindings_know_python():
    knowing = [
        p for p in INCLUDES if re.search(r"<(nanobind|numpy|Python)", (NATIVE / p).read_text())
    ]
    assert {str(path.parent) for path in knowing} == {"bindings"}
