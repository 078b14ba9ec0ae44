"""The same jobs on other engines. `harness.time_peer` runs one function here, and reads its result as JSON.

In the main job, they do less than Cupel: no transaction, no index, no Parquet Bloom filter, no source
log, and no reason for an invalid record. Each imports only its own engine, since start-up is timed.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A peer yields the name of each stage as it ends, and fills in the counts.
Stages = Iterator[str]
Rows = list[dict[str, Any]]

# Only these are read as text and then cast. The other columns are read with their types, which is faster.
UNTRUSTED_COLUMNS = {"user_id": "BIGINT", "event_ts": "TIMESTAMP", "amount": "DOUBLE"}
TARGET_FILE_BYTES = 256 << 20
DATA_FILES = "event_date=*/*.parquet"


class Job:
    """The main job, as a pipeline file describes it. The types of its columns are those of silver."""

    def __init__(self, pipeline: dict[str, Any], source: str, silver: str, is_well_formed: bool) -> None:
        is_remote = silver.startswith("s3://")
        self.format = pipeline["source"]["format"]
        self.key = pipeline["dedup"]["key"]
        self.columns = [column["name"] for column in pipeline["columns"] if "expr" not in column]
        self.checks = [f"{name} IS NOT NULL" for name in [*self.key, "event_ts"]]
        self.checks += [f"({rule['check']}) IS NOT FALSE" for rule in pipeline["rules"]]
        self.source = f"{source}/*"
        self.silver = silver
        self.is_well_formed = is_well_formed
        # Only DuckDB runs on S3, and it expands the pattern itself.
        self.stored_files = [f"{silver}/{DATA_FILES}"] if is_remote else list(map(str, Path(silver).glob(DATA_FILES)))
        self.output_prefix = f"{silver}-peer/" if is_remote else ""
        self.counts: dict[str, int] = {}


def connect_to_s3(connection: Any) -> None:
    """Lets DuckDB's `connection` use the server and the credentials that the environment names."""
    import duckdb_extension_httpfs

    [extension] = Path(duckdb_extension_httpfs.__file__).parent.rglob("*.duckdb_extension")
    connection.execute(f"LOAD '{extension}'")
    endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    connection.execute(
        f"""CREATE SECRET (TYPE s3, KEY_ID '{os.environ["AWS_ACCESS_KEY_ID"]}', ENDPOINT '{endpoint}', USE_SSL false,
        SECRET '{os.environ["AWS_SECRET_ACCESS_KEY"]}', URL_STYLE 'path')"""
    )


