"""Times every command, embedded and on a cluster, on local disk and on S3, as a Markdown table.

DuckDB does the same job on the same storage, for each command that it has a counterpart of. S3 is the SeaweedFS
of tests/interop, on loopback.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import yaml
from harness import (
    DATE,
    Timing,
    assert_equal,
    create_temp_directory,
    generate_workload,
    start_cluster,
    time_cupel,
    time_peer,
)
from object_store import BUCKET, start_s3_server
from peers import DATA_FILES

STORAGES = ("disk", "S3")
QUERY = "SELECT event_date, country_code, count(*) AS events FROM silver GROUP BY 1, 2 ORDER BY 1, 2"


def time_commands(root: str, directory: Path, size_args: list[str], flags: list[str]) -> Iterator[tuple[str, Timing]]:
    """Yields the timing of each command, with the tables below `root` and the pipeline file in `directory`."""
    with generate_workload("--history 0 --batch 1") as template:
        config = template.read_config()
    for section in ("source", "silver"):
        config[section]["path"] = f"{root}/{config[section]['path']}"
    pipeline = directory / "pipeline.yaml"
    source, silver = f"{root}/bronze/date={DATE}", config["silver"]["path"]
    pipeline.write_text(yaml.safe_dump(config))

    def time_step(name: str, *args: object) -> tuple[str, Timing]:
        os.sync()
        return name, time_cupel(*args, *flags)

    def time_peer_query(name: str, query: str) -> tuple[str, Timing]:
        tables = {"silver": [f"{silver}/{DATA_FILES}"]} if "silver" in query else {}
        uses_s3 = root.startswith("s3://")
        return f"{name} in DuckDB", time_peer("run_duckdb_query", query=query, tables=tables, uses_s3=uses_s3)

    yield (generated := time_step("`generate`", "generate", root, "--date", DATE, "--days", 20, *size_args))
    yield time_step("`init`", "init", source)
    yield time_step("`check`", "check", pipeline)
    expected_counts = generated[1].output["batches"][0]["rows"]
    # The peer goes first, since it leaves silver as it is.
    peer_run = time_peer(
        "run_job", engine="duckdb", pipeline=config, source=source, silver=silver, is_well_formed=False
    )
    assert_equal("DuckDB's count of written rows", peer_run.output["rows"]["written"], expected_counts["written"])
    yield (run := time_step("`run`", "run", pipeline, "--date", DATE))
    assert_equal("the row count summary", run[1].output["rows"], expected_counts)
    yield "`run` in DuckDB", peer_run
    yield time_step("`run`, with nothing new", "run", pipeline, "--date", DATE)
    yield time_step("`index`, with nothing to build", "index", pipeline)
    for action in ("summary", "show", "replay"):
        yield time_step(f"`dlq {action}`", "dlq", action, pipeline)
    yield time_step("`dlq discard`", "dlq", "discard", pipeline, "--all")
    yield time_step("`dlq cleanup`", "dlq", "cleanup", pipeline, "--as-of", "2100-01-01")
    yield time_step("`report`", "report", pipeline, "--out", directory / "report.html")
    yield (query := time_step("`sql`", "sql", pipeline, QUERY))
    yield (peer_query := time_peer_query("`sql`", QUERY))
    assert_equal("DuckDB's result", peer_query[1].output, query[1].output)
    yield time_step("`sql --into`", "sql", pipeline, QUERY, "--into", f"{root}/gold")
    config["columns"].append({"name": "campaign", "type": "string"})
    pipeline.write_text(yaml.safe_dump(config))
    for action in ("diff", "apply", "history"):
        yield time_step(f"`schema {action}`", "schema", action, pipeline)
    yield (verified := time_step("`verify`", "verify", pipeline))
    assert_equal("the findings", verified[1].output["findings"], [])
    yield (peer_keys := time_peer_query("`verify`", "SELECT count(DISTINCT event_id) AS keys FROM silver"))
    assert_equal("DuckDB's count of keys", peer_keys[1].output, [{"keys": verified[1].output["rows"]}])
    yield time_step("`maintain`", "maintain", pipeline)
    yield time_step("`land`", "land", source, f"{root}/landed", "--format", "jsonl")
    records = f"read_ndjson('{source}/*', ignore_errors = true)"
    yield time_peer_query("`land`", f"COPY (FROM {records}) TO '{root}/copied' (FORMAT parquet, PER_THREAD_OUTPUT)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", default="15K")
    parser.add_argument("--history", default="100K")
    parser.add_argument("--files", default="8")
    parser.add_argument("--latency-ms", type=float, default=0, help="added to each S3 request")
    parser.add_argument("--storage", nargs="+", choices=STORAGES, default=STORAGES)
    args = parser.parse_args()
    size_args = ["--batch", args.batch, "--history", args.history, "--files", args.files]
    headings = []
    seconds: dict[str, list[str]] = {}
    for storage, mode in itertools.product(args.storage, ("Embedded", "Cluster")):
        headings.append(f"{mode}, {storage}")
        with create_temp_directory() as directory, ExitStack() as stack:
            root = f"{directory}/lake"
            if storage == "S3":
                stack.enter_context(start_s3_server(args.latency_ms / 1000))
                root = f"s3://{BUCKET}/lake"
            flags = ["--cluster", stack.enter_context(start_cluster(2, "2GiB"))[0]] if mode == "Cluster" else []
            for name, timing in time_commands(root, directory, size_args, flags):
                seconds.setdefault(name, []).append(f"{timing.seconds:.2f}")
    print(f"| Seconds | {' | '.join(headings)} |\n|---|{'---|' * len(headings)}")
    for name, row in seconds.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
