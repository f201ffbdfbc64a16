"""The wheel, and pip's other ways in, outside the checkout. `./run matrix` runs these."""

import os
import shutil
import ssl
import sys
from pathlib import Path

import pytest

from harness.checkpoints import trainer_files, write_files
from harness.namespaces import USER, in_mount_namespace
from harness.package import do_main_job, run, using
from harness.s3_proxy import Proxy
from harness.s3_servers import make_certificate
from harness.system import REPOSITORY

pytestmark = [pytest.mark.long, pytest.mark.only_long]

ENTER = f"""
mount --bind "$0" "$0" && cd "$0"
mount -ro bind {sys.prefix} opt/python
mount -t proc proc proc
mount -t tmpfs none dev
mknod -m 666 dev/fuse c 10 229 && mknod -m 666 dev/null c 1 3 && mknod -m 444 dev/urandom c 1 9
exec env -i HOME=/home PATH=/home/.local/bin:/usr/bin "$@"
"""
TRAIN = """
import json, os, shutil, subprocess
run, resume = os.environ["CKPTFS_RUN"], os.environ["CKPTFS_RESUME"]
shutil.copytree(resume or "/home/first", run + ("/checkpoint-2" if resume else "/checkpoint-1"))
status = json.loads(subprocess.check_output(["ckptfs", "status", run, "--json"]))
print(os.confstr("CS_GNU_LIBC_VERSION"), status["preload"]["files_written"] > 0, resume)
"""


@pytest.fixture(scope="module")
def wheel():
    return Path(run(REPOSITORY / "run", "wheel").strip())


@pytest.fixture
def bare_root(scratch):
    """glibc 2.28, fusermount3, a user, and a Python whose libraries no other program can find."""
    if not (tools := os.environ.get("CKPTFS_WHEEL_DIR")):
        pytest.skip("no glibc 2.28: ./run matrix installs it with micromamba")
    root = scratch / "root"
    shutil.copytree(f"{tools}/x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    for name in "dev", "etc", "home", "opt/python", "proc", "tmp", "usr/bin":
        (root / name).mkdir(parents=True)
    Path(shutil.copy(f"{tools}/sbin/fusermount3", root / "usr/bin")).chmod(0o4755)
    (root / "etc/passwd").write_text(f"user:x:{USER}:{USER}::/home:\n")
    (root / "etc/mtab").symlink_to("/proc/self/mounts")
    for name in "home", "tmp":
        os.chown(root / name, USER, USER)
    return root


@pytest.mark.root
@pytest.mark.s3
@pytest.mark.parametrize("bundle", ["pki/tls/certs/ca-bundle.crt", "ssl/certs/ca-certificates.crt"])
def test_an_ordinary_user_installs_and_trains_in_a_bare_root(
    wheel, bare_root, archive, scratch, bundle
):
    def inside(*words):
        variables = [f"{name}={value}" for name, value in archive.env.items()]
        become = [shutil.which("chroot"), f"--userspec={USER}:{USER}", "."]
        enter = [*in_mount_namespace(), "sh", "-ec", ENTER, bare_root]
        return run(*enter, *variables, "AWS_EC2_METADATA_DISABLED=true", *become, *words)

    python = "/opt/python/bin/python"
    shutil.copy(wheel, bare_root / "tmp")
    inside(python, "-m", "pip", "install", "--user", "--no-index", f"/tmp/{wheel.name}")
    write_files(bare_root / "home/first", trainer_files(1))
    pem, key = make_certificate(scratch)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, key)
    with Proxy(archive.server.port, lambda request: request.forward(), tls) as proxy:
        line = ["ckptfs", "run", "/home/ckpt/run", "--archive", archive.url]
        line += ["--mountpoint", "/home/ckpt", "--endpoint", proxy.endpoint]
        with pytest.raises(AssertionError, match="certificate"):
            inside(*line, "--", python, "-c", "")
        write_files(bare_root / "etc", {bundle: pem.read_bytes()})
        for cache, resume in ("one", ""), ("two", "/home/ckpt/run/checkpoint-1"):
            output = inside(*line, "--cache", f"/home/{cache}", "--", python, "-c", TRAIN)
            assert output == f"glibc 2.28 True {resume}\n"
    assert archive.files("run/checkpoint-2") == trainer_files(1)


def test_pip_installs_from_a_git_url_and_removes_it_all(node, scratch):
    """Of the last commit."""
    run(sys.executable, "-m", "venv", scratch / "venv")
    pip, program = scratch / "venv/bin/pip", scratch / "venv/bin/ckptfs"
    outside = {"cwd": scratch, "env": os.environ | {"CKPTFS_BUILD_DIR": "build"}}
    run(pip, "install", "--no-index", "--no-cache-dir", f"git+file://{REPOSITORY}", **outside)
    with using(program):
        do_main_job(node)
    node.mount(no_passthrough=True)
    library = run(program, "run", node / "run", "--", "printenv", "LD_PRELOAD").strip()
    assert Path(library) == scratch / "venv/lib/ckptfs/libckptfs-preload.so"
    run(pip, "uninstall", "--yes", "ckptfs")
    assert not program.exists() and not os.path.exists(library)
