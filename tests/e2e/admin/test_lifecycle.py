"""Tags on objects, and the lifecycle rules that filter on them."""

import getpass
import os
import re

import pytest
from botocore.exceptions import ClientError

from harness.archives import S3Archive
from harness.checkpoints import safetensors_bytes, save_trainer, write_files
from harness.node import ckptfs, flags
from harness.s3_proxy import Proxy, s3_error
from harness.s3_servers import Garage
from harness.scenes import save_steps
from harness.system import MIB

THEIRS = {
    "ID": "logs & <more>",
    "Filter": {"And": {"Prefix": "logs/", "Tags": [{"Key": "a b", "Value": "0"}]}},
    "Status": "Enabled",
    "Expiration": {"Days": 3},
}
NO_TRANSITIONS = ["--instant-after", "never", "--deep-after", "never"]


@pytest.fixture
def bucket(moto_archive):
    return moto_archive


def tags_of(archive, key):
    reply = archive.client.get_object_tagging(Bucket=archive.bucket, Key=archive.prefix + key)
    return {tag["Key"]: tag["Value"] for tag in reply["TagSet"]}


def lifecycle(archive, *args, check=True):
    command = ["lifecycle", archive.url, *flags(archive.options), *args]
    return ckptfs(*command, env=os.environ | archive.env, check=check)


def rules_of(archive):
    try:
        reply = archive.client.get_bucket_lifecycle_configuration(Bucket=archive.bucket)
    except ClientError as error:
        assert error.response["ResponseMetadata"]["HTTPStatusCode"] == 404
        return {}
    return {rule["ID"]: rule for rule in reply["Rules"]}


def set_rules(archive, *rules):
    archive.client.put_bucket_lifecycle_configuration(
        Bucket=archive.bucket, LifecycleConfiguration={"Rules": list(rules)}
    )


def fates(archive, key):
    """What the bucket's rules do to an object, by S3's definition of a filter."""
    found = {}
    for rule in rules_of(archive).values():
        terms = rule["Filter"].get("And", rule["Filter"])
        tags = terms.get("Tags", [terms["Tag"]] if "Tag" in terms else [])
        if (
            rule["Status"] == "Enabled"
            and (archive.prefix + key).startswith(terms.get("Prefix", ""))
            and all(tags_of(archive, key).get(tag["Key"]) == tag["Value"] for tag in tags)
        ):
            found |= {move["StorageClass"]: move["Days"] for move in rule.get("Transitions", [])}
            if "Days" in rule.get("Expiration", {}):
                found["deleted"] = rule["Expiration"]["Days"]
    return found


@pytest.mark.s3
def test_data_carries_its_run_and_owner_wherever_it_moves(node, archive):
    save_steps(node.mount(tag="team=ml ops"), [1, 2], 17 * MIB)
    write_files(node / "run", {"logs/train.log": b"loss"})
    node.do("rm", "run/checkpoint-1")
    save_trainer(node / "résumé #1", 1)
    node.wait()

    common = {"owner": getpass.getuser(), "team": "ml ops"}
    trash = [key for key in archive.all_keys() if key.startswith(".ckptfs/data/")]
    assert trash
    for key in archive.keys("run/checkpoint-2") + trash:
        assert tags_of(archive, key) == common | {"experiment": "run", "ckptfs": "checkpoint"}
    assert tags_of(archive, "run/logs/train.log") == common | {
        "experiment": "run",
        "ckptfs": "keep",
    }
    odd = tags_of(archive, "résumé #1/checkpoint-1/config.json")
    assert odd["experiment"] == "r+C3+A9sum+C3+A9 +231"
    for key in set(archive.record_keys()) - set(trash):
        assert tags_of(archive, key) == {"team": "ml ops"}
    assert "tags" not in node.log()


