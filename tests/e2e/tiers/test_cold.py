"""What lifecycle rules do behind a mount's back: cold objects, restores and expiry."""

import json
import threading

import pytest

from harness.checkpoints import noise, read_files, save_trainer
from harness.clock import Clock
from harness.s3_proxy import Proxy
from harness.scenes import assert_eio, checkpoints, listing, save_steps, tiers_by_step
from harness.system import KIB, eventually

LARGE_FILES = ["model.safetensors", "optimizer.pt"]


@pytest.fixture
def glacial(request, new_node):
    """A node on moto."""
    return new_node(request.getfixturevalue("moto_archive"))


def freeze(node, step, storage_class="DEEP_ARCHIVE", names=LARGE_FILES):
    for name in names:
        node.archive.set_class(f"run/checkpoint-{step}/{name}", storage_class)


def await_tiers(node, expected):
    eventually(lambda: tiers_by_step(node) == expected, f"the tiers are {expected}")


def restore(node, path, *options):
    return json.loads(node.do("restore", path, "--json", *options).stdout)


def test_deep_archive_is_listed_fails_reads_and_can_be_restored(glacial):
    """Field case 19."""
    node = glacial.mount()
    saved = save_steps(node, [1, 2, 3])
    freeze(node, 1, "GLACIER_IR")
    freeze(node, 3)
    node.replace(archive_timeout=3600)

    weights = node / "run/checkpoint-3/model.safetensors"
    assert listing(node / "run") == checkpoints(1, 2, 3)
    assert weights.stat().st_size == len(saved[3]["model.safetensors"])
    assert_eio(weights.read_bytes)
    assert "restore" in node.status()["last_error"]["message"]
    assert node.status()["checkpoints"]["cold"] == 1
    assert node.status()["transfer"]["retries"] == 0
    assert tiers_by_step(node) == {1: "archive", 2: "archive", 3: "cold"}
    assert listing(node / ".tiers/cold/run") == checkpoints(3)
    assert node.latest("run").name == "checkpoint-2"
    assert "restore" in node.do("fetch", "run/checkpoint-3", check=False).stderr

    said = node.do("restore", "run", "--wait").stdout
    assert "requested: 2 objects" in said and "up to 12h" in said and "readable now" in said
    assert node.latest("run").name == "checkpoint-3"
    assert read_files(node / "run/checkpoint-3") == saved[3]
    assert read_files(node / "run/checkpoint-1") == saved[1]


def test_restore_quotes_first_and_asks_only_for_what_is_named(glacial):
    node = glacial.mount()
    saved = save_steps(node, [1, 2])
    freeze(node, 1)
    freeze(node, 2, "GLACIER", ["model.safetensors"])
    node.replace()
    await_tiers(node, {1: "cold", 2: "cold"})
    refusal = node.do("latest", "run", check=False)
    assert refusal.returncode == 1 and "checkpoint-2 is in cold storage" in refusal.stderr

    size = sum(len(saved[1][name]) for name in LARGE_FILES)
    quote = restore(node, "run/checkpoint-1", "--dry-run", "--days", 3)
    assert quote["cold"] == {"objects": 2, "bytes": size} and not quote["readable"]
    assert quote["delay_seconds"] == 12 * 3600
    gigabytes = size / 2**30
    assert quote["dollars"]["retrieval"] == pytest.approx(0.02 * gigabytes)
    assert quote["dollars"]["copy"] == pytest.approx(0.023 * gigabytes * 3 / 30)
    bulk = restore(node, "run/checkpoint-1", "--dry-run", "--tier", "BULK")
    assert bulk["delay_seconds"] == 48 * 3600 and bulk["cold"]["objects"] == 2
    refusal = node.do("restore", "run", "--tier", "expedited", check=False)
    assert refusal.returncode == 1 and "DEEP_ARCHIVE has no Expedited" in refusal.stderr
    assert node.do("restore", "run", "--wait", "--dry-run", check=False).returncode == 2

    assert restore(node, "run/checkpoint-1/model.safetensors", "--wait")["cold"]["objects"] == 1
    weights = node / "run/checkpoint-1/model.safetensors"
    assert weights.read_bytes() == saved[1]["model.safetensors"]
    assert_eio((node / "run/checkpoint-1/optimizer.pt").read_bytes)

    node.do("restore", "run/checkpoint-2", "--tier", "expedited")
    node.replace(read_only=True)
    await_tiers(node, {1: "cold", 2: "archive"})
    assert restore(node, "run")["restored"]["objects"] == 2


