"""An archive as another tool sees it. Keys are relative to the archive's root."""

import hashlib
import os
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from harness.server import S3Server

RECORDS = ".ckptfs/"


def record_key(directory: str, name: str) -> str:
    folder, file = (hashlib.sha256(text.encode()).hexdigest()[:32] for text in (directory, name))
    return f"{RECORDS}records/{folder}/{file}.json"


class Archive(ABC):
    url: str  # the ARCHIVE argument of `ckptfs mount`
    options: dict[str, object]  # the other arguments that it needs
    env: dict[str, str]

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of every object, by key."""

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def all_keys(self) -> list[str]:
        return sorted(self.sizes())

    def keys_of_size(self, size: int) -> list[str]:
        """Finds a file of a size of its own, wherever it has been moved."""
        return sorted(key for key, found in self.sizes().items() if found == size)

    def keys(self, under: str = "") -> list[str]:
        """The sorted keys of the user's data below a directory, without ckptfs's own records."""
        prefix = under.rstrip("/") + "/" if under not in ("", ".") else ""
        return [k for k in self.all_keys() if k.startswith(prefix) and not k.startswith(RECORDS)]

    def record_keys(self) -> list[str]:
        return [key for key in self.all_keys() if key.startswith(RECORDS)]

    def names(self, directory: str) -> set[str]:
        """What a listing of `directory` would show."""
        return {os.path.relpath(key, directory).split("/")[0] for key in self.keys(directory)}

    def files(self, directory: str) -> dict[str, bytes]:
        """The contents of all that is below `directory`, by relative path."""
        return {os.path.relpath(key, directory): self.read(key) for key in self.keys(directory)}

    def flip_bit(self, key: str, offset: int) -> None:
        data = bytearray(self.read(key))
        data[offset] ^= 1
        self.write(key, bytes(data))


class DirectoryArchive(Archive):
    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.root = root
        self.url = str(root)
        self.options = {}
        self.env = {}

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for parent, _, names in os.walk(self.root):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    sizes[str(path.relative_to(self.root))] = path.lstat().st_size
        return sizes

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def write(self, key: str, data: bytes) -> None:
        path = self.root / key
        if path.exists():
            path.write_bytes(data)
            return
        # A new key appears whole, as in a store, since a daemon may be polling for it.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.root.with_name(f"partial-{uuid.uuid4()}")
        partial.write_bytes(data)
        partial.rename(path)

    def delete(self, key: str) -> None:
        (self.root / key).unlink()

    def flip_bit(self, key: str, offset: int) -> None:
        """Keeps the file's times, as a failing disk would, so that only a checksum can tell."""
        before = (self.root / key).stat()
        super().flip_bit(key, offset)
        os.utime(self.root / key, ns=(before.st_atime_ns, before.st_mtime_ns))


class S3Archive(Archive):
    """A prefix in a new bucket, reached through boto3."""

    def __init__(self, server: S3Server, prefix: str = "team/project") -> None:
        self.server = server
        self.client = server.client
        self.bucket = server.new_bucket()
        self.prefix = prefix + "/" if prefix else ""
        self.url = f"s3://{self.bucket}/{prefix}"
        self.options = {"endpoint": server.endpoint}
        self.env = server.env

    def sizes(self) -> dict[str, int]:
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=self.prefix
        )
        objects = (entry for page in pages for entry in page.get("Contents", []))
        return {entry["Key"].removeprefix(self.prefix): entry["Size"] for entry in objects}

    def read(self, key: str) -> bytes:
        reply = self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)
        return bytes(reply["Body"].read())

    def write(self, key: str, data: bytes) -> None:
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data)

    def delete(self, key: str) -> None:
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def keep_versions(self) -> None:
        enabled = {"Status": "Enabled"}
        self.client.put_bucket_versioning(Bucket=self.bucket, VersioningConfiguration=enabled)
