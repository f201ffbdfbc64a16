"""The .deb, installed on this machine and used as an operator would."""

import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from harness.checkpoints import read_files, save_trainer
from harness.package import INSTALLED, find_tool, installed, run, using
from harness.scenes import checkpoints, listing
from harness.system import BUILD_DIR, eventually, free_port

EXAMPLES = Path("/usr/share/ckptfs")


@pytest.fixture
def package(scratch):
    find_tool("dpkg-shlibdeps")
    run("cpack", "--config", BUILD_DIR / "CPackConfig.cmake", "-B", scratch)
    [deb] = scratch.glob("ckptfs_*.deb")
    with installed(deb), using(INSTALLED):
        yield deb


def mount_with(node, *arguments):
    run("mount", *arguments, cwd="/", env=os.environ | node.env)
    node.pid = node.status()["pid"]
    assert os.readlink(f"/proc/{node.pid}/exe") == str(INSTALLED)


@contextmanager
def prometheus(directory, target):
    """Runs the installed example configuration, and gives a function that calls its API."""
    config = (EXAMPLES / "prometheus/prometheus.yml").read_text()
    config = config.replace("127.0.0.1:9633", target).replace("15s", "2s")
    config = config.replace("alerts.yml", str(EXAMPLES / "prometheus/alerts.yml"))
    (directory / "prometheus.yml").write_text(config)
    address = f"127.0.0.1:{free_port()}"

    def ask(what, **parameters):
        try:
            with urlopen(f"http://{address}/api/v1/{what}?{urlencode(parameters)}") as reply:
                return json.load(reply)["data"]
        except OSError:  # it is still starting
            return {}

    command = [find_tool("prometheus"), f"--web.listen-address={address}", "--log.level=warn"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=samples"]
    with subprocess.Popen(command, cwd=directory) as server:
        try:
            yield ask
        finally:
            server.kill()


def slurm(script, node, **variables):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_USER": "nobody", "SLURM_JOB_UID": "65534"}
    run(EXAMPLES / "slurm" / script, env=job | {"CKPTFS_MOUNTPOINT": str(node.path)} | variables)


@pytest.mark.root
@pytest.mark.s3
@pytest.mark.minio
@pytest.mark.framework
@pytest.mark.timeout(400)
def test_the_installed_package_takes_a_monitored_run(package, node, archive, scratch, train):
    """One test, since the machine has room for one installation."""
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert {"fuse3", "ca-certificates", "libc6"} <= set(re.findall(r"[\w.-]+", depends))
    promtool = find_tool("promtool")
    target = f"127.0.0.1:{free_port()}"
    options = f"endpoint={archive.server.endpoint},settle=0.2,allow_other,_netdev,nofail"

    with prometheus(scratch, target) as ask:

        def holds(query):
            eventually(lambda: ask("query", query=query).get("result"), query, timeout=90)

        first = f"{options},cache={node.cache},keep=2,metrics={target}"
        mount_with(node, "-t", "ckptfs", archive.url, node.path, "-o", first)
        holds('ckptfs_checkpoints{state="both"} == 0')
        trained = train("hf_trainer", "save", node / "run")
        node.wait("run")
        holds('ckptfs_checkpoints{state="both"} == 2 and on () ckptfs_backlog_items == 0')
        holds(f"ckptfs_uploaded_bytes_total >= {node.transferred('uploaded')}")
        holds('ckptfs_newest_archived_age_seconds{run=~".*run"}')
        [group] = ask("rules")["groups"]
        for name in set(re.findall(r"ckptfs_\w+", str([r["query"] for r in group["rules"]]))):
            holds(name)
    with urlopen(f"http://{target}/metrics") as reply:
        run(promtool, "check", "metrics", input=reply.read().decode())

    # A replacement node mounts from fstab, with the example config.
    node.lose()
    config = (EXAMPLES / "ckpt.conf").read_text().replace("127.0.0.1:9633", target)
    config = config.replace("/nvme/ckptfs", str(node.cache)).replace("= /ckpt", f"= {node.path}")
    (scratch / "ckpt.conf").write_text(config.replace("s3://my-bucket/team", archive.url))
    second = f"{options},config={scratch}/ckpt.conf,mirror-every=5"
    (scratch / "fstab").write_text(f"{archive.url} {node.path} fuse.ckptfs {second} 0 0\n")
    mount_with(node, "--fstab", scratch / "fstab", node.path)
    assert listing(node / "run") == checkpoints(2, 4, 6, 8, 10, 12)
    assert train("hf_trainer", "resume", node / "run") == trained

    # Slurm's epilog archives a job's last save, which is not a fifth one.
    slurm("prolog.sh", node, CKPTFS_SERVICE="ckptfs-none-needed")
    assert (node / "nobody").stat().st_uid == 65534
    for step in 1, 2:
        save_trainer(node / "nobody/run", step)
        node.wait("nobody")
    assert not archive.keys("nobody/run/checkpoint-2")
    slurm("epilog.sh", node)
    assert archive.files("nobody/run/checkpoint-2") == read_files(node / "nobody/run/checkpoint-2")

    run("umount", node.path)
    node.await_exit()