def test_waiting_for_a_restore_that_takes_time(glacial):
    """moto restores at once, so a proxy says that it is still under way."""
    looks_left = float("inf")
    requests = 0

    def slow(request):
        nonlocal looks_left, requests
        reply = request.forward()
        requests += "?restore" in request.path
        if "x-amz-restore" in reply.headers and looks_left > 0:
            looks_left -= 1
            reply.headers["x-amz-restore"] = 'ongoing-request="true"'
        return reply

    with Proxy(glacial.archive.server.port, slow) as proxy:
        node = glacial.mount(endpoint=proxy.endpoint)
        save_steps(node, [1])
        freeze(node, 1, names=["optimizer.pt"])
        node.replace().do("restore", "run")
        late = node.do("restore", "run", "--wait", "--timeout", 1, check=False)
        assert late.returncode == 1 and "timed out" in late.stderr.lower()
        assert tiers_by_step(node) == {1: "cold"}

        looks_left = 3
        report = restore(node, "run", "--wait")
        assert report["restoring"]["objects"] == 1 and report["dollars"]["total"] == 0
        assert report["readable"] and looks_left == 0 and requests == 1
        assert tiers_by_step(node) == {1: "archive"}
        node.unmount()


def test_a_loose_file_turns_cold(glacial):
    data = noise(200 * KIB)
    glacial.archive.write("data/corpus.txt", data)
    node = glacial.mount()
    assert listing(node / ".tiers/archive/data") == {"corpus.txt"}
    assert "nothing needs a restore" in node.do("restore", "data").stdout
    node.archive.set_class("data/corpus.txt", "DEEP_ARCHIVE")
    node.remount()
    eventually(lambda: listing(node / ".tiers/cold/data") == {"corpus.txt"}, "it shows as cold")
    assert_eio((node / "data/corpus.txt").read_bytes)
    node.do("restore", "data/corpus.txt", "--wait")
    assert listing(node / ".tiers/archive/data") == {"corpus.txt"}
    assert (node / "data/corpus.txt").read_bytes() == data


def test_only_old_checkpoints_cost_a_listing_anything_and_rarely(glacial):
    clock = Clock(glacial)
    node = glacial.mount()
    save_steps(node, [1, 2, 3])
    freeze(node, 1)

    def requests(action):
        before = node.status()["transfer"]["requests"]
        action()
        return node.status()["transfer"]["requests"] - before

    def first_listing():
        node.replace(read_only=True)
        assert (node / "run").exists()
        return requests(lambda: listing(node / "run"))

    young = first_listing()
    again = requests(lambda: node.latest("run"))
    clock.advance(days=2)
    assert first_listing() == young + 3 + 1  # a listing of each, and a look at one cold object
    assert node.status()["checkpoints"]["cold"] == 1
    assert requests(lambda: node.latest("run")) == again


@pytest.mark.s3
def test_a_checkpoint_that_expired_is_no_longer_offered(node, archive, new_node):
    saved = save_steps(node.mount(keep=1), [1, 2, 3])
    for step in 2, 3:
        for key in archive.keys(f"run/checkpoint-{step}"):
            archive.delete(key)

    other = new_node().mount()
    assert listing(other / "run") == checkpoints(1)
    assert other.latest("run").name == "checkpoint-1"
    assert "checkpoint-3 have expired" in other.log()

    # This node still has the bytes of the newest.
    assert node.latest("run").name == "checkpoint-3"
    eventually(lambda: listing(node / "run") == checkpoints(1, 3), "the stubs have gone")
    assert read_files(node / "run/checkpoint-3") == saved[3]

    again = save_trainer(other / "run", 2, seed="again")
    other.wait()
    assert other.status()["conflicts"] == []
    assert archive.files("run/checkpoint-2") == again


def test_expiry_that_spares_small_objects_is_noticed_and_deletes_nothing(node, archive):
    clock = Clock(node)
    save_steps(node.mount(), [1, 2, 3, 4])
    for step, names in (2, LARGE_FILES), (3, LARGE_FILES), (4, ["optimizer.pt"]):
        for name in names:
            archive.delete(f"run/checkpoint-{step}/{name}")
    left = archive.all_keys()

    node.replace()
    assert_eio((node / "run/checkpoint-3/model.safetensors").read_bytes)
    eventually(lambda: listing(node / "run") == checkpoints(1, 2, 4), "a read has revealed it")

    clock.advance(days=2)
    node.replace()
    assert listing(node / "run") == checkpoints(1, 4)  # whose weights can still be read
    assert node.latest("run").name == "checkpoint-1"
    assert restore(node, "run")["missing"]["objects"] == 1
    node.wait()
    assert archive.all_keys() == left


@pytest.mark.s3
def test_objects_that_move_while_latest_looks_are_not_taken_for_gone(node, archive, new_node):
    def is_back():
        return not any(key.startswith(".ckptfs/data/") for key in archive.all_keys())

    looking = threading.Event()

    def hold_copies(request):
        if "x-amz-copy-source" in request.headers:
            looking.wait(60)
        return request.forward()

    def look_late(request):
        if "/.ckptfs/data/" in request.path:
            looking.set()
            eventually(is_back, "the objects have moved")
        return request.forward()

    save_steps(node.mount(), [1, 2])
    node.do("rm", "run/checkpoint-2")
    port = archive.server.port
    with Proxy(port, hold_copies) as mover, Proxy(port, look_late) as looker:
        node.remount(endpoint=mover.endpoint).do("undelete", "run/checkpoint-2")
        other = new_node().mount(endpoint=looker.endpoint, read_only=True)
        assert other.latest("run").name == "checkpoint-2" and looking.is_set()
        other.unmount()
        node.unmount()
