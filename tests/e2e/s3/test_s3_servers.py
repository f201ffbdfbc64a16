"""Encryption, TLS and addressing on MinIO; and the store and a mount on other servers."""

import re
import shutil
from collections import Counter

import pytest

from harness.archives import S3Archive
from harness.checkpoints import read_files, trainer_files
from harness.s3_contract import Contract
from harness.s3_proxy import Proxy
from harness.s3_servers import KMS_KEY, Garage, SeaweedFS, SecureMinio
from harness.scenes import save_steps
from harness.system import MIB, scratch_directory

MULTIPART = 17 * MIB
# The contract tests that a server fails, each with the sign of its known fault.
DEVIATIONS = {
    "garage": {
        # Ignores conditions.
        "test_conditions": "if_absent.* gave 0, not ESTALE",
        "test_racing_writers": "g_bytes_equal",
        # Has no error code for an upload that lacks its parts.
        "test_multipart_refusals": "InvalidRequest .*No data was uploaded",
    },
    "seaweedfs": {
        # Lists directories that have become empty.
        "test_odd_keys": '"step=5/" != ""',
        "test_listing": r'"\.ckptfs/\|a/\|a-1/',
        # Keeps the source's metadata where a copy has none.
        "test_copy": r'"old" != "\(none\)"',
    },
}


@pytest.fixture(scope="module")
def secure():
    with scratch_directory() as directory, SecureMinio(directory) as server:
        yield server


@pytest.fixture(params=[Garage, SeaweedFS])
def other(request, scratch):
    (scratch / "server").mkdir()
    with request.param(scratch / "server") as server:
        yield server


def save_rename_and_recover(node):
    saved = save_steps(node, [1], MULTIPART)[1]
    (node / "run/checkpoint-1").rename(node / "run/checkpoint-2")
    node.wait()
    assert read_files(node.replace() / "run/checkpoint-2") == saved
    node.unmount()
    assert node.archive.files("run/checkpoint-2") == saved


def encryption_in(server, bucket):
    keys = [entry["Key"] for entry in server.client.list_objects_v2(Bucket=bucket)["Contents"]]
    heads = (server.client.head_object(Bucket=bucket, Key=key) for key in keys)
    return {(head.get("ServerSideEncryption"), head.get("SSEKMSKeyId")) for head in heads}


@pytest.mark.minio
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sse": "s3"}, ("AES256", None)),
        ({"sse_kms_key": KMS_KEY}, ("aws:kms", f"arn:aws:kms:{KMS_KEY}")),
    ],
    ids=["s3", "kms"],
)
def test_every_object_of_a_mount_is_encrypted(secure, new_node, options, expected):
    archive = S3Archive(secure)
    save_rename_and_recover(new_node(archive).mount(**options))
    assert encryption_in(secure, archive.bucket) == {expected}


@pytest.mark.minio
@pytest.mark.parametrize(("sse", "expected"), [("s3", "AES256"), (KMS_KEY, "aws:kms")])
def test_encrypted_objects_keep_the_contract(secure, sse, expected):
    contract = Contract(secure)
    for name in "*copy", "test_conditions", "test_listing", "test_multipart":
        contract.passes(name, CKPTFS_TEST_SSE=sse)
    assert {kind for kind, _ in encryption_in(secure, contract.bucket)} == {expected}


@pytest.mark.minio
def test_encryption_that_cannot_be_had_fails_the_mount(secure, s3_archive, dir_archive, new_node):
    for archive, options in [
        (S3Archive(secure), {"sse_kms_key": "mistyped"}),
        (S3Archive(secure), {"sse": "s3", "sse_kms_key": KMS_KEY}),
        (s3_archive, {"sse": "kms"}),
        (s3_archive, {"sse": "yes"}),
        (s3_archive, {"sse_kms_key": "a\nb: c"}),
        (dir_archive, {"sse": "s3"}),
    ]:
        node = new_node(archive)
        result = node.run(*node.mount_arguments(**options), check=False)
        assert result.returncode != 0
        assert "--sse" in result.stderr
        assert archive.all_keys() == []


