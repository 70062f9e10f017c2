"""Write the figures of docs/speed.md and README.md, and docs/plots, from measure.py's files.

    python benchmarks/publish.py

It replaces what stands between the lines <!-- NAME --> and <!-- /NAME -->, and nothing else.
"""

import argparse
import re
from pathlib import Path

import results
import tables
from charts import Chart, charts
from measurements import MEASUREMENTS
from results import ROOT

FEATURED = "amd-epyc-zen-3-2-cores"  # each other folder of results gets one line


def filled(page: str, text: str, blocks: dict[str, str]) -> str:
    for name, block in blocks.items():
        pattern = re.compile(rf"^(<!-- ?{name} ?-->)$.*?^(<!-- ?/{name} ?-->)$", re.M | re.S)
        if not (found := pattern.search(text)):
            raise SystemExit(f"{page} lacks the lines <!-- {name} --> and <!-- /{name} -->")
        text = f"{text[: found.end(1)]}\n\n{block}\n\n{text[found.start(2) :]}"
    return text


def contents(folder: Path, featured: str) -> tuple[dict[str, dict[str, str]], dict[str, Chart]]:
    """The blocks of each page, and the plots."""
    others = results.load(folder)
    data = others.pop(featured, {})
    if others and not data:
        raise SystemExit(f"{folder} has no {featured}: give --featured one of {', '.join(others)}")
    drawn = charts(data)
    pages = {
        "docs/speed.md": tables.speed_page(data, others.values(), drawn),
        "README.md": {"headline": tables.headline(data)},
    }
    return pages, drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--featured", default=FEATURED, metavar="PROCESSOR", help="its folder")
    parser.add_argument(
        "--quick", action="store_true", help="try measure.py's quick data, in build/quick"
    )
    options = parser.parse_args()
    folder = results.QUICK_FOLDER if options.quick else results.FOLDER
    target = folder.parent if options.quick else ROOT
    pages, drawn = contents(folder, options.featured)
    (plots := target / "docs" / "plots").mkdir(parents=True, exist_ok=True)
    for old in plots.glob("*.svg"):
        old.unlink()
    for name, chart in drawn.items():
        chart.save(plots / f"{name}.svg")
    for page, blocks in pages.items():
        text = filled(page, (ROOT / page).read_text(encoding="utf-8"), blocks)
        (target / page).write_text(text, encoding="utf-8")
        print(f"wrote {target / page}")
    if missing := [
        n for n in MEASUREMENTS if not (folder / options.featured / f"{n}.json").exists()
    ]:
        print("Left out, for want of data:", *missing)


if __name__ == "__main__":
    main()
