"""Checks what wheels and sdists hold: python tests/packages.py dist/*"""

import fnmatch
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# No library may travel with the wheel, and the system's libstdc++ may be too old.
SYSTEM_LIBRARIES = ("ld-linux", "libc.", "libdl.", "libgcc_s.", "libm.", "libpthread.", "librt.")


def output_of(*command):
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def sources(*folders):
    listing = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *folders)
    return {name for name in listing.splitlines() if (ROOT / name).exists()}


def check_engine(path):
    dynamic = output_of("readelf", "--dynamic", "--wide", path).splitlines()
    assert not [line for line in dynamic if "PATH)" in line], dynamic
    needed = [line.partition("[")[2] for line in dynamic if "(NEEDED)" in line]
    assert needed and all(name.startswith(SYSTEM_LIBRARIES) for name in needed), needed
    exported = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", path)
    assert exported.split() == ["PyInit__engine"], exported


def check_wheel(path):
    assert "manylinux_2_28_" in path.name, path
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as folder:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        [engine] = fnmatch.filter(names, "plait/_engine.*.so")
        check_engine(wheel.extract(engine, folder))
    metadata = set(fnmatch.filter(names, "plait-*.dist-info/*"))
    assert fnmatch.filter(metadata, "*/licenses/LICENSE"), metadata
    expected = {name.removeprefix("src/") for name in sources("src")} | {engine, "plait/py.typed"}
    assert names - metadata == expected, (names - metadata) ^ expected


def check_sdist(path):
    with tarfile.open(path) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    expected = sources() | {"PKG-INFO", "LICENSE"}
    assert names == expected, names ^ expected


if __name__ == "__main__":
    for package in map(Path, sys.argv[1:]):
        (check_wheel if package.suffix == ".whl" else check_sdist)(package)
        print(f"{package.name} holds what it should")
