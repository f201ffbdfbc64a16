"""Stores that cannot run here, imitated by a proxy in front of MinIO.

Each trait is what a provider's manual or its users report. Where they do not give the exact reply,
it is the one that S3 has for the purpose. A trait answers a request, or returns None to pass it on.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness.s3_proxy import Proxy, Reply, Request, s3_error
from harness.server import S3Server

CONDITIONS = ["if-match", "if-none-match"]

Trait = Callable[[Request], Reply | None]


def is_write(request: Request) -> bool:
    return request.command not in ("GET", "HEAD")


def is_copy(request: Request) -> bool:
    return "x-amz-copy-source" in request.headers


def is_part_copy(request: Request) -> bool:
    return is_copy(request) and "partNumber" in request.path


def is_completion(request: Request) -> bool:
    return request.command == "POST" and "uploadId" in request.path


def has(request: Request, *prefixes: str) -> bool:
    return any(name.lower().startswith(prefixes) for name in request.headers)


def refuses(wanted: Callable[[Request], bool], status: int = 501) -> Trait:
    code = "NotImplemented" if status == 501 else "InvalidArgument"
    return lambda request: s3_error(status, code) if wanted(request) else None


def ignores(*prefixes: str) -> Trait:
    def drop(request: Request) -> None:
        for name in request.headers.keys():  # noqa: SIM118, since it changes
            if is_write(request) and name.lower().startswith(prefixes):
                del request.headers[name]

    return drop


def refuses_tags(status: int) -> Trait:
    return refuses(lambda r: has(r, "x-amz-tagging") or "?tagging" in r.path, status)


def compares_quotes(request: Request) -> Reply | None:
    quoted = request.command == "PUT" and '"' in request.headers.get("if-match", "")
    return s3_error(412, "PreconditionFailed") if quoted else None


def calls_itself(name: str) -> Trait:
    def answer(request: Request) -> Reply:
        reply = request.forward()
        reply.headers["server"] = name
        return reply

    return answer


class OneWriteASecond:
    """To each key."""

    def __init__(self) -> None:
        self.refused: Counter[str] = Counter()
        self._last: dict[str, float] = {}
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> Reply | None:
        if request.command != "PUT" or "?" in request.path:
            return None
        with self._lock:
            if time.monotonic() < self._last.get(request.path, 0) + 1:
                self.refused[request.path] += 1
                return s3_error(429, "TooManyRequests")
            self._last[request.path] = time.monotonic()
        return None


PROVIDERS: dict[str, list[Trait]] = {
    "ceph": [compares_quotes, ignores("x-amz-checksum")],
    "b2": [refuses(lambda r: is_write(r) and has(r, *CONDITIONS)), refuses_tags(400)],
    "gcs": [refuses(is_part_copy, 400), refuses_tags(400), ignores(*CONDITIONS)],
    "r2": [
        refuses(lambda r: is_part_copy(r) and has(r, "x-amz-copy-source-if-match")),
        refuses(lambda r: has(r, "x-amz-checksum-type")),
        refuses_tags(501),
    ],
    "wasabi": [calls_itself("WasabiS3/7")],
    "ignores If-Match": [ignores("if-match")],
    "no copies": [refuses(is_copy)],
    "no checksums": [refuses(lambda r: has(r, "x-amz-checksum"), 400)],
    "no checksum at the end": [refuses(lambda r: is_completion(r) and has(r, "x-amz-check"), 400)],
}


class Imitation(Proxy):
    def __init__(self, server: S3Server, *traits: Trait) -> None:
        super().__init__(server.port, self._answer)
        self.traits = list(traits)
        keys = Credentials(server.access_key, server.secret_key)
        self._signer = S3SigV4Auth(keys, "s3", server.region)

    def _answer(self, request: Request) -> Reply:
        count = len(request.headers)
        for trait in self.traits:
            if reply := trait(request):
                return reply
        if len(request.headers) < count:
            self._sign_again(request)
        return request.forward()

    def _sign_again(self, request: Request) -> None:
        kept = {name: text for name, text in request.headers.items() if name.lower() != "expect"}
        signed = AWSRequest(request.command, self.endpoint + request.path, kept, data=request.body)
        self._signer.add_auth(signed)
        for name, text in signed.headers.items():
            del request.headers[name]
            request.headers[name] = text
