"""The policies in packaging/iam, enforced by MinIO, and compared with the requests really made."""

import json
import os
import secrets
from urllib.parse import parse_qs, urlsplit

import pytest

from harness.checkpoints import read_files
from harness.clock import Clock
from harness.jobs import join, save_dcp
from harness.node import ckptfs, flags
from harness.package import PACKAGING, run
from harness.s3_proxy import Proxy, s3_error
from harness.scenes import save_sealed, save_steps
from harness.system import MIB, eventually

# Not from PATH, where mc is usually a file manager.
MC = os.environ.get("CKPTFS_MC")
pytestmark = [
    pytest.mark.s3,
    pytest.mark.minio,
    pytest.mark.plain,  # the requests are the same under sanitizers
    pytest.mark.skipif(not MC, reason="no MinIO client: ./run test installs it with micromamba"),
]

MULTIPART = 40 * MIB
# What AWS asks for, by method and subresource. MinIO is more lenient about some, such as tags.
BUCKET_ACTIONS = {
    ("GET", "list-type"): "ListBucket",
    ("GET", "uploads"): "ListBucketMultipartUploads",
    ("GET", "versions"): "ListBucketVersions",
    ("GET", "versioning"): "GetBucketVersioning",
    ("GET", "lifecycle"): "GetLifecycleConfiguration",
    ("PUT", "lifecycle"): "PutLifecycleConfiguration",
    ("DELETE", "lifecycle"): "PutLifecycleConfiguration",
}
OBJECT_ACTIONS = {
    ("GET", "tagging"): "GetObjectTagging",
    ("PUT", "tagging"): "PutObjectTagging",
    ("POST", "restore"): "RestoreObject",
    ("POST", "uploads"): "PutObject",
    ("PUT", "uploadId"): "PutObject",
    ("POST", "uploadId"): "PutObject",
    ("GET", "uploadId"): "ListMultipartUploadParts",
    ("DELETE", "uploadId"): "AbortMultipartUpload",
    ("DELETE", "versionId"): "DeleteObjectVersion",
    ("GET", None): "GetObject",
    ("HEAD", None): "GetObject",
    ("PUT", None): "PutObject",
    ("DELETE", None): "DeleteObject",
}


def actions_of(request):
    """A request that the tables lack gives a name that no policy has."""
    url = urlsplit(request.path)
    query = parse_qs(url.query, keep_blank_values=True)
    table = OBJECT_ACTIONS if "/" in url.path.strip("/") else BUCKET_ACTIONS
    keys = [(request.command, name) for name in query or [None]]
    actions = {next((table[key] for key in keys if key in table), request.requestline)}
    if "x-amz-tagging" in request.headers:
        actions.add("PutObjectTagging")
    if "x-amz-copy-source" in request.headers:
        actions.add("GetObject")
    return actions


