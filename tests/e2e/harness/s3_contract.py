"""Runs tests/unit/store/test_contract.c against a server."""

import os
import re
import ssl
import subprocess

import pytest

from harness.s3_proxy import Proxy, Request, Rule
from harness.server import S3Server
from harness.system import BUILD_DIR

CONTRACT = BUILD_DIR / "tests/unit/store_test_contract"


class Contract:
    """Runs the contract tests that match a pattern; keywords are environment variables."""

    def __init__(self, server: S3Server) -> None:
        if not CONTRACT.exists():
            pytest.skip(f"{CONTRACT} is not built: configure with -DBUILD_TESTING=ON")
        self.server = server
        self.bucket = server.new_bucket()

    def run(
        self, pattern: str, endpoint: str | None, variables: dict[str, str]
    ) -> subprocess.CompletedProcess[str]:
        env = os.environ | self.server.env
        env["CKPTFS_TEST_S3_ENDPOINT"] = endpoint or self.server.endpoint
        env["CKPTFS_TEST_S3_BUCKET"] = self.bucket
        return subprocess.run(
            [CONTRACT, "s3", pattern],
            env=env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def passes(self, pattern: str, endpoint: str | None = None, **variables: str) -> str:
        done = self.run(pattern, endpoint, variables)
        assert done.returncode == 0, done.stdout
        assert "[       OK ]" in done.stdout
        return done.stdout

    def failure(self, pattern: str, endpoint: str | None = None, **variables: str) -> str:
        """The first failed call, as "ERRNO: message"."""
        output = self.run(pattern, endpoint, variables).stdout
        assert self.server.secret_key not in output
        found = re.search(r" gave (E\w+), not \w+: (.*)", output)
        assert found, output
        return f"{found[1]}: {found[2]}"

    def gives_up(self, pattern: str, endpoint: str) -> str:
        """The message of a call that keeps trying until the store's patience runs out."""
        failure = self.failure(pattern, endpoint, CKPTFS_TEST_TIMEOUT="1")
        assert failure.startswith("ETIMEDOUT"), failure
        return failure

    def proxy(self, rule: Rule = Request.forward, tls: ssl.SSLContext | None = None) -> Proxy:
        return Proxy(self.server.port, rule, tls)
