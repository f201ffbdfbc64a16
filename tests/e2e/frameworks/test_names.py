"""Names, pointers and zip files of frameworks that are not run here, written as they write them."""

import io
import zipfile

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, write_files
from harness.jobs import save_parts, settle
from harness.scenes import listing
from harness.system import KIB
from harness.workloads import paced

SIZE = 96 * KIB
TRACKER = "latest_checkpointed_iteration.txt"


def save_each(node, names):
    saved = {}
    for name in names:
        saved |= write_files(node / "run", {name: torch_bytes(SIZE, name)})
        node.wait("run")
    return saved


def fairseq_names(*updates):
    return [f"checkpoint_1_{count}.pt" for count in updates]


def save_verl(run, step, roles=("actor", "critic"), whole=True):
    files = {
        f"{role}/{kind}_world_size_2_rank_{rank}.pt": torch_bytes(SIZE, (step, role, kind, rank))
        for role in roles
        for kind in ("model", "optim")
        for rank in range(2)
    }
    write_files(run / f"global_step_{step}", files)
    if whole:
        write_files(run, {f"global_step_{step}/data.pt": torch_bytes(KIB), TRACKER: b"%d" % step})


def sb3_bytes(seed, entries=None):
    """With fewer `entries`, what is left when an exception closes the zip."""
    files = {
        "data": b"{}",
        "pytorch_variables.pth": torch_bytes(KIB, seed),
        "policy.pth": torch_bytes(SIZE, seed),
        "policy.optimizer.pth": torch_bytes(SIZE, -seed),
        "_stable_baselines3_version": b"2.9.2",
    }
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in list(files.items())[:entries]:
            archive.writestr(zipfile.ZipInfo(name), data)
    return output.getvalue()


def test_verl_finds_its_tracker_on_a_new_node(node):
    node.mount(keep=1, mirror_every=2)
    for step in (10, 20, 30):
        save_verl(node / "run", step)
        node.wait("run")
    assert listing(node.replace() / "run") == {"global_step_20", TRACKER}
    assert (node / "run" / TRACKER).read_text() == "20"


def test_a_verl_save_that_its_tracker_never_reached_is_torn(node):
    save_verl(node.mount(keep=1) / "run", 10)
    node.wait("run")
    save_verl(node / "run", 20, roles=["actor"], whole=False)
    node.await_state("run/global_step_20", "torn")
    assert node.latest("run") == node / "run/global_step_10"


@pytest.mark.parametrize(
    ("name", "pointer", "text"),
    [
        ("model_{:07}.pth", "last_checkpoint", "model_{:07}.pth"),
        ("epoch_{}.pth", "last_checkpoint", "/work_dir/epoch_{}.pth"),
        ("ckpt_{}.pt", "latest_step.txt", "{}\n"),
    ],
)
def test_a_pointer_by_name_path_or_step_follows_the_archive(node, name, pointer, text):
    node.mount(mirror_every=2)
    for step in (1, 2, 3):
        files = {name.format(step): torch_bytes(SIZE, step), pointer: text.format(step).encode()}
        write_files(node / "run", files)
        node.wait("run")
    assert listing(node.replace() / "run") == {name.format(2), pointer}
    assert (node / "run" / pointer).read_text() == text.format(2)


@pytest.mark.parametrize(
    ("pointer", "text"), [("last_checkpoint", "model_final.pth"), ("latest", "step-7")]
)
def test_a_pointer_to_no_checkpoint_is_kept_as_it_is(mount, pointer, text):
    for name, says in ("model_0000099.pth", "model_0000099.pth"), ("model_final.pth", text):
        write_files(mount / "run", {name: torch_bytes(SIZE, name), pointer: says.encode()})
        mount.wait("run")
    assert (mount.replace() / "run" / pointer).read_text() == text


@pytest.mark.parametrize("restarts", [False, True])
def test_a_note_of_the_best_protects_it_and_outlasts_it(node, restarts):
    save_each(node.mount(keep=1, mirror_every=10), ["epoch_1.pt"])
    (node / "run/best_epoch.txt").write_text("1")
    node.wait("run")
    if restarts:
        node.remount()
    save_each(node, ["epoch_2.pt", "epoch_3.pt"])
    assert listing(node / "run") == {"epoch_1.pt", "epoch_3.pt", "best_epoch.txt"}

    node.do("rm", "run/epoch_1.pt")
    node.wait("run", archived=True)
    assert (node.replace() / "run/best_epoch.txt").read_text() == "1"


def test_a_second_counter_makes_separate_saves(mount):
    names = fairseq_names(100, 200, 300)
    saved = save_each(mount, names)
    assert list(mount.tiers("run")) == names
    assert mount.latest("run") == mount / "run" / names[2]

    mount.do("rm", f"run/{names[1]}")
    mount.wait("run")
    del saved[names[1]]
    assert read_files(mount.replace() / "run") == saved


def test_the_policy_counts_the_saves_of_a_second_counter(node):
    node.mount(keep=1, mirror_every=2)
    names = [*fairseq_names(100, 200), "checkpoint_2_300.pt", "checkpoint_2_400.pt"]
    save_each(node, names)
    assert node.tiers("run") == {names[1]: "archive", names[3]: "both"}


