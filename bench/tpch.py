"""Runs TPC-H through `cupel sql` under a memory limit, and compares each answer with DuckDB's.

    python bench/tpch.py QUERY_DIRECTORY [--scale 1] [--memory 512MiB]

QUERY_DIRECTORY holds the queries as q1.sql to q22.sql, one statement each.
"""

import argparse
import csv
import io
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import duckdb
from deltalake import convert_to_deltalake
from harness import CUPEL, BenchmarkError, create_temp_directory, time_command

TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]
QUERY_COUNT = 22
# `cupel sql` needs a pipeline, although the queries read none of its tables.
PIPELINE = """
name: tpch
source: {path: bronze, format: jsonl}
silver: {path: silver}
columns: [{name: id, type: bigint}]
dedup: {key: [id]}
"""


def generate_tables(directory: Path, scale: float) -> None:
    command = ["tpcgen-cli", "tpch", "parquet", f"--scale-factor={scale}", "--parts=1", f"--output-dir={directory}"]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    for table in TABLES:
        convert_to_deltalake(directory / table)
    (directory / "pipeline.yaml").write_text(PIPELINE)


def is_equal(actual: str, expected: object) -> bool:
    """A quotient of decimals is a decimal in Cupel and a double in DuckDB, so it may differ in its last digit."""
    if isinstance(expected, float):
        return math.isclose(float(actual), expected, rel_tol=1e-12, abs_tol=10.0 ** -len(actual.partition(".")[2]))
    if isinstance(expected, Decimal):
        return Decimal(actual) == expected
    return actual == ("" if expected is None else str(expected))


def check_rows(query_name: str, actual: list[list[str]], expected: Sequence[Sequence[object]]) -> None:
    if len(actual) != len(expected):
        raise BenchmarkError(f"{query_name} has {len(actual)} rows, expected {len(expected)}")
    for actual_row, expected_row in zip(actual, expected, strict=True):
        if not all(is_equal(*pair) for pair in zip(actual_row, expected_row, strict=True)):
            raise BenchmarkError(f"{query_name} has the row {actual_row}, expected {expected_row}")


def parse_csv(output: bytes) -> list[list[str]]:
    return list(csv.reader(io.StringIO(output.decode())))[1:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query_directory", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    failure_count = 0
    with create_temp_directory() as directory:
        generate_tables(directory, arguments.scale)
        for table in TABLES:
            duckdb.read_parquet(str(directory / table / "*.parquet")).create_view(table)
        options = [f"--table={table}={directory / table}" for table in TABLES]
        options += [f"--memory={arguments.memory}", "--format=csv"]
        for name in (f"q{number}" for number in range(1, QUERY_COUNT + 1)):
            query = (arguments.query_directory / f"{name}.sql").read_text()
            start_time = time.perf_counter()
            expected = duckdb.execute(query).fetchall()
            peer_seconds = time.perf_counter() - start_time
            try:
                timing = time_command(CUPEL, "sql", directory / "pipeline.yaml", *options, "--", query, parse=parse_csv)
                check_rows(name, timing.output, expected)
                print(f"{name:4} {timing}  DuckDB, without start-up: {peer_seconds:.2f} s", flush=True)
            except BenchmarkError as error:
                failure_count += 1
                print(f"{name:4} {error}", flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
