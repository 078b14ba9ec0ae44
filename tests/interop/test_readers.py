"""delta-rs and DuckDB read the right values after every command that changes a table's schema or files."""

import datetime as dt
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import deltalake
import pytest
from readers import READERS, Row, query_delta_rs
from servers import Cupel

MONDAY = dt.date(2026, 6, 29)
TUESDAY = dt.date(2026, 6, 30)
METADATA_COLUMNS = {
    "_arrival_order",
    "_ingested_at",
    "_batch_id",
    "_rescued_data",
    "_pipeline_run_id",
    "_source_schema_hash",
    "ingestion_date",
}
COLUMN_TYPES = {
    "id": "int",
    "name": "string",
    "score": "float",
    "price": "decimal(5,2)",
    "day": "date",
    "device": "struct<os: string>",
}


def create_row(id: int, day: dt.date = TUESDAY) -> Row:
    # The score is exact as a float and as a double.
    values = (id, f"name {id}", id + 0.5, id + Decimal("0.25"), day, {"os": f"os {id}"})
    return dict(zip(COLUMN_TYPES, values, strict=True))


INITIAL_ROWS = [create_row(1, MONDAY), create_row(2)]


def assert_readers_return(table: Path, rows: list[Row], readers: Iterable[str] = READERS) -> None:
    """Also filters by each value, because wrong statistics or partition values make a reader skip a file."""
    expected = {"true": rows}
    for name, value in (item for row in rows for item in row.items()):
        if not isinstance(value, dict | list):
            # delta-rs would parse an unquoted decimal as a float.
            literal = f"'{value}'" if isinstance(value, str | dt.date | Decimal) else value
            condition = f'"{name}" IS NULL' if value is None else f'"{name}" = {literal}'
            expected[condition] = [row for row in rows if row[name] == value]
    key = next(iter(rows[0]))
    queries = [f'SELECT * FROM t WHERE {condition} ORDER BY "{key}"' for condition in expected]
    for reader in readers:
        for condition, result in zip(expected, READERS[reader](table, queries), strict=True):
            actual = [{name: value for name, value in row.items() if name not in METADATA_COLUMNS} for row in result]
            assert actual == expected[condition], f"{reader}, where {condition}"


class Pipeline:
    def __init__(self, cupel: Cupel) -> None:
        self.cupel = cupel
        self.silver = cupel.directory / "silver"
        self.bronze = cupel.directory / "bronze"
        self.bronze.mkdir()
        self.declare_columns({})

    def declare_columns(self, edits: dict[str, dict[str, str] | None]) -> None:
        """Writes the pipeline file, with `edits` applied to COLUMN_TYPES. An edit of None omits its column."""
        columns = {
            name: {"name": name, "type": COLUMN_TYPES.get(name)} | edit
            for name in COLUMN_TYPES | edits
            if (edit := edits.get(name, {})) is not None
        }
        config = {
            "name": "readers",
            "source": {"path": "bronze", "format": "jsonl"},
            "silver": {"path": "silver", "partition_by": [columns["day"]["name"]]},
            "columns": list(columns.values()),
            "dedup": {"key": [columns["id"]["name"]]},
        }
        (self.cupel.directory / "pipeline.yaml").write_text(json.dumps(config))

    def write_source_file(self, records: list[Row]) -> None:
        lines = "".join(json.dumps(record, default=str) + "\n" for record in records)
        (self.bronze / f"{len(list(self.bronze.iterdir()))}.jsonl").write_text(lines)

    def ingest(self, records: list[Row]) -> None:
        self.write_source_file(records)
        self.cupel("run", "pipeline.yaml")


@pytest.fixture
def pipeline(cupel: Cupel) -> Pipeline:
    return Pipeline(cupel)


@dataclass
class Change:
    edits: dict[str, Any]
    # Returns a stored row as it is after the change.
    migrate: Callable[[Row], Row]
    # Values that only the changed table can hold.
    new_values: Row = field(default_factory=dict)
    flags: tuple[str, ...] = ()


def create_rename(old_name: str, new_name: str) -> Change:
    edits = {old_name: {"name": new_name, "renamed_from": old_name}}
    return Change(edits, lambda row: {new_name if name == old_name else name: value for name, value in row.items()})


def create_widening(name: str, new_type: str, value: object) -> Change:
    return Change({name: {"type": new_type}}, dict, {name: value})