def test_ranks_with_no_label_make_one_save(node):
    node.mount(keep=1, mirror_every=2)
    for step in (1, 2, 3):
        write_files(node / "run", {f"ckpt_{step}_{r}.pt": torch_bytes(KIB, r) for r in range(12)})
        node.wait("run")
    assert listing(node / "run") == {f"ckpt_{s}_{r}.pt" for s in (2, 3) for r in range(12)}


def test_ranks_with_no_label_make_one_save_in_a_job(new_job, new_node):
    nodes = new_job(2)
    parts = [{f"ckpt_1_{rank}.pt": torch_bytes(seed=rank)} for rank in (0, 100)]
    saved = save_parts(nodes, "", parts)
    settle(nodes)
    assert read_files(new_node().mount() / "run") == saved


@pytest.fixture
def grouped(node):
    """Three saves under the record checkpoint_1_#.pt, as version 0.1.0 wrote them."""
    node.mount(pattern=r"checkpoint_(\d+)_\d+\.pt")
    files = {name: torch_bytes(SIZE, name) for name in fairseq_names(100, 200, 300)}
    saved = write_files(node / "run", files)
    node.wait("run")
    assert len(node.ls("run")) == 1
    node.unmount()
    return saved


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_saves_that_were_recorded_as_one_open_unchanged(node, archive, grouped, keeps_cache):
    before = read_files(archive.root)
    (node.remount if keeps_cache else node.replace)(pattern=None)
    assert read_files(node / "run") == grouped
    node.wait(archived=True)
    assert read_files(archive.root) == before


@pytest.mark.parametrize("keeps_cache", [True, False])
@pytest.mark.parametrize("change", ["none", "chmod", "remove"])
def test_saves_that_were_recorded_as_one_outlast_later_changes(node, grouped, keeps_cache, change):
    (node.remount if keeps_cache else node.replace)(pattern=None, keep=1, mirror_every=10)
    expected = grouped | save_each(node, fairseq_names(400))
    oldest = node / "run/checkpoint_1_100.pt"
    if change == "chmod":
        oldest.chmod(0o600)
    elif change == "remove":
        oldest.unlink()
        del expected[oldest.name]
    node.wait("run", archived=True)
    assert node.latest("run").name == "checkpoint_1_400.pt"
    assert expected.items() <= read_files(node.replace() / "run").items()
    node.do("verify")


CUT_ZIPS = {
    "killed": lambda: sb3_bytes(2)[:SIZE],
    "interrupted": lambda: sb3_bytes(2, entries=3),
    "empty": lambda: b"",
}


@pytest.mark.parametrize("cut", CUT_ZIPS)
def test_a_cut_zip_does_not_replace_a_whole_one(mount, archive, cut):
    good = write_files(mount / "run", {"best_model.zip": sb3_bytes(1)})
    mount.wait("run")
    write_files(mount / "run", {"best_model.zip": CUT_ZIPS[cut]()})
    mount.await_state("run/best_model.zip", "torn")
    assert archive.files("run") == good
    assert read_files(mount.remount() / "run") == good


def test_a_replay_buffer_goes_with_its_model(node):
    node.mount(keep=1, mirror_every=2)
    saved = {}
    for step in (100, 200, 300):
        files = {
            f"sac_{step}_steps.zip": sb3_bytes(step),
            f"sac_replay_buffer_{step}_steps.pkl": noise(SIZE, step),
        }
        saved[step] = write_files(node / "run", files)
        node.wait("run")
    assert read_files(node / "run") == saved[200] | saved[300]
    assert node.replace().latest("run") == node / "run/sac_200_steps.zip"


def test_latest_prints_the_file_when_each_save_has_a_folder(mount):
    names = ["epoch=0-val/loss=0.31.ckpt", "epoch=1-val/loss=0.29.ckpt"]
    save_each(mount, names)
    assert mount.latest("run") == mount / "run" / names[1]


def test_a_folder_whose_save_was_removed_is_not_torn(node):
    names = [f"epoch={epoch}-val/loss=0.3{epoch}.ckpt" for epoch in range(3)]
    saved = save_each(node.mount(mirror_every=2), names)
    (node / "run" / names[1]).unlink()
    node.wait("run")
    assert "torn" not in node.log()
    # The archived copy stays until a newer save is archived.
    assert read_files(node.replace() / "run") == {names[1]: saved[names[1]]}


@pytest.mark.framework
@pytest.mark.timeout(300)
def test_lightning_keeps_its_best_when_each_save_has_a_folder(node, train):
    node.mount(keep=1, mirror_every=10)
    options = ["--keep", 5, "--steps", 8, "--filename", "{step}-{val/score:.0f}"]
    train("lightning_ckpt", "save", node / "run", *options, *paced(node))
    node.wait("run")
    with zipfile.ZipFile(node.replace() / "run/step=4-val/score=1000000.ckpt") as best:
        assert best.testzip() is None
