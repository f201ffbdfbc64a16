"""The store, a mount and `doctor` on stores that differ from AWS; see harness/providers.py."""

import itertools
import json
import re
from collections import Counter, defaultdict
from contextlib import ExitStack

import pytest

from harness.archives import record_key
from harness.checkpoints import read_files, save_trainer, write_files
from harness.jobs import join, join_as, save_settled, together
from harness.providers import (
    PROVIDERS,
    Imitation,
    OneWriteASecond,
    is_completion,
    is_copy,
)
from harness.s3_contract import Contract
from harness.s3_proxy import Reply, s3_error
from harness.scenes import checkpoints, listing, save_sealed, save_steps
from harness.system import MIB, eventually

pytestmark = [pytest.mark.minio, pytest.mark.s3]

MULTIPART = 17 * MIB
# The warnings of `doctor`, and what the log of a mount says of each.
WARNINGS = {
    "b2": {"conditional writes": "refuses conditional writes", "tags": "refuses tags"},
    "gcs": {"conditional writes": "ignores conditional", "tags": "refuses tags", "copies": None},
    "r2": {"tags": "refuses tags"},
    "wasabi": {"billing": "bills deleted objects"},
    "ignores If-Match": {"conditional writes": "ignores conditional writes"},
    "no copies": {"copies": "cannot copy"},
}
TOPICS = ["conditional writes", "copies", "tags", "checksums", "billing"]


@pytest.fixture
def imitate(archive, node):
    """Puts `node` behind a proxy with these traits."""
    with ExitStack() as cleanup:

        def start(*traits):
            proxy = cleanup.enter_context(Imitation(archive.server, *traits))
            cleanup.callback(node.close)
            node.fixed_options = {"endpoint": proxy.endpoint}
            return proxy

        yield start


def doctor(node, proxy):
    words = [node.archive.url, "--endpoint", proxy.endpoint, "--cache", node.cache, "--json"]
    result = node.run("doctor", *words, check=False)
    return {finding["check"]: finding for finding in json.loads(result.stdout)}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_copies_and_multipart_uploads_keep_the_contract(s3_server, provider):
    contract = Contract(s3_server)
    with Imitation(s3_server, *PROVIDERS[provider]) as proxy:
        for name in "test_large_copy", "test_multipart", "test_ranges":
            contract.passes(name, proxy.endpoint)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_doctor_finds_what_the_store_lacks(node, archive, imitate, provider):
    findings = doctor(node, imitate(*PROVIDERS[provider]))
    assert findings["checkpoint"]["result"] == findings["permissions"]["result"] == "ok", findings
    warned = {topic for topic in TOPICS if findings.get(topic, {}).get("result") == "warning"}
    assert warned == set(WARNINGS.get(provider, {}))
    assert ("without quotes" in findings["conditional writes"]["detail"]) == (provider == "ceph")
    assert archive.all_keys() == []


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_mount_saves_overwrites_renames_and_recovers(node, archive, imitate, provider):
    imitate(*PROVIDERS[provider])
    save_steps(node.mount(), [1, 2])
    saved = save_trainer(node / "run", 1, MULTIPART, seed="again")
    node.wait()
    node.do("rm", "run/checkpoint-2")
    node.wait()
    assert archive.files("run/checkpoint-1") == saved
    assert not node.status()["last_error"]
    said = [text for text in WARNINGS.get(provider, {}).values() if text]
    assert [node.log().count(text) for text in said] == [1] * len(said)
    assert node.log().count("warning") == len(said)

    # The bytes are now only in the archive.
    (node.replace() / "run/checkpoint-1").rename(node / "run/checkpoint-3")
    node.unmount()
    assert archive.files("run/checkpoint-3") == saved
    assert listing(node.replace() / "run") == checkpoints(3)
    assert read_files(node / "run/checkpoint-3") == saved
    node.do("undelete", "run/checkpoint-2")
    node.do("verify", "run")


@pytest.mark.parametrize("provider", ["b2", "gcs"])
def test_without_conditions_there_is_one_writer(node, imitate, provider):
    imitate(*PROVIDERS[provider])
    refusal = join_as(node.mount(), 0, 2)
    assert refusal.returncode == 1 and "lacks conditional writes" in refusal.stderr
    assert join([node]) is None


