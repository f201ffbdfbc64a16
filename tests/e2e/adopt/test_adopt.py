"""Checkpoints that another tool put in the archive."""

import io
import json
import os
import shutil
import subprocess
import time
import zipfile
from collections import Counter

import pytest

from harness.archives import record_key
from harness.checkpoints import (
    noise,
    read_files,
    safetensors_bytes,
    torch_bytes,
    total_size,
    trainer_files,
    write_files,
)
from harness.moto import MotoArchive
from harness.node import flags
from harness.providers import Imitation
from harness.s3_proxy import s3_error
from harness.scenes import assert_eio, checkpoints, listing, on_terminal, save_steps, tool
from harness.system import BINARY, KIB, MIB
from harness.tensors import load_export

# In the order of their names, as `aws s3 sync` sends them.
STEPS = [1000, 1500, 500]


def upload(archive, directory, files):
    for name, data in files.items():
        archive.write(f"{directory}/{name}", data)
    return files


def upload_run(archive, steps=STEPS, run="run", **options):
    return {
        step: upload(archive, f"{run}/checkpoint-{step}", trainer_files(step, **options))
        for step in steps
    }


def adopt(node, path="", *words, check=True):
    report = json.loads(node.do("adopt", path, "--json", *words, check=check).stdout)
    return {save["path"].removeprefix("run/"): save["outcome"] for save in report["saves"]}


def steps_of(node, run="run"):
    return [row["step"] for row in node.ls(run)]


def empty_trash(node, path=""):
    node.wait()
    node.do("gc", path, "--empty-trash", "--apply")


@pytest.mark.both_archives
def test_checkpoints_become_ours_where_they_lie(node, archive):
    saved = upload_run(archive)
    archive.write("run/notes.txt", b"mine")
    before = archive.keys()
    assert "ckptfs adopt" in node.mount(keep=1, mirror_every=5).do("ls", "run").stderr
    assert "ckptfs adopt" in node.do("pin", "run", check=False).stderr

    whole = dict.fromkeys(checkpoints(*STEPS), "adopted")
    assert adopt(node, "run", "--dry-run") == whole and steps_of(node) == []
    assert adopt(node, "run") == whole and adopt(node, "run") == {}
    node.do("pin", "run/checkpoint-1000")
    node.wait()
    assert archive.keys() == before and node.transferred("uploaded") < 32 * KIB

    save_steps(node, [2000, 2500])
    node.replace()
    assert steps_of(node)[:3] == [500, 1000, 1500]
    assert node.row("run/checkpoint-1000")["pinned"]
    assert node.row("run/checkpoint-500")["why"] == "adopted"
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in STEPS} == saved
    assert not node.do("ls", "run").stderr


def test_torn_ones_are_reported_and_left_alone(node, archive):
    upload_run(archive, [1], size=MIB)
    whole = trainer_files(0, MIB)
    torn = {
        2: whole | {"model.safetensors": whole["model.safetensors"][:-1]},
        3: whole | {"optimizer.pt": torch_bytes(MIB)[:-100]},
        4: whole | {"optimizer.pt": torch_bytes(MIB, interrupted=True)},
        5: dict(list(whole.items())[:2]),
    }
    for step, files in torn.items():
        upload(archive, f"run/checkpoint-{step}", files)
    upload(archive, "run/tmp-checkpoint-6", whole)
    result = node.mount().do("adopt", "run")
    assert "5 torn saves are left alone" in result.stderr
    for reason in "bytes", "cut short", "lacks the tensor", "lacks trainer_state", "final name":
        assert reason in result.stdout
    assert node.latest("run") == node / "run/checkpoint-1" and steps_of(node) == [1]
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in torn} == torn


def test_a_save_with_no_marker_is_doubtful_if_it_lacks_a_file(node, archive):
    both = {"actor.pt": torch_bytes(), "critic.pt": torch_bytes()}
    upload(archive, "run/step_1", both)
    upload(archive, "run/step_2", {"actor.pt": torch_bytes()})
    assert adopt(node.mount()) == {"step_1": "adopted", "step_2": "doubtful"}
    assert node.latest("run") == node / "run/step_1"


def test_a_pickle_is_found_wherever_it_lies_in_a_large_directory(node, archive):
    def repack(data):
        output = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w") as new:
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
            for i in range(3000):
                new.writestr(f"archive/extra/{i}", noise(100, i))
        return output.getvalue()

    archive.write("run/step_1.pt", repack(torch_bytes(MIB)))
    archive.write("run/step_2.pt", repack(torch_bytes(MIB, interrupted=True)))
    assert adopt(node.mount()) == {"step_1.pt": "adopted", "step_2.pt": "torn"}


