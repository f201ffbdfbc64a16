"""A loopback proxy that behaves like a distant store: slow to answer, and slow per connection.

It runs as a process of its own, and splices, so no byte passes through Python.
"""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

FIRST_BYTE = 0.030
CONNECTION_RATE = 10e6
LINK_RATE = 200e6
CHUNK = 128 << 10
# Credit that an idle sender keeps, so that oversleeping does not lower the rate.
SLACK = 0.005


class Wire:
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.booked = 0.0
        self.lock = threading.Lock()

    def book(self, size: int) -> float:
        """When so many more bytes will have passed."""
        with self.lock:
            self.booked = max(self.booked, time.monotonic() - SLACK) + size / self.rate
            return self.booked


def pump(
    source: socket.socket, sink: socket.socket, link: Wire, asked: threading.Event, answers: bool
) -> None:
    connection = Wire(CONNECTION_RATE)
    out_of, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2 * CHUNK)
    with suppress(OSError):
        while size := os.splice(source.fileno(), into, CHUNK):
            if answers and asked.is_set():
                asked.clear()
                time.sleep(FIRST_BYTE)
            time.sleep(max(0, max(connection.book(size), link.book(size)) - time.monotonic()))
            if not answers:
                asked.set()
            while size:
                size -= os.splice(out_of, sink.fileno(), size)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out_of)
    os.close(into)


def relay(client: socket.socket, port: int, up: Wire, down: Wire) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asked = threading.Event()
        replies = threading.Thread(target=pump, args=(server, client, down, asked, True))
        replies.start()
        pump(client, server, up, asked, False)
        replies.join()


def serve(port: int, rate: float) -> None:
    up, down = Wire(rate), Wire(rate)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=relay, args=(listener.accept()[0], port, up, down)).start()


@contextmanager
def start(port: int, rate: float = LINK_RATE) -> Iterator[str]:
    """Gives an endpoint that leads to the server on `port`."""
    command = [sys.executable, __file__, str(port), str(rate)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
