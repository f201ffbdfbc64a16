"""A loopback proxy in front of an S3 server, which injects faults and can add TLS."""

import http.client
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)  # by lower-case name
    cut: bool = False  # hang up halfway through the body


def s3_error(status: int, code: str, **headers: str) -> Reply:
    body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
    return Reply(status, body, {name.replace("_", "-"): text for name, text in headers.items()})


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Proxy"
    body: bytes

    def forward(self) -> Reply:
        """The real server's reply. Host is passed on unchanged, so the signature holds."""
        headers = {name: text for name, text in self.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, self.body or None, headers)
            reply = upstream.getresponse()
            kept = {name.lower(): text for name, text in reply.getheaders()}
            for name in ("transfer-encoding", "connection"):
                kept.pop(name, None)
            return Reply(reply.status, reply.read(), kept)

    def forward_headers(self) -> None:
        """The real server meets a client that dies before the first byte of its body."""
        lines = [f"{name}: {text}" for name, text in self.headers.items()]
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            upstream.sendall("\r\n".join([self.requestline, *lines, "", ""]).encode())
            upstream.shutdown(socket.SHUT_WR)
            while upstream.recv(4096):
                pass

    def stall(self) -> None:
        """Says nothing until the client hangs up."""
        self.rfile.read(1)

    def serve(self) -> None:
        length = int(self.headers.get("content-length", 0))
        self.body = self.rfile.read(length)
        reply = self.server.rule(self) if len(self.body) == length else None
        if reply is None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        defaults = {"date": formatdate(usegmt=True), "content-length": str(len(reply.body))}
        for name, text in (defaults | reply.headers).items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)
        self.close_connection = reply.cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self) -> None:
        self.server.connections += 1
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass


Rule = Callable[[Request], Reply | None]


class Proxy(ThreadingHTTPServer):
    """Answers each request as `rule` says; None resets the connection."""

    request_queue_size = 64

    def __init__(self, upstream: int, rule: Rule, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.upstream = upstream
        self.rule = rule
        self.connections = 0
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