def test_bad_tags_are_refused_and_a_directory_warns_once(node):
    for tags, message in [
        (["ckptfs=x"], "ckptfs's own"),
        (["a=1", "a=2"], "given twice"),
        ([f"key{i}=x" for i in range(8)], "at most 7"),
    ]:
        result = node.run(*node.mount_arguments(tag=tags), check=False)
        assert result.returncode == 2 and message in result.stderr
    save_steps(node.mount(tag=["owner=a", "experiment=b", *(f"k{i}=x" for i in range(7))]), [1])
    assert node.log().count("has no tags") == 1


def test_rules_cover_data_and_spare_records_pins_and_weights(new_node, bucket):
    node = new_node(bucket)
    save_steps(node.mount(), [1, 2, 3])
    write_files(node / "run/weights/final", {"model.safetensors": safetensors_bytes()})
    node.do("pin", "run/checkpoint-1")
    node.do("pin", "run/checkpoint-2")
    node.wait()
    node.do("unpin", "run/checkpoint-2")
    node.wait()
    bucket.write("theirs", b"x")

    def fate(directory):
        return fates(bucket, f"run/{directory}/model.safetensors")

    kept = {"GLACIER_IR": 30, "DEEP_ARCHIVE": 365}
    node.do("lifecycle", "", "--apply")
    assert fate("checkpoint-3") == fate("checkpoint-1") == fate("weights/final") == kept

    lifecycle(bucket, "--apply", "--expire-after", "1y")
    assert fate("checkpoint-2") == fate("checkpoint-3") == {"GLACIER_IR": 30, "deleted": 365}
    assert fate("checkpoint-1") == fate("weights/final") == kept
    for key in [*bucket.record_keys(), "theirs"]:
        assert fates(bucket, key) == {}


