"""What `ckptfs finish` takes for the best and the final weights, and that it loses no others."""

import json
import shutil

import pytest
from test_export import ADAM, MODEL, prefixed
from test_export_accounting import EMA, SENTENCE_MODULES, hidden
from test_finish import checkpoint_files, finish, refusal

from harness.checkpoints import read_files, write_files
from harness.scenes import listing
from harness.tensors import assert_exported, random_array, torch_save

BASE = random_array(100, 100)


@pytest.fixture
def run(node):
    (node.mount(settle=0.05) / "run").mkdir()
    return node / "run"


def weights(version):
    return {"a.weight": BASE + version}


def save(run, *names, first=0):
    """In that order, with versions that count from `first`."""
    for version, name in enumerate(names, first):
        write_files(run, {name: torch_save({"model": weights(version), "optimizer": ADAM})})


def test_subfolders_and_second_sets_outlive_the_checkpoints(node, run):
    others = SENTENCE_MODULES | {"ema.pt": torch_save(EMA)}
    write_files(run / "checkpoint-2", checkpoint_files(2) | others)
    state = {"state_dict": MODEL, "state_dict_ema": EMA, "optimizer": ADAM}
    write_files(run, {"model_best.pth.tar": torch_save(state)})
    report = finish(node, "--best", "model_best.pth.tar")
    node.replace()
    assert listing(run) == {"weights"}
    final = read_files(run / "weights/final")
    assert {name: final[name] for name in others} == others
    assert report["final"]["files"] == {name: len(data) for name, data in final.items()}
    assert_exported(run / "weights/best", MODEL)
    assert_exported(run / "weights/best/extra", prefixed("state_dict_ema.", EMA))


def test_a_checkpoint_with_weights_left_over_stays_whole(node, run):
    save(run, "step_1.pt")
    saved = write_files(run, {"step_2.pt": torch_save({"model": MODEL, "ema": hidden(BASE)})})
    said = node.do("finish", "run").stdout
    assert "final: step_2.pt stays whole" in said and "would leave out ema (" in said
    assert listing(run) == {"step_2.pt", "weights"}
    assert node.archive.read("run/step_2.pt") == saved["step_2.pt"]


def test_a_dry_run_lists_what_would_be_lost(node, run):
    save(run, "step_1.pt", "step_2.pt")
    size = (run / "step_1.pt").stat().st_size
    assert finish(node, "--dry-run")["lost"] == [
        {"path": "run/step_1.pt", "role": None, "bytes": size, "names": None},
        {"path": "run/step_2.pt", "role": "optimizer", "bytes": 140, "names": ["optimizer"]},
    ]
    said = node.do("finish", "run", "--dry-run").stdout
    assert "would lose: all of run/step_1.pt (" in said
    assert "would lose: optimizer state of run/step_2.pt (140 B): optimizer\n" in said
    assert [loss["path"] for loss in finish(node, "--dry-run", "--keep-optimizer")["lost"]] == [
        "run/step_1.pt"
    ]


@pytest.mark.parametrize(
    ("names", "best", "final", "left"),
    [
        ("ckpt.pt", None, "ckpt.pt", ""),
        ("unheard_of.pth", None, "unheard_of.pth", ""),
        ("ckpt.pt teacher.pt", None, "ckpt.pt", "teacher.pt"),
        ("checkpoint.pth.tar model_best.pth.tar", "model_best.pth.tar", "checkpoint.pth.tar", ""),
        ("checkpoint-1.pth.tar best.pt last.pth.tar", "best.pt", "last.pth.tar", ""),
        ("model_step1.pth model_final.pth", None, "model_final.pth", ""),
        ("teacher_step1.pt last.pt", None, "last.pt", "teacher_step1.pt"),
        ("last.pt step_1.pt", None, "step_1.pt", "last.pt"),
        ("ckpt_3.pt best_ckpt_1.pt", "best_ckpt_1.pt", "ckpt_3.pt", ""),
        (
            "best_ckpt_1.pt best_ckpt_2.pt ckpt_3.pt",
            None,
            "ckpt_3.pt",
            "best_ckpt_1.pt best_ckpt_2.pt",
        ),
        ("ema_step1.pt last.pt", None, "last.pt", "ema_step1.pt"),
        ("g_step1.pt d_step1.pt last.pt", None, "last.pt", "g_step1.pt d_step1.pt"),
        (
            "model_step1.pt sampler_step1.pt optim_step1.pt",
            None,
            "model_step1.pt",
            "sampler_step1.pt",
        ),
    ],
)
@pytest.mark.plain
def test_names_choose_the_best_and_the_final(node, run, names, best, final, left):
    save(run, *names.split())
    for _ in range(2):
        report = finish(node)
        for role, name in ("best", best), ("final", final):
            assert (report[role] or {}).get("checkpoint") == name
            if name:
                assert_exported(run / "weights" / role, weights(names.split().index(name)))
        assert listing(run) == node.archive.names("run") == {"weights", *left.split()}
    node.do("undelete", "run")
    assert listing(run) == {"weights", *names.split()}


