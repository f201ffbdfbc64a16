"""Every file and tensor is exported, copied, named as left over, or known to be training state."""

import json
import os
import pickle

import numpy as np
import pytest
from test_export import ADAM, CONFIG, INDEX, MODEL, TRAINER, A, B, index, prefixed, rank_files

from harness.checkpoints import read_files, write_files
from harness.node import ckptfs
from harness.scenes import listing
from harness.tensors import (
    Call,
    Name,
    assert_exported,
    random_array,
    safetensors,
    save_dcp,
    split,
    torch_save,
)

EMA = {"a.weight": A + 1, "b.count": B + 1}
SCALAR = np.array(0.5, "float32")
WEIGHTS = {"model.safetensors": safetensors(MODEL)}
SENTENCE_MODULES = {
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": b'{"pooling_mode": "cls"}',
    "2_Dense/config.json": b'{"in_features": 5}',
    "2_Dense/model.safetensors": safetensors({"linear.weight": A + 2}),
}


def hidden(value):
    """An object of the user's own class."""
    return Call(Name("my", "Helper"), (), {"decay": 0.9, "inner": [value]})


@pytest.fixture
def export(scratch):
    """Writes scratch/in, and returns the JSON of its export with the key `said` for stderr."""

    def run(files, *flags):
        write_files(scratch / "in", files)
        result = ckptfs("export", scratch / "in", scratch / "out", "--json", *flags)
        return json.loads(result.stdout) | {"said": result.stderr}

    return run


def discarded(report):
    return {name for group in report["discarded"] for name in group["names"]}


def test_subfolders_and_other_files_keep_their_places(export, scratch):
    others = SENTENCE_MODULES | {
        "ema.pt": torch_save(EMA),
        "adapter_model.safetensors": safetensors(EMA),
        "heads/a/b/unheard.of": random_array(1200000).tobytes(),
        "scheduler/scheduler_config.json": b"{}",
        "empty": b"",
    }
    state = {"heads/optimizer.pt": b"x", "runs/events.out.tfevents.1.host": b"x"}
    report = export(TRAINER | WEIGHTS | others | state, "--dtype", "fp16")
    found = read_files(scratch / "out")
    assert set(found) == {*others, *WEIGHTS, "config.json", "tokenizer.json", "merges.txt"}
    assert {name: found[name] for name in others} == others
    assert set(report["copied"]) == set(others) and "ema.pt" in report["said"]
    assert discarded(report) > set(state) and report["left_over"] == []


