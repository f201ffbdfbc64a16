"""Fixtures for the end-to-end tests. pyproject.toml lists the markers."""

import json
import os
import re
import signal
import subprocess
import threading
import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress

import pytest

from harness.archives import DirectoryArchive, S3Archive
from harness.ceph import Ceph, find_ceph
from harness.jobs import join
from harness.moto import MotoArchive, find_python
from harness.node import Node
from harness.server import HAS_SERVER, MINIO, S3Server
from harness.system import BINARY, isolate_environment, scratch_directory
from harness.workloads import require, run_workload, workload_command

DATA_PATHS = ["passthrough", "ordinary"]
QUICK_AREAS = {"cli", "posix", "tiers"}
PRELOADED_FILES = {"test_model.py", "test_frameworks.py", "test_preload.py"}
CEPH_FILES = {
    *("test_s3_store.py", "test_s3_faults.py", "test_recovery.py", "test_doctor.py"),
    *("test_jobs.py", "test_job_faults.py", "test_adopt.py"),
}
CEPH = pytest.StashKey[Ceph]()
NODES = pytest.StashKey[list[Node]]()


def pytest_addoption(parser):
    parser.addoption(
        "--data-path",
        choices=DATA_PATHS,
        default="passthrough",
        help="the data path of tests that do not run on both (passthrough: where available)",
    )
    parser.addoption(
        "--require-passthrough",
        action="store_true",
        help="fail, not skip, where a mount cannot use passthrough",
    )
    parser.addoption(
        "--long",
        action="store_true",
        help="run only the tests marked `long`, exhaustively and with no time limit",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="run only the main tests that need no server or framework",
    )
    parser.addoption(
        "--preloaded",
        action="store_true",
        help="the preloaded library is in LD_PRELOAD: run the tests of files and of frameworks",
    )
    parser.addoption(
        "--ceph",
        action="store_true",
        help="use Ceph as the S3 server, and run the tests of the store, its faults and jobs",
    )
    parser.addoption(
        "--cases",
        choices=["all", "one", "some"],
        default="all",
        help="run each test with all its sets of parameters, or one; or run a third of the tests",
    )


def one_case_of_each(items):
    """The choice looks random, so that every kind of parameter gets its turn."""
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return [some[zlib.crc32(name.encode()) % len(some)] for name, some in cases.items()]


def is_sampled(item):
    return zlib.adler32(item.originalname.encode()) % 3 == 0


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def is_named(item):
    return item.config.args != item.config.getini("testpaths")


def uses_s3_server(item):
    marked = item.get_closest_marker("s3") and parameter(item, "archive") != "dir"
    return marked or "s3_server" in item.fixturenames or parameter(item, "archive") == "s3"


def suits_preloading(item):
    return parameter(item, "data_path") != "passthrough" and (
        is_named(item) or item.path.parent.name == "posix" or item.path.name in PRELOADED_FILES
    )


def suits_ceph(item):
    return uses_s3_server(item) and (is_named(item) or item.path.name in CEPH_FILES)


