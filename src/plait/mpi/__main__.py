"""`python -m plait.mpi PROGRAM ARGS` runs a program with plait.mpi in mpi4py's place.

It serves under any launcher, as `plait run --replace mpi4py` does under that one.
"""

import runpy
import sys
from pathlib import Path

from plait.launch import replacing


def main() -> None:
    del sys.argv[0]
    if is_module := sys.argv[:1] == ["-m"]:
        del sys.argv[0]
    if not sys.argv or not (is_module or Path(sys.argv[0]).exists()):
        missing = f"cannot find {sys.argv[0]}\n" if sys.argv else ""
        print(f"{missing}usage: python -m plait.mpi [-m] PROGRAM [ARGS]", file=sys.stderr)
        sys.exit(2)
    replacing.replace_mpi4py()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
