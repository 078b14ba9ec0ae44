"""Parquet as other programs write it keeps its values, through a drafted pipeline and through `land`."""

import datetime as dt
import json
import os
import struct
import subprocess
import sys
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import deltalake
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from readers import Row, query_delta_rs
from servers import Cupel

NOON = dt.datetime(2026, 6, 30, 12, 0, 0, 123456, dt.UTC)
# Warehouses use it for "no end", and nanoseconds since 1970 can't hold it.
MAX_TIMESTAMP = dt.datetime(9999, 12, 31, tzinfo=dt.UTC)

NESTED_ROWS: list[Row] = [
    {"id": 1, "tags": ["a", None], "grid": [[1, 2], []], "items": [{"sku": "x"}], "labels": {"k": 1}},
    {"id": 2, "tags": [], "grid": None, "items": [], "labels": None},
]


def write_int96(directory: Path) -> list[Row]:
    rows = [{"id": 1, "seen": NOON, "until": MAX_TIMESTAMP}, {"id": 2, "seen": NOON, "until": None}]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.Table.from_pylist(rows), directory / "a.parquet", **options)
    return rows


def write_with_pandas(directory: Path) -> list[Row]:
    times = pd.to_datetime(["2026-06-30 12:00:00.123456789"] * 2)
    frame = pd.DataFrame(
        {
            "id": [1, 2],
            "naive": times,
            "zoned": times.tz_localize("UTC").tz_convert("Asia/Tokyo"),
            "colour": pd.Categorical(["red", None]),
            "grade": pd.Categorical([10, 20]),
            "maybe": pd.array([None, 2**53 + 1], "Int64"),
            "nothing": [None, None],
        },
        index=[7, 3],
    )
    frame.to_parquet(directory / "a.parquet")
    common_values = {"naive": NOON, "zoned": NOON, "nothing": None}
    return [
        {"id": 1, "colour": "red", "grade": 10, "maybe": None} | common_values,
        {"id": 2, "colour": None, "grade": 20, "maybe": 2**53 + 1} | common_values,
    ]


def write_unsigned_integers(directory: Path) -> list[Row]:
    columns = {f"u{bits}": pa.array([0, 2**bits - 1], f"uint{bits}") for bits in (8, 16, 32, 64)}
    table = pa.table({"id": [1, 2]} | columns)
    pq.write_table(table, directory / "a.parquet")
    return table.to_pylist()


def write_legacy_lists(directory: Path) -> list[Row]:
    types = {"id": pa.int64(), "tags": pa.large_list(pa.large_string()), "grid": pa.list_(pa.list_(pa.int32()))}
    types |= {"items": pa.list_(pa.struct({"sku": pa.string()})), "labels": pa.map_(pa.string(), pa.int32())}
    table = pa.Table.from_pylist(NESTED_ROWS, pa.schema(types))
    pq.write_table(table, directory / "a.parquet", use_compliant_nested_type=False, version="1.0")
    return NESTED_ROWS


def write_differing_schemas(directory: Path) -> list[Row]:
    """The two files differ in column order, type width, time unit, columns and struct fields."""
    old = {"id": pa.array([1], "int32"), "score": pa.array([0.5], "float32"), "device": [{"os": "ios"}], "gone": ["x"]}
    old["seen"] = pa.array([NOON.replace(microsecond=0)], pa.timestamp("ms", "UTC"))
    new = {"seen": NOON, "device": {"build": 7, "os": "web"}, "score": 0.1, "id": 2**40, "city": "Oslo"}
    pq.write_table(pa.table(old), directory / "a.parquet")
    pq.write_table(pa.Table.from_pylist([new]), directory / "b.parquet")
    return [pa.table(old).to_pylist()[0] | {"device": {"os": "ios", "build": None}, "city": None}, new | {"gone": None}]


