"""AWS credential sources, on one loopback mock of S3, STS, SSO and the metadata services."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest
from mocks import Bucket, MockServer, Request, Response
from servers import SECRET, Cupel, create_identity_env

RUN = ("run", "pipeline.yaml")
ROLE = "role_arn = arn:aws:iam::123456789012:role/etl"
SSO_URL = "https://sso.invalid/start"
SSO_ROLE = "sso_account_id = 123456789012\nsso_role_name = etl"
SSO_SERVER = f"sso_start_url = {SSO_URL}\nsso_region = us-east-1"


def format_expiry(lifetime_seconds: int = 3600) -> str:
    return (datetime.now(UTC) + timedelta(seconds=lifetime_seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def respond_as_sts(request: Request) -> Response:
    [action] = parse_qs(request.body.decode())["Action"]
    credentials = (
        f"<Credentials><AccessKeyId>{action}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
        f"<SessionToken>token</SessionToken><Expiration>{format_expiry()}</Expiration></Credentials>"
    )
    return Response(
        200, f"<{action}Response><{action}Result>{credentials}</{action}Result></{action}Response>".encode()
    )


def respond_as_identity_service(request: Request) -> Response:
    """Returns credentials whose key id names their source."""
    if request.method == "POST":
        return respond_as_sts(request)
    if request.target.startswith("/federation/credentials"):
        if request.headers["x-amz-sso_bearer_token"] != "sso-token":
            return Response(401)
        keys = {"accessKeyId": "sso", "secretAccessKey": SECRET, "sessionToken": "token"}
        expiry_millis = int(time.time() + 3600) * 1000
        return Response(200, json.dumps({"roleCredentials": keys | {"expiration": expiry_millis}}).encode())
    if request.target == "/latest/api/token":
        return Response(200, b"token", {"x-aws-ec2-metadata-token-ttl-seconds": "21600"})
    if request.target.endswith("/security-credentials/"):
        return Response(200, b"role")
    key_id = "container" if request.target == "/container" else "instance"
    keys = {"AccessKeyId": key_id, "SecretAccessKey": SECRET, "Token": "token", "Expiration": format_expiry()}
    return Response(200, json.dumps(keys).encode())


@pytest.fixture
def aws(cupel: Cupel) -> Iterator[MockServer]:
    """The machine has a role, so a fallback to it would succeed."""
    bucket = Bucket({"raw/a.jsonl": b'{"id": 1}\n'}, SECRET)

    def respond(request: Request) -> Response:
        return bucket.respond(request) if request.target.startswith("/lake") else respond_as_identity_service(request)

    with MockServer(respond) as server:
        cupel.env |= create_identity_env(server.url) | {"AWS_ENDPOINT_URL": server.url, "AWS_ALLOW_HTTP": "true"}
        del cupel.env["AWS_EC2_METADATA_DISABLED"]
        cupel.write_pipeline("s3://lake/raw", "s3://lake/silver")
        (cupel.directory / ".aws/sso/cache").mkdir(parents=True)
        (cupel.directory / "token").write_text("web-token")
        write_credential_script(cupel, lifetime_seconds=3600)
        yield server


def write_config(cupel: Cupel, text: str) -> None:
    (cupel.directory / ".aws/config").write_text(text + "\n")


def write_credential_script(cupel: Cupel, lifetime_seconds: int) -> None:
    """The script's key id is `process-N` at its Nth call."""
    keys = {"Version": 1, "AccessKeyId": "process-$(wc -l < calls)", "SecretAccessKey": SECRET}
    keys["Expiration"] = f"$(date -u -d '+{lifetime_seconds} seconds' +%Y-%m-%dT%H:%M:%SZ)"
    (cupel.directory / "credentials.sh").write_text(f"echo >> calls\ncat <<END\n{json.dumps(keys)}\nEND\n")


def get_signers(aws: MockServer) -> set[tuple[str, str]]:
    """Returns the key ids and regions of the S3 requests."""
    headers = [request.headers["authorization"] for request in aws.requests if request.target.startswith("/lake")]
    return set(re.findall(r"Credential=(.*?)/\d+/(.*?)/s3/", "\n".join(headers)))


def get_identity_requests(aws: MockServer) -> list[str]:
    return [request.target for request in aws.requests if not request.target.startswith("/lake")]


