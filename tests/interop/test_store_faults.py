"""Unusual keys, failed conditional puts and secrets in URLs, on mock object stores."""

import threading
from collections.abc import Callable

import pytest
from mocks import Bucket, MockServer, Request, Response
from servers import SECRET, Cupel, create_s3_env

RUN = ("run", "pipeline.yaml")
READABLE_KEYS = [
    "raw/a.jsonl",
    "raw//b.jsonl",
    "raw/x///c é+%41&.jsonl",
    "raw/d\x01\n.jsonl",
    "raw/!cupel-escaped!e.jsonl",
]
DOT_SEGMENT_KEYS = ["raw/./f.jsonl", "raw/x/../g.jsonl"]
MARKER_KEYS = ["raw/", "raw/x", "raw/x/", "raw/x_$folder$", "raw/empty/"]
FIRST_COMMIT = "silver/_delta_log/00000000000000000000.json"


def create_objects(keys: list[str]) -> dict[str, bytes]:
    return {key: b'{"id": %d}\n' % index for index, key in enumerate(keys)}


def create_gcs_env(endpoint: str) -> dict[str, str]:
    return {"GOOGLE_BASE_URL": endpoint, "GOOGLE_BEARER_TOKEN": "token", "GOOGLE_ALLOW_HTTP": "true"}


def create_azure_env(endpoint: str) -> dict[str, str]:
    credentials = {"AZURE_STORAGE_ACCOUNT_NAME": "tester", "AZURE_STORAGE_ACCOUNT_KEY": "a2V5"}
    return credentials | {"AZURE_STORAGE_ENDPOINT": endpoint, "AZURE_ALLOW_HTTP": "true"}


ENV_FACTORIES: dict[str, Callable[[str], dict[str, str]]] = {
    "s3": create_s3_env,
    "gs": create_gcs_env,
    "az": create_azure_env,
}


@pytest.mark.parametrize(("scheme", "unreadable_count"), [("s3", 2), ("gs", 0)])
def test_every_key_is_read_or_reported(cupel: Cupel, scheme: str, unreadable_count: int) -> None:
    data_keys = READABLE_KEYS + DOT_SEGMENT_KEYS
    objects = create_objects([*data_keys, "raw/_tmp//hidden.jsonl"]) | dict.fromkeys(MARKER_KEYS, b"")
    with MockServer(Bucket(objects, SECRET if scheme == "s3" else None).respond) as server:
        cupel.env |= ENV_FACTORIES[scheme](server.url)
        cupel.write_pipeline(f"{scheme}://lake/raw", "silver")
        # An unreadable file raises a critical alert.
        summary = cupel(*RUN, expected_exit_code=3 if unreadable_count else 0)
        assert summary["rows"]["written"] == len(data_keys) - unreadable_count
        assert summary["files"]["failed"] == unreadable_count
        if unreadable_count:
            dlq_output = cupel("sql", "pipeline.yaml", "SELECT * FROM dlq", as_json=False)
            assert "rename it" in dlq_output
            assert "s3://lake/raw/./f.jsonl" in dlq_output
        assert cupel(*RUN)["rows"]["written"] == 0


def test_key_with_a_leading_slash_is_read(cupel: Cupel) -> None:
    with MockServer(Bucket(create_objects(["/a.jsonl", "a.jsonl"]), SECRET).respond) as server:
        cupel.env |= create_s3_env(server.url)
        cupel.write_pipeline("s3://lake", "silver")
        assert cupel(*RUN)["rows"]["written"] == 2