def is_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    return (
        item.path.parent.name in QUICK_AREAS
        and not marks & {"long", "only_long", "plain", "framework", "s3"}
        and not {"own_s3_server", "moto_server"} & {*item.fixturenames}
        and not uses_s3_server(item)
        and parameter(item, "data_path") != "passthrough"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("ceph"):
        items[:] = filter(suits_ceph, items)
    if config.getoption("preloaded"):
        items[:] = filter(suits_preloading, items)
    else:
        items[:] = [item for item in items if not item.get_closest_marker("preloaded")]
    if config.getoption("long"):
        items[:] = [item for item in items if item.get_closest_marker("long")]
        for item in items:
            item.add_marker(pytest.mark.timeout(24 * 3600), append=False)
    elif config.getoption("quick"):
        items[:] = filter(is_quick, items)
    else:
        items[:] = [item for item in items if not item.get_closest_marker("only_long")]
        if config.getoption("cases") == "some" and items and not is_named(items[0]):
            items[:] = filter(is_sampled, items)
        if config.getoption("cases") != "all":
            always = [item for item in items if item.get_closest_marker("preloaded")]
            items[:] = always + one_case_of_each([item for item in items if item not in always])


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("", [])
    totals = Counter()
    for report in (report for report in reports if report.when == "teardown"):
        for name, count in report.user_properties:
            totals[name] += count
    for name, count in sorted(totals.items()):
        terminalreporter.write_line(f"{name}: {count}")


def pytest_configure(config):
    isolate_environment()
    if config.getoption("ceph") and not hasattr(config, "workerinput"):
        if not find_ceph():
            raise pytest.UsageError("no Ceph: ./run test --ceph installs it")
        cleanup = ExitStack()
        config.add_cleanup(cleanup.close)
        directory = cleanup.enter_context(scratch_directory())
        config.stash[CEPH] = cleanup.enter_context(Ceph(directory))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """All workers share one Ceph."""
    if CEPH in node.config.stash:
        node.workerinput["ceph"] = node.config.stash[CEPH].address()


def pytest_report_header():
    return f"ckptfs: {BINARY}, S3 server: {MINIO or ('moto' if HAS_SERVER else 'none')}"


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_archives"):
        metafunc.parametrize("archive", ["dir", "s3"], indirect=True)
    if metafunc.definition.get_closest_marker("both_data_paths"):
        metafunc.parametrize("data_path", DATA_PATHS, indirect=True)


def pytest_runtest_setup(item):
    if not BINARY.exists():
        pytest.fail(f"{BINARY} is missing: ./run build makes it", pytrace=False)
    if item.get_closest_marker("minio") and not MINIO:
        pytest.skip("needs MinIO: moto checks no request and keeps no data across a restart")
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for node in item.stash.get(NODES, []):
            report.sections.append((f"log of {node.directory.name}", node.log()[-8000:]))
    return report


def pytest_assertrepr_compare(op, left, right):
    """Names what differs, where pytest would spend minutes on a diff of tensor data."""
    if op != "==":
        return None
    if isinstance(left, bytes) and isinstance(right, bytes) and len(left) + len(right) > 200:
        pairs = enumerate(zip(left, right, strict=False))
        offset = next((i for i, (a, b) in pairs if a != b), min(len(left), len(right)))
        return [f"{len(left)} bytes == {len(right)} bytes", f"they differ from offset {offset}"]
    both_dicts = isinstance(left, dict) and isinstance(right, dict)
    if both_dicts and any(isinstance(value, bytes) for value in (left | right).values()):
        differing = [name for name in left if name in right and left[name] != right[name]]
        return [f"{sorted(left)} == {sorted(right)}", f"contents differ in {differing}"]
    return None


@pytest.fixture
def long_run(request):
    return request.config.getoption("long")


@pytest.fixture
def tally(request):
    """Counts that the run's summary adds up over all tests."""
    counts = Counter()
    yield counts
    request.node.user_properties.extend(counts.items())


@pytest.fixture
def scratch():
    """An empty directory on a real disk, for anything that is not in a mount."""
    with scratch_directory() as path:
        yield path


def serve_s3():
    if not HAS_SERVER:
        pytest.skip("neither MinIO nor moto is installed")
    with scratch_directory() as directory, S3Server(directory) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    """Shared between tests, so never stopped by one."""
    if not pytestconfig.getoption("ceph"):
        yield from serve_s3()
    elif CEPH in pytestconfig.stash:
        yield pytestconfig.stash[CEPH]
    else:
        with scratch_directory() as directory:
            yield Ceph(directory).attach(pytestconfig.workerinput["ceph"])


@pytest.fixture
def own_s3_server():
    """A server that the test may stop and start."""
    yield from serve_s3()


@pytest.fixture(scope="session")
def moto_server():
    python = find_python()
    if not python:
        pytest.skip("no moto: ./run test installs it")
    with scratch_directory() as directory, S3Server(directory, python) as server:
        yield server


@pytest.fixture
def moto_archive(moto_server):
    return MotoArchive(moto_server)


@pytest.fixture
def dir_archive(scratch):
    return DirectoryArchive(scratch / "archive")


@pytest.fixture
def s3_archive(s3_server):
    return S3Archive(s3_server)


@pytest.fixture
def archive(request):
    """A directory, unless the test is marked `s3` or `both_archives`."""
    kind = getattr(request, "param", "s3" if request.node.get_closest_marker("s3") else "dir")
    return request.getfixturevalue(f"{kind}_archive")


@pytest.fixture(scope="session")
def why_no_passthrough():
    """What a trial mount gives as its reason for the ordinary path, or None."""
    with scratch_directory() as directory:
        node = Node(directory / "trial", DirectoryArchive(directory / "archive"))
        try:
            status = node.mount().status()
        finally:
            node.close()
    return None if status["data_path"] == "passthrough" else status["data_path_reason"]


@pytest.fixture
def data_path(request):
    """The data path that this test's mounts use."""
    wanted = getattr(request, "param", request.config.getoption("data_path"))
    if wanted == "passthrough" and (reason := request.getfixturevalue("why_no_passthrough")):
        if request.config.getoption("require_passthrough"):
            pytest.fail(f"no passthrough: {reason}")
        if hasattr(request, "param"):
            pytest.skip(f"no passthrough: {reason}")
        return "ordinary"
    return wanted


def count_loans(request, node):
    """So that the summary shows the library at work."""
    with suppress(AssertionError, subprocess.TimeoutExpired):
        lent = node.status()["preload"] if node.pid else {}
        for way in ("read", "written"):
            count = lent.get(f"files_{way}", 0)
            request.node.user_properties.append((f"lent files {way}", count))


@pytest.fixture
def new_node(request, scratch, archive, data_path):
    """Makes nodes, not yet mounted, on `archive` or on the one given."""
    nodes = request.node.stash.setdefault(NODES, [])

    def abort_all():
        for node in nodes:
            node.abort()

    def close(node):
        try:
            if request.config.getoption("preloaded"):
                count_loans(request, node)
            node.close()
        except BaseException:
            print(node.log()[-8000:])
            raise

    def make(archive=archive):
        nodes.append(Node(scratch / f"node{len(nodes)}", archive, data_path))
        cleanup.callback(close, nodes[-1])
        return nodes[-1]

    # A call stuck in a mount ignores pytest-timeout's signal until the daemon dies.
    marker = request.node.get_closest_marker("timeout")
    limit = float(marker.args[0] if marker else request.config.getini("timeout"))
    watchdog = threading.Timer(limit + 5, abort_all)
    watchdog.start()
    with ExitStack() as cleanup:
        cleanup.callback(watchdog.cancel)
        yield make


@pytest.fixture
def node(new_node):
    """A node that is not yet mounted: `node.mount(keep=2, mirror_every=2)`."""
    return new_node()


@pytest.fixture
def mount(node):
    """A node mounted with the default policy."""
    return node.mount()


@pytest.fixture
def new_job(new_node):
    """Mounts nodes with the given options, and joins them to a new run."""

    def make(count, peers=False, **options):
        nodes = [new_node().mount(**options) for _ in range(count)]
        assert join(nodes, peers=peers) is None
        return nodes

    return make


@pytest.fixture(scope="session")
def train():
    """Runs a workload, and returns the digest of its weights or all that it printed."""
    require("torch", "transformers", "accelerate", "pytorch_lightning")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        scratch_directory() as directory,
        subprocess.Popen(
            workload_command("fork_server"), start_new_session=True, **pipes
        ) as server,
    ):

        def run(workload, *arguments, fails=False, whole=False):
            if workload == "orbax_manager":  # JAX does not survive a fork
                require("orbax")
                return run_workload(workload, *arguments)[-1]
            output = directory / "output"
            request = [str(word) for word in (output, workload, *arguments)]
            print(json.dumps(request), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            text = output.read_text()
            assert (status != 0) == fails, f"{request} exited with {status}\n{text}"
            digests = re.findall(r"\b[0-9a-f]{64}$", text, re.MULTILINE)
            return text if fails or whole else digests[-1]

        yield run
        os.killpg(server.pid, signal.SIGKILL)
