"""A loopback proxy that behaves like a distant store: slow to answer, and slow per connection.

It runs as a process of its own, and splices, so no byte passes through Python.
"""

import fcntl
import itertools
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

LINK_RATE = 200e6
STALL = 5
CHUNK = 128 << 10
# Credit that an idle sender keeps, so that oversleeping does not lower the rate.
SLACK = 0.005


class Shape(NamedTuple):
    first_byte: float = 0.030
    connection_rate: float = 10e6
    link_rate: float = LINK_RATE
    stall_every: float = 0  # one reply in so many is held back for STALL seconds


SLOW = Shape()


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


class Link:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.up, self.down = Wire(shape.link_rate), Wire(shape.link_rate)
        self.replies = itertools.count(random.randrange(1000))

    def delay(self) -> float:
        every = self.shape.stall_every
        return STALL if every and next(self.replies) % every == 0 else self.shape.first_byte


def pump(
    source: socket.socket, sink: socket.socket, link: Link, asked: threading.Event, answers: bool
) -> None:
    wires = Wire(link.shape.connection_rate), link.down if answers else link.up
    out_of, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2 * CHUNK)
    with suppress(OSError):
        while size := os.splice(source.fileno(), into, CHUNK):
            if answers and asked.is_set():
                asked.clear()
                time.sleep(link.delay())
            time.sleep(max(0, max(wire.book(size) for wire in wires) - time.monotonic()))
            if not answers:
                asked.set()
            while size:
                size -= os.splice(out_of, sink.fileno(), size)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out_of)
    os.close(into)


def relay(client: socket.socket, port: int, link: Link) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asked = threading.Event()
        replies = threading.Thread(target=pump, args=(server, client, link, asked, True))
        replies.start()
        pump(client, server, link, asked, False)
        replies.join()


def serve(port: int, link: Link) -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=relay, args=(listener.accept()[0], port, link)).start()


@contextmanager
def start(port: int, shape: Shape = SLOW) -> Iterator[str]:
    """Gives an endpoint that leads to the server on `port`."""
    command = [sys.executable, __file__, str(port), *map(str, shape)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    serve(int(sys.argv[1]), Link(Shape(*map(float, sys.argv[2:]))))
