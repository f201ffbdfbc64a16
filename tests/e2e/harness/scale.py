"""Counting what a mount asks of its archive, and making an archive large."""

import json
import os
import time
from collections.abc import Iterable

from harness.archives import Archive, record_key
from harness.node import Node


def requests_of(node: Node) -> int:
    """To the archive, since the mount started."""
    return int(node.status()["transfer"]["requests"])


def fetched_at_rest(node: Node) -> int:
    """The bytes downloaded, once reading ahead has stopped."""
    before, now = -1, node.transferred("downloaded")
    while now != before:
        time.sleep(0.2)
        before, now = now, node.transferred("downloaded")
    return now


def clone_run(archive: Archive, run: str, names: Iterable[str]) -> None:
    """Gives an archive that holds only the top-level directory `run` more runs like it."""
    files = archive.files(run)
    records = [
        archive.read(key).decode()
        for key in archive.record_keys()
        if "/records/" in key and "/store/" not in key and key.endswith(".json")
    ]
    for name in names:
        for path, data in files.items():
            archive.write(f"{name}/{path}", data)
        for text in records:
            record = json.loads(
                text.replace(f'"{run}"', f'"{name}"').replace(f'"{run}/', f'"{name}/')
            )
            archive.write(
                record_key(record["directory"], record["name"]), json.dumps(record).encode()
            )


def requests_to_list(node: Node, run: str, checkpoints: int) -> int:
    """Mounts `node` on an empty cache, lists `run`, and loses the node again."""
    node.mount(read_only=True)
    assert len(os.listdir(node / run)) == len(node.ls(run)) == checkpoints
    requests = requests_of(node)
    node.lose()
    return requests
