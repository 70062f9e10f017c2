"""The data files: results/PROCESSOR/NAME.json, with a record on each line."""

import json
import platform
import re
from pathlib import Path
from typing import Any

from plait.runtime.hosts import usable_cores

FORMAT = 1
ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "benchmarks" / "results"
QUICK_FOLDER = ROOT / "build" / "quick" / "results"
# By family and model. A virtual machine's processor often has no name that tells its generation.
GENERATIONS = {
    ("6", "106"): "Ice Lake",
    ("25", "1"): "Zen 3",
    ("25", "17"): "Zen 4",
    ("26", "2"): "Zen 5",
}

Record = dict[str, Any]
Results = dict[str, dict[str, Any]]  # one processor's files, by the measurement's name


def this_machine() -> dict[str, Any]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    name = re.sub(r"\((R|TM)\)", "", cpu.get("model name", platform.machine()))
    if generation := GENERATIONS.get((cpu.get("cpu family"), cpu.get("model"))):
        name += f" ({generation})"
    is_virtual = "hypervisor" in cpu.get("flags", "").split()
    return {"processor": name, "cores": usable_cores(), "virtual": is_virtual}


def folder_name(machine: dict[str, Any]) -> str:
    return "-".join(re.findall(r"\w+", f"{machine['processor']} {machine['cores']} cores".lower()))


def save(path: Path, header: dict[str, Any], records: list[Record]) -> None:
    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    fields = [f'"{key}":{compact(value)},' for key, value in ({"format": FORMAT} | header).items()]
    lines = ["{", *fields, '"records":[', ",\n".join(map(compact, records)), "]}\n"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), encoding="utf-8")


def load(folder: Path) -> dict[str, Results]:
    """By the name of each processor's folder."""
    found: dict[str, Results] = {}
    for path in sorted(folder.glob("*/*.json")):
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise SystemExit(f"{path} is not JSON: {error}") from None
        if content.get("format") != FORMAT:
            raise SystemExit(f"{path} has format {content.get('format')}, not {FORMAT}")
        found.setdefault(path.parent.name, {})[path.stem] = content
    return found