def test_a_pointer_that_came_with_the_run_is_followed(node, archive):
    for step in 1, 2:
        upload(archive, f"run/global_step{step}", {"mp_rank_00_model_states.pt": torch_bytes()})
    archive.write("run/latest", b"global_step1")
    adopt(node.mount())
    assert node.latest("run") == node / "run/global_step1"


def test_the_symlinks_of_an_old_directory_still_protect_their_checkpoints(node, archive):
    upload_run(archive, [1, 2, 3, 4])
    (archive.root / "run/best").symlink_to(archive.root / "run/checkpoint-1")
    (archive.root / "paper.safetensors").symlink_to("run/checkpoint-2/model.safetensors")
    (archive.root / "run/outside").symlink_to("/etc")
    adopt(node.mount(), "run")
    node.replace()
    assert os.readlink(node / "run/best") == "checkpoint-1"
    report = json.loads(node.do("finish", "run", "--json").stdout)
    assert report["best"]["checkpoint"].endswith("checkpoint-1")
    empty_trash(node)
    assert steps_of(node)[0] == 2 and (archive.root / "paper.safetensors").exists()


def test_a_run_that_is_not_adopted_gets_one_warning_and_no_false_advice(node, archive):
    upload(archive, "run", {f"ckpt_{step}.pt": torch_bytes(2 * MIB) for step in (1, 2, 3)})
    node.mount()
    for words in ["ls", "run"], ["latest", "run", "--follow", "--timeout", "2.5"]:
        warnings = node.do(*words, check=False).stderr
        assert warnings.count("warning") == 1 and "ckptfs adopt" in warnings
    assert "nothing there is adopted" in node.do("rm", "run", check=False).stderr


@pytest.mark.both_archives
def test_reads_follow_the_etag_until_verify_has_made_checksums(node, archive):
    saved = upload_run(archive, [1, 2], size=MIB)
    adopt(node.mount())
    node.do("verify", "run/checkpoint-2")
    record = json.loads(archive.read(record_key("run", "checkpoint-2")))
    files = [entry for entry in record["manifests"][0]["entries"] if entry["type"] == "file"]
    assert len(files) == len(saved[2]) and all("crc32c" in entry for entry in files)

    archive.write("run/checkpoint-1/model.safetensors", safetensors_bytes(MIB, "other"))
    archive.flip_bit("run/checkpoint-2/model.safetensors", 5000)
    node.replace()
    for step in 1, 2:
        assert_eio((node / f"run/checkpoint-{step}/model.safetensors").read_bytes)
    assert len(json.loads(node.do("verify", "run", "--json", check=False).stdout)["problems"]) == 2


@pytest.mark.s3
@pytest.mark.minio
def test_objects_keep_their_tags_and_gain_ours(node, archive):
    def tags(key):
        reply = archive.client.get_object_tagging(Bucket=archive.bucket, Key=archive.prefix + key)
        return {tag["Key"]: tag["Value"] for tag in reply["TagSet"]}

    archive.write("run/notes.txt", b"mine")
    for name, tagging in ("step_1.pt", "owner=alice&team=a"), ("best.pt", ""):
        key = f"{archive.prefix}run/{name}"
        archive.client.put_object(
            Bucket=archive.bucket, Key=key, Body=torch_bytes(), Tagging=tagging
        )
    adopt(node.mount())
    ours = {"ckptfs": "checkpoint", "experiment": "run"}
    assert tags("run/step_1.pt") == {"owner": "alice", "team": "a"} | ours
    assert tags("run/best.pt")["ckptfs"] == "keep" and tags("run/notes.txt") == {}


def test_a_cold_checkpoint_is_checked_by_its_names(new_node, moto_server):
    archive = MotoArchive(moto_server)
    upload_run(archive, [1])
    archive.set_class("run/checkpoint-1/model.safetensors", "DEEP_ARCHIVE")
    node = new_node(archive).mount()
    assert "only its names" in node.do("adopt").stdout
    assert node.tiers("run") == {"checkpoint-1": "cold"}


