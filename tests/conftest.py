import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import corpus
from support.cases import EVERY_CASE
from support.job import ON_TWO_HOSTS, Job
from support.network import Network, NotPermitted


def _cases_by_test(items):
    cases = {}
    for item in items:
        cases.setdefault(item.function, []).append(item)
    return cases.values()


def _one_case_each(items):
    """Sanitizers are slow. Successive tests take successive cases, so all transports get turns."""
    return [own[turn % len(own)] for turn, own in enumerate(_cases_by_test(items))]


def _values(item):
    return {(name, repr(value)) for name, value in item.callspec.params.items()}


def _covering(cases):
    """Few cases that have each value of each parameter. Values that have run least come first."""
    runs = dict.fromkeys(set().union(*map(_values, cases)), 0)

    def merit(case):
        counts = [runs[value] for value in _values(case)]
        return counts.count(0), -sum(counts)

    while not all(runs.values()):
        yield (best := max(reversed(cases), key=merit))
        for value in _values(best):
            runs[value] += 1


def _parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _other_transports(items):
    """A test of groups or faults runs in shared memory, and on another way by turns."""
    tests = [item for item in items if item.path.parent.name in ("group", "faults")]
    tests = [item for item in tests if _parameter(item, "transport")]
    for turn, own in enumerate(_cases_by_test(tests)):
        if others := sorted({_parameter(item, "transport") for item in own} - {"shm"}):
            kept = "shm", others[turn % len(others)]
            yield from (item for item in own if _parameter(item, "transport") not in kept)


def _other_shapes(items):
    """A test of groups runs on every second shape of job, and the next test on the others."""
    for fixture in ("job", "sliced_job", "every_job"):
        tests = [item for item in items if _parameter(item, fixture)]
        for turn, own in enumerate(_cases_by_test(tests)):
            yield from (item for item in own if item.callspec.indices[fixture] % 2 == turn % 2)


def _thinned(items):
    marked = [item for item in items if item.get_closest_marker("thinned")]
    left_out = set(marked) - {case for own in _cases_by_test(marked) for case in _covering(own)}
    others = [i for i in items if not any(map(i.get_closest_marker, ("thinned", "unthinned")))]
    left_out.update(_other_transports(others), _other_shapes(others))
    return [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    if not EVERY_CASE:
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
        items[:] = (_one_case_each if os.environ.get("PLAIT_TEST_SANITIZER") else _thinned)(items)
    for item in items:
        if {"launch", "ranks"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.processes)
    # Tests with a timeout of their own are long. Begun last, they would leave other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))


def pytest_configure(config):
    """Keeps tests out of the user's cache folder, and all on the default ways of copying."""
    for marker in (
        "thinned: runs each value of its parameters, not each pair",
        "unthinned: runs on every transport and shape of job, where others take turns",
        "exhaustive: runs only under PLAIT_TEST_EVERY_CASE=1, as a cheaper test has its subject",
    ):
        config.addinivalue_line("markers", marker)
    usual = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    os.environ.setdefault("HF_HOME", f"{usual}/huggingface")  # or each run downloads the models
    folder = tempfile.mkdtemp(prefix="plait-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    Path(folder, "plait").touch()  # plait measures nothing that it cannot keep
    os.environ["XDG_CACHE_HOME"] = folder


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each full collection of garbage would walk all of torch, during the imports and after."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests mostly sleep. Memory sets the limit."""
    return min(len(os.sched_getaffinity(0)) + 1, 6)


def pytest_sessionfinish(session):
    """In CI a skip is a failure: otherwise a missing tool would quietly switch tests off."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    skips = [report for report in skipped if corpus.ABSENT not in report.longrepr[-1]]
    if os.environ.get("CI") == "true" and skips:
        reporter.line("")
        for report in skips:
            reporter.line(f"CI allows no skips: {report.nodeid}: {report.longrepr[-1]}", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def network():
    """Two hosts, each a network namespace, joined by a cable."""
    try:
        hosts = Network()
    except NotPermitted as refusal:
        pytest.skip(f"cannot make network namespaces: {refusal}")
    with contextlib.closing(hosts):
        yield hosts


@pytest.fixture
def launch(request):
    """Start a `Job` that ends with the test. Some transports spread it over two hosts."""
    with contextlib.ExitStack() as jobs:

        def start(size, transport="shm", **options):
            if transport in ON_TWO_HOSTS:
                options["network"] = request.getfixturevalue("network")
            return jobs.enter_context(Job(size, transport, **options))

        yield start


@pytest.fixture(params=["shm", "tcp", "fabric"])
def transport(request):
    return request.param