@pytest.mark.parametrize("provider", ["no checksums", "ceph"])
def test_without_crc32c_damage_on_the_way_is_still_noticed(node, archive, imitate, provider):
    damaged = set()

    def damage_once(request):
        if request.command == "PUT" and request.body and request.path not in damaged:
            damaged.add(request.path)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]

    proxy = imitate(*PROVIDERS[provider])
    node.mount()
    proxy.traits.append(damage_once)
    saved = save_steps(node, [1], MULTIPART)
    assert archive.files("run/checkpoint-1") == saved[1] and len(damaged) > len(saved[1])
    assert node.log().count("carry an MD5") == 1


def test_a_checksum_refused_at_the_end_costs_no_second_upload(node, imitate):
    imitate(*PROVIDERS["no checksum at the end"])
    save_steps(node.mount(), [1], MULTIPART)
    # The optimizer's state has twice the size of the weights.
    assert node.transferred("uploaded") < 3 * MULTIPART + MIB


def test_an_upload_may_end_with_no_etag(node, imitate):
    def as_ceph(request):
        if not is_completion(request):
            return None
        reply = request.forward()
        body = re.sub(rb"<ETag>.*</ETag>", b"<ETag></ETag>", reply.body)
        return Reply(reply.status, body)

    imitate(as_ceph)
    saved = save_steps(node.mount(), [1], MULTIPART)
    assert not node.status()["last_error"]
    assert read_files(node.replace() / "run/checkpoint-1") == saved[1]


def test_a_write_that_is_always_refused_is_reported_and_backs_off(node, archive, imitate):
    refused = []

    def refuse_records(request):
        if "if-match" not in request.headers or "/records/" not in request.path:
            return None
        refused.append(request.path)
        return s3_error(412, "PreconditionFailed")

    proxy = imitate(refuse_records)
    saved = save_sealed(node.mount(), 1)
    assert "HTTP 412" in eventually(lambda: node.status()["last_error"])["message"]
    waited = node.do("wait", "run", "--timeout", 3, check=False)
    assert waited.returncode == 1 and "HTTP 412" in waited.stderr
    assert "HTTP 412" in node.log()
    assert len(refused) < 100

    proxy.traits.clear()
    node.wait()
    assert archive.files("run/checkpoint-1") == saved


def test_doctor_fails_where_no_checkpoint_could_commit(node, archive, imitate):
    def refuse_records(request):
        refused = "if-match" in request.headers and "records" in request.path
        return s3_error(412, "PreconditionFailed") if refused else None

    finding = doctor(node, imitate(refuse_records))["checkpoint"]
    assert finding["result"] == "failed" and "cannot commit a checkpoint" in finding["detail"]
    assert archive.all_keys() == []


def test_every_throttling_reply_of_aws_is_retried(node, imitate):
    codes = """Throttling ThrottlingException ThrottledException RequestThrottledException
        TooManyRequestsException ProvisionedThroughputExceededException RequestLimitExceeded
        TransactionInProgressException BandwidthLimitExceeded LimitExceededException SlowDown
        RequestThrottled PriorRequestNotComplete EC2ThrottledException KMS.ThrottlingException"""
    left = codes.split()
    turns = itertools.count()
    saved = save_steps(node.mount(), [1, 2])
    node.unmount()
    imitate(lambda _: s3_error(400, left.pop()) if left and next(turns) % 2 else None)
    node.replace()
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in saved} == saved
    assert left == []


def test_a_throttled_store_is_read_in_fewer_requests(node, imitate):
    saved = save_steps(node.mount(), [1], 32 * MIB)[1]["model.safetensors"]
    node.unmount()
    ranges = Counter()
    proxy = imitate()
    node.replace()
    throttles = [s3_error(503, "SlowDown")]

    def count(request):
        if request.command == "GET" and request.path.endswith("model.safetensors"):
            ranges[request.headers["range"]] += 1
        return throttles.pop() if throttles else None

    proxy.traits.append(count)
    assert (node / "run/checkpoint-1/model.safetensors").read_bytes() == saved
    assert sum(ranges.values()) <= 32 // 4 + 1