@pytest.mark.s3
@pytest.mark.minio
@pytest.mark.long
def test_it_goes_on_after_an_interruption_and_reads_little(node, archive, long_run):
    count = 1000 if long_run else 20
    large = {
        "model.safetensors": safetensors_bytes(64 * MIB),
        "optimizer.pt": torch_bytes(64 * MIB),
    }
    upload(archive, "run/checkpoint-0", trainer_files(0) | large)
    saved = upload_run(archive, range(1, count), size=KIB)
    requests = Counter()
    allowed = [count // 2]

    def watch(request):
        requests[request.path.partition("?")[0]] += 1
        if request.command != "PUT" or "/records/" not in request.path:
            return None
        allowed[0] -= 1
        return s3_error(403, "AccessDenied") if allowed[0] < 0 else None

    with Imitation(archive.server, watch) as proxy:
        node.mount(endpoint=proxy.endpoint)
        node.do("adopt", "run/checkpoint-0")
        assert node.transferred("downloaded") < total_size(large) / 100
        assert node.do("adopt", "run", check=False).returncode == 1
        allowed[0] = count
        requests.clear()
        assert 0 < len(adopt(node.replace(), "run", "--timeout", 600)) <= count - count // 2
        node.unmount()
    assert max(n for path, n in requests.items() if "/checkpoint-" in path) <= 8
    assert requests.total() < 8 * count * len(saved[1])
    assert steps_of(node.mount()) == list(range(count))


@pytest.mark.s3
@pytest.mark.minio
def test_it_shows_progress_on_a_terminal(node, archive):
    upload_run(archive, range(9), size=KIB)

    def slow_records(request):
        if request.command == "PUT" and "/records/" in request.path:
            time.sleep(0.2)

    with Imitation(archive.server, slow_records) as proxy:
        shown = on_terminal("adopt", node.mount(endpoint=proxy.endpoint) / "run")
        node.unmount()
    assert "\radopting" in shown and "adopted 9" in shown


@pytest.mark.both_archives
@pytest.mark.parametrize("how", ["read", "listed", "read-only"])
def test_a_node_that_showed_the_files_as_loose_deletes_nothing(node, new_node, archive, how):
    saved = upload_run(archive)
    single = upload(archive, "run", {"epoch=1.ckpt": torch_bytes()})
    before = archive.keys()
    other = new_node().mount(read_only=how == "read-only")
    assert len(listing(other / "run")) == 4
    if how != "listed":
        assert read_files(other / "run/checkpoint-500") == saved[500]
    adopt(node.mount())
    other.latest("run")
    assert sorted(steps_of(other)) == [1, 500, 1000, 1500]
    other.remount().wait()
    assert read_files(other / "run/checkpoint-500") == saved[500]
    assert (other / "run/epoch=1.ckpt").read_bytes() == single["epoch=1.ckpt"]
    other.unmount()
    assert archive.keys() == before and "warning" not in other.log()


@pytest.mark.both_archives
def test_an_adopted_run_is_renamed_and_purged_with_no_download(node, archive):
    saved = upload_run(archive, size=4 * MIB)
    (node.mount() / "run").rename(node / "old")
    node.wait()
    assert node.transferred("downloaded") < 4 * MIB
    assert archive.files("old/checkpoint-500") == saved[500] and archive.keys("run") == []
    assert steps_of(node.replace(), "old") == [500, 1000, 1500]
    node.do("rm", "old")
    empty_trash(node)
    assert max(archive.sizes().values()) < 4 * KIB


@pytest.mark.s3
def test_a_copy_of_our_own_objects_is_adopted_and_purged_apart_from_them(node, archive):
    saved = save_steps(node.mount(), [1])[1]
    for name in saved:
        source = f"{archive.bucket}/{archive.prefix}run/checkpoint-1/{name}"
        key = f"{archive.prefix}copy/checkpoint-1/{name}"
        archive.client.copy_object(Bucket=archive.bucket, Key=key, CopySource=source)
    adopt(node)
    node.run("rm", node / "run", node / "copy")
    empty_trash(node, "copy")
    assert archive.keys() == []
    assert node.do("undelete", "copy", check=False).returncode == 1
    node.do("undelete", "run")
    assert read_files(node / "run/checkpoint-1") == saved


@pytest.mark.both_archives
@pytest.mark.parametrize("change", ["chmod", "one by one", "new files", "new tensors"])
def test_a_change_to_another_tools_run_keeps_its_order(node, archive, change):
    upload_run(archive, size=4 * MIB)
    node.mount()
    if change == "chmod":
        tool("chmod", "-R", "g+w", node / "run")
    for step in 500, 1500, 1000:
        if change == "one by one":
            (node / f"run/checkpoint-{step}/config.json").chmod(0o600)
        if change == "new files":
            (node / f"run/checkpoint-{step}/scores.json").write_text("{}")
            write_files(node / f"run/checkpoint-{step}", {"eval/scores.json": b"{}"})
        if change == "new tensors":
            (node / f"run/checkpoint-{step}/ema.pt").write_bytes(torch_bytes())
            node.wait()
    if change == "new files":
        assert adopt(node) == dict.fromkeys(checkpoints(*STEPS), "adopted")
    node.wait()
    assert node.transferred("downloaded") < 4 * MIB
    assert steps_of(node.replace()) == [500, 1000, 1500]
    assert (node / "run/checkpoint-500/eval/scores.json").exists() == (change == "new files")
    report = json.loads(node.do("finish", "run", "--json").stdout)
    assert report["final"]["checkpoint"] == "checkpoint-1500"


@pytest.mark.both_archives
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: tool("rm", "-r", path)])
def test_removing_another_tools_checkpoint_uses_the_trash(node, archive, remove):
    saved = upload_run(archive)
    saved[1000] |= upload(archive, "run/checkpoint-1000", {"a/b/c.pt": torch_bytes()})
    saved[700] = upload(archive, "run/checkpoint-700", {"model.safetensors": b"torn"})
    node.mount()
    for step in 1000, 700:
        remove(node / f"run/checkpoint-{step}")
    node.wait()
    assert listing(node.replace() / "run") == checkpoints(500, 1500) and steps_of(node) == []
    node.do("undelete", "run")
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in saved} == saved
    assert node.latest("run") == node / "run/checkpoint-1500"


