"""Nodes in network namespaces of their own, joined by a bridge that leads nowhere else."""

import os
import subprocess
from contextlib import ExitStack

from harness.node import Node
from harness.system import eventually


class Network(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._switch = self._new_namespace()
        self._ports: dict[Node, str] = {}
        self._ip(self._switch, "link add bridge0 up type bridge")

    def _new_namespace(self) -> int:
        """The id of a process that holds it."""
        holder = self.enter_context(
            subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        )
        ours = os.readlink("/proc/self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours, "it has a namespace")
        return holder.pid

    @staticmethod
    def _inside(namespace: int) -> list[str]:
        return ["nsenter", "--target", str(namespace), "--net"]

    def _ip(self, namespace: int, words: str) -> None:
        subprocess.run([*self._inside(namespace), "ip", *words.split()], check=True)

    def add(self, node: Node) -> Node:
        """Before it is mounted. Its interface is eth0, and its archive must be a directory."""
        host = self._new_namespace()
        port = self._ports[node] = f"port{len(self._ports)}"
        node.launcher = self._inside(host)
        node.peer_address = f"10.0.0.{len(self._ports)}"
        self._ip(self._switch, f"link add {port} type veth peer name eth0 netns {host}")
        self._ip(host, f"address add {node.peer_address}/24 dev eth0")
        self._ip(host, "link set eth0 up")
        self._ip(host, "link set lo up")
        self._ip(self._switch, f"link set {port} up")
        self.mend(node)
        return node

    def cut(self, node: Node) -> None:
        """Its packets vanish, and it is not told."""
        self._ip(self._switch, f"link set {self._ports[node]} nomaster")

    def mend(self, node: Node) -> None:
        self._ip(self._switch, f"link set {self._ports[node]} master bridge0")
