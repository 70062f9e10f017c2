"""Other people's files, which are not in the repository. PLAIT_CORPUS says where they are."""

import csv
import json
import os
from pathlib import Path

import pytest

FOLDER = os.environ.get("PLAIT_CORPUS")
ABSENT = "there is no corpus of other people's files"


def rows(*suffixes):
    """Those of the corpus's index, as parameters."""
    if not FOLDER or not (index := Path(FOLDER, "msccl", "INDEX.tsv")).exists():
        return [pytest.param({}, marks=pytest.mark.skip(ABSENT))]
    with index.open(encoding="utf-8") as file:
        names = ["file", "collective", "ranks", "chunks", "in_place", "how", "expected"]
        listed = list(csv.DictReader(file, names, delimiter="\t"))
    return [pytest.param(row, id=row["file"]) for row in listed if row["file"].endswith(suffixes)]


def path(name):
    if not FOLDER or not (found := Path(FOLDER, "msccl", name)).exists():
        pytest.skip(ABSENT)
    return found


def reshard_cases():
    lines = path("../reshard_cases.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))
