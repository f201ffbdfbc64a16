"""The store contract (tests/unit/store/test_contract.c) on a real server, and through faults."""

import re
import socket
import ssl
import time
from collections import Counter
from datetime import datetime
from email.utils import formatdate

import pytest

from harness.s3_contract import Contract
from harness.s3_proxy import Reply, s3_error
from harness.s3_servers import make_certificate

PAGE = b"<html><body>Something went wrong</body></html>"


@pytest.fixture
def contract(s3_server):
    return Contract(s3_server)


@pytest.fixture
def certificate(scratch):
    """A self-signed certificate for 127.0.0.1, and a server's context that presents it."""
    pem, key = make_certificate(scratch)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    return str(pem), context


@pytest.mark.minio
def test_contract(contract):
    assert "warning" not in contract.passes("*")


@pytest.mark.parametrize("name", ["put_and_get", "ranges", "multipart", "large_copy"])
def test_objects_are_tagged(contract, name):
    contract.passes(f"test_{name}")
    client = contract.server.client
    for entry in client.list_objects_v2(Bucket=contract.bucket)["Contents"]:
        tags = client.get_object_tagging(Bucket=contract.bucket, Key=entry["Key"])["TagSet"]
        assert {tag["Key"]: tag["Value"] for tag in tags} == {"team": "ml ops", "run": "a+b=c"}


def test_connection_is_reused(contract):
    with contract.proxy() as proxy:
        contract.passes("test_listing", proxy.endpoint)
    assert proxy.connections == 1


def test_tls_with_a_dotted_bucket(contract, certificate):
    pem, context = certificate
    contract.bucket = f"with.dots.{contract.bucket}"
    contract.server.client.create_bucket(Bucket=contract.bucket)
    with contract.proxy(tls=context) as proxy:
        contract.passes("test_multipart", proxy.endpoint, AWS_CA_BUNDLE=pem)


def test_tls_is_verified(contract, certificate):
    pem, context = certificate
    with contract.proxy(tls=context) as proxy:
        untrusted = contract.failure("test_check", proxy.endpoint)
        other_name = proxy.endpoint.replace("127.0.0.1", "localhost")
        misnamed = contract.failure("test_check", other_name, AWS_CA_BUNDLE=pem)
    for failure in untrusted, misnamed:
        assert re.match("EINVAL: .*certificate.* not trusted.*AWS_CA_BUNDLE", failure)


def test_wrong_scheme(contract, certificate):
    with contract.proxy(tls=certificate[1]) as proxy:
        failure = contract.failure("test_check", proxy.endpoint.replace("https", "http"))
    assert "needs https://" in failure
    with contract.proxy(
        lambda _: Reply(400, b"Client sent an HTTP request to an HTTPS server")
    ) as proxy:
        assert re.match("EINVAL: .*with https://", contract.failure("test_check", proxy.endpoint))
    failure = contract.failure("test_check", contract.server.endpoint.replace("http", "https"))
    assert re.match("EINVAL: .*with http://", failure)


@pytest.mark.minio
@pytest.mark.parametrize("name", ["test_check", "test_missing_key"])
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("CKPTFS_TEST_S3_BUCKET", "ENXIO: .*no bucket 'wrong'.*create it"),
        ("AWS_ACCESS_KEY_ID", "EACCES: .*access key id: correct it in the environment"),
        ("AWS_SECRET_ACCESS_KEY", "EACCES: .*secret access key is wrong"),
        ("AWS_SESSION_TOKEN", "EACCES: .*session token"),
    ],
)
def test_wrong_setting(contract, name, variable, expected):
    if (contract.server.kind, variable) == ("ceph", "AWS_SESSION_TOKEN"):
        pytest.skip("Ceph ignores a token that comes with a permanent key")
    assert re.match(expected, contract.failure(name, **{variable: "wrong"}))


def test_unreachable(contract):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot connect" in contract.gives_up("test_check", endpoint)
        unused.listen()
        assert "does not answer" in contract.gives_up("test_check", endpoint)
    # Too long a name for DNS, so no query leaves the machine.
    endpoint = f"http://{'x' * 70}.invalid"
    assert "cannot resolve" in contract.gives_up("test_check", endpoint)


def short_body(request):
    if request.command != "GET":
        return None
    reply = request.forward()
    reply.cut = True
    return reply


def error_under_200(request):
    reply = s3_error(200, "InternalError")
    reply.body = b"  \n" + reply.body
    return reply if request.command != "DELETE" else None


FAULTS = {
    "slow_down": lambda _: s3_error(503, "SlowDown"),
    "reset": lambda _: None,
    "short_body": short_body,
    "page_500": lambda _: Reply(500, PAGE),
    "page_404": lambda _: Reply(404, PAGE),
    "page_200": lambda request: Reply(200 if request.command != "DELETE" else 502, PAGE),
    "error_under_200": error_under_200,
}


