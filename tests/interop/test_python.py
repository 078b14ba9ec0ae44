"""The Python package drives the binary."""

import datetime
import json
import os
from decimal import Decimal
from pathlib import Path

import cupel as package
import pytest
from servers import Cupel


@pytest.fixture
def pipeline_path(cupel: Cupel, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("CUPEL_BINARY", os.environ["CUPEL"])
    monkeypatch.chdir(cupel.directory)
    cupel.write_pipeline("raw", "silver")
    (cupel.directory / "raw").mkdir()
    (cupel.directory / "raw/a.jsonl").write_text('{"id": 1}\n{"id": 2}\n{"id": "x"}\n')
    return (cupel.directory / "pipeline.yaml").rename("-pipeline.yaml")


def test_run_returns_the_summary_and_sql_an_arrow_table(pipeline_path: Path) -> None:
    assert package.run(pipeline_path, dry_run=True)["status"] == "dry_run"
    summary = package.run(pipeline_path, date=datetime.date(2026, 6, 30), force=False)
    assert (summary["processing_date"], summary["rows"]["written"]) == ("2026-06-30", 2)
    assert package.RunSummary.__required_keys__ <= summary.keys()
    assert package.call("dlq replay", pipeline_path, fix=["id = 3"])["written"] == 1

    table = package.sql(pipeline_path, "-- comment\nSELECT id, CAST(id AS DECIMAL(5, 2)) AS d FROM silver ORDER BY id")
    assert table.to_pydict() == {"id": [1, 2, 3], "d": [Decimal(number) for number in (1, 2, 3)]}
    assert package.sql(pipeline_path, "SELECT id FROM silver WHERE id < 0").column_names == ["id"]
    assert package.sql(pipeline_path, "SELECT * FROM generate_series(1, 100000)").num_rows == 100_000


def test_each_failing_exit_code_raises_its_exception(pipeline_path: Path) -> None:
    def set_alerts(**alerts: float | None) -> None:
        pipeline_path.write_text(json.dumps(json.loads(pipeline_path.read_text()) | {"alerts": alerts}))

    with pytest.raises(package.InvalidError, match="missing_column"):
        package.sql(pipeline_path, "SELECT missing_column FROM silver")
    set_alerts(abort_rate=0.1, abort_min_records=1)
    with pytest.raises(package.AbortedError) as aborted:
        package.run(pipeline_path)
    assert aborted.value.summary["status"] == "aborted"
    set_alerts(critical_rate=0.1, abort_rate=None)
    with pytest.raises(package.CriticalAlertError) as critical:
        package.run(pipeline_path)
    assert critical.value.summary["rows"]["written"] == 2
    Path(f"silver/_delta_log/{1:020}.json").write_text("not JSON")
    with pytest.raises(package.FailedError):
        package.run(pipeline_path)
