"""ckptfs export from and to a mount, and while other things happen."""

import os
import shutil
import signal
import subprocess
import termios
from contextlib import ExitStack

import numpy as np
import pytest

from harness.checkpoints import write_files
from harness.node import SANITIZER_ENV, ckptfs
from harness.scenes import BLOCK, OVERHEAD, listing
from harness.system import BINARY, eventually
from harness.tensors import assert_exported, random_array, save_dcp, split, torch_save

RANKS = 2
WEIGHTS = random_array(BLOCK // 4)


@pytest.mark.both_archives
def test_only_the_weights_of_archived_dcp_are_fetched(mount):
    weights = random_array(4 * RANKS, BLOCK // 4 - 1000)
    boxes = split(weights.shape, RANKS)
    keys = [("model", "w"), ("optim", "exp_avg"), ("optim", "exp_avg_sq")]
    save_dcp(mount / "run/step-1", dict.fromkeys(keys, (weights, boxes)))
    mount.wait("run", archived=True)
    mount.replace()

    ckptfs("export", "--list", mount / "run/step-1")
    assert mount.transferred("downloaded") < OVERHEAD
    (mount / "run/weights").mkdir()
    ckptfs("export", mount / "run/step-1", mount / "run/weights")
    assert weights.nbytes < mount.transferred("downloaded") < 4 * RANKS * BLOCK + OVERHEAD
    assert_exported(mount / "run/weights", {"w": weights})


def test_only_the_weights_of_an_archived_torch_file_are_fetched(mount, scratch):
    weights = random_array(3 * BLOCK // 4 - 1000)
    moments = [np.zeros(BLOCK // 4, "float32")] * 6
    (mount / "step-1.pt").write_bytes(torch_save({"model": {"w": weights}, "optimizer": moments}))
    mount.wait(archived=True)
    mount.replace()
    ckptfs("export", mount / "step-1.pt", scratch / "out", "--dtype", "fp16")
    # The zip's directory is in the last block.
    assert weights.nbytes < mount.transferred("downloaded") < 4 * BLOCK + OVERHEAD
    assert_exported(scratch / "out", {"w": weights.astype("float16")})


class HeldExport:
    """An export that has created its files, and is held as it first draws its progress."""

    def __init__(self, source, output):
        self.master, self.terminal = os.openpty()
        termios.tcflow(self.terminal, termios.TCOOFF)
        self.process = subprocess.Popen(
            [BINARY, "export", source, output],
            stderr=self.terminal,
            env=os.environ | SANITIZER_ENV,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def finish(self):
        """Its exit status and what it printed."""
        termios.tcflow(self.terminal, termios.TCOON)
        status = self.process.wait(60)
        text = b""
        while status and not text.endswith(b"\n"):
            text += os.read(self.master, 4096)
        return status, text.decode()

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def source(scratch):
    write_files(scratch / "in", {"model.pt": torch_save({"w": WEIGHTS}), "config.json": b"{}"})
    return scratch / "in"


@pytest.fixture
def hold(source):
    with ExitStack() as cleanup:

        def start(output):
            export = HeldExport(source, output)
            cleanup.callback(os.close, export.master)
            cleanup.callback(os.close, export.terminal)
            cleanup.callback(export.kill)
            eventually(lambda: list(output.parent.glob(".export-*/config.json")), "it has begun")
            return export

        yield start


def test_a_killed_export_is_never_archived_and_the_next_removes_it(mount, archive, source, hold):
    hold(mount / "run/weights/best").kill()
    mount.wait(archived=True)
    assert archive.keys() == []

    ckptfs("export", source, mount / "run/weights/best")
    assert listing(mount / "run/weights") == {"best"}
    mount.wait()
    assert archive.names("run/weights/best") == {"config.json", "model.safetensors"}
    mount.replace()
    assert_exported(mount / "run/weights/best", {"w": WEIGHTS})


def test_of_two_exports_to_one_place_the_first_to_finish_stays(source, hold, scratch):
    slow = hold(scratch / "out")
    ckptfs("export", source, scratch / "out", "--dtype", "fp16")
    status, text = slow.finish()
    assert status == 1 and "exists" in text
    assert listing(scratch) == {"in", "out"}
    assert_exported(scratch / "out", {"w": WEIGHTS.astype("float16")})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_export_leaves_nothing(hold, scratch, number):
    export = hold(scratch / "out")
    export.process.send_signal(number)
    status, text = export.finish()
    assert status == 1 and "stopped" in text
    assert listing(scratch) == {"in"}


def test_a_checkpoint_that_is_rewritten_meanwhile_is_refused(source, hold, scratch):
    os.utime(source / "model.pt", (1, 1))
    export = hold(scratch / "out")
    with open(source / "model.pt", "r+b") as file:
        file.write(torch_save({"w": -WEIGHTS}))
    status, text = export.finish()
    assert status == 1 and "written during the export" in text
    assert listing(scratch) == {"in"}


def test_a_checkpoint_that_is_rotated_away_meanwhile_is_exported(source, hold, scratch):
    export = hold(scratch / "out")
    shutil.rmtree(source)
    assert export.finish()[0] == 0
    assert_exported(scratch / "out", {"w": WEIGHTS})