@pytest.mark.parametrize(
    ("settings", "expected_key_id"),
    [
        pytest.param(f"aws_access_key_id = static\naws_secret_access_key = {SECRET}", "static", id="keys"),
        pytest.param("credential_process = sh credentials.sh", "process-1", id="process"),
        pytest.param(f"{SSO_ROLE}\n{SSO_SERVER}", "sso", id="legacy_sso"),
        pytest.param(f"{SSO_ROLE}\nsso_session = work\n[sso-session work]\n{SSO_SERVER}", "sso", id="sso_session"),
        pytest.param(f"{ROLE}\nweb_identity_token_file = token", "AssumeRoleWithWebIdentity", id="web_identity"),
        pytest.param(f"{ROLE}\ncredential_source = Ec2InstanceMetadata", "AssumeRole", id="role_from_instance"),
        pytest.param(
            f"{ROLE}\nsource_profile = base\n[profile base]\ncredential_process = sh credentials.sh",
            "AssumeRole",
            id="role_from_profile",
        ),
    ],
)
@pytest.mark.parametrize("profile", ["default", "etl"])
def test_profile_is_used(cupel: Cupel, aws: MockServer, profile: str, settings: str, expected_key_id: str) -> None:
    write_config(cupel, f"[profile {profile}]\nregion = eu-west-3\n{settings}")
    for name in (SSO_URL, "work"):
        path = cupel.directory / f".aws/sso/cache/{hashlib.sha1(name.encode()).hexdigest()}.json"
        path.write_text(json.dumps({"accessToken": "sso-token", "expiresAt": format_expiry()}))
    if profile != "default":
        cupel.env["AWS_PROFILE"] = profile
    assert cupel(*RUN)["rows"]["written"] == 1
    assert get_signers(aws) == {(expected_key_id, "eu-west-3")}
    identity_requests = get_identity_requests(aws)
    assert len(identity_requests) == len(set(identity_requests))


@pytest.mark.parametrize(
    ("profile", "config"),
    [
        pytest.param("etl", "", id="no_profiles"),
        pytest.param("etl", "[profile other]\nregion = eu-west-3", id="missing_profile"),
        pytest.param("etl", "[profile etl]\nregion = eu-west-3", id="no_credentials"),
        pytest.param("etl", "[profile etl]\ncredential_process = false", id="failing_process"),
        pytest.param("default", "[default]\ncredential_process = false", id="failing_default_process"),
        pytest.param("default", f"[default]\n{SSO_ROLE}\n{SSO_SERVER}", id="no_sso_login"),
        pytest.param("default", f"[default]\nsso_session = work\n[sso-session work]\n{SSO_SERVER}", id="no_sso_role"),
        pytest.param("default", f"[default]\n{ROLE}\nsource_profile = missing", id="missing_source_profile"),
        pytest.param("default", "[default]\ncredential_process", id="syntax_error"),
    ],
)
def test_failing_profile_has_no_fallback(cupel: Cupel, aws: MockServer, profile: str, config: str) -> None:
    write_config(cupel, config)
    if profile != "default":
        cupel.env["AWS_PROFILE"] = profile
    cupel(*RUN, expected_exit_code=1)
    assert f"the profile `{profile}`" in cupel.stderr
    assert aws.requests == []


@pytest.mark.usefixtures("aws")
def test_syntax_error_names_the_file_and_the_line(cupel: Cupel) -> None:
    write_config(cupel, f"[default]\naws_secret_access_key {SECRET}")
    cupel(*RUN, expected_exit_code=1)
    assert ".aws/config on line 2" in cupel.stderr
    assert SECRET not in cupel.stderr


def test_credentials_are_refreshed(cupel: Cupel, aws: MockServer) -> None:
    write_config(cupel, "[default]\ncredential_process = sh credentials.sh")
    write_credential_script(cupel, lifetime_seconds=3)
    with cupel.start(*RUN, "--watch", "1s") as watcher:
        deadline = time.monotonic() + 60
        while len(get_signers(aws)) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        watcher.terminate()
    assert ("process-2", "us-east-1") in get_signers(aws)


def test_environment_keys_need_no_other_source(cupel: Cupel, aws: MockServer) -> None:
    write_config(cupel, "[default]\nregion = eu-west-3\ncredential_process = sh credentials.sh")
    cupel.env |= {"AWS_ACCESS_KEY_ID": "environment", "AWS_SECRET_ACCESS_KEY": SECRET}
    cupel(*RUN)
    assert get_signers(aws) == {("environment", "eu-west-3")}
    assert get_identity_requests(aws) == []
    assert not (cupel.directory / "calls").exists()


def test_web_identity_precedes_the_default_profile(cupel: Cupel, aws: MockServer) -> None:
    write_config(cupel, "[default]\nregion = eu-west-3\ncredential_process = sh credentials.sh")
    cupel.env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": ROLE.split()[-1], "AWS_REGION": "eu-north-1"}
    cupel(*RUN)
    assert get_signers(aws) == {("AssumeRoleWithWebIdentity", "eu-north-1")}


def test_container_role_is_used(cupel: Cupel, aws: MockServer) -> None:
    cupel.env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{aws.url}/container"
    cupel(*RUN)
    assert get_signers(aws) == {("container", "us-east-1")}


def test_instance_role_uses_aws_metadata_endpoint(cupel: Cupel, aws: MockServer) -> None:
    write_config(cupel, "[default]\nregion = eu-west-3")
    with MockServer(lambda _: Response(403)) as other_server:
        cupel.env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = other_server.url
        cupel(*RUN)
    assert get_signers(aws) == {("instance", "eu-west-3")}
    assert other_server.requests == []


@pytest.mark.parametrize("config", ["", f"[default]\n{ROLE}\ncredential_source = Ec2InstanceMetadata"])
def test_disabled_instance_metadata_is_not_requested(cupel: Cupel, aws: MockServer, config: str) -> None:
    write_config(cupel, config)
    cupel.env["AWS_EC2_METADATA_DISABLED"] = "true"
    cupel(*RUN, expected_exit_code=1)
    assert "AWS credentials" in cupel.stderr
    assert aws.requests == []
