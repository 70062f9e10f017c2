"""Who may join at plait's own rendezvous: the job's id, and the key file between hosts."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.cases import assert_usable
from support.errors import raises
from support.process import logged_warnings
from support.stores import FolderStore

import plait
from plait.runtime import keyfile

STEP = {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2"}
PARTS = {"SLURM_JOB_ID_HET_GROUP_0": "1", "SLURM_JOB_ID_HET_GROUP_1": "2"}


def join(_, variables, **settings):
    os.environ.update(variables)
    with plait.init(**{"timeout": 20} | settings) as g:
        assert_usable(g)
        return g.size


def be_refused(_, variables, error, *words):
    with raises(error, *words):
        join(None, variables)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *[({name: "1"}, {name: "2"}) for name in ("SLURM_JOB_ID", "PBS_JOBID", "FLUX_JOB_ID")],
        ({"LSB_JOBID": "1", "LSB_JOBINDEX": "1"}, {"LSB_JOBID": "1", "LSB_JOBINDEX": "2"}),
        (PARTS | {"SLURM_JOB_ID": "1"}, PARTS | {"SLURM_JOB_ID": "3"}),
        (STEP | {"SLURM_STEP_ID": "0"}, STEP | {"SLURM_STEP_ID": "1"}),
    ],
)
def test_a_rank_of_another_job_is_refused_and_the_job_goes_on(launch, ours, theirs):
    job, second = launch(2, join=False), {"SLURM_PROCID": "1"}
    job.start(join, ours | {"SLURM_PROCID": "0"}, ranks=[0])
    words = "different jobs", "MASTER_PORT", "PLAIT_SECRET"
    job.run(be_refused, theirs | second, plait.MismatchError, *words, ranks=[1])
    job.start(join, ours | second, ranks=[1])
    assert job.results() == [2, 2]


@pytest.mark.parametrize("common", [PARTS, {"PLAIT_SECRET": "sesame"}])
def test_a_group_may_span_job_ids(launch, common):
    job = launch(2, join=False)
    for rank in range(2):
        job.start(join, common | {"SLURM_JOB_ID": str(rank + 1)}, ranks=[rank])
    assert job.results() == [2, 2]


def test_a_store_needs_neither_a_home_nor_one_job(launch, tmp_path):
    def work(_):
        variables = {"SLURM_JOB_ID": os.environ["RANK"], "HOME": str(tmp_path / "absent")}
        return join(None, variables, store=FolderStore(tmp_path))

    assert launch(2, "mixed", join=False).run(work) == [2, 2]


def test_hosts_that_share_a_home_share_a_private_key(launch, network):
    assert launch(4, "mixed", join=False).run(join, {}) == [4] * 4
    (made,) = Path(network.hosts[0].home).iterdir()
    assert (made.name, stat.S_IMODE(made.stat().st_mode)) == (".plait-key", 0o600)


@pytest.mark.parametrize(
    ("homes", "error"),
    [("ab", plait.MismatchError), ("a-", plait.UsageError), ("-b", plait.MismatchError)],
)
def test_hosts_without_a_common_key_both_say_what_to_set(launch, tmp_path, homes, error):
    def preside(_):
        with logged_warnings() as warnings, raises(plait.Timeout, "rank 1", "PLAIT_SECRET"):
            join(None, ours, timeout=2)
        assert any("PLAIT_SECRET" in each for each in warnings)

    for name in "ab":
        (tmp_path / name).mkdir()
    ours, theirs = ({"HOME": str(tmp_path / name)} for name in homes)
    job = launch(2, "mixed", join=False)
    job.start(preside, ranks=[0])
    job.start(be_refused, theirs, error, "PLAIT_SECRET", ".plait-key", ranks=[1])
    job.results()
    assert job.run(join, {"PLAIT_SECRET": "sesame"}) == [2, 2]


@pytest.fixture
def key(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".plait-key"


def test_ranks_that_race_get_one_key(key, monkeypatch):
    all_have_drafts, link = threading.Barrier(8), os.link

    def link_together(draft, path):
        all_have_drafts.wait(20)
        link(draft, path)

    monkeypatch.setattr(os, "link", link_together)
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(lambda _: keyfile.secret(), range(8)))
    assert secrets == {key.read_text().strip()}
    assert list(key.parent.iterdir()) == [key]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda key, _: key.chmod(0o640), "mode, 640"),
        (lambda key, _: key.chmod(0o602), "mode, 602"),
        (lambda key, _: key.write_text("\n"), "too short"),
        (lambda key, _: (key.unlink(), os.mkfifo(key, 0o600)), "not a regular file"),
        (lambda key, patch: patch.setattr(os, "geteuid", lambda: 54321), "another user"),
    ],
)
def test_a_key_that_is_no_secret_is_refused(key, monkeypatch, spoil, complaint):
    keyfile.secret()
    spoil(key, monkeypatch)
    with raises(plait.UsageError, str(key), complaint, "PLAIT_SECRET"):
        keyfile.secret()
