"""The daily DAG under a real Airflow."""

import os
import sqlite3
import subprocess
from pathlib import Path

import deltalake
from servers import TOOLS_DIRECTORY, Cupel

DAGS = Path(__file__).resolve().parents[2] / "deploy/airflow"

# Simulates a worker that crashes just after Cupel has committed.
FAIL_ONCE_SCRIPT = """#!/bin/sh
"$CUPEL" "$@"
code=$?
if [ -e "$0.die" ]; then rm "$0.die"; exit 1; fi
exit $code
"""


def test_dag_branches_on_the_alert_and_a_retry_takes_the_same_branch(cupel: Cupel) -> None:
    cupel("generate", "demo", "--date", "2026-06-28", "--history", 1000, "--batch", 1000, "--batches", 3)
    for date in ("2026-06-29", "2026-06-30"):
        (cupel.directory / f"demo/bronze/date={date}/bad.jsonl").write_text("oops\n" * 100)
    binary = cupel.directory / "cupel"
    binary.write_text(FAIL_ONCE_SCRIPT)
    binary.chmod(0o755)
    env = cupel.env | {
        "PATH": f"{TOOLS_DIRECTORY}/airflow/bin:{os.environ['PATH']}",
        "AIRFLOW_HOME": str(cupel.directory),
        "AIRFLOW__CORE__DAGS_FOLDER": str(DAGS),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "PYTHONPATH": str(DAGS.parents[1] / "python"),
        "CUPEL_BINARY": str(binary),
        "CUPEL_PIPELINE": str(cupel.directory / "demo/pipeline.yaml"),
        "CUPEL_RETRY_SECONDS": "1",
    }
    subprocess.run(["airflow", "db", "migrate"], env=env, check=True)

    def run_dag(logical_date: str) -> tuple[str, str, int]:
        """Returns the DAG run's state, the branch that it took, and the try count of `ingest`."""
        subprocess.run(["airflow", "dags", "test", "cupel_daily", logical_date], env=env, timeout=300)
        connection = sqlite3.connect(cupel.directory / "airflow.db")
        run_id, state = connection.execute("SELECT run_id, state FROM dag_run ORDER BY id DESC").fetchone()
        rows = connection.execute("SELECT task_id, state, try_number FROM task_instance WHERE run_id = ?", [run_id])
        tasks = {name: (outcome, try_count) for name, outcome, try_count in rows}
        assert tasks["clean_up"][0] == "success"
        [branch] = [name for name in ("green", "amber", "red") if tasks[name][0] != "skipped"]
        return state, branch, tasks["ingest"][1]

    assert run_dag("2026-06-29") == ("success", "green", 1)
    assert run_dag("2026-06-30") == ("failed", "red", 1)
    binary.with_suffix(".die").touch()
    assert run_dag("2026-07-01") == ("failed", "red", 2)
    runs = deltalake.DeltaTable(cupel.directory / "demo/lake/clickstream_runs").to_pyarrow_table()
    assert sorted(runs["total_records"].to_pylist()) == [1000, 1100, 1100]
