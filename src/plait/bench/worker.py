"""One rank of a timing job: `python -m plait.bench.worker LIBRARY FOLDER`.

It reads `plan.json` in the folder. Rank 0 leaves `rows.json` there; a user's mistake goes to
`mistake.txt`.
"""

import os
import sys
from pathlib import Path

import msgspec

from plait.bench.libraries import LIBRARIES
from plait.bench.plan import Plan
from plait.bench.timing import measure
from plait.errors import UsageError


def _main(name: str, folder: Path) -> None:
    plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=Plan)
    try:
        library = LIBRARIES[name](plan)
        rows = measure(library, plan)
    except UsageError as error:
        (draft := folder / str(os.getpid())).write_text(str(error))
        draft.replace(folder / "mistake.txt")
        sys.exit(2)
    if library.rank == 0:
        (folder / "rows.json").write_bytes(msgspec.json.encode(rows))
    library.close()


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