@pytest.mark.minio
@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_retried(contract, fault):
    seen = Counter()

    def every_other(request):
        seen[request.command, request.path] += 1
        return (
            FAULTS[fault](request) if seen[request.command, request.path] % 2 else request.forward()
        )

    with contract.proxy(every_other) as proxy:
        for name in "ranges", "multipart", "large_copy", "listing":
            contract.passes(f"test_{name}", proxy.endpoint)
    assert max(seen.values()) >= 2


@pytest.mark.parametrize("fault", ["slow_down", "page_404", "page_200"])
def test_lasting_fault_is_never_a_missing_key(contract, fault):
    with contract.proxy(FAULTS[fault]) as proxy:
        contract.gives_up("test_missing_key", proxy.endpoint)


def test_transfer_that_always_breaks_gives_up(contract):
    with contract.proxy(lambda request: short_body(request) or request.forward()) as proxy:
        contract.gives_up("test_ranges", proxy.endpoint)


def test_stall_is_retried(contract):
    stalled = []

    def stall_once(request):
        if stalled or request.command != "GET":
            return request.forward()
        stalled.append(request.path)
        return request.stall()

    with contract.proxy(stall_once) as proxy:
        contract.passes("test_ranges", proxy.endpoint, CKPTFS_TEST_TIMEOUT="9")
    assert stalled


def test_wrong_range_is_never_delivered(contract):
    seen = Counter()

    def shift_first_reply(request):
        reply = request.forward()
        seen[request.headers["range"]] += 1
        found = re.fullmatch(
            r"bytes ([1-9]\d*)-(\d+)/(\d+)", reply.headers.get("content-range", "")
        )
        if found and seen[request.headers["range"]] == 1:
            first, last, size = map(int, found.groups())
            reply.headers["content-range"] = f"bytes {first - 1}-{last - 1}/{size}"
            reply.body = b"?" + reply.body[:-1]
        return reply

    with contract.proxy(shift_first_reply) as proxy:
        contract.passes("test_ranges", proxy.endpoint)


@pytest.mark.minio
def test_damage_on_the_way_is_sent_again(contract):
    damaged = set()

    def flip_once(request):
        if request.command == "PUT" and request.path not in damaged and "probe" not in request.path:
            damaged.add(request.path)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        return request.forward()

    with contract.proxy(flip_once) as proxy:
        for name in "test_multipart", "test_ranges":
            contract.passes(name, proxy.endpoint, CKPTFS_TEST_PROBE="1")


def test_region_redirect(contract):
    def in_ireland(request):
        if "/eu-west-1/" in request.headers["authorization"]:
            return request.forward()
        return s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")

    with contract.proxy(in_ireland) as proxy:
        contract.passes("test_missing_key", proxy.endpoint)


def test_clock_skew(contract):
    def ten_minutes_ahead(request):
        now = time.time() + 600
        signed = datetime.strptime(request.headers["x-amz-date"], "%Y%m%dT%H%M%S%z").timestamp()
        if abs(signed - now) < 120:
            return request.forward()
        return s3_error(403, "RequestTimeTooSkewed", date=formatdate(now, usegmt=True))

    with contract.proxy(ten_minutes_ahead) as proxy:
        contract.passes("test_missing_key", proxy.endpoint)


def test_expired_credentials_are_read_again(contract, scratch):
    file = scratch / "credentials"
    keys = "[default]\naws_access_key_id = {}\naws_secret_access_key = {}\n"
    file.write_text(keys.format("OLD", "old") + "aws_session_token = stale\n")
    variables = dict.fromkeys(contract.server.env, "") | {"AWS_SHARED_CREDENTIALS_FILE": str(file)}
    with contract.proxy(lambda _: s3_error(400, "ExpiredToken")) as proxy:
        failure = contract.failure("test_check", proxy.endpoint, **variables)
    assert re.match(f"EACCES: .*expired: renew.*{re.escape(str(file))}", failure)

    def renew(request):
        if request.headers["x-amz-security-token"] != "stale":
            return request.forward()
        file.write_text(keys.format(contract.server.access_key, contract.server.secret_key))
        return s3_error(400, "ExpiredToken")

    with contract.proxy(renew) as proxy:
        contract.passes("test_missing_key", proxy.endpoint, **variables)


@pytest.mark.parametrize(
    ("header", "name", "warning"),
    [
        ("x-amz-tagging", "test_listing", "refuses tags"),
        ("x-amz-checksum-algorithm", "test_multipart", "refuses CRC32C"),
    ],
)
def test_missing_feature_warns_once(contract, header, name, warning):
    def refuse(request):
        return s3_error(501, "NotImplemented") if header in request.headers else request.forward()

    with contract.proxy(refuse) as proxy:
        assert contract.passes(name, proxy.endpoint).count(warning) == 1


def test_cold_object(contract):
    def frozen(request):
        return (
            s3_error(403, "InvalidObjectState") if request.command == "GET" else request.forward()
        )

    with contract.proxy(frozen) as proxy:
        assert re.match("ENOMEDIUM: .*restore", contract.failure("test_ranges", proxy.endpoint))