@pytest.mark.s3
@pytest.mark.minio
def test_with_the_archive_down_a_save_goes_on_and_a_removal_fails(node, archive):
    upload(archive, "run", {"last.pt": torch_bytes(), "step_1.pt": torch_bytes()})
    with Imitation(archive.server) as proxy:
        assert len(listing(node.mount(endpoint=proxy.endpoint, archive_timeout=1) / "run")) == 2
        proxy.traits.append(lambda _: s3_error(503, "ServiceUnavailable"))
        assert_eio((node / "run/step_1.pt").unlink)
        (node / "run/last.pt").write_bytes(new := torch_bytes(seed=1))
        proxy.traits.clear()
        node.unmount()
    assert archive.read("run/last.pt") == new and archive.read("run/step_1.pt")


def test_a_trainer_goes_on_in_another_tools_run(node, archive):
    upload_run(archive, [1, 2])
    saved = save_steps(node.mount(), [2, 3], 2 * MIB)
    shutil.rmtree(node / "run/checkpoint-1")
    node.wait()
    assert steps_of(node.replace()) == [2, 3]
    assert {step: read_files(node / f"run/checkpoint-{step}") for step in saved} == saved


@pytest.mark.s3
def test_a_folder_with_a_marker_stays_removed(node, archive):
    upload_run(archive, [1])
    upload(archive, "docs", {"a.txt": b"a"})
    for folder in "empty", "docs", "moved", "run", "run/checkpoint-1", "kept":
        archive.write(folder + "/", b"")
    (node.mount() / "moved").rename(node / "here")
    tool("rm", "-r", node / "empty", node / "docs", node / "run")
    node.unmount()
    assert listing(node.replace().path) == {"here", "kept"}
    assert archive.keys() == ["kept/"]


@pytest.mark.framework
@pytest.mark.timeout(300)
@pytest.mark.s3
def test_real_runs_go_from_another_client_to_their_weights(node, archive, train, scratch):
    def report(*words):
        return json.loads(node.run(*words, "--json").stdout)

    def cost():
        runs = report("cost", archive.url, *flags(archive.options))["runs"]
        return {run["name"]: run["bytes"] for run in runs}

    local = scratch / "local"
    best = train("hf_trainer", "save", local / "trainer", "--best", "--steps", 8)
    final = train("load_pretrained", local / "trainer/checkpoint-8")
    train("lightning_ckpt", "save", local / "lightning", "--keep", 2, "--steps", 8)
    train("torch_dcp", "save", local / "dcp", "--steps", 8)
    for path in sorted(path for path in local.rglob("*") if path.is_file()):
        key = f"{archive.prefix}sweep/{path.relative_to(local)}"
        archive.client.upload_file(str(path), archive.bucket, key)
    before = cost()
    assert set(before) == {"sweep/trainer", "sweep/lightning", "sweep/dcp"}

    assert set(adopt(node.mount(settle=0.05), "sweep").values()) == {"adopted"}
    runs = report("finish", node / "sweep", "--recursive")["runs"]
    assert [(run["final"]["step"], run["best"] and run["best"]["step"]) for run in runs] == [
        (8, None),
        (8, 4),
        (8, 4),
    ]
    empty_trash(node)
    assert all(size < before[run] / 3 for run, size in cost().items())

    node.replace()
    assert train("load_pretrained", node / "sweep/trainer/weights/best") == best
    assert train("load_pretrained", node / "sweep/trainer/weights/final") == final
    for run in runs[:2]:
        source = local / os.path.basename(run["run"]) / run["final"]["checkpoint"]
        exported = scratch / os.path.basename(run["run"])
        subprocess.run([BINARY, "export", source, exported], check=True)
        assert load_export(node / run["run"] / "weights/final").keys()
        assert read_files(node / run["run"] / "weights/final") == read_files(exported)