@pytest.mark.plain
def test_no_key_is_written_by_many_nodes(archive, new_node):
    writers = defaultdict(set)
    limit = OneWriteASecond()

    def note(rank):
        def trait(request):
            if request.command == "PUT":
                writers[request.path.partition("?")[0]].add(rank)

        return trait

    with ExitStack() as cleanup:
        nodes = [new_node() for _ in range(5)]
        for rank, node in enumerate(nodes):
            proxy = cleanup.enter_context(Imitation(archive.server, note(rank), limit))
            cleanup.callback(node.close)
            node.mount(endpoint=proxy.endpoint, mirror_every=100)
        join(nodes)
        saved = save_settled(nodes, [1])
        together(lambda node: node.wait("run", archived=True), nodes)
        together(lambda node: node.unmount(), nodes)
    assert archive.files("run/step-1") == saved[1]
    assert any(path.endswith(".ask") for path in writers)
    # Any node that finds no record of the run's directory may try to create it.
    shared = [path for path, ranks in writers.items() if len(ranks) > 1]
    assert all(path.endswith(record_key("", "run/")) for path in shared)


def test_a_node_that_lost_a_race_for_a_key_stops_writing_it(node, new_node, imitate):
    throttled = []

    def throttle_records(request):
        if request.command != "PUT" or not request.path.endswith(record_key("", "run/")):
            return None
        throttled.append(request.path)
        return s3_error(429, "TooManyRequests")

    imitate(throttle_records)
    (node.mount(archive_timeout=100) / "run").mkdir()
    eventually(lambda: throttled)
    (new_node().mount() / "run").mkdir()
    node.do("wait", ".", "--timeout", 30)


def test_a_tag_that_aws_would_refuse_is_a_usage_error(node):
    for tag in "note=[a]", "aws:team=x", "a&b=c":
        result = node.run(*node.mount_arguments(tag=tag), check=False)
        assert result.returncode == 2 and "--tag" in result.stderr


def test_s3_express_is_refused_by_name(node, archive):
    archive.url = "s3://runs--use1-az4--x-s3/team"
    result = node.run(*node.mount_arguments(), check=False)
    assert result.returncode != 0 and "S3 Express" in result.stderr


def test_a_directory_that_holds_only_old_versions_is_not_shown(node, archive):
    archive.keep_versions()
    saved = save_steps(node.mount(), [1, 2])
    node.do("rm", "run/checkpoint-2")
    archive.write("gone/inner/notes.txt", b"a")
    archive.delete("gone/inner/notes.txt")
    archive.write("kept/inner/notes.txt", b"a")
    assert listing(node.replace().path) == {"run", "kept"}
    assert listing(node / "run") == checkpoints(1)
    node.do("undelete", "run/checkpoint-2")
    assert read_files(node / "run/checkpoint-2") == saved[2]


def test_a_copy_that_is_always_refused_shows_in_wait(node, archive, imitate):
    proxy = imitate()
    save_steps(node.mount(), [1])
    proxy.traits.append(lambda r: s3_error(412, "PreconditionFailed") if is_copy(r) else None)
    saved = save_trainer(node / "run", 1, seed="again")
    assert "HTTP 412" in eventually(lambda: node.status()["last_error"])["message"]
    waited = node.do("wait", "run", "--timeout", 2, check=False)
    assert waited.returncode == 1 and "HTTP 412" in waited.stderr
    proxy.traits.clear()
    node.wait()
    assert archive.files("run/checkpoint-1") == saved


def test_faults_that_alternate_are_each_logged_once(node, imitate):
    proxy = imitate()
    node.mount()
    proxy.traits.append(lambda r: s3_error(500, "InternalError") if r.command == "PUT" else None)
    write_files(node.path, {"a.txt": b"a", "b.txt": b"b"})
    eventually(lambda: node.status()["errors"] > 6)
    proxy.traits.clear()
    assert node.log().count("InternalError") == 2
