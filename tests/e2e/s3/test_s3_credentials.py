"""Each source of credentials on a real mount. Every service is on loopback."""

import json
import os
import re
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness.checkpoints import read_files
from harness.s3_issuer import ROLE, Issuer
from harness.s3_proxy import Reply, Request, s3_error
from harness.scenes import save_sealed, save_steps
from harness.system import MIB, eventually

pytestmark = [pytest.mark.minio, pytest.mark.s3]

# Prints what the container's agent would, as a credential_process must.
HELPER = """
import json, sys, urllib.request
assert sys.argv[3] == "$HOME;*"
headers = {"Authorization": open(sys.argv[2]).read().strip()}
request = urllib.request.Request(sys.argv[1], headers=headers)
keys = json.load(urllib.request.urlopen(request))
print(json.dumps(keys | {"Version": 1, "SessionToken": keys.pop("Token")}))
"""


@pytest.fixture
def issuer(s3_server, scratch, node):
    (scratch / "token").write_text("first+token=\n")
    with closing(Issuer(s3_server, scratch / "token")) as issuer:
        node.env = {"AWS_CONFIG_FILE": str(scratch / "config")}
        node.fixed_options = {"endpoint": issuer.gate.endpoint}
        yield issuer
        node.close()
        assert not any(token in node.log() for token in issuer.expiry)


def write_config(node, text):
    Path(node.env["AWS_CONFIG_FILE"]).write_text("[default]\n" + text)


def use_web_identity(node, issuer):
    node.env["AWS_ENDPOINT_URL_STS"] = issuer.service.endpoint
    node.env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": str(issuer.token_file), "AWS_ROLE_ARN": ROLE}


