import json
import shlex
import sys

import pytest

from plait.cli import main


@pytest.fixture
def plait(monkeypatch, capsys, tmp_path):
    """Run a command in this process, which is much quicker than starting one."""

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["plait", *shlex.split(command)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return json.loads(printed.out) if "--json" in command else printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    return run
