"""Real stores, read back by delta-rs."""

import base64
import collections
import itertools
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

import deltalake
import duckdb
import pyarrow.compute as pc
import pytest
from azure.storage.blob import BlobServiceClient, ContainerClient
from readers import query_delta_rs
from servers import (
    ACCESS_KEY,
    DATE,
    SECRET,
    TOOLS_DIRECTORY,
    Cupel,
    Proxy,
    S3Server,
    find_free_port,
    retry_until_success,
)

RUN = ("run", "pipeline.yaml", "--date", DATE)
SMALL_WORKLOAD = ("--history", "30K", "--batch", "10K")


def assert_table_counts(root: str, expected_counts: dict[str, Any], options: dict[str, str] | None = None) -> None:
    def count_rows(table: str, key: str) -> tuple[int, int]:
        query = f"SELECT count(*) AS n, count(DISTINCT {key}) AS keys FROM t"
        [row] = query_delta_rs(f"{root}/lake/clickstream{table}", query, options)
        return row["n"], row["keys"]

    batches = [batch["rows"] for batch in expected_counts["batches"]]
    assert count_rows("", "event_id") == (expected_counts["history"] + sum(rows["written"] for rows in batches),) * 2
    assert count_rows("_dlq", "dlq_id") == (sum(rows["quarantined"] for rows in batches),) * 2
    assert count_rows("_runs", "run_id") == (len(batches),) * 2


