"""`ckptfs doctor`."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from email.utils import formatdate

import pytest

from harness.gpu import FAKE_CUDA
from harness.node import SANITIZER_ENV, flags
from harness.s3_proxy import Proxy, s3_error
from harness.system import BINARY


def doctor(node, *words, **options):
    """The findings by check, and the exit status."""
    archive = node.archive
    settings = flags({"cache": node.cache} | archive.options | options)
    result = node.run("doctor", *(words or [archive.url]), *settings, "--json", check=False)
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)}
    for finding in findings.values():
        assert bool(finding["remedy"]) == (finding["result"] in ("warning", "failed"))
    failed = any(finding["result"] == "failed" for finding in findings.values())
    assert result.returncode == failed
    return findings


def behind(node, rule, **options):
    with Proxy(node.archive.server.port, rule) as proxy:
        return doctor(node, endpoint=proxy.endpoint, **options)


@pytest.mark.both_archives
def test_a_sound_machine_and_archive_are_left_as_they_were(node, archive, why_no_passthrough):
    findings = doctor(node)
    sound = ["fuse", "credentials", "permissions", "checkpoint", "conditional writes", "clock"]
    assert [findings[check]["result"] for check in sound] == ["ok"] * len(sound)
    assert findings["passthrough"]["result"] == ("warning" if why_no_passthrough else "ok")
    assert {"cache filesystem", "cache space", "gpudirect"} <= findings.keys()
    assert archive.keys() == [] and not any("doctor" in key for key in archive.all_keys())
    assert os.listdir(node.directory) == ["mnt"]


def test_it_finds_its_subject_in_a_mount_or_a_config_file(mount, archive, scratch):
    assert archive.url in mount.do("doctor").stdout
    assert str(mount.cache) in mount.do("doctor").stdout
    (scratch / "conf").write_text(f"archive = {scratch}/mistyped\nkeep = 2\ncache = cache\n")
    result = mount.run("doctor", "--config", scratch / "conf", check=False)
    assert result.returncode == 1 and "mistyped: No such file" in result.stdout
    assert "remedy" in result.stdout and not (scratch / "mistyped").exists()


def test_an_unfit_cache(node, scratch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        assert "tmpfs" in doctor(node, cache=memory)["cache filesystem"]["detail"]
    (scratch / "file").touch()
    assert doctor(node, cache=scratch / "file/cache")["cache filesystem"]["result"] == "failed"


@pytest.mark.s3
@pytest.mark.minio
def test_wrong_credentials_and_a_wrong_endpoint(node):
    assert doctor(node, endpoint="http://127.0.0.1:1")["archive"]["result"] == "failed"
    node.env["AWS_SECRET_ACCESS_KEY"] = "not-the-secret"
    finding = doctor(node)["credentials"]
    assert finding["result"] == "failed" and "not-the-secret" not in finding["detail"]


@pytest.mark.s3
@pytest.mark.parametrize(
    ("method", "verb"), [("PUT", "write"), ("POST", "upload in parts"), ("DELETE", "delete")]
)
def test_a_missing_permission(node, method, verb):
    def deny(request):
        return s3_error(403, "AccessDenied") if request.command == method else request.forward()

    finding = behind(node, deny)["permissions"]
    assert finding["result"] == "failed" and finding["detail"].startswith(f"cannot {verb}")
    assert behind(node, deny, read_only=True)["permissions"]["result"] == "skipped"


@pytest.mark.s3
def test_a_wrong_clock(node):
    def misbehave(request):
        reply = request.forward()
        if request.command == "HEAD":
            reply.headers["last-modified"] = formatdate(time.time() + 630, usegmt=True)
        return reply

    findings = behind(node, misbehave)
    assert findings["clock"]["result"] == "warning"
    assert "behind" in findings["clock"]["detail"]


def test_versioning_is_read_from_moto(moto_archive, new_node):
    node = new_node(moto_archive)
    assert doctor(node)["versioning"]["detail"] == "it is off"
    moto_archive.keep_versions()
    assert doctor(node)["versioning"]["result"] == "warning"


@pytest.mark.s3
def test_versions_that_never_expire_and_a_rule_that_eats_records(node, archive):
    bucket = {"Bucket": archive.bucket}
    assert doctor(node)["versioning"]["detail"] == "it is off"
    archive.keep_versions()
    assert doctor(node)["versioning"]["result"] == "warning"
    # The remedy, but for transitions, which MinIO takes only to tiers of its own.
    never = flags({"instant_after": "never", "deep_after": "never", "uploads_after": "never"})
    node.run("lifecycle", archive.url, *flags(archive.options), *never, "--apply")
    assert doctor(node)["versioning"]["result"] == "ok"

    rule = {"ID": "all", "Status": "Enabled", "Filter": {"Prefix": ""}, "Expiration": {"Days": 9}}
    rule["NoncurrentVersionExpiration"] = {"NoncurrentDays": 7}
    archive.client.put_bucket_lifecycle_configuration(
        **bucket, LifecycleConfiguration={"Rules": [rule]}
    )
    findings = doctor(node)
    assert (findings["versioning"]["result"], findings["lifecycle"]["result"]) == ("ok", "failed")


@pytest.mark.root
@pytest.mark.parametrize(
    ("setting", "options", "cause"),
    [
        ('// "use_pci_p2pdma": true', "data=ordered", "P2PDMA is off"),
        ('{"properties": {\r\n  "use_pci_p2pdma" : true }}', "defaults", "-o data=ordered"),
        ('{"properties": {"use_pci_p2pdma": true}}', "data=ordered", "neither NVMe"),
    ],
    ids=["p2pdma", "ext4", "disk"],
)
def test_what_gpudirect_storage_lacks_is_named(scratch, setting, options, cause):
    """On a real ext4 filesystem, in a namespace whose /dev has a GPU's name."""
    if not os.path.exists("/dev/loop-control") or not shutil.which("mkfs.ext4"):
        pytest.skip("needs loop devices and mkfs.ext4")
    (scratch / "cufile.json").write_text(setting)
    (scratch / "libcufile.so.0").symlink_to(FAKE_CUDA)
    script = f"""truncate -s 16M image; mkfs.ext4 -q image; mkdir disk dev
        mount -o loop,{options} image disk || exit 77
        touch dev/nvidiactl dev/null; mount --bind dev /dev
        {BINARY} doctor --cache disk --json"""
    variables = {"CUFILE_ENV_PATH_JSON": "cufile.json", "LD_LIBRARY_PATH": str(scratch)}
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", script],
        cwd=scratch,
        env=os.environ | SANITIZER_ENV | variables,
        capture_output=True,
        text=True,
    )
    if result.returncode == 77:
        pytest.skip(f"cannot mount a loop device: {result.stderr}")
    assert result.stdout, result.stderr
    (finding,) = (each for each in json.loads(result.stdout) if each["check"] == "gpudirect")
    assert finding["result"] == "warning" and cause in finding["detail"]
