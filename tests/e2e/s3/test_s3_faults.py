"""Real mounts, with a proxy that injects faults between them and MinIO."""

import itertools
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime
from email.utils import formatdate

import pytest

from harness.checkpoints import read_files
from harness.s3_proxy import Proxy, Reply, Request, s3_error
from harness.scenes import assert_eio, checkpoints, listing, save_sealed, save_steps
from harness.system import MIB, eventually

pytestmark = [pytest.mark.minio, pytest.mark.s3]

MULTIPART = 17 * MIB
WEIGHTS = "run/checkpoint-1/model.safetensors"

# The kernel ends a wait for the page cache only for a signal that kills.
READ_UNTIL_INTERRUPTED = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
open(sys.argv[1], "rb").read()
"""


@pytest.fixture
def proxy(node, archive):
    with Proxy(archive.server.port, Request.forward) as proxy:
        node.fixed_options = {"endpoint": proxy.endpoint}
        yield proxy
        proxy.rule = Request.forward
        node.close()


class Once:
    """A rule that applies `fault` to the first of each request that `wanted` picks."""

    def __init__(self, fault, wanted=lambda _: True):
        self.fault, self.wanted, self.seen = fault, wanted, Counter()

    def __call__(self, request):
        if not self.wanted(request):
            return request.forward()
        key = request.command, request.path, request.headers["range"]
        self.seen[key] += 1
        return self.fault(request) if self.seen[key] == 1 else request.forward()


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def short_reply(request):
    reply = request.forward()
    reply.cut = True
    return reply


def damaged_reply(request):
    reply = request.forward()
    reply.body = flipped(reply.body)
    return reply


def damaged_upload(request):
    if request.body:
        request.body = flipped(request.body)
    return request.forward()


def short_upload(request):
    if request.body:
        request.body = request.body[:-1]
        request.headers.replace_header("content-length", str(len(request.body)))
    return request.forward()


def error_under_200(request):
    return s3_error(500 if request.command == "DELETE" else 200, "InternalError")


def page_500(_):
    return Reply(500, b"<html>Something went wrong</html>")


def slow_down(_):
    return s3_error(503, "SlowDown")


def reset(_):
    return None


def reads_weights(request):
    return request.command == "GET" and request.path.endswith(WEIGHTS)


@pytest.mark.parametrize("fault", [page_500, slow_down, reset, short_reply, error_under_200])
def test_saves_and_reads_outlast_a_fault_in_each_request(node, proxy, fault):
    proxy.rule = Once(fault)
    saved = save_steps(node.mount(), [1], MULTIPART)
    assert any("partNumber" in path for _, path, _ in proxy.rule.seen)
    proxy.rule = Once(fault)
    assert read_files(node.replace() / "run/checkpoint-1") == saved[1]


@pytest.mark.parametrize("fault", [damaged_upload, short_upload])
def test_what_is_damaged_on_its_way_up_is_sent_again(node, archive, proxy, fault):
    proxy.rule = Once(fault, lambda request: request.command == "PUT")
    saved = save_steps(node.mount(), [1], MULTIPART)
    assert archive.files("run/checkpoint-1") == saved[1]
    assert read_files(node.replace() / "run/checkpoint-1") == saved[1]


def test_saves_go_on_while_the_archive_stalls(node, proxy):
    saved = save_steps(node.mount(keep=1, archive_timeout=1), [1])
    proxy.rule = Request.stall
    saved |= {step: save_sealed(node, step) for step in (2, 3)}
    assert "does not answer" in eventually(lambda: node.status()["last_error"])["message"]
    proxy.rule = Request.forward
    node.wait()
    node.replace(archive_timeout=60)
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in saved} == saved


@pytest.mark.parametrize(
    "wanted",
    [
        lambda request: request.command == "PUT" and "/.ckptfs/" in request.path,
        lambda request: request.command == "PUT" and "/.ckptfs/" not in request.path,
        lambda request: request.command == "POST" and "uploadId" in request.path,
        lambda request: "x-amz-copy-source" in request.headers,
        lambda request: request.command == "DELETE",
    ],
    ids=["record", "data", "complete", "copy", "delete"],
)
def test_a_lost_reply_to_a_request_that_succeeded_does_no_harm(node, archive, proxy, wanted):
    lost = set()

    def lose_each_reply_once(request):
        reply = request.forward()
        key = request.command, request.path, hash(request.body)
        if not wanted(request) or key in lost:
            return reply
        lost.add(key)
        return None

    proxy.rule = lose_each_reply_once
    saved = save_steps(node.mount(trash=0), [1], MULTIPART)[1]
    (node / "run/checkpoint-1").rename(node / "run/checkpoint-3")
    node.wait()
    newest = save_steps(node, [4])[4]
    assert archive.files("run/checkpoint-3") == saved
    shutil.rmtree(node / "run/checkpoint-3")
    node.wait()
    eventually(lambda: archive.names("run") == checkpoints(4))
    assert lost
    assert "conflict" not in node.log()
    assert listing(node.replace() / "run") == checkpoints(4)
    assert read_files(node / "run/checkpoint-4") == newest


def wrong_clock(request):
    now = time.time() + 600
    signed = datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z").timestamp()
    if abs(signed - now) < 120:
        return request.forward()
    return s3_error(403, "RequestTimeTooSkewed", date=formatdate(now, usegmt=True))


def wrong_region(request):
    if "/eu-west-1/" in request.headers["authorization"]:
        return request.forward()
    return s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")


@pytest.mark.parametrize("rule", [wrong_clock, wrong_region])
def test_a_mount_corrects_itself_from_the_servers_reply(node, proxy, rule):
    node.mount()
    proxy.rule = rule
    saved = save_steps(node, [1])
    assert not node.status()["last_error"]
    assert read_files(node.replace() / "run/checkpoint-1") == saved[1]


@pytest.mark.parametrize("fault", [page_500, short_reply, damaged_reply])
def test_no_wrong_byte_reaches_a_reader(node, proxy, fault):
    saved = save_steps(node.mount(), [1], 5 * MIB)[1]["model.safetensors"]
    proxy.rule = Once(fault, reads_weights)
    assert (node.replace() / WEIGHTS).read_bytes() == saved
    assert max(proxy.rule.seen.values()) > 1

    proxy.rule = lambda request: fault(request) if reads_weights(request) else request.forward()
    assert_eio((node.replace(archive_timeout=1) / WEIGHTS).read_bytes)


def test_throttled_parts_finish_and_status_names_the_cause(node, archive, proxy):
    parts = itertools.count()
    noticed = []

    def refuse_every_third_part(request):
        if "partNumber" in request.path and next(parts) % 3 == 0:
            return slow_down(request)
        if request.command == "POST" and "uploadId" in request.path:
            noticed.append(node.status()["last_error"])
        return request.forward()

    proxy.rule = refuse_every_third_part
    saved = save_steps(node.mount(), [1], 3 * MULTIPART)
    assert "SlowDown" in noticed[0]["message"]
    assert archive.files("run/checkpoint-1") == saved[1]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_a_read_that_waits_for_a_dead_archive(node, proxy, sent):
    saved = save_steps(node.mount(archive_timeout="1h"), [1])[1]["model.safetensors"]
    (node.replace() / WEIGHTS).stat()
    asked = []
    proxy.rule = lambda request: asked.append(reads_weights(request))
    with subprocess.Popen([sys.executable, "-c", READ_UNTIL_INTERRUPTED, node / WEIGHTS]) as reader:
        try:
            eventually(lambda: any(asked), "the read reaches the archive")
            reader.send_signal(sent)
            assert reader.wait(timeout=15) == -sent
        finally:
            proxy.rule = Request.forward
    assert (node / WEIGHTS).read_bytes() == saved