def connect_duckdb(tables: dict[str, list[str]] | None = None, uses_s3: bool = False) -> Any:
    """Returns a DuckDB connection with one view for each list of Parquet files in `tables`."""
    import duckdb

    connection = duckdb.connect(config={"preserve_insertion_order": False, "autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")
    if uses_s3:
        connect_to_s3(connection)
    for name, files in (tables or {}).items():
        connection.execute(f"CREATE VIEW {name} AS FROM read_parquet({files})")
    return connection


def run_duckdb_job(job: Job) -> Stages:
    connection = connect_duckdb(uses_s3=bool(job.output_prefix))
    key = ", ".join(job.key)
    files = repr(job.source)
    stored = connection.sql(f"SELECT {', '.join(job.columns)} FROM read_parquet({job.stored_files[0]!r})")
    types = dict(zip(job.columns, map(str, stored.types), strict=True)) | dict.fromkeys(UNTRUSTED_COLUMNS, "VARCHAR")
    scan = {
        "jsonl": f"read_ndjson({files}, columns = {types}, ignore_errors = true, hive_partitioning = false)",
        "csv": f"read_csv({files}, columns = {types}, header = true, auto_detect = false, null_padding = true)",
        # A zoned timestamp would send each cast to a date through ICU.
        "parquet": f"(SELECT * REPLACE (make_timestamp(epoch_us(event_ts)) AS event_ts) FROM read_parquet({files}))",
    }[job.format]
    casts = {name: f"try_cast({name} AS {column_type})" for name, column_type in UNTRUSTED_COLUMNS.items()}
    projection = ", ".join(f"{casts.get(name, name)} AS {name}" for name in job.columns)
    casts_succeed = " AND ".join(f"({cast} IS NULL) = ({name} IS NULL)" for name, cast in casts.items())
    connection.execute(
        f"""CREATE TABLE batch AS SELECT * EXCLUDE fits, fits AND {" AND ".join(job.checks)} AS ok
        FROM (SELECT {projection}, {casts_succeed} AS fits FROM {scan})"""
    )
    yield "scan"
    connection.execute(
        f"""CREATE TABLE fresh AS
        WITH stored AS MATERIALIZED (
            SELECT {key} FROM read_parquet({job.stored_files})
            SEMI JOIN (SELECT {key} FROM batch WHERE ok) USING ({key}))
        SELECT arg_max(rowid, event_ts) AS id FROM batch ANTI JOIN stored USING ({key})
        WHERE ok GROUP BY {key}"""
    )
    yield "deduplicate"
    new_rows_query = "SELECT * EXCLUDE ok, event_ts::DATE AS event_date FROM batch WHERE rowid IN (FROM fresh)"
    for name, query, options in (
        ("written", new_rows_query, ", PARTITION_BY event_date"),
        ("quarantined", "FROM batch WHERE NOT ok", ""),
    ):
        statement = f"COPY ({query}) TO '{job.output_prefix}{name}' (FORMAT parquet{options})"
        [(job.counts[name],)] = connection.execute(statement).fetchall()
    yield "write"


def scan_with_polars(job: Job) -> Any:
    """Writes the invalid rows to the file `quarantined`, and returns the valid rows."""
    import polars as pl

    stored = pl.read_parquet_schema(job.stored_files[0])
    types = {name: pl.String if name in UNTRUSTED_COLUMNS else stored[name] for name in job.columns}
    casts = {name: pl.col(name).cast(stored[name], strict=False) for name in UNTRUSTED_COLUMNS}
    if job.format == "parquet":
        records = pl.scan_parquet(job.source).select(job.columns)
    else:
        casts["event_ts"] = pl.col("event_ts").str.to_datetime("%FT%T%.fZ", strict=False).dt.replace_time_zone("UTC")
        if job.format == "csv":
            records = pl.scan_csv(job.source, schema=types)
        elif job.is_well_formed:
            records = pl.scan_ndjson(job.source, schema=types)
        else:
            # Polars's JSON decoder fails on a truncated line, so such lines are replaced with null first.
            complete_line = pl.when(pl.col("line").str.ends_with("}")).then("line")
            records = pl.scan_lines(job.source, name="line").select(
                complete_line.str.json_decode(pl.Struct(types)).struct.unnest()
            )
    casts_succeed = pl.all_horizontal(cast.is_null() == pl.col(name).is_null() for name, cast in casts.items())
    checked = records.with_columns(**casts, ok=casts_succeed).with_columns(
        pl.all_horizontal("ok", *pl.sql_expr(job.checks))
    )
    batch = checked.with_columns(event_date=pl.col("event_ts").dt.date()).collect(engine="streaming")
    invalid_rows = batch.filter(~pl.col("ok"))
    invalid_rows.write_parquet("quarantined")
    job.counts["quarantined"] = len(invalid_rows)
    return batch.filter("ok").drop("ok")


def select_latest_with_polars(job: Job, rows: Any) -> Any:
    """Returns the key and the `index` of each key's latest row. The other columns are omitted to speed up the sort."""
    return rows.lazy().select(*job.key, "event_ts").with_row_index().sort("event_ts").unique(job.key, keep="last")


def run_polars_job(job: Job) -> Stages:
    import polars as pl

    rows = scan_with_polars(job)
    yield "scan"
    stored = pl.scan_parquet(job.stored_files).select(job.key).join(rows.lazy().select(job.key), job.key, "semi")
    new_keys = (
        select_latest_with_polars(job, rows).join(stored, job.key, "anti").select("index").collect(engine="streaming")
    )
    new_rows = rows[new_keys["index"].sort()]
    yield "deduplicate"
    new_rows.write_parquet("written", partition_by="event_date", compression="snappy")
    job.counts["written"] = len(new_rows)
    yield "write"


def run_delta_merge_job(job: Job) -> Stages:
    from deltalake import DeltaTable

    rows = scan_with_polars(job)
    yield "scan"
    latest = rows[select_latest_with_polars(job, rows).collect()["index"].sort()]
    yield "deduplicate"
    same_key = " AND ".join(f"stored.{name} = sent.{name}" for name in job.key)
    merge = DeltaTable(job.silver).merge(latest.to_arrow(), same_key, source_alias="sent", target_alias="stored")
    values = {name: f"sent.{name}" for name in latest.columns}
    metrics = (
        merge.when_matched_update(values, "sent.event_ts > stored.event_ts").when_not_matched_insert(values).execute()
    )
    job.counts.update(written=metrics["num_target_rows_inserted"], updated=metrics["num_target_rows_updated"])
    yield "write"


def run_job(engine: str, **arguments: Any) -> dict[str, Any]:
    job = Job(**arguments)
    seconds = {}
    stage_start = time.perf_counter()
    for stage in {"duckdb": run_duckdb_job, "polars": run_polars_job, "delta-rs": run_delta_merge_job}[engine](job):
        seconds[stage] = time.perf_counter() - stage_start
        stage_start = time.perf_counter()
    return {"rows": job.counts, "seconds": seconds}


def run_duckdb_query(query: str, tables: dict[str, list[str]], uses_s3: bool = False) -> Rows:
    connection = connect_duckdb(tables, uses_s3)
    rows = connection.execute(query).fetchall()
    return [dict(zip((column[0] for column in connection.description), row, strict=True)) for row in rows]


def run_spark_query(query: str, tables: dict[str, list[str]], key_count: int) -> Rows:
    """Runs a join with Spark's runtime Bloom filter enabled, and sized for `key_count` keys."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost")
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    bloom = {"enabled": "true", "applicationSideScanSizeThreshold": "0", "creationSideThreshold": "1TB"}
    bloom |= {"expectedNumItems": str(key_count), "maxNumItems": str(key_count)}
    bloom |= {"numBits": str(key_count * 16), "maxNumBits": str(key_count * 16)}
    config: dict[str, Any] = {f"spark.sql.optimizer.runtime.bloomFilter.{name}": value for name, value in bloom.items()}
    config |= {"spark.sql.autoBroadcastJoinThreshold": -1, "spark.sql.shuffle.partitions": 2 * (os.cpu_count() or 1)}
    config |= {"spark.driver.memory": "8g", "spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    spark = SparkSession.builder.master("local[*]").config(map=config | {"spark.log.level": "ERROR"}).getOrCreate()
    for name, files in tables.items():
        spark.read.parquet(*files).createTempView(name)
    if "might_contain" not in spark.sql(f"EXPLAIN {query}").collect()[0][0]:
        sys.exit("Spark planned no runtime filter")
    rows = [row.asDict() for row in spark.sql(query).collect()]
    spark.stop()
    # The JVM's memory counts towards this process's peak only once it has been waited for.
    gateway: Any = SparkContext._gateway
    gateway.proc.stdin.close()
    gateway.proc.wait()
    return rows


def optimize_table(table: str, zorder: list[str]) -> dict[str, Any]:
    from deltalake import DeltaTable, WriterProperties

    # The default of delta-rs here is zstd, which is slower.
    options: dict[str, Any] = {
        "target_size": TARGET_FILE_BYTES,
        "writer_properties": WriterProperties(compression="SNAPPY"),
    }
    optimizer = DeltaTable(table).optimize
    return optimizer.z_order(zorder, **options) if zorder else optimizer.compact(**options)


def add_column(table: str, name: str) -> None:
    from deltalake import DeltaTable, Field
    from deltalake.schema import PrimitiveType

    DeltaTable(table).alter.add_columns(Field(name, PrimitiveType("string")))


def main() -> None:
    function, directory = sys.argv[1:]
    os.chdir(directory)
    print(json.dumps(globals()[function](**json.loads(Path("arguments.json").read_text())), default=str))


if __name__ == "__main__":
    main()