def test_rules_are_merged_with_the_buckets_own_and_can_be_taken_out(bucket):
    set_rules(bucket, THEIRS)
    before = rules_of(bucket)
    assert "would put these in place, beside 1 other rule" in lifecycle(bucket).stdout
    assert rules_of(bucket) == before

    assert "applied and read back" in lifecycle(bucket, "--apply").stdout
    rules = rules_of(bucket)
    assert rules.pop(THEIRS["ID"]) == before[THEIRS["ID"]]
    uploads = rules.pop("ckptfs:uploads:team/project/")
    assert uploads["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 7}
    assert uploads["Filter"] == {"Prefix": "team/project/"}
    markers = rules.pop("ckptfs:markers:team/project/")
    assert markers["Expiration"] == {"ExpiredObjectDeleteMarker": True}
    assert rules["ckptfs:records:team/project/"]["Filter"] == {"Prefix": "team/project/.ckptfs/"}
    assert [rule["NoncurrentVersionExpiration"] for rule in rules.values()] == [
        {"NoncurrentDays": 7}
    ] * 3
    assert "\nin place" in lifecycle(bucket, "--apply").stdout

    never = [*NO_TRANSITIONS, "--versions-after", "never", "--uploads-after", "never"]
    lifecycle(bucket, "--apply", *never)
    assert rules_of(bucket) == before


def test_a_rule_of_the_old_style_is_given_a_filter(bucket):
    """AWS refuses a mix of the two styles."""

    def as_aws(request):
        mixed = re.search(rb"</ID><Prefix>", request.body) and b"<Filter>" in request.body
        return s3_error(400, "InvalidRequest") if mixed else request.forward()

    old = {"ID": "old", "Prefix": "logs/", "Status": "Enabled", "Expiration": {"Days": 3}}
    set_rules(bucket, old)
    with Proxy(bucket.server.port, as_aws) as proxy:
        lifecycle(bucket, "--apply", "--endpoint", proxy.endpoint)
    assert {"Prefix": old.pop("Prefix")} == rules_of(bucket)["old"]["Filter"]
    assert rules_of(bucket)["old"].items() > old.items()


def test_a_store_that_drops_the_size_from_a_filter_gets_its_rules_back(bucket):
    """moto does, which would send the records to Deep Archive."""
    lifecycle(bucket, "--apply")
    before = rules_of(bucket)
    result = lifecycle(bucket, "--apply", "--include-foreign", check=False)
    assert result.returncode == 1
    assert "altered the filter of rule 'ckptfs:large:team/project/'" in result.stderr
    assert rules_of(bucket) == before


def test_a_rule_of_the_bucket_that_would_take_the_records_is_pointed_out(bucket):
    everything = THEIRS | {"ID": "all", "Filter": {"Prefix": "team/"}}
    set_rules(bucket, THEIRS, everything)
    assert re.findall("rule '(.*)' covers ckptfs's records", lifecycle(bucket).stderr) == ["all"]


@pytest.mark.s3
@pytest.mark.minio
def test_minio_takes_expiry_and_refuses_the_rest(archive):
    set_rules(archive, THEIRS)
    refused = lifecycle(archive, "--apply", check=False)
    assert refused.returncode == 1 and "--instant-after never" in refused.stderr
    assert list(rules_of(archive)) == [THEIRS["ID"]]
    only_expiry = [*NO_TRANSITIONS, "--uploads-after", "never", "--expire-after", "90"]
    lifecycle(archive, "--apply", "--include-foreign", *only_expiry)
    large = rules_of(archive)["ckptfs:large:team/project/"]
    assert large["Filter"]["And"]["ObjectSizeGreaterThan"] == 64 * MIB
    assert "Days" not in large.get("Expiration", {})
    assert rules_of(archive)["ckptfs:checkpoints:team/project/"]["Expiration"] == {"Days": 90}


def test_garage_drops_tags_so_the_mount_warns_and_the_rules_are_undone(new_node, scratch):
    (scratch / "server").mkdir()
    with Garage(scratch / "server") as server:
        archive = S3Archive(server)
        node = new_node(archive)
        saved = save_steps(node.mount(), [1, 2])
        node.do("rm", "run/checkpoint-1")
        assert f"\n{getpass.getuser()} " in node.do("cost").stdout
        node.unmount()
        assert archive.files("run/checkpoint-2") == saved[2]
        assert len(re.findall("(has no|refuses) tags", node.log())) == 1

        for theirs in [], [THEIRS | {"Filter": {"Prefix": "logs/"}}]:
            if theirs:
                set_rules(archive, *theirs)
            before = rules_of(archive)
            ages = ["--expire-after", "1y", "--versions-after", "never"]
            result = lifecycle(archive, "--apply", *ages, check=False)
            assert result.returncode == 1 and "altered the filter" in result.stderr
            assert rules_of(archive) == before


def test_terraform_needs_no_server_and_keeps_a_prefix_literal():
    text = ckptfs("lifecycle", 's3://b/${x}/"%{y}', "--terraform", "--expire-after", "2y").stdout
    assert 'bucket = "b"' in text
    assert text.count(r'prefix = "$${x}/\"%%{y}/"') == text.count("rule {") - 1 == 4
    assert r'prefix = "$${x}/\"%%{y}/.ckptfs/"' in text
    assert " ".join(re.findall(r"days\w* += (\d+)", text)) == "30 365 730 7 30 365 7 7 7"
    whole = ckptfs("lifecycle", "s3://b", "--terraform", "--include-foreign").stdout
    assert "and {" not in whole and whole.count("tag {") == 2
    assert f"object_size_greater_than = {64 * MIB}" in whole


def test_bad_schedules_are_refused(scratch):
    for words, message in [
        ([scratch], "only a bucket has lifecycle rules"),
        (["s3://b", "--deep-after", "60d"], "leave after 120 or more"),
        (["s3://b", "--expire-after", "400"], "leave after 545 or more"),
        (["s3://b", "--expire-after", "0"], "whole days"),
        (["s3://b", "--expire-after", "6m"], "whole days"),
        (["s3://b", "--apply"], "not both"),
    ]:
        result = ckptfs("lifecycle", *words, "--terraform", check=False)
        assert result.returncode == 2 and message in result.stderr
