"""Nodes that enrol in a real rank 0's job and speak the peers' protocol, but have no daemon."""

import asyncio
import base64
import hashlib
import json
import secrets
import ssl
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.jobs import join_as, peer_flags, together
from harness.node import Node, Result
from harness.system import eventually

Json = dict[str, Any]
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
EAGAIN = 11


class Key:
    def __init__(self, path: Path) -> None:
        self.path = path
        words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=peer"
        command = ["openssl", *words.split(), "-pubkey", "-keyout", "-"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        path.write_text(text)
        public = base64.b64decode(text.split("PUBLIC KEY-----")[1].split("-----")[0])
        self.fingerprint = base64.b64encode(hashlib.sha256(public).digest()).decode()


def tls_context(key: Key | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if key:
        context.load_cert_chain(key.path)
    return context


def file_json(path: str, owner: int, **fields: object) -> Json:
    plain = {"mode": 0o100644, "uid": 0, "gid": 0, "mtime": 1, "size": 0}
    return {"path": path, "owner": owner, **plain, **fields}


class SimulatedPeer:
    def __init__(self, rank: int, key: Key) -> None:
        self.rank = rank
        self.key = key
        self.address = ""  # rank 0's
        self.standing: Json = {"epoch": "", "heard": 0, "position": 0}
        self._context = tls_context(key)
        self._idle: list[Connection] = []

    async def post(self, body: bytes) -> tuple[int, bytes]:
        host, port = self.address.split(":")
        reader, writer = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection(host, int(port), ssl=self._context)
        )
        writer.write(
            b"POST /v1 HTTP/1.1\r\nHost: peer\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        self._idle.append((reader, writer))
        return int(head.split()[1]), reply

    async def ask(self, verb: str, **fields: object) -> Json:
        """Asks again while rank 0 says to, as a daemon does."""
        while True:
            _, body = await self.post(json.dumps({"verb": verb} | self.standing | fields).encode())
            reply: Json = json.loads(body)
            if "epoch" in reply:
                self.standing = {
                    "epoch": reply["epoch"],
                    "heard": max(reply["now"], self.standing["heard"]),
                    "position": max(reply["position"], self.standing["position"]),
                }
            if reply["error"] != EAGAIN:
                return reply
            await asyncio.sleep(0.05)

    async def listen(self) -> None:
        board = 0
        while True:
            board = (await self.ask("listen", board=board))["board"]

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def enrol(node: Node, peers: Sequence[SimulatedPeer], job: str) -> None:
    """Answers the roll call that `node` has begun as rank 0."""
    archive = node.archive

    def own_enrolment() -> list[str]:
        return [key for key in archive.record_keys() if key.endswith("/0.json")]

    (key,) = eventually(own_enrolment, f"rank 0 calls the roll of {job}")
    model = json.loads(archive.read(key))

    def write(peer: SimulatedPeer) -> None:
        peer.address = model["peer"]["address"]
        names = {"node": f"simulated{peer.rank}", "writer": secrets.token_hex(16)}
        own = names | {"address": "127.0.0.1:1", "key": peer.key.fingerprint}
        enrolment = model | names | {"ready": True, "peer": own, "past_job": "", "past_saves": []}
        archive.write(key.replace("/0.json", f"/{peer.rank}.json"), json.dumps(enrolment).encode())

    together(write, peers)


class SimulatedJob:
    """`async with` it, to have `node` as rank 0 of `size` nodes on MOUNT/run."""

    def __init__(self, node: Node, size: int, directory: Path, job: str = "job") -> None:
        self.node, self.job = node, job
        keys = together(lambda rank: Key(directory / f"{job}-{rank}.pem"), range(1, size))
        self.peers = [SimulatedPeer(rank, key) for rank, key in enumerate(keys, 1)]
        self._listening: list[asyncio.Task[None]] = []

    def _join(self) -> Result:
        flags = peer_flags(self.node, timeout=80)
        return join_as(self.node, 0, len(self.peers) + 1, *flags, job=self.job)

    async def __aenter__(self) -> list[SimulatedPeer]:
        with ThreadPoolExecutor(1) as pool:
            joined = asyncio.wrap_future(pool.submit(self._join))
            enrol(self.node, self.peers, self.job)
            for peer in self.peers:
                await peer.ask("sync")
                self._listening.append(asyncio.create_task(peer.listen()))
            result = await joined
        assert result.returncode == 0, result.stderr
        return self.peers

    async def __aexit__(self, *_: object) -> None:
        for task in self._listening:
            task.cancel()
        await asyncio.gather(*self._listening, return_exceptions=True)
        for peer in self.peers:
            peer.close()


async def simulate_save(node: Node, peers: Sequence[SimulatedPeer], name: str) -> int:
    """The requests of a daemon under DCP's calls. Returns how many files rank 0 then lists."""
    directory = f"run/{name}"

    async def write(peer: SimulatedPeer) -> None:
        shard = f"{directory}/__{peer.rank}_0.distcp"
        await peer.ask("look", path=directory)
        await peer.ask("make", file=file_json(directory, peer.rank, mode=0o40755))
        for path in directory, directory, f"{directory}/.metadata", directory, shard:
            await peer.ask("look", path=path)
        files = [file_json(shard, peer.rank, size=1 << 30, stamp=1)]
        assert (await peer.ask("report", path=shard, files=files, whole=True))["error"] == 0

    await asyncio.gather(*map(write, peers))
    return await asyncio.to_thread(lambda: len(list((node / directory).iterdir())))