def test_keep_optimizer_keeps_the_newest_state_beside_an_overwritten_file(node, run):
    write_files(run, {f"optim_step{step}.pt": torch_save(ADAM) for step in (1, 2)})
    save(run, "last.pt")
    finish(node, "--keep-optimizer")
    assert listing(run) == {"weights", "last.pt", "optim_step2.pt"}


def test_a_dry_run_names_the_settings_that_would_be_lost(node, run):
    write_files(run, {"ckpt.pt": torch_save({"model": MODEL, "model_args": {"n_layer": 2}})})
    assert finish(node, "--dry-run")["lost"] == [
        {"path": "run/ckpt.pt", "role": "other", "bytes": 0, "names": ["model_args"]}
    ]


def test_a_folder_named_best_is_exported_and_stays(node, run):
    save(run, "step_1.pt")
    saved = write_files(run / "best", checkpoint_files(2) | SENTENCE_MODULES)
    assert "2_Dense/model.safetensors" in finish(node)["best"]["files"]
    assert read_files(run / "best") == saved


def test_two_files_named_best_are_refused(node, run):
    save(run, "best.pt", "model_best.pt", "step_1.pt")
    assert "both best.pt and model_best.pt" in refusal(node)
    finish(node, "--best", "model_best.pt")
    assert listing(run) == {"weights", "best.pt"}


def test_a_file_that_is_overwritten_after_a_finish_is_not_trashed(node, run):
    save(run, "ckpt.pt")
    finish(node, "--keep-optimizer")
    save(run, "ckpt.pt", first=1)
    assert "weights/final exists" in refusal(node)
    shutil.rmtree(run / "weights/final")
    finish(node)
    assert_exported(run / "weights/final", weights(1))


def test_the_other_weights_of_the_best_step_stay(node, run):
    save(run, *(f"{kind}_step{step}.pt" for step in (1, 2, 3) for kind in ("ema", "optim", "net")))
    for flags in ["--best", "net_step1.pt"], []:
        finish(node, *flags)
        assert listing(run) == {"weights", "ema_step1.pt", "ema_step3.pt"}


@pytest.mark.parametrize("lost", ["2_Dense/model.safetensors", "modules.json"])
def test_an_export_that_lost_a_file_is_made_again(node, run, lost):
    write_files(run / "checkpoint-2", checkpoint_files(2) | SENTENCE_MODULES)
    finish(node, "--keep-optimizer")
    (run / "weights/final" / lost).unlink()
    finish(node)
    assert node.archive.read(f"run/weights/final/{lost}") == SENTENCE_MODULES[lost]


def test_weights_from_an_older_ckptfs_do_not_replace_more_than_they_hold(node, run):
    write_files(run, {"step_1.pt": torch_save({"model": MODEL, "ema": EMA})})
    finish(node, "--keep-optimizer")
    receipt = json.loads((run / "weights/finish.json").read_text())
    del receipt["final"]["discarded"], receipt["final"]["files"]["extra/weights.safetensors"]
    (run / "weights/finish.json").write_text(json.dumps(receipt))
    shutil.rmtree(run / "weights/final/extra")
    assert "exported only a part" in finish(node)["kept"][0]["why"]
    assert listing(run) == {"weights", "step_1.pt"}

    shutil.rmtree(run / "weights/final")
    finish(node)
    assert listing(run) == {"weights"}
    assert_exported(run / "weights/final/extra", prefixed("ema.", EMA))
