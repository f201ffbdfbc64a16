"""The tools that ckptfs is compared with, set up as one would for checkpoints."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from harness.archives import S3Archive
from harness.system import eventually, mountpoints, remove_tree

DIRECTORY = os.environ.get("CKPTFS_TOOLS_DIR")
RCLONE = "rclone mount"
S3FS = "s3fs"
S5CMD = "s5cmd"
CONNECTOR = "s3torchconnector"


class Mount(NamedTuple):
    path: Path
    pid: int


def command(program: str, *arguments: object) -> list[str]:
    return [f"{DIRECTORY}/{program}", *map(str, arguments)]


def versions() -> list[str]:
    lines = (Path(__file__).parents[2] / "scripts/environments").glob("tools*.txt")
    pins = [line for path in sorted(lines) for line in path.read_text().splitlines()]
    tools = (pin.replace("==", "=").split("=") for pin in pins if pin.startswith(("rc", "s")))
    return [" ".join(tool) for tool in tools if DIRECTORY and not tool[0].endswith("client")]


def s5cmd(archive: S3Archive, source: object, target: object) -> None:
    """By default it gives a file five connections, and its manual says to raise that."""
    options = ["--endpoint-url", archive.options["endpoint"], "--log", "error"]
    copy = ["cp", "--concurrency", 32, "--part-size", 16, source, target]
    subprocess.run(command("s5cmd", *options, *copy), env=os.environ | archive.env, check=True)


def _rclone(archive: S3Archive, *arguments: object) -> list[str]:
    options = ["--config=", "--s3-provider=Minio", "--s3-env-auth", "--s3-no-check-bucket"]
    options += [f"--s3-endpoint={archive.options['endpoint']}", "--log-level=ERROR"]
    options += ["--s3-upload-concurrency=32", "--s3-chunk-size=16M", "--transfers=16"]
    return command("rclone", *options, *arguments)


def rclone_upload(archive: S3Archive, source: Path, key: str) -> None:
    words = _rclone(archive, "copy", source, f":s3:{archive.bucket}/{archive.prefix}{key}")
    subprocess.run(words, env=os.environ | archive.env, check=True)


@contextmanager
def mount(tool: str, archive: S3Archive, directory: Path) -> Iterator[Mount]:
    """With an empty cache on the local disk. rclone's uploads are held back, as ckptfs's are."""
    path, cache = directory / "mnt", directory / "cache"
    path.mkdir(parents=True)
    cache.mkdir()
    if tool == RCLONE:
        options = ["--vfs-cache-mode=full", "--vfs-write-back=1h", f"--cache-dir={cache}"]
        options += ["--vfs-read-chunk-streams=32", "--vfs-read-chunk-size=4M"]
        options += ["--vfs-read-ahead=256M"]
        words = _rclone(archive, "mount", f":s3:{archive.bucket}", path, *options)
    else:
        options = [f"url={archive.options['endpoint']}", "use_path_request_style"]
        options += [f"use_cache={cache}", "max_thread_count=32", "compat_dir"]
        words = command("s3fs", f"{archive.bucket}", path, "-f")
        words += ["-o", ",".join(options)]
    with (
        open(directory / "log", "wb") as log,
        subprocess.Popen(words, env=os.environ | archive.env, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(lambda: path in mountpoints() or process.poll() is not None, "it mounts")
            assert process.poll() is None, (directory / "log").read_text()
            (path / archive.prefix).mkdir(parents=True, exist_ok=True)
            yield Mount(path / archive.prefix, process.pid)
        except OSError as error:
            raise RuntimeError(f"{tool} failed:\n{(directory / 'log').read_text()}") from error
        finally:
            process.kill()
            subprocess.run(["fusermount3", "-uzq", path])
    remove_tree(directory)


def connector(archive: S3Archive) -> Any:
    """It takes its credentials from this process's environment."""
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    config = S3ClientConfig(force_path_style=True)
    return S3Checkpoint(archive.server.region, archive.options["endpoint"], config)
