"""One loopback server that plays STS, a container's agent and instance metadata."""

import json
import threading
import time
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import parse_qsl

import boto3

from harness.s3_proxy import Proxy, Reply, Request, s3_error
from harness.server import S3Server

ROLE = "arn:aws:iam::123456789012:role/trainer"
ROLES_PATH = "/latest/meta-data/iam/security-credentials/"


class Issuer:
    """Hands out MinIO's temporary keys. `gate`, in front of MinIO, refuses expired ones."""

    def __init__(self, server: S3Server, token_file: Path) -> None:
        self.token_file = token_file
        self.lifetime = 3600.0
        self.failure: Reply | None = None
        self.forms: list[dict[str, str]] = []
        self.expiry: dict[str, float] = {}  # by session token
        self.refusals = 0
        self._lock = threading.Lock()
        self._sts = boto3.client(
            "sts",
            endpoint_url=server.endpoint,
            region_name=server.region,
            aws_access_key_id=server.access_key,
            aws_secret_access_key=server.secret_key,
        )
        self.service = Proxy(server.port, self._answer)
        self.gate = Proxy(server.port, self.admit)

    def close(self) -> None:
        self.service.__exit__()
        self.gate.__exit__()

    def issue(self, token_name: str = "SessionToken") -> dict[str, str]:
        keys = self._sts.assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]
        with self._lock:
            expiry = self.expiry[keys["SessionToken"]] = int(time.time() + self.lifetime)
        return {
            "AccessKeyId": keys["AccessKeyId"],
            "SecretAccessKey": keys["SecretAccessKey"],
            token_name: keys["SessionToken"],
            "Expiration": datetime.fromtimestamp(expiry, timezone.utc).isoformat(),
        }

    def expire_all(self) -> None:
        with self._lock:
            self.expiry = dict.fromkeys(self.expiry, 0)

    def admit(self, request: Request) -> Reply:
        if time.time() < self.expiry.get(request.headers["x-amz-security-token"], 0):
            return request.forward()
        self.refusals += 1
        return s3_error(400, "ExpiredToken")

    def _answer(self, request: Request) -> Reply:
        if self.failure:
            return self.failure
        if request.command == "POST":
            return self._as_sts(request)
        if request.path.startswith("/latest/"):
            return self._as_instance(request)
        if request.headers["authorization"] != self.token_file.read_text().strip():
            return Reply(401)
        return Reply(200, json.dumps(self.issue("Token")).encode())

    def _as_sts(self, request: Request) -> Reply:
        form = dict(parse_qsl(request.body.decode()))
        self.forms.append(form | {"signer": request.headers.get("authorization", "")})
        action, token = form["Action"], form.get("WebIdentityToken")
        if action != "AssumeRole" and token != self.token_file.read_text().strip():
            error = s3_error(400, "InvalidIdentityToken").body
            return Reply(400, b"<ErrorResponse>" + error + b"</ErrorResponse>")
        keys = "".join(f"<{name}>{text}</{name}>" for name, text in self.issue().items())
        result = f"<{action}Result><Credentials>{keys}</Credentials></{action}Result>"
        return Reply(200, f"<{action}Response>{result}</{action}Response>".encode())

    def _as_instance(self, request: Request) -> Reply:
        if (request.command, request.path) == ("PUT", "/latest/api/token"):
            asks_for_time = "x-aws-ec2-metadata-token-ttl-seconds" in request.headers
            return Reply(200, b"session") if asks_for_time else Reply(400)
        if request.headers["x-aws-ec2-metadata-token"] != "session":
            return Reply(401)
        if request.path == ROLES_PATH + "trainer":
            return Reply(200, json.dumps(self.issue("Token")).encode())
        return Reply(200, b"trainer") if request.path == ROLES_PATH else Reply(404)