def write_with_duckdb(directory: Path, version: str) -> list[Row]:
    columns: dict[str, tuple[str, object]] = {
        "mood": ("'glad'::ENUM('sad', 'glad')", "glad"),
        "large": (f"{2**64 - 1}::UBIGINT", 2**64 - 1),
        "price": ("12.34::DECIMAL(4, 2)", Decimal("12.34")),
        "fortune": (f"'{10**30}.5'::DECIMAL(38, 1)", Decimal(f"{10**30}.5")),
        "nanos": ("'2026-06-30 12:00:00.123456789'::TIMESTAMP_NS", NOON),
        "zoned": ("'2026-06-30 14:00:00.123456+02'::TIMESTAMPTZ", NOON),
        "clock": ("'12:30:05'::TIME", "12:30:05"),
        "bytes": (r"'\x00\xFF'::BLOB", b"\x00\xff"),
        "pair": ("[1, 2]::INT[2]", [1, 2]),
        "labels": ("MAP {'k': 1}", {"k": 1}),
    }
    select = ", ".join(f"{sql} AS {name}" for name, (sql, _) in columns.items())
    query = f"SELECT range AS id, {select} FROM range(2)"
    duckdb.connect().execute(f"COPY ({query}) TO '{directory}/a.parquet' (PARQUET_VERSION {version})")
    return [{"id": id} | {name: value for name, (_, value) in columns.items()} for id in range(2)]


def write_uuids(directory: Path) -> list[Row]:
    """Parquet stores a UUID as 16 bytes. The table must have its text form, as in JSON and CSV."""
    token = "0f785c1a-2bd9-4ee8-a382-3aebc9af2e4e"
    duckdb.connect().execute(
        f"COPY (SELECT range AS id, '{token}'::UUID AS token FROM range(2)) TO '{directory}/a.parquet'"
    )
    return [{"id": id, "token": token} for id in range(2)]


WRITERS: dict[str, Callable[[Path], list[Row]]] = {
    writer.__name__: writer
    for writer in (
        write_int96,
        write_with_pandas,
        write_unsigned_integers,
        write_legacy_lists,
        write_differing_schemas,
        write_uuids,
    )
}
WRITERS |= {f"duckdb_{version}": partial(write_with_duckdb, version=version) for version in ("v1", "v2")}

SPARK_SCRIPT = """
from pyspark.sql import SparkSession

settings = {"spark.ui.enabled": "false", "spark.sql.session.timeZone": "UTC"}
settings["spark.driver.extraJavaOptions"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
rows = spark.sql('''
    SELECT *, array(id, 9) AS pair, array(struct(id AS n)) AS boxes, CAST(id + 0.25 AS DECIMAL(5, 2)) AS price,
        TIMESTAMP '2026-06-30 12:00:00.123456' AS seen, TIMESTAMP '9999-12-31' AS until
    FROM VALUES (1, array('a', NULL), array(array(1, 2), array()), array(struct('x' AS sku)), map('k', 1), 'DE'),
        (2, array(), NULL, array(), NULL, 'a b/c') AS t(id, tags, grid, items, labels, country)''')
for layout in ("standard", "legacy"):
    spark.conf.set("spark.sql.parquet.writeLegacyFormat", layout == "legacy")
    rows.write.partitionBy("country").parquet(layout)

spark.conf.set("spark.sql.session.timeZone", "America/Los_Angeles")
spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
spark.conf.set("spark.sql.parquet.int96RebaseModeInWrite", "LEGACY")
old_rows = spark.sql('''
    SELECT *, array(struct(day, instant)) AS history, map('k', instant) AS instants, CAST(day AS TIMESTAMP_NTZ) AS local
    FROM (SELECT id, CAST(text AS DATE) AS day, CAST(concat(text, ' 12:00:00.123Z') AS TIMESTAMP) AS instant
        FROM VALUES (0, '0001-01-01'), (1, '1000-03-01'), (2, '1582-10-04'), (3, '1850-01-01'), (4, '2026-06-30')
        AS t(id, text))''')
for timestamp_type in ("INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"):
    spark.conf.set("spark.sql.parquet.outputTimestampType", timestamp_type)
    old_rows.write.parquet(timestamp_type)
"""