CHANGES = {
    "add": Change({"city": {"type": "string"}}, lambda row: row | {"city": None}, {"city": "Oslo"}),
    "nested add": Change(
        {"device": {"type": "struct<os: string, build: int>"}},
        lambda row: row | {"device": row["device"] | {"build": None}},
        {"device": {"os": "ios", "build": 7}},
    ),
    "rename": create_rename("name", "Full Name"),
    "rename a struct": create_rename("device", "client"),
    "rename the key": create_rename("id", "event_id"),
    "rename the partition column": create_rename("day", "event_date"),
    "drop": Change(
        {"name": None}, lambda row: {name: row[name] for name in row if name != "name"}, flags=("--drop", "name")
    ),
    "widen the key": create_widening("id", "bigint", 2**40),
    "widen a float": create_widening("score", "double", 1234567.890625),
    "widen a decimal": create_widening("price", "decimal(12,4)", Decimal("12345678.1234")),
    "backfill from an expression": Change(
        {"twice": {"type": "bigint"}},
        lambda row: row | {"twice": row["id"] * 2},
        flags=("--backfill", "twice = id * 2"),
    ),
    "backfill from rescued data": Change(
        {"visits": {"type": "int"}}, lambda row: row | {"visits": row["id"] * 10}, flags=("--backfill", "visits")
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_readers_after_a_schema_change_a_run_and_maintenance(cupel: Cupel, pipeline: Pipeline, change: Change) -> None:
    pipeline.ingest([row | {"visits": row["id"] * 10} for row in INITIAL_ROWS])
    pipeline.declare_columns(change.edits)
    cupel("schema", "apply", "pipeline.yaml", *change.flags)
    rows = [change.migrate(row) for row in INITIAL_ROWS]
    assert_readers_return(pipeline.silver, rows)

    rows.append(change.migrate(create_row(3)) | change.new_values)
    pipeline.ingest(rows[1:])
    assert_readers_return(pipeline.silver, rows)

    cupel("maintain", "pipeline.yaml")
    assert len(deltalake.DeltaTable(pipeline.silver).file_uris()) == 2
    assert_readers_return(pipeline.silver, rows)


# This DuckDB bug also affects tables that Cupel did not write.
DUCKDB_XFAIL = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="DuckDB 1.5.5 reads NULL in a partition column that follows a renamed one",
)


@pytest.mark.parametrize("reader", ["delta-rs", pytest.param("DuckDB", marks=DUCKDB_XFAIL)])
def test_rename_of_the_column_before_the_partition_column(cupel: Cupel, pipeline: Pipeline, reader: str) -> None:
    change = create_rename("price", "cost")
    pipeline.ingest(INITIAL_ROWS)
    pipeline.declare_columns(change.edits)
    cupel("schema", "apply", "pipeline.yaml")
    assert_readers_return(pipeline.silver, [change.migrate(row) for row in INITIAL_ROWS], [reader])


def test_column_comment_is_stored(cupel: Cupel, pipeline: Pipeline) -> None:
    pipeline.ingest(INITIAL_ROWS)
    pipeline.declare_columns({"price": {"comment": "With tax"}})
    cupel("schema", "apply", "pipeline.yaml")
    fields = {field.name: field for field in deltalake.DeltaTable(pipeline.silver).schema().fields}
    assert fields["price"].metadata["comment"] == "With tax"
    assert_readers_return(pipeline.silver, INITIAL_ROWS)


def test_re_added_column_has_no_old_values(cupel: Cupel, pipeline: Pipeline) -> None:
    pipeline.ingest(INITIAL_ROWS)
    pipeline.declare_columns({"name": None})
    cupel("schema", "apply", "pipeline.yaml", "--drop", "name")
    pipeline.declare_columns({})
    cupel("schema", "apply", "pipeline.yaml")
    pipeline.ingest([create_row(3)])
    assert_readers_return(pipeline.silver, [row | {"name": None} for row in INITIAL_ROWS] + [create_row(3)])


@pytest.mark.parametrize("flags", [("--zorder", "name,score"), ("--rewrite",)], ids=["zorder", "rewrite"])
def test_readers_after_maintenance_rewrites_every_file(
    cupel: Cupel, pipeline: Pipeline, flags: tuple[str, ...]
) -> None:
    pipeline.ingest(INITIAL_ROWS)
    pipeline.ingest([create_row(3), create_row(4, MONDAY)])
    previous_files = set(deltalake.DeltaTable(pipeline.silver).file_uris())
    cupel("maintain", "pipeline.yaml", *flags)
    assert previous_files.isdisjoint(deltalake.DeltaTable(pipeline.silver).file_uris())
    assert_readers_return(pipeline.silver, [*INITIAL_ROWS, create_row(3), create_row(4, MONDAY)])


def test_timestamp_partition_column(cupel: Cupel, pipeline: Pipeline) -> None:
    pipeline.declare_columns({"day": {"type": "timestamp"}})
    hour = dt.datetime(2026, 6, 30, 10, 0, 0, 123456, dt.UTC)
    rows = [create_row(1, hour), create_row(2, hour)]
    pipeline.ingest(rows[:1])
    pipeline.ingest(rows[1:])
    cupel("maintain", "pipeline.yaml")
    assert len(deltalake.DeltaTable(pipeline.silver).file_uris()) == 1
    assert_readers_return(pipeline.silver, rows)


def test_column_mapping_on_a_table_with_an_inactive_constraint(cupel: Cupel, pipeline: Pipeline) -> None:
    """Such a table gets reader version 2 with writer version 7."""
    pipeline.ingest(INITIAL_ROWS)
    first_commit = pipeline.silver / "_delta_log" / f"{0:020}.json"
    configuration = '"configuration":{"delta.constraints.negative":"id < 0"}'
    first_commit.write_text(first_commit.read_text().replace('"configuration":{}', configuration))
    change = create_rename("name", "title")
    pipeline.declare_columns(change.edits)
    cupel("schema", "apply", "pipeline.yaml")
    protocol = deltalake.DeltaTable(pipeline.silver).protocol()
    assert (protocol.min_reader_version, protocol.min_writer_version) == (2, 7)
    assert_readers_return(pipeline.silver, [change.migrate(row) for row in INITIAL_ROWS])


def test_readers_after_bronze_gains_columns(cupel: Cupel, pipeline: Pipeline) -> None:
    land_args = ("land", "bronze", "landed", "--format", "jsonl")
    landed_table = cupel.directory / "landed"
    first: Row = {"id": 1, "size": 3, "device": {"os": "ios"}}
    pipeline.write_source_file([first])
    cupel(*land_args)
    assert_readers_return(landed_table, [first])

    second = {
        "id": 2,
        "size": None,
        "device": {"os": "web", "build": 7},
        "tags": ["a"],
        "first name": "Ada",
        "città": 1.5,
    }
    pipeline.write_source_file([second | {"size": "large"}])
    cupel(*land_args)
    assert_readers_return(
        landed_table, [dict.fromkeys(second) | first | {"device": {"os": "ios", "build": None}}, second]
    )
    [rescued] = query_delta_rs(landed_table, "SELECT _rescued_data FROM t WHERE id = 2")
    assert json.loads(rescued["_rescued_data"]) == {"size": "large"}


def test_readers_after_a_gold_partition_is_replaced(cupel: Cupel, pipeline: Pipeline) -> None:
    def write_totals(condition: str) -> None:
        query = f"SELECT day, count(*) AS n, sum(price) AS total, max(name) AS top FROM silver WHERE {condition}"
        cupel("sql", "pipeline.yaml", f"{query} GROUP BY day", "--into", "gold", "--partition-by", "day")

    monday = {"day": MONDAY, "n": 1, "total": Decimal("1.25"), "top": "name 1"}
    pipeline.ingest(INITIAL_ROWS)
    write_totals("true")
    assert_readers_return(
        cupel.directory / "gold", [monday, {"day": TUESDAY, "n": 1, "total": Decimal("2.25"), "top": "name 2"}]
    )
    pipeline.ingest([create_row(3), create_row(4, MONDAY)])
    write_totals(f"day = '{TUESDAY}'")
    assert_readers_return(
        cupel.directory / "gold", [monday, {"day": TUESDAY, "n": 2, "total": Decimal("5.50"), "top": "name 3"}]
    )


def test_gold_table_converts_types_that_delta_lacks(cupel: Cupel, pipeline: Pipeline) -> None:
    """SQL yields unsigned numbers and nanoseconds, which must be converted to Delta types."""
    pipeline.ingest(INITIAL_ROWS)
    query = """SELECT row_number() OVER (ORDER BY id) AS place, device, [id, id] AS pair,
        CAST(day AS TIMESTAMP(9)) AT TIME ZONE 'UTC' AS midnight FROM silver"""
    cupel("sql", "pipeline.yaml", query, "--into", "gold")
    rows = [
        {"place": row["id"], "device": row["device"], "pair": [row["id"]] * 2}
        | {"midnight": dt.datetime.combine(row["day"], dt.time(), dt.UTC)}
        for row in INITIAL_ROWS
    ]
    assert_readers_return(cupel.directory / "gold", rows)
