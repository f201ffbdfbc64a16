"""More S3 servers on loopback: MinIO with TLS and a KMS key, Garage and SeaweedFS."""

import base64
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from harness.server import MINIO, S3Server
from harness.system import eventually, free_port

KMS_KEY = "checkpoints"


def make_certificate(directory: Path, names: str = "IP:127.0.0.1") -> tuple[Path, Path]:
    """A self-signed certificate and its key, under the file names that MinIO looks for."""
    pem, key = directory / "public.crt", directory / "private.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName={names}"]
    files = ["-keyout", str(key), "-out", str(pem)]
    subprocess.run([*command.split(), *subject, *files], check=True, capture_output=True)
    return pem, key


def find_server(program: str) -> str:
    path = shutil.which(program, path=os.environ.get("CKPTFS_SERVERS_DIR"))
    if not path:
        pytest.skip(f"no {program}: ./run test installs it where there is micromamba")
    return path


class OtherServer(S3Server):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        # The only form of keys that Garage takes.
        self.access_key, self.secret_key = "GK" + secrets.token_hex(12), secrets.token_hex(32)
        self._connect()

    def _connect(self, authority: Path | None = None) -> None:
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            verify=str(authority) if authority else True,
            config=Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1}),
        )

    def _launch(self, command: list[str], **variables: str) -> None:
        with open(self.directory / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, cwd=self.directory
            )


class SecureMinio(OtherServer):
    """Also answers at BUCKET.s3.localhost, a name that libcurl resolves to loopback itself."""

    def start(self) -> None:
        names = "IP:127.0.0.1,DNS:s3.localhost,DNS:*.s3.localhost"
        self.certificate, _ = make_certificate(self.directory, names)
        self.endpoint = f"https://127.0.0.1:{self.port}"
        self._connect(self.certificate)
        options = ["--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "."]
        self._launch(
            [str(MINIO), "server", *options, "data"],
            MINIO_ROOT_USER=self.access_key,
            MINIO_ROOT_PASSWORD=self.secret_key,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_DOMAIN="s3.localhost",
            MINIO_KMS_SECRET_KEY=f"{KMS_KEY}:{base64.b64encode(os.urandom(32)).decode()}",
        )
        eventually(self._is_ready, "MinIO answers over TLS", timeout=60)

    @property
    def env(self) -> dict[str, str]:
        return super().env | {"AWS_CA_BUNDLE": str(self.certificate)}


class Garage(OtherServer):
    def start(self) -> None:
        self.kind = "garage"
        rpc = f"127.0.0.1:{free_port()}"
        config = self.directory / "garage.toml"
        config.write_text(f"""
            metadata_dir = '{self.directory}/metadata'
            data_dir = '{self.directory}/data'
            db_engine = 'sqlite'
            replication_factor = 1
            rpc_secret = '{secrets.token_hex(32)}'
            rpc_bind_addr = '{rpc}'
            rpc_public_addr = '{rpc}'
            [s3_api]
            s3_region = '{self.region}'
            api_bind_addr = '127.0.0.1:{self.port}'
        """)
        garage = [find_server("garage"), "-c", str(config)]

        def admin(words: str, check: bool = True) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                garage + words.split(), capture_output=True, text=True, check=check
            )

        self._launch([*garage, "server"], RUST_LOG="warn")
        eventually(lambda: admin("status", check=False).returncode == 0, "Garage starts")
        admin("layout assign -z zone -c 1G " + admin("node id -q").stdout.split("@")[0])
        admin("layout apply --version 1")
        admin(f"key import --yes {self.access_key} {self.secret_key}")
        admin(f"key allow --create-bucket {self.access_key}")
        eventually(self._is_ready, "Garage answers", timeout=60)


class SeaweedFS(OtherServer):
    def start(self) -> None:
        self.kind = "seaweedfs"
        options = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3"
        options += f" -s3.port={self.port} -s3.port.grpc={free_port()} -s3.port.iceberg=0"
        options += " -master.volumeSizeLimitMB=64 -volume.max=200"
        for part in "master", "volume", "filer":
            options += f" -{part}.port={free_port()} -{part}.port.grpc={free_port()}"
        self._launch(
            [find_server("weed"), "server", *options.split()],
            TMPDIR=str(self.directory),
            WEED_MASTER_VOLUME_GROWTH_COPY_1="1",
            **self.env,
        )
        eventually(self._is_ready, "SeaweedFS answers", timeout=60)