def test_unusual_keys_in_a_table_are_ignored(cupel: Cupel) -> None:
    # The last key is listed between the commits 0 and 1.
    unusual_keys = ["silver/", "silver//a", "silver/_delta_log/", "silver/_delta_log/x//y", f"{FIRST_COMMIT}\n"]
    objects = dict.fromkeys(unusual_keys, b"")
    with MockServer(Bucket(objects, SECRET).respond) as server:
        cupel.env |= create_s3_env(server.url)
        cupel.write_pipeline("s3://lake/raw", "s3://lake/silver")
        for index in range(3):
            objects[f"raw/{index}.jsonl"] = b'{"id": %d}\n' % index
            assert cupel(*RUN)["rows"]["written"] == 1
        cupel("maintain", "pipeline.yaml")
        assert cupel("sql", "pipeline.yaml", "SELECT count(*) AS n FROM silver") == [{"n": 3}]
    assert set(unusual_keys) <= set(objects)


def test_deleting_a_directory_deletes_its_markers(cupel: Cupel) -> None:
    bucket = Bucket({"raw/a.jsonl": b'{"id": 1}\n{"id": null}\n'}, SECRET)

    def add_markers(request: Request) -> Response:
        directory, separator, _ = request.target.removeprefix("/lake/").partition(".outbox/")
        if request.method == "PUT" and separator:
            with bucket.lock:
                bucket.objects |= {f"{directory}.outbox/{name}": b"" for name in ("", "a/", "a//b", "empty")}
        return bucket.respond(request)

    with MockServer(add_markers) as server:
        cupel.env |= create_s3_env(server.url)
        cupel.write_pipeline("s3://lake/raw", "s3://lake/silver")
        cupel(*RUN)
    assert any(request.method == "DELETE" for request in server.requests)
    assert [key for key in bucket.objects if "outbox" in key] == []


@pytest.mark.parametrize("fault", ["conflict", "timeout", "late_write"])
def test_commit_is_retried(cupel: Cupel, fault: str) -> None:
    bucket = Bucket(create_objects(["raw/a.jsonl"]), SECRET)
    attempts: list[Request] = []
    retried = threading.Event()

    def fail_first_commit(request: Request) -> Response:
        if (request.method, request.target) != ("PUT", f"/lake/{FIRST_COMMIT}"):
            return bucket.respond(request)
        attempts.append(request)
        if len(attempts) == 1:
            if fault != "conflict":
                retried.wait(timeout=60)
            return Response(409, b"<Error><Code>ConditionalRequestConflict</Code></Error>")
        retried.set()
        if fault == "late_write":
            bucket.respond(attempts[0])
        return bucket.respond(request)

    with MockServer(fail_first_commit) as server:
        cupel.env |= create_s3_env(server.url) | {"AWS_TIMEOUT": "3s"}
        cupel.write_pipeline("s3://lake/raw", "s3://lake/silver")
        assert cupel(*RUN)["rows"]["written"] == 1
        assert cupel("sql", "pipeline.yaml", "SELECT count(*) AS n FROM silver") == [{"n": 1}]
    assert len(attempts) == 2


@pytest.mark.parametrize("scheme", ENV_FACTORIES)
@pytest.mark.parametrize("password", ["hunter2", "a%40hunter2", "a@hunter2", "a/hunter2", "a hunter2", "a#hunter2"])
@pytest.mark.parametrize("setting", ["endpoint", "proxy"])
def test_password_is_not_printed(cupel: Cupel, scheme: str, password: str, setting: str) -> None:
    with MockServer(lambda _: Response(403)) as server:
        url_with_password = server.url.replace("//", f"//user:{password}@")
        cupel.env |= ENV_FACTORIES[scheme](url_with_password if setting == "endpoint" else server.url)
        if setting == "proxy":
            cupel.env |= {f"{prefix}_PROXY_URL": url_with_password for prefix in ("AWS", "GOOGLE", "AZURE")}
        cupel.env["CUPEL_LOG"] = "trace"
        # The Delta kernel wraps the errors of a table's requests.
        for source, table in ((f"{scheme}://lake/raw", "silver"), ("raw", f"{scheme}://lake/silver")):
            cupel.write_pipeline(source, table)
            output = cupel(*RUN, expected_exit_code=1, as_json=False)
            assert f"{scheme}://lake/" in cupel.stderr
            assert "hunter2" not in output + cupel.stderr