@pytest.mark.minio
@pytest.mark.parametrize(("style", "bucket"), [("virtual", "in-host"), ("auto", "with.some.dots")])
def test_a_mount_works_over_tls_with_its_own_authority(secure, new_node, scratch, style, bucket):
    archive = S3Archive(secure)
    secure.client.create_bucket(Bucket=bucket)
    archive.url, archive.bucket = archive.url.replace(archive.bucket, bucket), bucket
    (scratch / "config").write_text(
        f"[default]\nca_bundle = {secure.certificate}\ns3 =\n  addressing_style = {style}\n"
    )
    node = new_node(archive)
    node.env |= {"AWS_CA_BUNDLE": "", "AWS_CONFIG_FILE": str(scratch / "config")}
    save_rename_and_recover(node.mount(endpoint=f"https://s3.localhost:{secure.port}"))


@pytest.mark.s3
@pytest.mark.minio
def test_the_addressing_flag_overrides_the_variable(node):
    node.env |= {"CKPTFS_ADDRESSING_STYLE": "sideways"}
    assert "CKPTFS_ADDRESSING_STYLE" in node.run(*node.mount_arguments(), check=False).stderr
    assert node.run(*node.mount_arguments(addressing_style="host"), check=False).returncode == 2
    save_rename_and_recover(node.mount(addressing_style="path"))


@pytest.mark.plain
def test_other_servers_keep_the_contract_but_for_known_faults(other):
    output = Contract(other).run("*", None, {}).stdout
    results = dict(re.findall(r"\[ RUN +\] (\w+)\n(.*?\[ +(?:OK|FAILED) +\])", output, re.DOTALL))
    failures = {name: text for name, text in results.items() if "FAILED" in text}
    assert "test_cancel" in results, output
    assert failures.keys() == DEVIATIONS[other.kind].keys(), output
    for name, sign in DEVIATIONS[other.kind].items():
        assert re.search(sign, failures[name]), failures[name]


@pytest.mark.plain
def test_a_mount_saves_and_recovers_on_other_servers(other, new_node):
    node = new_node(S3Archive(other)).mount()
    save_rename_and_recover(node)
    assert ("ignores conditional writes" in node.log()) == (other.kind == "garage")
    if other.kind == "garage":
        result = node.run(*node.mount_arguments(sse="s3"), check=False)
        assert "did not encrypt" in result.stderr


def test_a_mount_saves_and_recovers_on_moto(moto_archive, new_node):
    save_rename_and_recover(new_node(moto_archive).mount())


@pytest.mark.plain
def test_uploads_cut_off_after_their_headers_empty_nothing(other, new_node):
    """SeaweedFS takes such a request for an empty object, unless it has an MD5."""
    attempts = Counter()

    def cut_each_first_attempt(request):
        if request.command != "PUT" or not request.body:
            return request.forward()
        attempts[request.path, hash(request.body)] += 1
        first = attempts[request.path, hash(request.body)] == 1
        return request.forward_headers() if first else request.forward()

    with Proxy(other.port, cut_each_first_attempt) as proxy:
        node = new_node(S3Archive(other)).mount(endpoint=proxy.endpoint)
        save_rename_and_recover(node)
        node.mount(endpoint=proxy.endpoint)
        for text in b"first", b"second":
            (node / "run/train.log").write_bytes(text)
            node.wait()
            assert node.archive.read("run/train.log") == text
        node.unmount()
    assert any("records" in path for path, _ in attempts)
    assert 0 not in node.archive.sizes().values()


def test_removing_a_folders_marker_spares_the_trash_below_it(other, new_node):
    node = new_node(S3Archive(other))
    saved = trainer_files(1)
    for name, data in {"": b"", **saved}.items():
        node.archive.write(f"run/checkpoint-1/{name}", data)
    node.archive.write("run/", b"")
    shutil.rmtree(node.mount() / "run")
    node.wait()
    node.replace().do("undelete", "run")
    assert read_files(node / "run/checkpoint-1") == saved