@pytest.mark.parametrize(
    ("name", "contents", "is_kept"),
    [
        ("scheduler.pt", torch_save({"last_epoch": 5, "lr": SCALAR}), False),
        ("sampler.bin", torch_save({"indices": B}), False),
        ("opt.pt", torch_save(ADAM), False),
        ("custom_checkpoint_0.pkl", torch_save({"step": 5}), False),
        ("global_step5/mp_rank_00_model_states.pt", torch_save(MODEL), False),
        ("latest", b"global_step5", False),
        ("latest", torch_save(EMA), True),
        ("sampler.pt", torch_save(EMA), True),
        ("noise_scheduler.pt", torch_save({"betas": A}), True),
        ("noise_scheduler/learned.pt", torch_save(hidden(A)), True),
        ("opt.pt", torch_save(EMA), True),
        ("custom_checkpoint_0.pkl", torch_save({"shadow_params": [A]}), True),
        ("model_and_optimizer.pt", torch_save({"model": EMA, "optimizer": ADAM}), True),
        ("head_with_optimizer.pt", torch_save({"head": EMA, "optimizer": ADAM}), True),
        ("train_state/ema.pt", torch_save(EMA), True),
        ("scaler.pkl", pickle.dumps({"mean": 1.0}), True),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_named_as_state_is_kept_if_it_may_be_weights(
    export, scratch, name, contents, is_kept
):
    export(WEIGHTS | {name: contents})
    assert set(read_files(scratch / "out")) == {*WEIGHTS, *[name] * is_kept}


@pytest.mark.parametrize(
    ("beside", "extra"),
    [
        ({"state_dict_ema": EMA}, prefixed("state_dict_ema.", EMA)),
        ({"log_alpha": SCALAR, "loss": SCALAR}, {"log_alpha": SCALAR}),
        ({"sampler": EMA}, prefixed("sampler.", EMA)),
        ({"train_state": {"ema": EMA, "optimizer": ADAM}}, prefixed("train_state.ema.", EMA)),
        (
            {"callbacks": {"EMA": {"w": A, "t": SCALAR}}},
            prefixed("callbacks.EMA.", {"w": A, "t": SCALAR}),
        ),
        ({"optimizer": {"ema": [A], "inner": ADAM}}, {"optimizer.ema.0": A}),
        ({"callbacks": {"ModelCheckpoint": {"best_model_score": SCALAR}}}, {}),
        ({"adam": ADAM, "rng": {"cpu": B}, "scaler": {"scale": SCALAR}}, {}),
        ({"scheduler": hidden(A), "args": hidden("text"), "optimizer": hidden(A)}, {}),
    ],
)
def test_other_keys_are_kept_as_stored_unless_they_are_state(export, scratch, beside, extra):
    report = export({"model.pt": torch_save({"state_dict": MODEL} | beside)}, "--dtype", "fp16")
    assert_exported(scratch / "out", MODEL | {"a.weight": A.astype("float16")})
    assert_exported(scratch / "out/extra", extra)
    assert bool(report["extra"]) == bool(extra) and report["left_over"] == []


def test_a_second_set_in_dcp_can_be_exported_from_the_output(export, scratch):
    sets = {("model", "w"): A, ("ema", "w"): A + 1, ("optim", "w"): A + 2}
    save_dcp(scratch / "in", {keys: (array, split(A.shape, 2)) for keys, array in sets.items()})
    assert export({"__2_0.distcp": b""})["extra"] == ["ema"]
    assert set(read_files(scratch / "out")) == {"model.safetensors", "extra/weights.safetensors"}
    ckptfs("export", scratch / "out/extra", scratch / "ema", "--key", "ema")
    assert_exported(scratch / "ema", {"w": A + 1})


@pytest.mark.parametrize(
    "files",
    [
        {"net.pt": torch_save(MODEL), "ema.pt": torch_save(EMA)},
        {"x.pt": torch_save({"ema": EMA, "net": MODEL})},
    ],
    ids=["files", "keys"],
)
def test_an_average_is_no_rival_to_the_model(export, scratch, files):
    report = export(files)
    assert_exported(scratch / "out", MODEL)
    assert report["copied"] + report["extra"] in (["ema.pt"], ["ema"])


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"model.pt": torch_save({"model": MODEL, "ema": hidden(A)})}, "ema"),
        ({"model.pt": torch_save(MODEL | {"tree": bytes(5000)})}, "tree"),
        (
            {"model.pt": torch_save({"model": MODEL, "mean": Call(Name("numpy", "_reconstruct"))})},
            "mean",
        ),
        (WEIGHTS | {"checkpoint-5/model.safetensors": b""}, "checkpoint-5"),
        (WEIGHTS | {".git/objects": b""}, ".git"),
        (WEIGHTS | {"model-00001-of-00002.safetensors": b""}, "model-00001-of-00002.safetensors"),
        ({"model.pt": torch_save({"model": MODEL, "ema": EMA}), "extra": b""}, "extra"),
        ({"unet/model.pt": torch_save(MODEL), "model_index.json": b"{}"}, "model_index.json"),
        (
            {"model/model.pt": torch_save(MODEL), "model/a": b"1", "a": b"2"}
            | {"model/same": b"1", "same": b"1"},
            "a",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_kept_is_named(export, scratch, files, name):
    report = export(files)
    assert [item["name"] for item in report["left_over"]] == [name]
    assert f"warning: leaving out what may be weights: {name} (" in report["said"]
    assert_exported(scratch / "out", MODEL)


def test_links_to_files_are_followed_and_others_are_left_over(export, scratch):
    write_files(scratch / "in", WEIGHTS)
    (scratch / "blob").write_bytes(b"head")
    for name, target in ("head.bin", "../blob"), ("loop", "."), ("dangling", "nowhere"):
        (scratch / "in" / name).symlink_to(target)
    os.mkfifo(scratch / "in/pipe")
    assert [item["name"] for item in export({})["left_over"]] == ["dangling", "loop", "pipe"]
    assert (scratch / "out/head.bin").read_bytes() == b"head"


def test_list_shows_what_becomes_of_each_thing(scratch):
    state = {"model": MODEL, "ema": {"w": A}, "helper": hidden(A), "optim": ADAM}
    write_files(scratch / "in", {"model.pt": torch_save(state), "head.pt": b"x"})
    listed = json.loads(ckptfs("export", "--list", "--json", scratch / "in").stdout)
    fates = [tensor["fate"] for tensor in listed["tensors"]]
    assert fates == ["exported", "exported", "copied", "left_over", "discarded"]
    assert listed["copied"] == ["head.pt"] and listed["files"] == []
    text = ckptfs("export", "--list", scratch / "in").stdout
    assert "ema.w (copied)" in text and "head.pt (copied)" in text and "(left over)" in text


def sharded(state):
    name = "model-00001-of-00001.safetensors"
    return {name: safetensors(state), INDEX: index(state, name)}


LARGE = random_array(1100000)
LARGE_BUT_ONE = np.append(LARGE[:-1], LARGE[-1] + 1)
PER_RANK = {f"sharded/{name}": data for name, data in rank_files().items()}


@pytest.mark.parametrize(
    ("state", "rival", "name"),
    [
        (MODEL, sharded(EMA), INDEX),
        (MODEL, sharded(prefixed("other.", EMA)), INDEX),
        (
            {"w": LARGE},
            {"pytorch_model.bin": torch_save({"w": LARGE_BUT_ONE})},
            "pytorch_model.bin",
        ),
        ({"model.v": A[:2], "model.w": A[:2]}, PER_RANK, "sharded"),
        (MODEL, {"model.pt": torch_save({"model": MODEL | {"head.w": A + 1}})}, "model.pt"),
    ],
    ids=["old", "other-names", "one-value", "smaller", "fewer"],
)
def test_two_models_that_disagree_are_refused(scratch, state, rival, name):
    write_files(scratch / "in", {"model.safetensors": safetensors(state)} | rival)
    result = ckptfs("export", scratch / "in", scratch / "out", check=False)
    assert result.returncode == 1 and listing(scratch) == {"in"}
    assert f"in/model.safetensors and {scratch}/in/{name} disagree" in result.stderr
    ckptfs("export", scratch / "in" / name, scratch / "out")


@pytest.mark.parametrize(
    ("state", "rival", "is_copied"),
    [
        (MODEL, sharded(MODEL), False),
        ({"model.v": A, "model.w": A}, PER_RANK, False),
        (MODEL, {"pytorch_model.bin": torch_save(MODEL | {"tied.weight": A})}, False),
        ({"w": LARGE.astype("float16")}, {"pytorch_model.bin": torch_save({"w": LARGE})}, True),
        (MODEL, {"model.pt": torch_save({"model": MODEL, "ema": EMA})}, True),
        (MODEL, {"pytorch_model.bin": pickle.dumps("of an old format")}, True),
    ],
    ids=["shards", "ranks", "tied", "wider", "more-keys", "unreadable"],
)
def test_a_second_copy_is_kept_only_if_it_has_more(export, scratch, state, rival, is_copied):
    report = export({"model.safetensors": safetensors(state)} | rival)
    assert set(report["copied"] if is_copied else discarded(report)) == set(rival)
    assert_exported(scratch / "out", state)


GPT2 = {"transformer.wte.weight": A, "transformer.h.0.w": A, "transformer.h.1.w": A}
GPT2_HEAD = GPT2 | {"lm_head.weight": A}
BERT = {"embeddings.weight": A, "encoder.layer.0.w": A, "encoder.layer.1.w": A, "encoder.x.w": A}
LLAMA = {"model.embed_tokens.weight": A, "model.layers.0.w": A, "lm_head.weight": A}


def export_module(export, scratch, state, base, *flags):
    """A LightningModule, with the config of a base model and maybe its weights."""
    weights = {"model.safetensors": safetensors(base)} if base else {}
    write_files(scratch / "base", {"config.json": CONFIG} | weights)
    files = {"last.ckpt": torch_save({"state_dict": state})}
    return export(files, "--config", scratch / "base", *flags)["said"]


def test_a_weighted_loss_does_not_keep_a_wrapper_on_the_names(export, scratch):
    said = export_module(export, scratch, prefixed("model.", GPT2_HEAD) | {"loss.weight": B}, None)
    assert "warning" not in said
    assert_exported(scratch / "out", GPT2_HEAD)
    assert_exported(scratch / "out/extra", {"state_dict.loss.weight": B})


@pytest.mark.parametrize(
    ("wrapper", "model", "beside", "base"),
    [
        ("model", GPT2_HEAD, {"ce.weight": B}, None),
        ("model", LLAMA, {"value_head.weight": A}, None),
        ("net", BERT, {}, None),
        ("model", BERT, {"ce.weight": B}, None),
        ("policy.lm", GPT2_HEAD, {}, None),
        ("model", BERT, {"classifier.weight": A}, prefixed("bert.", BERT)),
        ("a.b", GPT2_HEAD, {}, {name.partition(".")[2]: A for name in GPT2}),
    ],
)
def test_names_that_do_not_fit_get_the_key_to_try(export, scratch, wrapper, model, beside, base):
    state, key = prefixed(f"{wrapper}.", model) | beside, f"state_dict.{wrapper}"
    assert f"; try --key {key}\n" in export_module(export, scratch, state, base)
    (scratch / "out").rename(scratch / "first")
    assert "warning" not in export_module(export, scratch, state, base, "--key", key)
    assert_exported(scratch / "out", model)


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("t5", ["shared.weight", *(f"decoder.block.{layer}.w" for layer in range(6))]),
        ("deberta-v2", ["classifier.weight", "deberta.encoder.w", "deberta.encoder.v"]),
        ("opt", ["decoder.embed_tokens.weight", "decoder.layers.0.w"]),
    ],
)
def test_names_that_fit_get_no_warning(export, model_type, names):
    config = json.dumps({"model_type": model_type}).encode()
    state = torch_save(dict.fromkeys(names, A))
    assert export({"config.json": config, "last.ckpt": state})["said"] == ""


def test_the_config_of_another_model_gets_a_warning(export, scratch):
    assert "warning: no weight has a name" in export_module(export, scratch, BERT, LLAMA)
