"""`ckptfs cost`: the report, the price file and the estimate."""

import getpass
import json
import os
import re
from html.parser import HTMLParser

import pytest
from pytest import approx

from harness.checkpoints import save_trainer, total_size
from harness.clock import Clock
from harness.node import ckptfs, flags
from harness.scenes import save_steps
from harness.system import KIB, MIB

GB = 1 << 30
PLAN = ["--estimate", "--parameters", "7B", "--save-every", "1h", "--duration", "20h"]


def run_cost(archive, *args, url=None, env=None):
    command = ["cost", url or archive.url, *flags(archive.options), *args]
    return ckptfs(*command, env=os.environ | archive.env | (env or {})).stdout


def cost(archive, *args, **options):
    return json.loads(run_cost(archive, "--json", *args, **options))


def column(report, table, key="bytes"):
    return {row["name"]: row[key] for row in report[table]}


def sparse(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(size)


def test_fifty_experiments_cost_1932_dollars_and_their_weights_32(dir_archive):
    for run in range(50):
        for step in range(20):
            checkpoint = dir_archive.root / f"full/exp{run}/checkpoint-{step}"
            sparse(checkpoint / "model.safetensors", 14 * GB)
            sparse(checkpoint / "optimizer.pt", 70 * GB)
        for name in "best", "final":
            sparse(dir_archive.root / f"done/exp{run}/weights/{name}/model.safetensors", 14 * GB)

    full = cost(dir_archive, url=dir_archive.root / "full")
    assert (full["total"]["bytes"], full["total"]["dollars"]) == (84_000 * GB, approx(1932))
    assert column(full, "runs", "checkpoints") == {f"exp{run}": 20 for run in range(50)}
    assert column(full, "savings", "dollars")["finish"] == approx(1932 - 32.2)
    done = cost(dir_archive, url=dir_archive.root / "done")
    assert (done["total"]["bytes"], done["total"]["dollars"]) == (1_400 * GB, approx(32.2))
    table = run_cost(dir_archive)
    assert "(85400.0 billed GB) for $1,964.20 a month" in table
    assert re.search(r"^done/exp7 +0 +28.0 GiB +\$0.64 ", table, re.M)


def test_other_tools_files_are_sorted_into_runs_by_name(dir_archive):
    for key in [
        "team/hf/checkpoint-5/global_step5/zero_optim_states.pt",
        "team/hf/logs/today/events",
        "team/epochs/epoch-3/step-100/model.pt",
        "team/epochs/epoch-3/step-200/model.pt",
        "team/ranks/step10_rank0.pt",
        "team/ranks/step10_rank1.pt",
        "team/ranks/step20_rank0.pt",
        "team/orbax/100/_CHECKPOINT_METADATA",
        "datasets/2024/shard.tar",
        "README",
    ]:
        dir_archive.write(key, b"x")
    report = cost(dir_archive)
    assert {row["name"]: (row["checkpoints"], row["objects"]) for row in report["runs"]} == {
        "team/hf": (1, 2),
        "team/epochs/epoch-3": (2, 2),
        "team/ranks": (2, 3),
        "team/orbax": (1, 1),
        "datasets": (0, 1),
        ".": (0, 1),
    }
    assert column(report, "owners") == {getpass.getuser(): 10}
    assert not (dir_archive.root / ".ckptfs").exists()


@pytest.mark.both_archives
def test_trash_counts_for_its_run_and_a_mounted_path_narrows_the_report(node, archive):
    clock = Clock(node)
    saved = save_steps(node.mount(), [1, 2, 3])
    other = save_trainer(node / "other", 1)
    node.do("rm", "run/checkpoint-1")
    node.wait()

    report = cost(archive)
    stored = {k: size for k, size in archive.sizes().items() if not k.startswith(".ckptfs/store/")}
    assert report["total"]["bytes"] == sum(stored.values())
    assert column(report, "contents")["trash"] == total_size(saved[1])
    assert column(report, "runs", "checkpoints") == {"run": 2, "other": 1}
    assert column(report, "runs", "hidden_dollars")["run"] == approx(
        total_size(saved[1]) / GB * 0.023
    )

    def contents(path):
        return column(json.loads(node.do("cost", path, "--json").stdout), "contents")

    assert contents("run")["trash"] == total_size(saved[1])
    assert (contents("other")["checkpoints"], contents("other")["trash"]) == (total_size(other), 0)
    assert contents("run/checkpoint-2/config.json")["checkpoints"] == len(saved[2]["config.json"])

    node.unmount()
    clock.advance(days=2)
    later = json.loads(node.run("cost", archive.url, *flags(archive.options), "--json").stdout)
    assert column(later, "contents")["expired trash"] == total_size(saved[1])
    assert column(later, "savings", "dollars")["gc"] == later["total"]["hidden_dollars"] > 0


@pytest.mark.s3
def test_a_whole_bucket_shows_the_archives_in_it_by_owner(node, archive):
    saved = save_steps(node.mount(tag="owner=alice"), [1, 2])
    node.do("rm", "run/checkpoint-1")
    node.unmount()
    archive.client.put_object(Bucket=archive.bucket, Key="a b+c/x", Body=b"12", Tagging="owner=bob")
    archive.client.put_object(Bucket=archive.bucket, Key="scratch/x", Body=b"123")
    report = cost(archive, url=f"s3://{archive.bucket}")
    assert column(report, "contents")["trash"] == total_size(saved[1])
    runs, owners = column(report, "runs"), column(report, "owners")
    assert (owners["alice"], owners["bob"]) == (runs["team/project/run"], runs["a b+c"])
    assert owners["(unknown)"] == 3 + report["total"]["bytes"] - sum(runs.values())
    assert set(runs) == {"team/project/run", "a b+c", "scratch"}


def test_classes_versions_uploads_and_requests_are_priced(moto_archive):
    client, bucket = moto_archive.client, moto_archive.bucket
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    def put(name, size, **options):
        client.put_object(Bucket=bucket, Key=f"team/project/{name}", Body=bytes(size), **options)

    put("hot", 3 * MIB)
    put("hot", 2 * MIB)
    put("deleted", 5 * MIB)
    moto_archive.delete("deleted")
    put("small", 1, StorageClass="STANDARD_IA")
    put("instant", MIB, StorageClass="GLACIER_IR")
    put("deep", MIB, StorageClass="DEEP_ARCHIVE")
    where = {"Bucket": bucket, "Key": "team/project/half"}
    upload = client.create_multipart_upload(**where)["UploadId"]
    client.upload_part(**where, UploadId=upload, PartNumber=1, Body=bytes(7 * MIB))

    report = cost(moto_archive)
    contents = column(report, "contents")
    assert (contents["old versions"], contents["unfinished uploads"]) == (8 * MIB, 7 * MIB)
    storage = {
        "STANDARD": 17 * MIB / GB * 0.023,
        "STANDARD_IA": 128 * KIB / GB * 0.0125,
        "GLACIER_IR": MIB / GB * 0.004,
        "DEEP_ARCHIVE": (MIB + 32 * KIB) / GB * 0.00099 + 8 * KIB / GB * 0.023,
    }
    assert column(report, "classes", "storage_dollars") == approx(storage)
    assert column(report, "classes", "request_dollars")["STANDARD"] == approx(3 * 0.005 / 1000)
    months = {"STANDARD": 0, "STANDARD_IA": 1, "GLACIER_IR": 3, "DEEP_ARCHIVE": 6}
    assert column(report, "classes", "early_deletion_dollars") == approx(
        {name: storage[name] * months[name] for name in months}, rel=0.01
    )


@pytest.mark.s3
def test_lifecycle_savings_follow_the_age_of_the_data(node, archive):
    clock = Clock(node)
    saved = save_steps(node.mount(), [1], 4 * MIB)[1]
    node.unmount()
    movable = sum(len(data) for data in saved.values() if len(data) >= 128 * KIB) / GB

    def savings():
        output = node.run("cost", archive.url, *flags(archive.options), "--json").stdout
        return column(json.loads(output), "savings", "dollars")

    assert savings()["lifecycle-now"] == 0
    assert savings()["lifecycle-instant"] == approx(movable * (0.023 - 0.004))
    assert savings()["lifecycle-deep"] == approx(movable * (0.023 - 0.00099), rel=0.01)
    clock.advance(days=31)
    assert savings()["lifecycle-now"] == approx(movable * (0.023 - 0.004))


def test_a_damaged_record_is_named_and_its_objects_still_count(mount, archive):
    saved = save_steps(mount, [1])[1]
    mount.unmount()
    for key in archive.record_keys():
        if key.startswith(".ckptfs/records/"):
            archive.write(key, b"{")
    report = cost(archive)
    assert column(report, "contents")["checkpoints"] == total_size(saved)
    assert "Unreadable records: 2" in report["notes"][0]


def test_the_page_stands_alone_and_shows_names_as_text(dir_archive):
    name = '<img src=x onerror="alert(1)">&amp;'
    sparse(dir_archive.root / name / "checkpoint-1/model.safetensors", 100 * GB)
    sparse(dir_archive.root / os.fsdecode(b"caf\xe9\x1b") / "data", 50 * GB)

    class Page(HTMLParser):
        tags, texts, widths = set(), [], []

        def handle_starttag(self, tag, attributes):
            attributes = dict(attributes)
            assert not {"src", "href", "onerror"} & set(attributes)
            self.tags.add(tag)
            self.widths += re.findall(r"width:([\d.]+)%", attributes.get("style", ""))

        def handle_data(self, data):
            self.texts.append(data)

    Page().feed(run_cost(dir_archive, "--html"))
    assert not Page.tags & {"script", "link", "img"}
    assert {name, "caf\ufffd\\x1b", "$3.45", "$2.30", "$1.15"} <= set(Page.texts)
    assert {"100.00", "50.00"} <= set(Page.widths)
    assert "\x1b" not in run_cost(dir_archive)


def test_a_price_file_overrides_the_defaults(dir_archive, scratch):
    sparse(dir_archive.root / "data", 10**12)
    prices = scratch / "prices.ini"
    prices.write_bytes(b"\xef\xbb\xbf[Prices]\r\n\r\nSTANDARD = $0.015  # R2\r\ngb = 10^9\r\n")
    assert cost(dir_archive, "--prices", prices)["total"]["dollars"] == approx(15)
    assert cost(dir_archive, env={"CKPTFS_PRICES": str(prices)})["total"]["dollars"] == approx(15)
    for text, message in [
        ("standard = 0,023", "prices.ini:1: standard: '0,023' is not a price"),
        ("\nstandard = -1", "prices.ini:2: standard: '-1' is not a price"),
        ("deep_archiv = 1", "did you mean deep-archive?"),
        ("gb = 1024", "neither 2^30 nor 10^9"),
    ]:
        prices.write_text(text)
        for command in "cost", "finish", "restore":
            result = ckptfs(command, dir_archive.url, "--prices", prices, check=False)
            assert result.returncode == 2 and message in result.stderr


def test_an_estimate_follows_the_policy(scratch):
    def estimate(*args):
        return json.loads(ckptfs("cost", *PLAN, "--json", *args).stdout)

    (scratch / "prices").write_text("gb = 10^9")
    fifty = estimate("--runs", 50, "--prices", scratch / "prices")
    assert (fifty["low"]["archived_bytes"], fifty["high"]["archived_bytes"]) == (84e12, 112e12)
    assert fifty["low"]["standard_dollars"] == approx(1932)
    assert fifty["low"]["finished_dollars"] == approx(32.2)

    sparing = estimate("--mirror-every", 2, "--retain", 4, "--trash", "6h", "--keep", 2)
    assert (sparing["saves"], sparing["mirrored"], sparing["retained"]) == (20, 10, 2)
    assert sparing["low"]["peak_bytes"] == (2 + 3) * 84e9
    assert sparing["low"]["local_bytes"] == 3.25 * 84e9
    assert sparing["low"]["upload_rate"] == approx(84e9 / 7200)
    assert re.search(r"one checkpoint +78.2 GiB +104.3 GiB", ckptfs("cost", *PLAN).stdout)


def test_an_estimate_counts_versions_and_minimum_durations(scratch):
    (scratch / "prices").write_text("gb = 10^9\nstandard-minimum-days = 90")
    plan = [*PLAN, "--json", "--retain", 5, "--trash", "19h", "--prices", scratch / "prices"]
    low = json.loads(ckptfs("cost", *plan, "--versions-after", "30d").stdout)["low"]
    month = 15 * 84 * 0.023  # of the saves that were rotated away
    assert low["version_dollars"] == approx(month)
    assert low["early_deletion_dollars"] == approx(month * (90 - 30 - 1) / 30)
    assert low["deep_minimum_dollars"] == approx(6 * low["deep_dollars"])


def test_bad_usage_is_explained_and_creates_nothing(scratch):
    for words, status, message in [
        ([], 2, "ARCHIVE is missing"),
        ([scratch / "typo"], 1, "No such file"),
        ([scratch, "--html", "--json"], 2, "neither --json"),
        ([scratch, "--runs", 2], 2, "--runs needs --estimate"),
        ([scratch, *PLAN], 2, "takes no ARCHIVE"),
        (PLAN[:3], 2, "needs --parameters, --save-every and --duration"),
        ([*PLAN, "--parameters", "7"], 2, "such as 350M or 7B"),
        ([*PLAN, "--duration", "20"], 2, "a bare number is seconds"),
        ([*PLAN, "--parameters", "100T", "--runs", 10**6], 2, "more than 9 EB"),
    ]:
        result = ckptfs("cost", *words, check=False)
        assert result.returncode == status and message in result.stderr
    assert not os.listdir(scratch)
