"""A real Ceph on loopback: one monitor, one OSD that keeps its objects in memory, and radosgw."""

import os
import subprocess
import uuid
from pathlib import Path

from harness.s3_servers import OtherServer
from harness.system import MIB, eventually, free_port


def find_ceph() -> Path | None:
    """Debian's packages, unpacked."""
    directory = os.environ.get("CKPTFS_CEPH_DIR")
    return Path(directory) if directory else None


class Ceph(OtherServer):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.kind = "ceph"
        self._daemons: list[subprocess.Popen[bytes]] = []

    def address(self) -> tuple[int, str, str]:
        return self.port, self.access_key, self.secret_key

    def attach(self, address: tuple[int, str, str]) -> "Ceph":
        """To one that another process has started."""
        self.port, self.access_key, self.secret_key = address
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._connect()
        return self

    def start(self) -> None:
        root = find_ceph()
        assert root
        (plugins,) = root.glob("usr/lib/*/ceph/erasure-code")
        libraries = plugins.parent.parent
        monitor = f"127.0.0.1:{free_port()}"
        for part in "mon", "osd", "rgw":
            (self.directory / part).mkdir()
        (self.directory / "ceph.conf").write_text(f"""[global]
fsid = {uuid.uuid4()}
mon host = v2:{monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
# Without authentication, radosgw never connects in the default mode.
ms mon client mode = crc
erasure code dir = {plugins}
plugin dir = {plugins.parent}
osd class dir = {libraries}/rados-classes
run dir = {self.directory}
crash dir = {self.directory}
admin socket =
log file = {self.directory}/$name.log
mon cluster log file = {self.directory}/cluster.log
mon data = {self.directory}/mon
mon data avail crit = 0
paxos propose interval = 0.05
osd data = {self.directory}/osd
osd objectstore = memstore
memstore device bytes = {16384 * MIB}
osd pool default size = 1
osd pool default pg num = 4
osd crush chooseleaf type = 0
rgw data = {self.directory}/rgw
rgw frontends = beast endpoint=127.0.0.1:{self.port} tcp_nodelay=1
rgw thread pool size = 32
rgw override bucket index max shards = 1
[mon.a]
public addr = v2:{monitor}
""")
        variables = {
            "CEPH_CONF": str(self.directory / "ceph.conf"),
            "LD_LIBRARY_PATH": f"{libraries}:{plugins.parent}:{root}/lib/{libraries.name}",
            "PYTHONPATH": str(root / "usr/lib/python3/dist-packages"),
        }

        def words(line: str) -> list[str]:
            program, *arguments = line.split()
            return [str(root / "usr/bin" / program), *arguments]

        def run(line: str) -> None:
            done = subprocess.run(
                words(line), env=os.environ | variables, capture_output=True, text=True, timeout=120
            )
            assert done.returncode == 0, f"{line}: {done.stderr}"

        def serve(line: str) -> None:
            self._launch(words(line), **variables)
            assert self.process
            self._daemons.append(self.process)

        run("ceph-mon --mkfs -i a")
        serve("ceph-mon -f -i a")
        run("ceph osd create")
        run("ceph-osd --mkfs -i 0")
        serve("ceph-osd -f -i 0")
        keys = f"--access-key {self.access_key} --secret {self.secret_key}"
        run(f"radosgw-admin user create --uid test --display-name test --max-buckets 0 {keys}")
        serve("radosgw -f")
        eventually(self._is_ready, "Ceph answers", timeout=120)

    def stop(self) -> None:
        while self._daemons:
            self.process = self._daemons.pop()
            super().stop()