def use_container(node, issuer):
    node.env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = issuer.service.endpoint + "/v1/credentials"
    node.env["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = str(issuer.token_file)


def use_instance(node, issuer):
    node.env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = issuer.service.endpoint + "/"
    node.env["AWS_EC2_METADATA_DISABLED"] = "false"


def use_role_of_instance(node, issuer):
    use_instance(node, issuer)
    node.env["AWS_ENDPOINT_URL_STS"] = issuer.service.endpoint
    write_config(node, f"role_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata\n")


def use_process(node, issuer):
    script = node.directory / "my helper.py"
    script.write_text(HELPER)
    arguments = f"{issuer.service.endpoint} {issuer.token_file} '$HOME;*'"
    write_config(node, f'credential_process = {sys.executable} "{script}" {arguments}\n')


def refusal(node, **options):
    result = node.run(*node.mount_arguments(**options), check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    "use", [use_web_identity, use_container, use_instance, use_role_of_instance, use_process]
)
def test_credentials_that_expire_during_an_upload_are_replaced(node, archive, issuer, use):
    def expire_at_the_second_part(request):
        if "partNumber=2" in request.path and not issuer.refusals:
            issuer.token_file.write_text("second\r\n")
            issuer.expire_all()
        return issuer.admit(request)

    use(node, issuer)
    issuer.gate.rule = expire_at_the_second_part
    saved = save_steps(node.mount(), [1], 17 * MIB)
    assert issuer.refusals
    assert len(issuer.expiry) == (4 if use is use_role_of_instance else 2)
    assert archive.files("run/checkpoint-1") == saved[1]


def test_keys_that_expire_during_an_upload_can_be_replaced_in_their_file(node, archive, issuer):
    def write_keys():
        names = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
        pairs = zip(names, issuer.issue().values(), strict=False)
        write_config(node, "".join(f"{name} = {text}\n" for name, text in pairs))

    def expire_at_the_second_part(request):
        if "partNumber=2" in request.path and not issuer.refusals:
            issuer.expire_all()
        return issuer.admit(request)

    write_keys()
    issuer.gate.rule = expire_at_the_second_part
    saved = save_sealed(node.mount(), 1, 17 * MIB)
    assert "expired" in eventually(lambda: node.status()["last_error"])["message"]
    write_keys()
    eventually(lambda: node.tiers("run") == {"checkpoint-1": "both"})
    assert archive.files("run/checkpoint-1") == saved


def test_a_role_is_assumed_from_the_servers_own_sts(node, archive, scratch):
    server = archive.server
    node.env = {"AWS_CONFIG_FILE": str(scratch / "config"), "AWS_ENDPOINT_URL": server.endpoint}
    config = f"role_arn = {ROLE}\nsource_profile = me\nduration_seconds = 900\n[profile me]\n"
    config += f"aws_access_key_id = {server.access_key}\naws_secret_access_key = "
    write_config(node, config + "wrong\n")
    assert re.search(f"cannot assume the role {ROLE}: STS answers", refusal(node))
    write_config(node, config + server.secret_key)
    saved = save_steps(node.mount(foreground=False), [1])
    assert archive.files("run/checkpoint-1") == saved[1]


def test_each_role_in_a_chain_is_assumed_with_the_one_before(node, issuer):
    node.env["AWS_ENDPOINT_URL_STS"] = issuer.service.endpoint
    write_config(
        node,
        "role_arn = outer\nsource_profile = pod\nexternal_id = a&b=c\nrole_session_name = job\n"
        f"[profile pod]\nrole_arn = inner\nweb_identity_token_file = {issuer.token_file}\n",
    )
    node.mount()
    inner, outer = issuer.forms
    assert (inner["RoleArn"], inner["signer"]) == ("inner", "")
    assert (outer["RoleArn"], outer["ExternalId"], outer["RoleSessionName"]) == (
        "outer",
        "a&b=c",
        "job",
    )
    assert re.search("/sts/aws4_request.*x-amz-security-token", outer["signer"])


def test_credentials_are_renewed_before_they_expire(node, issuer):
    use_container(node, issuer)
    issuer.lifetime = 7
    node.mount()
    issuer.lifetime = 3600
    issued, expiry = len(issuer.expiry), max(issuer.expiry.values())
    time.sleep(max(0, expiry - 2 - time.time()))
    save_steps(node, [1])
    assert (len(issuer.expiry), issuer.refusals) == (issued + 1, 0)


def test_a_failed_renewal_keeps_the_credentials_until_they_expire(node, archive, issuer):
    use_container(node, issuer)
    issuer.lifetime = 14
    node.mount()
    issuer.lifetime, issuer.failure = 3600, Reply(503)
    expiry = max(issuer.expiry.values())
    time.sleep(max(0, expiry - 6 - time.time()))
    (node / "log").write_bytes(b"text")
    eventually(lambda: archive.keys() == ["log"])
    assert node.log().count("cannot renew") == 1

    time.sleep(max(0, expiry - time.time()))
    saved = save_sealed(node, 1)
    assert "answers HTTP 503" in eventually(lambda: node.status()["last_error"])["message"]
    issuer.failure = None
    node.wait()
    assert archive.files("run/checkpoint-1") == saved


@pytest.mark.parametrize("use", [use_web_identity, use_instance])
def test_a_warm_cache_mounts_while_its_source_is_down(node, archive, issuer, use):
    use(node, issuer)
    saved = save_steps(node.mount(archive_timeout=1), [1])
    node.unmount()
    working, issuer.service.rule = issuer.service.rule, lambda _: None
    assert read_files(node.remount() / "run/checkpoint-1") == saved[1]
    files = save_sealed(node, 2)
    issuer.service.rule = working
    node.wait()
    assert archive.files("run/checkpoint-2") == files


def test_metadata_is_never_asked_through_a_proxy(node, issuer):
    use_instance(node, issuer)
    node.env |= {"http_proxy": "http://127.0.0.1:1", "no_proxy": "localhost"}
    node.mount(endpoint=issuer.gate.endpoint.replace("127.0.0.1", "localhost"))
    assert len(issuer.expiry) == 1


def test_no_credentials_is_one_line(node, issuer):
    use_instance(node, issuer)
    issuer.failure = Reply(404)
    assert "no S3 credentials: set AWS_ACCESS_KEY_ID" in refusal(node)
    node.env["AWS_EC2_METADATA_DISABLED"] = "True"
    connections = issuer.service.connections
    assert "no S3 credentials: set AWS_ACCESS_KEY_ID" in refusal(node)
    assert issuer.service.connections == connections


def test_a_token_that_never_arrives_points_to_the_hop_limit(node, issuer):
    use_instance(node, issuer)
    issuer.service.rule = Request.stall
    assert "hop limit" in refusal(node)


def test_a_service_that_gives_no_credentials_is_named(node, issuer):
    use_container(node, issuer)
    for reply, expected in [
        (Reply(302, headers={"location": issuer.gate.endpoint}), "answers HTTP 302"),
        (Reply(200, b"<html>"), "other than a JSON object"),
        (Reply(200, b" " * MIB), "more than 64 KiB"),
    ]:
        issuer.failure = reply
        assert re.search(f"container's credential service .*{expected}", refusal(node))
    use_web_identity(node, issuer)
    issuer.failure = s3_error(403, "AccessDenied")
    assert "STS answers AccessDenied" in refusal(node)
    issuer.token_file.unlink()
    assert f"cannot read the token in {issuer.token_file}" in refusal(node)


def test_a_process_that_gives_no_credentials_is_named(node, issuer):
    keys = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "hush"}
    for command, expected in [
        ("/no/such/program", "cannot run"),
        ("sh -c 'echo hush && echo log in first >&2 && exit 3'", "exited with 3: log in first"),
        ("yes", "more than 64 KiB"),
        ("echo hush", "other than a JSON object"),
        (f"echo '{json.dumps(keys | {'Version': 2})}'", '"Version": 1'),
        (f"echo '{json.dumps(keys | {'AccessKeyId': None})}'", "no AccessKeyId"),
        (f"echo '{json.dumps(keys | {'Expiration': 'soon'})}'", "not a time"),
    ]:
        write_config(node, f"credential_process = {command}\n")
        message = refusal(node)
        assert "credential_process" in message
        assert expected in message
        assert "hush" not in message


def test_a_process_that_hangs_is_killed(node, issuer, scratch):
    write_config(node, f"credential_process = sh -c 'echo $$ >{scratch}/pid && exec sleep 60'\n")
    assert "did not finish" in refusal(node, archive_timeout=1)
    assert not os.path.exists("/proc/" + (scratch / "pid").read_text().strip())