@pytest.fixture(scope="session")
def spark_output(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("spark")
    env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    subprocess.run([sys.executable, "-c", SPARK_SCRIPT], cwd=directory, env=env, check=True, timeout=300)
    return directory


def load_with_init(cupel: Cupel, source: Path) -> Path:
    draft = cupel("init", source, as_json=False)
    (cupel.directory / "pipeline.yaml").write_text(draft)
    cupel("run", "pipeline.yaml")
    return cupel.directory / yaml.safe_load(draft)["silver"]["path"]


def load_with_land(cupel: Cupel, source: Path) -> Path:
    cupel("land", source, "landed", "--format", "parquet")
    return cupel.directory / "landed"


Loader = Callable[[Cupel, Path], Path]
parametrize_loader = pytest.mark.parametrize("load", [load_with_init, load_with_land])


# Bronze has the microseconds of a timestamp in its column, and the exact value in `_rescued_data`.
LANDED_NANOSECONDS = {
    "write_with_pandas": '{"naive":"2026-06-30T12:00:00.123456789","zoned":"2026-06-30T12:00:00.123456789Z"}',
    "duckdb_v1": '{"nanos":"2026-06-30T12:00:00.123456789"}',
    "duckdb_v2": '{"nanos":"2026-06-30T12:00:00.123456789"}',
}


def assert_stored(table: Path, rows: list[Row], rescued_data: str | None = None) -> None:
    def default_to_utc(value: Any) -> Any:
        """A time that came without a zone may be stored with UTC or with none."""
        return value.replace(tzinfo=dt.UTC) if isinstance(value, dt.datetime) and not value.tzinfo else value

    stored = query_delta_rs(table, "SELECT * FROM t ORDER BY id")
    assert [{name: default_to_utc(row.get(name)) for name in rows[0]} for row in stored] == rows
    assert [row["_rescued_data"] for row in stored] == [rescued_data] * len(rows)


@parametrize_loader
@pytest.mark.parametrize("writer", WRITERS)
def test_parquet_keeps_its_values(cupel: Cupel, writer: str, load: Loader) -> None:
    source = cupel.directory / "exports"
    source.mkdir()
    rows = WRITERS[writer](source)
    assert_stored(load(cupel, source), rows, LANDED_NANOSECONDS.get(writer) if load is load_with_land else None)


@parametrize_loader
@pytest.mark.parametrize("layout", ["standard", "legacy"])
def test_spark_parquet_keeps_its_values(cupel: Cupel, spark_output: Path, layout: str, load: Loader) -> None:
    """Both have INT96 and partition directories. The legacy layout has Hive's lists, and lists of two levels."""
    rows = [
        row
        | {"pair": [row["id"], 9], "boxes": [{"n": row["id"]}], "price": row["id"] + Decimal("0.25")}
        | {"seen": NOON, "until": MAX_TIMESTAMP, "country": country}
        for row, country in zip(NESTED_ROWS, ("DE", "a b/c"), strict=True)
    ]
    assert_stored(load(cupel, spark_output / layout), rows)


@parametrize_loader
@pytest.mark.parametrize("timestamp_type", ["INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"])
def test_legacy_calendar_is_rebased(cupel: Cupel, spark_output: Path, timestamp_type: str, load: Loader) -> None:
    """Spark wrote these in Los Angeles, whose offset before 1883 differs between its two calendars."""
    rows = []
    for index, text in enumerate(["0001-01-01", "1000-03-01", "1582-10-04", "1850-01-01", "2026-06-30"]):
        instant = dt.datetime.fromisoformat(f"{text}T12:00:00.123Z")
        values = {"day": instant.date(), "instant": instant}
        midnight = dt.datetime.fromisoformat(f"{text}T00:00Z")
        rows.append({"id": index, "history": [values], "instants": {"k": instant}, "local": midnight} | values)
    assert_stored(load(cupel, spark_output / timestamp_type), rows)


def write_pipeline(cupel: Cupel, source_format: str, columns: dict[str, str]) -> None:
    """The first of `columns` is the key."""
    settings = {
        "name": "writers",
        "source": {"path": "bronze", "format": source_format},
        "silver": {"path": "silver"},
        "columns": [{"name": name, "type": data_type} for name, data_type in columns.items()],
        "dedup": {"key": list(columns)[:1]},
        "alerts": {"critical_rate": None},
    }
    (cupel.directory / "pipeline.yaml").write_text(json.dumps(settings))
    (cupel.directory / "bronze").mkdir()


def test_legacy_calendar_table_is_filtered_deduplicated_and_compacted(cupel: Cupel) -> None:
    """The log's statistics, the row groups' statistics and the Bloom filters all have the stored numbers."""
    silver = cupel.directory / "silver"
    silver.mkdir()
    # Hybrid days, with the dates that they mean.
    dates = {-719164: dt.date(1, 1, 1), -354280: dt.date(1000, 1, 1), -141428: dt.date(1582, 10, 4)}
    for index, day in enumerate(dates):
        instants = pa.array([day * 86_400_000_000], pa.timestamp("us", "UTC"))
        columns = {"day": pa.array([day], pa.date32()), "instant": instants}
        table = pa.table(columns, metadata={"org.apache.spark.version": "2.4.8"})
        bloom_filters = {name: {"ndv": 100} for name in columns}
        pq.write_table(table, silver / f"{index}.parquet", bloom_filter_options=bloom_filters)
    deltalake.convert_to_deltalake(silver)
    write_pipeline(cupel, "jsonl", {"day": "date", "instant": "timestamp"})

    for date in dates.values():
        for condition in (f"day = DATE '{date}'", f"instant = arrow_cast('{date}', 'Timestamp(µs, \"+00:00\")')"):
            query = f"SELECT count(*) AS row_count FROM silver WHERE {condition}"
            assert cupel("sql", "pipeline.yaml", query) == [{"row_count": 1}], condition

    (cupel.directory / "bronze/a.jsonl").write_text('{"day": "1000-01-01"}\n{"day": "1582-10-04"}\n')
    assert cupel("run", "pipeline.yaml")["rows"]["duplicates_in_history"] == 2

    cupel("maintain", "pipeline.yaml")
    expected = [{"day": date, "instant": dt.datetime.combine(date, dt.time(), dt.UTC)} for date in dates.values()]
    assert query_delta_rs(silver, "SELECT day, instant FROM t ORDER BY day") == expected


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_int96_overflow_is_quarantined(cupel: Cupel, use_dictionary: bool) -> None:
    write_pipeline(cupel, "parquet", {"id": "bigint", "seen": "timestamp"})
    path = cupel.directory / "bronze/a.parquet"
    table = pa.table({"id": [1, 2, 3], "seen": [dt.datetime(1970, 1, 1, tzinfo=dt.UTC), NOON, None]})
    options = {"compression": "none", "write_statistics": False, "use_dictionary": use_dictionary}
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, **options)
    # 2**64 microseconds are 213,503,982 days and 8 hours, so this day would wrap to 1969-12-31.
    epoch, overflowing = (struct.pack("<qi", 0, 2_440_588 + days) for days in (0, 213_503_982))
    assert path.read_bytes().count(epoch) == 1
    path.write_bytes(path.read_bytes().replace(epoch, overflowing))
    assert cupel("run", "pipeline.yaml")["rows"]["quarantined"] == 1
    assert_stored(cupel.directory / "silver", [{"id": 2, "seen": NOON}, {"id": 3, "seen": None}])