def test_run_and_replay_on_s3(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    # Large enough for multipart uploads, and for files that are split across tasks.
    expected_counts = cupel.generate_workload("s3://lake/main", "--history", "600K", "--batch", "300K", "--files", 3)
    summary = cupel(*RUN)
    assert (summary["rows"], summary["history"]["files_indexed"]) == (expected_counts["batches"][0]["rows"], 0)
    assert cupel(*RUN)["status"] == "nothing_new"
    expected_counts["history"] += cupel("dlq", "replay", "pipeline.yaml", "--fix", "amount = abs(amount)")["written"]
    assert_table_counts("s3://lake/main", expected_counts, s3.create_env())
    for entry in s3.client.list_objects_v2(Bucket="lake", Prefix="main/lake/")["Contents"]:
        assert entry["Key"].endswith("/") or "staging" not in entry["Key"]
        assert SECRET.encode() not in s3.client.get_object(Bucket="lake", Key=entry["Key"])["Body"].read()


def test_concurrent_runs_on_s3_commit_once(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    expected_counts = cupel.generate_workload("s3://lake/concurrent", *SMALL_WORKLOAD)
    for process in [cupel.start(*RUN) for _ in range(4)]:
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
    assert_table_counts("s3://lake/concurrent", expected_counts, s3.create_env())


def test_run_survives_an_s3_server_restart(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    expected_counts = cupel.generate_workload("s3://lake/restart", "--history", "30K", "--batch", "200K")
    cupel.env["CUPEL_LOG"] = "cupel=debug"
    process = cupel.start(*RUN)
    assert process.stderr
    assert any("step started" in line and "probe" in line for line in process.stderr)
    s3.stop()
    s3.start()
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert_table_counts("s3://lake/restart", expected_counts, s3.create_env())


def test_server_errors_and_timeouts_are_retried(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    expected_counts = cupel.generate_workload("s3://lake/flaky", *SMALL_WORKLOAD)
    request_counter = itertools.count()
    first_read = threading.Lock()
    released = threading.Event()

    def inject_faults(request: str) -> int | None:
        if request.endswith(".jsonl") and first_read.acquire(blocking=False):
            released.wait()
        return 503 if next(request_counter) % 7 == 0 else None

    with Proxy(s3.port, inject_faults) as proxy:
        cupel.env |= s3.create_env(proxy.server_port)
        try:
            cupel(*RUN)
        finally:
            released.set()
    assert_table_counts("s3://lake/flaky", expected_counts, s3.create_env())


def test_invalid_credentials_are_not_retried_and_a_profile_is_used(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    cupel.generate_workload("s3://lake/profile", *SMALL_WORKLOAD)
    with Proxy(s3.port, lambda _: None) as proxy:
        cupel.env |= s3.create_env(proxy.server_port) | {"AWS_SECRET_ACCESS_KEY": "hush-wrong"}
        cupel(*RUN, expected_exit_code=1)
        assert "s3://lake/profile/lake/clickstream" in cupel.stderr
        assert "hush" not in cupel.stderr
        assert len(proxy.requests) == len(set(proxy.requests))
        del cupel.env["AWS_ACCESS_KEY_ID"], cupel.env["AWS_SECRET_ACCESS_KEY"]
        proxy.requests.clear()
        cupel(*RUN, expected_exit_code=1)
        assert "no AWS credentials" in cupel.stderr
        assert not proxy.requests
        (cupel.directory / ".aws").mkdir()
        profile = f"[Work]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET}\n"
        (cupel.directory / ".aws/credentials").write_text(profile)
        cupel.env["AWS_PROFILE"] = "Work"
        assert cupel(*RUN)["status"] == "committed"


def test_run_makes_few_requests(cupel: Cupel, s3: S3Server) -> None:
    """With `-s`, this prints the figures of docs/performance.md."""
    cupel.env |= s3.create_env()
    cupel.generate_workload("s3://lake/count", *SMALL_WORKLOAD, "--batches", 3)
    cupel(*RUN)
    for date, delay in (("2026-07-01", 0.0), ("2026-07-02", 0.03)):
        with Proxy(s3.port, lambda _, delay=delay: time.sleep(delay)) as proxy:  # type: ignore[misc]
            cupel.env |= s3.create_env(proxy.server_port)
            start_time = time.perf_counter()
            cupel("run", "pipeline.yaml", "--date", date, "--cores", 2)
            seconds = time.perf_counter() - start_time
        methods = collections.Counter(request.split()[0] for request in proxy.requests)
        print(f"\n{delay * 1000:.0f} ms added: {seconds:.2f} s, {len(proxy.requests)} requests, {dict(methods)}")
        (cupel.directory / f"requests-{date}.txt").write_text("\n".join(proxy.requests))
        assert len(proxy.requests) < 90


def test_commands_download_several_small_files_at_once(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    options = ("--history", "20K", "--batch", "1K", "--late-rate", 0.9)
    expected_counts = cupel.generate_workload("s3://lake/ahead", *options)["batches"][0]["rows"]
    active_requests: list[str] = []

    def run_with_overlapping_downloads(path_fragment: str, *args: str) -> Any:
        concurrency = []

        def delay_download(request: str) -> None:
            if request.startswith("GET") and path_fragment in request and "?" not in request:
                active_requests.append(request)
                concurrency.append(len(active_requests))
                time.sleep(0.2)
                active_requests.remove(request)

        with Proxy(s3.port, delay_download) as proxy:
            cupel.env |= s3.create_env(proxy.server_port)
            result = cupel(*args, "--cores", 1)
        assert max(concurrency) > 1, args
        return result

    assert run_with_overlapping_downloads("/bronze/", *RUN)["rows"] == expected_counts
    assert not run_with_overlapping_downloads("/_cupel/index/", "verify", "pipeline.yaml")["findings"]
    run_with_overlapping_downloads("/event_date", "maintain", "pipeline.yaml")
    query = "SELECT count(DISTINCT event_id) AS n FROM silver"
    rows = run_with_overlapping_downloads("/event_date", "sql", "pipeline.yaml", query)
    assert rows == [{"n": 20_000 + expected_counts["written"]}]


def test_cluster_job_leaves_no_scratch_file(cupel: Cupel, s3: S3Server) -> None:
    cupel.env |= s3.create_env()
    cupel.generate_workload("s3://lake/scratch", *SMALL_WORKLOAD)
    address = f"127.0.0.1:{find_free_port()}"
    processes = [cupel.start("scheduler", "--listen", address), cupel.start("executor", "--scheduler", address)]
    try:
        cupel("sql", "pipeline.yaml", "SELECT count(*) FROM silver", "--cluster", address)
    finally:
        for process in processes:
            process.terminate()
            process.communicate()
    entries = s3.client.list_objects_v2(Bucket="lake", Prefix="scratch/lake/")["Contents"]
    assert [entry["Key"] for entry in entries if entry["Key"].endswith("/claim")] == []


@pytest.fixture
def azure(cupel: Cupel) -> Iterator[ContainerClient]:
    """Starts Azurite with the container `lake`, and configures `cupel` for it."""
    port = find_free_port()
    key = base64.b64encode(SECRET.encode()).decode()
    command = [
        str(TOOLS_DIRECTORY / "azurite/node_modules/.bin/azurite-blob"),
        "--blobHost=127.0.0.1",
        f"--blobPort={port}",
    ]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    server = subprocess.Popen(command, env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCESS_KEY}:{key}"})
    try:
        endpoint = f"http://127.0.0.1:{port}/{ACCESS_KEY}"
        client = BlobServiceClient(endpoint, {"account_name": ACCESS_KEY, "account_key": key}, retry_total=0)
        retry_until_success(lambda: client.create_container("lake"))
        settings = {"AZURE_STORAGE_ACCOUNT_NAME": ACCESS_KEY, "AZURE_STORAGE_ACCOUNT_KEY": key}
        settings |= {"AZURE_STORAGE_ENDPOINT": endpoint, "AZURE_MSI_ENDPOINT": endpoint, "AZURE_ALLOW_HTTP": "true"}
        cupel.env |= settings
        yield client.get_container_client("lake")
    finally:
        server.kill()
        server.wait()


@pytest.mark.usefixtures("azure")
def test_run_on_azure(cupel: Cupel) -> None:
    expected_counts = cupel.generate_workload("az://lake/main", "--history", "30K", "--batch", "100K")
    assert cupel(*RUN)["rows"] == expected_counts["batches"][0]["rows"]
    assert cupel(*RUN)["status"] == "nothing_new"
    assert_table_counts(
        "az://lake/main", expected_counts, {name: value for name, value in cupel.env.items() if "AZURE_" in name}
    )


def test_unusual_keys_are_read_on_azure(cupel: Cupel, azure: ContainerClient) -> None:
    keys = ["raw/a.jsonl", "raw//b.jsonl", "raw/x//c é+&.jsonl", "raw/d\t.jsonl"]
    for index, key in enumerate(keys):
        azure.upload_blob(key, b'{"id": %d}\n' % index)
    azure.upload_blob("raw/x/", b"")
    cupel.write_pipeline("az://lake/raw", "az://lake/silver")
    summary = cupel(*RUN)
    assert summary["rows"]["written"] == len(keys)
    assert summary["files"] == {"read": len(keys), "failed": 0}


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_full_disk_at_any_point_loses_no_row(cupel: Cupel) -> None:
    disk = cupel.directory / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    try:
        expected_counts = cupel.generate_workload(str(disk), "--history", 300, "--batch", 400, "--bad-rate", 0.009)
        space = os.statvfs(disk)
        (disk / "padding").write_bytes(bytes(space.f_bavail * space.f_frsize))
        failure_count = 0
        while (process := cupel.start(*RUN)).wait() != 0:
            stderr = process.communicate()[1]
            assert process.returncode == 1, stderr
            assert "No space left" in stderr, stderr
            assert str(disk) in stderr, stderr
            os.truncate(disk / "padding", (disk / "padding").stat().st_size - space.f_frsize)
            failure_count += 1
            assert failure_count < 300, "failed runs do not free their disk space"
        assert failure_count > 20
        assert_table_counts(str(disk), expected_counts)
    finally:
        subprocess.run(["umount", disk], check=True)


def test_other_readers_filter_by_every_column(cupel: Cupel) -> None:
    """Some columns have no statistics, which must not make a reader skip their files."""
    cupel.generate_workload(str(cupel.directory / "local"), *SMALL_WORKLOAD)
    cupel(*RUN)
    table = deltalake.DeltaTable(cupel.directory / "local/lake/clickstream")
    dataset = table.to_pyarrow_dataset()
    rows = dataset.to_table()
    for name in set(rows.column_names) - {"_rescued_data"}:
        value = rows[name].drop_null()[0].as_py()
        assert dataset.count_rows(filter=pc.field(name) == value) == rows[name].to_pylist().count(value)
    actual = duckdb.read_parquet(table.file_uris()).filter(f"event_id = '{rows['event_id'][0]}'")
    assert len(actual) == 1
