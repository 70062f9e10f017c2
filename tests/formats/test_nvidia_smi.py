"""The table of `nvidia-smi topo -m`."""

import pytest
from support import corpus
from support.errors import raises

import plait
from plait.formats import load_topology
from plait.topology.widths import Widths

CHAIN = """\tGPU0\tGPU1\tGPU2\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV2\tSYS\t0-31\t0
GPU1\tNV2\t X \tNV12\t0-31\t0
GPU2\tSYS\tNV12\t X \t32-63\t1

Legend:

  X    = Self
"""


def widths_of(tmp_path, text, suffix=""):
    (path := tmp_path / "topo.txt").write_text(text, newline="")
    return Widths.of(load_topology(f"{path}{suffix}"))


def uniform(size, cell):
    rows = (
        f"GPU{a} " + " ".join("X" if a == b else cell for b in range(size)) for a in range(size)
    )
    return "\n".join(rows)


@pytest.mark.parametrize(
    "text",
    [
        CHAIN,
        CHAIN.expandtabs().replace("\n", "\r\n"),
        "$ nvidia-smi topo -m\n```\n" + CHAIN.replace("\t", "\u00a0") + "```",
        CHAIN.replace("\tGPU0", "\t\x1b[4mGPU0").replace("NUMA Affinity", "NUMA Affinity\x1b[0m"),
        CHAIN.replace("NV12\t0-31", "NV120-31").replace("\tSYS", "\nSYS"),
        CHAIN.replace("\t", " | "),
        f"<details>\n<summary>GPU0 is slow</summary>\n\n```\n{CHAIN}```\n</details>",
        f"me@GPU12:~$ nvidia-smi topo -m\n{CHAIN}me@GPU12:~$ ",
        CHAIN + uniform(3, "OK"),
        uniform(3, "CNS") + "\n" + CHAIN,
        f"node 1:\n{CHAIN}node 2:\n{CHAIN}",
        f"Is GPU1 NV2 right? GPU7 is missing.\n{CHAIN}GPU2 SYS looks odd",
        "".join(f"> {line}\n" for line in CHAIN.replace("\tSYS", "\nSYS").splitlines()),
        "".join(f"[12:00:01] INFO {line}\n" for line in CHAIN.splitlines()),
        "<table><tr><td>" + CHAIN.replace("\t", "</td><td>").replace(" ", "&nbsp;"),
        CHAIN.replace("\t", "** | **"),
        CHAIN.replace("\n", ""),
        CHAIN[: CHAIN.index("\t32-63")] + "\n X = Self",
        repr(CHAIN),
    ],
)
def test_as_people_paste_it(tmp_path, text):
    assert widths_of(tmp_path, text).links == {(0, 1): 2, (1, 0): 2, (1, 2): 12, (2, 1): 12}


@pytest.mark.parametrize(
    ("size", "cell", "assumed", "other"),
    [(4, "NV6", "mesh", "switch"), (8, "NV18", "switch", "mesh")],
)
def test_a_switch_or_a_mesh_is_assumed_aloud(tmp_path, caplog, size, cell, assumed, other):
    assert bool(widths_of(tmp_path, uniform(size, cell)).switches) == (assumed == "switch")
    assert f"add :{other}" in caplog.text
    caplog.clear()
    assert bool(widths_of(tmp_path, uniform(size, cell), f":{other}").switches) == (
        other == "switch"
    )
    assert not caplog.text


def test_without_nvlink_each_gpu_has_one_port(tmp_path, caplog):
    assert [each.width for each in widths_of(tmp_path, uniform(3, "PHB")).switches] == [1] * 6
    assert "PCIe" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CHAIN.replace("GPU1\tNV2", "GPU1\tNV1"), ["GPU0 has NV2 to GPU1"]),
        (CHAIN[: CHAIN.index("GPU2\tSYS")], ["GPU2", "rows end at GPU1"]),
        (CHAIN.replace("GPU2\tSYS\t", "GPU2\t"), ["row of GPU2"]),
        (CHAIN.replace("GPU1\tNV2", "GPU7\tNV2"), ["GPU7"]),
        ("GPU0 NV2", ["row of GPU0"]),
        (uniform(3, "OK"), ["topo -m"]),
        (CHAIN + CHAIN.replace("NV2", "NV4"), ["line 2 and line 10 differ"]),
        (CHAIN[CHAIN.index("\n") : CHAIN.index("GPU2\tSYS")], ["row is missing"]),
    ],
)
def test_a_damaged_table_is_refused(tmp_path, text, words):
    with raises(plait.UsageError, *words):
        widths_of(tmp_path, text)


@pytest.mark.parametrize(
    "row", [r for r in corpus.rows(".txt") if "nccl-tests" not in (r.id or "")]
)
def test_real_tables(row):
    assert load_topology(corpus.path(row["file"])).size == int(row["ranks"])
