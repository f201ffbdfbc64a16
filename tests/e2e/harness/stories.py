"""The stories that the sweeps of crashes and of disk faults tell.

Each story prepares a mount and then does one thing. It names the saves that are there before and
after. Once the work is finished, the archive must hold exactly the result.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from harness.archives import S3Archive
from harness.checkpoints import Files, noise, read_files, torch_bytes, trainer_files
from harness.model import group_saves, write_save
from harness.node import Node
from harness.system import KIB, MIB


def short_save(step, size=256 * KIB):
    """The least that is a Trainer checkpoint, since each file repeats the same steps."""
    files = trainer_files(step, size)
    return {
        name: files[name] for name in ("model.safetensors", "optimizer.pt", "trainer_state.json")
    }


ONE, TWO, NEW = short_save(1, 5 * MIB), short_save(2), short_save(3)
MULTIPART = short_save(4, 17 * MIB)
LOG, NEW_LOG = {"": noise(99 * KIB, 1)}, {"": noise(99 * KIB, 2)}
LAST, NEW_LAST = {"": torch_bytes(seed=1)}, {"": torch_bytes(seed=2)}

Tree = dict[str, Files]  # by name in the run


@dataclass
class Story:
    before: Tree
    act: Callable[[Node], object]
    after: Tree
    evict: str | None = None  # first
    also_writes: tuple[bytes, ...] = ()
    reads_archive: bool = False


def put(node, name, files):
    if name.startswith("checkpoint-"):
        write_save(node / "run" / name, files)
    else:
        (node / "run" / name).write_bytes(files[""])


def rotate(node, old, new, files):
    os.replace(node / "run" / old, node / "run" / new)
    put(node, old, files)


def fetch(node):
    """Unlike read_files(), os.listdir() does not take an error for an empty directory."""
    save = node / "run/checkpoint-1"
    if {name: (save / name).read_bytes() for name in os.listdir(save)} != ONE:
        raise ValueError("a read gave wrong bytes")


def tear_and_resume(node):
    put(node, "checkpoint-2", {"optimizer.pt": NEW["optimizer.pt"][:99]})
    node.latest("run")


BOTH = {"checkpoint-1": ONE, "checkpoint-2": TWO}
STORIES = {
    "save-and-evict": Story(
        {"checkpoint-2": TWO},
        lambda node: put(node, "checkpoint-4", MULTIPART),
        {"checkpoint-2": TWO, "checkpoint-4": MULTIPART},
    ),
    "overwrite": Story(
        {"checkpoint-2": TWO}, lambda node: put(node, "checkpoint-2", NEW), {"checkpoint-2": NEW}
    ),
    "fetch": Story(BOTH, fetch, BOTH, reads_archive=True),
    "rename": Story(
        BOTH,
        lambda node: os.rename(node / "run/checkpoint-1", node / "run/checkpoint-0"),
        {"checkpoint-0": ONE, "checkpoint-2": TWO},
    ),
    "delete": Story(
        BOTH,
        lambda node: node.do("rm", "run/checkpoint-1"),
        {"checkpoint-2": TWO},
        reads_archive=True,
    ),
    "rotate-save": Story(
        {"last.pt": LAST},
        lambda node: rotate(node, "last.pt", "previous.pt", NEW_LAST),
        {"previous.pt": LAST, "last.pt": NEW_LAST},
        evict="last.pt",
    ),
    "rotate-log": Story(
        {"log": LOG},
        lambda node: rotate(node, "log", "log.old", NEW_LOG),
        {"log.old": LOG, "log": NEW_LOG},
        evict="log",
    ),
    "set-aside": Story(
        {"checkpoint-2": TWO},
        tear_and_resume,
        {"checkpoint-2": TWO},
        also_writes=(NEW["optimizer.pt"],),
        reads_archive=True,
    ),
}


def saves_in(node):
    return {
        path.removeprefix("run/"): files
        for path, files in group_saves(read_files(node.path)).items()
    }


def check_promises(story, seen, where, has_loose_writes, excused=()):
    for name, files in seen.items():
        # A loose file is as its writer left it, like any file on a local disk.
        if not (has_loose_writes and name == "log"):
            known = (story.before.get(name), story.after.get(name))
            assert files in known, f"{where}, {name} is not a whole save"
    for name, files in story.before.items():
        successor = story.after.get(name)
        if files in story.after.values() and name not in excused:
            assert files in seen.values(), f"{where}, {name} is lost"
        elif successor:
            assert name in seen, f"{where}, {name} is lost"


def finish(story, node):
    seen = saves_in(node)
    for name in seen.keys() - story.after.keys():
        shutil.rmtree(node / "run" / name)
    for name, files in story.after.items():
        if seen.get(name) != files:
            put(node, name, files)
    node.wait()


def is_open(archive, upload):
    try:
        archive.client.list_parts(
            Bucket=archive.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
        )
    except archive.client.exceptions.ClientError as error:
        if error.response["Error"]["Code"] == "NoSuchUpload":
            return False
        raise
    return True


def unfinished_uploads(archive):
    if isinstance(archive, S3Archive):
        # MinIO lists the uploads of other buckets too.
        uploads = archive.client.list_multipart_uploads(Bucket=archive.bucket).get("Uploads", [])
        return [upload for upload in uploads if is_open(archive, upload)]
    return [key for key in archive.record_keys() if "/store/uploads/" in key]


def prepare(story, node, **options):
    node.mount(keep=1, trash=0, settle=0.05, **options)
    (node / "run").mkdir()
    for name, files in story.before.items():
        put(node, name, files)
        node.wait()
    if story.evict:
        node.do("evict", f"run/{story.evict}")


def check_archive(story, archive):
    stored = group_saves(archive.files("."))
    assert stored == {f"run/{name}": files for name, files in story.after.items()}
    assert not [key for key in archive.record_keys() if "/data/" in key]
    assert not unfinished_uploads(archive)
