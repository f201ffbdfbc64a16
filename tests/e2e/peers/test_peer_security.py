"""What a daemon's port gives to strangers, and to a peer that misbehaves."""

import asyncio
import errno
import http.client
import json
import os
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from harness.jobs import join, peers_of
from harness.simulated_peers import Key, SimulatedJob, file_json, tls_context
from harness.system import eventually

SECRET = b"the weights"
LOOK = json.dumps({"verb": "look", "path": "run/file"})


def listening_ports(node):
    sockets = {os.readlink(fd) for fd in Path(f"/proc/{node.pid}/fd").iterdir() if fd.exists()}
    tables = (Path(f"/proc/{node.pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    listening = (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets)
    return [int(row[1].split(":")[1], 16) for row in listening]


def post(node, key, body=LOOK, headers=(), path="/v1"):
    host, port = peers_of(node)["address"].split(":")
    connection = http.client.HTTPSConnection(host, int(port), timeout=10, context=tls_context(key))
    try:
        connection.request("POST", path, body, dict(headers))
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def as_peer(node, scratch, action, job="job"):
    """Runs `action` with a simulated rank 1, and then ends the job."""

    async def run():
        async with SimulatedJob(node, 2, scratch, job) as (peer,):
            await action(peer)

    asyncio.run(run())
    join([node])


def test_only_peers_open_a_port_and_only_during_their_job(new_job):
    nodes = new_job(2)
    assert [listening_ports(node) for node in nodes] == [[], []]
    join(nodes, "second", peers=True)
    assert [len(listening_ports(node)) for node in nodes] == [1, 1]
    assert "PRIVATE KEY" not in json.dumps(nodes[0].status()) + nodes[0].log()
    assert not any(b"PRIVATE" in nodes[0].archive.read(k) for k in nodes[0].archive.record_keys())
    join(nodes, "third")
    eventually(lambda: [listening_ports(node) for node in nodes] == [[], []], "the ports close")


def test_a_client_without_the_jobs_key_gets_nothing(mount, scratch):
    (mount / "run").mkdir()
    (mount / "run/file").write_bytes(SECRET)
    keys = {}

    async def remember(peer):
        keys["past"] = peer.key
        assert (await peer.ask("look", path="run/file"))["file"]["size"] == len(SECRET)

    async def try_keys(peer):
        assert (await asyncio.to_thread(post, mount, peer.key))[0] == 200
        for key in None, Key(scratch / "stranger.pem"), keys["past"]:
            refusal = await asyncio.to_thread(post, mount, key)
            assert refusal == (403, b"it does not know this node's key")
        with socket.create_connection(("127.0.0.1", listening_ports(mount)[0]), 10) as plain:
            plain.sendall(b"POST /v1 HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
            try:
                assert b"HTTP" not in plain.recv(4096)
            except ConnectionResetError:
                assert plain.fileno() >= 0

    as_peer(mount, scratch, remember, "first")
    as_peer(mount, scratch, try_keys, "second")


def test_a_peer_reaches_nothing_outside_the_run(mount, scratch):
    outside = scratch / "outside"
    for top in outside, mount / "other":
        top.mkdir()
        (top / "secret").write_bytes(SECRET)
    (mount / "run").mkdir()
    (mount / "run/mine").write_bytes(b"x")
    (mount / "run/near").symlink_to("../other")
    (mount / "run/far").symlink_to(outside)
    (mount / "run/direct").symlink_to(outside / "secret")
    places = ["other", "run/../other", "run/near", "run/far", "run/made", str(outside), "run2"]
    before = [os.stat(top / "secret") for top in (outside, mount / "other")]

    def change(kind, path, **fields):
        return {"type": kind, "id": os.urandom(16).hex(), "origin": 1, "path": path, **fields}

    async def escape(peer):
        link = file_json("run/made", 1, mode=0o120777, target=str(outside))
        assert (await peer.ask("make", file=link))["error"] == 0
        for place in places:
            secret, new = f"{place}/secret", f"{place}/new"
            wanted = file_json(secret, 0, size=len(SECRET), mtime=before[0].st_mtime_ns)
            attempts = [
                ("look", {"path": secret}),
                ("list", {"path": place}),
                ("read", {"file": wanted, "offset": 0, "length": len(SECRET)}),
                ("make", {"file": file_json(new, 1, mode=0o40755)}),
                ("change", {"change": change("unlink", secret)}),
                ("change", {"change": change("attributes", secret, mode=0)}),
                ("change", {"change": change("rename", secret, to="run/got", parents=[])}),
                ("change", {"change": change("rename", "run/mine", to=new, parents=[])}),
            ]
            for verb, fields in attempts:
                reply = await peer.ask(verb, **fields)
                assert reply["error"] != 0 and not {"file", "names"} & reply.keys(), (verb, place)
            pointer = file_json(f"{place}/latest", 1, size=1, text="eA==")
            await peer.ask("report", path=pointer["path"], files=[pointer], whole=True)
        direct = file_json("run/direct", 0, size=len(SECRET), mtime=before[0].st_mtime_ns)
        assert (await peer.ask("read", file=direct, offset=0, length=4))["error"] != 0
        await peer.ask("change", change=change("attributes", "run/direct", mode=0, mtime=5))

        setuid = file_json("run/tool", 1, mode=0o104755, text="")
        await peer.ask("report", path="run/tool", files=[setuid], whole=True)
        shown = await asyncio.to_thread(os.stat, mount / "run/tool")
        assert stat.S_IMODE(shown.st_mode) == 0o755

    as_peer(mount, scratch, escape)
    for top, was in zip((outside, mount / "other"), before, strict=True):
        now = os.stat(top / "secret")
        assert (os.listdir(top), now.st_mode, now.st_mtime) == (
            ["secret"],
            was.st_mode,
            was.st_mtime,
        )


def test_oversized_and_malformed_messages_are_refused(mount, scratch):
    async def misbehave(peer):
        async def status(*arguments, **options):
            return (await asyncio.to_thread(post, mount, peer.key, *arguments, **options))[0]

        # Only the header is sent, so the refusal cannot have waited for the body.
        assert await status(None, {"Content-Length": str(1 << 40)}) == 413
        assert await status(path="/v2") == 404
        for body in (
            "",
            "[]",
            "{",
            "[" * 100_000,
            '{"a":"\\u0000"}',
            '{"a":[' + "{}," * 2**21 + "0]}",
        ):
            assert await status(body) == 400
        others_file = file_json("run/file", 0)
        for verb, fields in [
            ("dance", {}),
            ("look", {"path": 7}),
            ("look", {"path": "run/" + "a/" * 500 + "b"}),
            ("make", {"file": file_json("run/fifo", 1, mode=0o10644)}),
            ("change", {"change": {"type": "unlink"}}),
            ("report", {"path": "run", "files": [file_json("run/a", 1)] * 1025}),
            ("report", {"path": "run/file", "files": [others_file]}),
            ("read", {"file": others_file | {"size": 1 << 40}, "offset": 0, "length": 1 << 39}),
        ]:
            assert (await peer.ask(verb, **fields))["error"] == errno.EPROTO, fields
        assert (await peer.ask("list", path="run"))["names"] == []

    as_peer(mount, scratch, misbehave)


@pytest.mark.root
def test_modes_and_owners_hold_across_nodes(new_job):
    nodes = new_job(3, peers=True, allow_other=True)
    for node in nodes:
        (node / "run").chmod(0o1777)

    def shell(user, node, script):
        result = subprocess.run(
            ["sh", "-ec", script], cwd=node / "run", user=user, group=user, extra_groups=[]
        )
        return result.returncode == 0

    assert shell(1001, nodes[1], "mkdir -m 755 own; seq 9999 >own/open; umask 77; seq 9 >own/shut")
    for node in nodes:
        owners = {(p.stat().st_uid, p.stat().st_gid) for p in (node / "run").rglob("*")}
        assert owners == {(1001, 1001)}
        assert shell(1002, node, "cat own/open >/dev/null")
        for refused in "cat own/shut", ": >own/open", ": >own/new", "rm own/open", "mv own mine":
            assert not shell(1002, node, refused)
    assert shell(1001, nodes[2], "chmod 644 own/shut")
    assert all(shell(1002, node, "cat own/shut >/dev/null") for node in nodes)