class Role:
    """A MinIO user with one of the policies, and the archive as that user reaches it."""

    def __init__(self, name, archive, scratch):
        server = archive.server
        text = (PACKAGING / f"iam/{name}.json").read_text()
        text = text.replace("my-bucket/team/", f"my-bucket/{archive.prefix}")
        (scratch / "policy.json").write_text(text.replace("my-bucket", archive.bucket))
        statements = json.loads(text)["Statement"]
        self.granted = {a.removeprefix("s3:") for s in statements for a in s["Action"]}
        self.used = set()
        self.denied = []
        self.fault = lambda request: None

        user, secret = "user" + secrets.token_hex(6), secrets.token_hex(16)
        root = f"http://{server.access_key}:{server.secret_key}@127.0.0.1:{server.port}"
        for words in (
            ["user", "add", "here", user, secret],
            ["policy", "create", "here", user, scratch / "policy.json"],
            ["policy", "attach", "here", user, "--user", user],
        ):
            admin = [MC, "--config-dir", scratch / "mc", "admin", *words]
            run(*admin, env=os.environ | {"MC_HOST_here": root, "MC_UPDATE": "off"})

        self.proxy = Proxy(server.port, self._answer)
        self.url = archive.url
        self.options = {"endpoint": self.proxy.endpoint}
        self.env = server.env | {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": secret}

    def _answer(self, request):
        self.used |= actions_of(request)
        reply = self.fault(request) or request.forward()
        if reply.status == 403 and b"RequestTimeTooSkewed" not in reply.body:
            self.denied.append(request.requestline)
        return reply

    def run(self, command, *args, check=True):
        words = [command, self.url, *flags(self.options), *args]
        return ckptfs(*words, env=os.environ | self.env, check=check)


@pytest.fixture
def new_role(request, archive, scratch):
    def make(name):
        role = Role(name, archive, scratch)
        request.addfinalizer(role.proxy.__exit__)
        return role

    return make


def test_a_mount_needs_its_policy_and_no_more(new_role, new_node, archive):
    role = new_role("mount")
    archive.keep_versions()
    node = new_node(role).mount(keep=1, tag="team=vision")
    saved = save_steps(node, [1, 2])

    # A create whose reply is lost leaves an upload, which the daemon must find and abort.
    def lose_one_create(request):
        if request.command == "POST" and request.path.rstrip("=").endswith("?uploads"):
            role.fault = lambda request: None
            request.forward()
            return s3_error(500, "InternalError")
        return None

    role.fault = lose_one_create
    saved |= save_steps(node, [3], MULTIPART)
    (node / "run/train.log").write_text("loss 0.1\n")
    node.do("mirror", "run")
    (node / "run/checkpoint-3").rename(node / "run/checkpoint-4")
    node.do("pin", "run/checkpoint-2")
    for command in "rm", "undelete":
        node.do(command, "run/checkpoint-1")
    node.wait("run")
    node.do("verify", "run")
    node.do("finish", "run", "--force")
    node.do("undelete", "run/checkpoint-1")
    node.replace()
    assert read_files(node / "run/checkpoint-1") == saved[1]
    node.unmount()

    assert role.denied == []
    # MinIO has no cold objects to restore.
    assert role.used == role.granted - {"RestoreObject"}

    role.url = f"s3://{archive.bucket}/another/prefix"
    outsider = new_node(role)
    assert outsider.run(*outsider.mount_arguments(), check=False).returncode == 1
    assert role.denied


def test_a_job_of_many_nodes_needs_no_more(new_role, new_node):
    role = new_role("mount")
    nodes = [new_node(role).mount() for _ in range(2)]
    assert join(nodes) is None
    save_dcp(nodes, 1)
    nodes[0].wait("run", archived=True)
    assert join(nodes, job="next") == "step-1"
    for node in nodes:
        node.unmount()
    assert role.denied == [] and role.used <= role.granted


def test_a_reader_reads_and_cannot_write(new_role, new_node):
    saved = save_steps(new_node().mount(), [1])
    role = new_role("read-only")
    reader = new_node(role).mount(read_only=True)
    assert read_files(reader.latest("run")) == saved[1]
    reader.do("verify", "run")
    reader.unmount()
    assert role.denied == [] and role.used == role.granted

    assert "cannot write" in reader.run(*reader.mount_arguments(), check=False).stderr


def test_readers_join_and_can_write_nothing_else(new_role, new_node):
    saved = save_steps(new_node().mount(), [1])
    role = new_role("read-only-peers")
    readers = [new_node(role).mount(read_only=True) for _ in range(2)]
    assert join(readers, peers=True) == "checkpoint-1"
    for reader in readers:
        assert read_files(reader / "run/checkpoint-1") == saved[1]
        reader.unmount()
    assert role.denied == [] and role.used == role.granted

    assert "cannot write" in readers[0].run(*readers[0].mount_arguments(), check=False).stderr


def test_administration_needs_its_policy_and_no_more(new_role, node, archive):
    save_steps(node.mount(), [1, 2])
    node.do("rm", "run/checkpoint-1")
    save_sealed(node.remount(max_bandwidth="256K"), 3, MULTIPART)
    bucket = {"Bucket": archive.bucket}
    eventually(lambda: archive.client.list_multipart_uploads(**bucket).get("Uploads"))
    node.lose()
    archive.keep_versions()

    role = new_role("administration")
    role.run("cost")
    role.run("doctor", check=False)  # it also judges this machine
    never = flags(dict.fromkeys(["instant_after", "deep_after", "uploads_after"], "never"))
    role.run("lifecycle", "--apply", "--expire-after", "1y", *never)
    Clock(node).advance(days=8)
    role.env = node.env | role.env
    role.run("gc", "--apply")
    assert role.denied == []
    assert role.used == role.granted
