"""`plait reshard`."""

import pytest


def test_figures(plait):
    report = plait("reshard --shape 2048,2048 --mesh 2x2 --from S0,S1 --to S1,S0 --json")
    assert report["received_bytes"] == [0, 4 << 20, 4 << 20, 0]
    assert (report["bound_bytes"], report["peak_bytes"]) == (8 << 20, 4 << 20)
    assert report["gather_then_copy_us"] > 3 * report["predicted_us"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--shape 4,x4. --mesh 2 --from R --to R", "--shape"),
        ("--shape 4 --mesh 2,2 --from S0 --to R,R", "each dimension"),
        ("--shape 4 --mesh 2 --from S0 --to R -d real", "unknown dtype"),
        ("--shape 4 --mesh 9 --from S0 --to R --topology dgx1", "no rank 8"),
    ],
)
def test_mistakes(plait, options, words):
    assert words in plait(f"reshard {options}", 2)


def test_a_small_mesh_on_a_huge_topology_is_priced_on_its_own_ranks(plait, tmp_path):
    prices = []
    for ranks in (4, 65536):
        text = f'{{"format": "plait-topology", "version": 1, "ranks": {ranks}}}'
        (tmp_path / "t.json").write_text(text)
        prices.append(
            plait("reshard --shape 64 --mesh 4 --from S0 --to R --topology t.json --json")
        )
    assert prices[0] == prices[1]
