"""The daily assets under a real Dagster."""

import json
import subprocess
from pathlib import Path

import deltalake
from servers import TOOLS_DIRECTORY, Cupel

ROOT = Path(__file__).resolve().parents[2]

# Simulates a worker that crashes once, just after Cupel has committed the run of 2026-06-30.
FAIL_ONCE_SCRIPT = """#!/bin/sh
"$CUPEL" "$@"
code=$?
case "$*" in *--date=2026-06-30*) mkdir "$0.failed" && exit 1 ;; esac
exit $code
"""


def test_asset_check_follows_the_alert_and_a_retry_has_the_same_result(cupel: Cupel) -> None:
    bad_record_counts = {"2026-06-28": 0, "2026-06-29": 20, "2026-06-30": 100, "2026-07-01": 1000}
    cupel("generate", "demo", "--date", "2026-06-28", "--history", 1000, "--batch", 1000, "--batches", 4)
    for date, record_count in bad_record_counts.items():
        (cupel.directory / f"demo/bronze/date={date}/bad.jsonl").write_text("oops\n" * record_count)
    binary = cupel.directory / "cupel"
    binary.write_text(FAIL_ONCE_SCRIPT)
    binary.chmod(0o755)
    env = cupel.env | {
        "DAGSTER_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": f"{ROOT}/python:{ROOT}/deploy/dagster",
        "CUPEL_BINARY": str(binary),
        "CUPEL_PIPELINE": str(cupel.directory / "demo/pipeline.yaml"),
        "CUPEL_RETRY_SECONDS": "0",
    }
    driver = Path(__file__).with_name("dagster_driver.py")
    command = [f"{TOOLS_DIRECTORY}/dagster/bin/python", str(driver), *bad_record_counts]
    results = json.loads(subprocess.check_output(command, env=env, timeout=300))

    assert [(result["success"], result["checks"], result["retry_count"]) for result in results] == [
        (True, [[True, "WARN"]], 0),
        (True, [[False, "WARN"]], 0),
        (False, [[False, "ERROR"]], 1),
        (False, [], 0),
    ]
    assert [result["assets"].get("silver", {}).get("read") for result in results] == [1000, 1020, 1100, None]
    assert all(result["assets"]["dlq_cleanup"] == {"deleted": 0} for result in results)
    runs = deltalake.DeltaTable(cupel.directory / "demo/lake/clickstream_runs").to_pyarrow_table()
    assert runs.sort_by("processing_date")["status"].to_pylist() == ["committed"] * 3 + ["aborted"]
