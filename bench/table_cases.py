"""Benchmark cases on one large silver table: queries, maintenance, upserts and schema changes."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import fixtures
from harness import DATE, Timing, Workload, assert_equal, generate_workload, time_cupel, time_peer
from suite import Result, Suite

Engines = dict[str, Callable[[], Timing]]


def get_shared_table(suite: Suite) -> Workload:
    # A small table has fewer days, so that its files are still worth compacting and pruning.
    days = min(max(suite.history // 100_000, 3), 90)
    return suite.get_shared_workload(f"--history {suite.history} --days {days} --batch {suite.history // 40}")


def describe_table(suite: Suite, files: list[str]) -> str:
    return f"{suite.history:,} rows ({sum(map(os.path.getsize, files)) / 1e6:,.0f} MB, {len(files):,} files)"


def measure_and_compare(suite: Suite, engines: Engines, get_result: Callable[[Timing], object]) -> dict[str, Timing]:
    """Measures `engines`, and checks that `get_result` of every run equals that of the first."""
    results: list[object] = []

    def run_engine(name: str) -> Timing:
        timing = engines[name]()
        results.append(get_result(timing))
        assert_equal(f"{name}'s result", results[-1], results[0])
        return timing

    return suite.measure_medians({name: partial(run_engine, name) for name in engines})


def get_result_rows(timing: Timing) -> list[dict[str, Any]]:
    assert_equal("whether the result is empty", not timing.output, False)
    return timing.output


def measure_query(suite: Suite, workload: Workload, query: str, files: list[str]) -> dict[str, Timing]:
    engines: Engines = {
        "Cupel": lambda: time_cupel("sql", workload.pipeline, query),
        "DuckDB": lambda: time_peer("run_duckdb_query", query=query, tables={"silver": files}),
    }
    return measure_and_compare(suite, engines, get_result_rows)


def benchmark_aggregate(suite: Suite) -> Result:
    workload = get_shared_table(suite)
    query = """SELECT event_date, country_code, count(*) AS events, count(DISTINCT user_id) AS users,
        sum(CAST(round(coalesce(amount, 0) * 100) AS BIGINT)) AS cents FROM silver GROUP BY 1, 2 ORDER BY 1, 2"""
    files = fixtures.load_snapshot(workload.silver).files
    return Result(describe_table(suite, files), measure_query(suite, workload, query, files))


def benchmark_join(suite: Suite) -> Result:
    # Every key has the status 'open'. Spark builds its runtime filter only for a side that has a predicate.
    query = """SELECT country_code, count(*) AS events, sum(user_id) AS checksum, max(page_url) AS page
        FROM silver JOIN keys USING (event_id) WHERE status = 'open' GROUP BY 1 ORDER BY 1"""
    with get_shared_table(suite).copy() as workload:
        keys_path = workload.directory / "keys"
        key_count = suite.history // 40
        files = fixtures.load_snapshot(workload.silver).files
        fixtures.write_keys(files, key_count, 40 * 20, keys_path)
        tables = {"silver": files, "keys": fixtures.load_snapshot(keys_path).files}
        run_query = partial(time_cupel, "sql", workload.pipeline, query, "--table", f"keys={keys_path}")
        engines: Engines = {
            "Cupel": run_query,
            "Cupel without its filter": partial(run_query, "--no-runtime-filter"),
            "DuckDB": lambda: time_peer("run_duckdb_query", query=query, tables=tables),
        }
        if importlib.util.find_spec("pyspark"):
            engines["PySpark"] = lambda: time_peer("run_spark_query", query=query, tables=tables, key_count=key_count)
        timings = measure_and_compare(suite, engines, get_result_rows)
        filtered_bytes, unfiltered_bytes = (
            run_query("--analyze", *flags).output["shuffle_bytes"] for flags in ((), ("--no-runtime-filter",))
        )
        ratio = unfiltered_bytes / max(filtered_bytes, 1)
        note = f"shuffled {filtered_bytes:,} bytes with the filter and {unfiltered_bytes:,} without, "
        note += f"{ratio:.1f} times as many"
        return Result(f"{key_count:,} keys, 5% of them among {describe_table(suite, files)}", timings, [note])


def measure_lookup(suite: Suite, workload: Workload, column: str) -> Result:
    files = fixtures.load_snapshot(workload.silver).files
    # The median lies within the bounds of every file, so only a Bloom filter or an index can rule one out.
    [value] = fixtures.fetch_first_row(f"SELECT quantile_disc({column}, 0.5) FROM files", [files[len(files) // 2]])
    query = f"SELECT event_id, user_id, session_id, page_url FROM silver WHERE {column} = '{value}' ORDER BY 1"
    timings = measure_query(suite, workload, query, files)
    bytes_read = time_cupel("sql", workload.pipeline, query, "--analyze").output["bytes_read"]
    note = f"read {bytes_read:,} bytes, {bytes_read / sum(map(os.path.getsize, files)):.2%} of the table"
    return Result(describe_table(suite, files), timings, [note])


def benchmark_lookup_key(suite: Suite) -> Result:
    return measure_lookup(suite, get_shared_table(suite), "event_id")


def benchmark_lookup_value(suite: Suite) -> Result:
    with get_shared_table(suite).copy() as workload:
        workload.configure(silver={"bloom_columns": ["session_id"]})
        time_cupel("maintain", workload.pipeline, "--rewrite")
        os.sync()
        return measure_lookup(suite, workload, "session_id")


def benchmark_verify(suite: Suite) -> Result:
    workload = get_shared_table(suite)
    files = fixtures.load_snapshot(workload.silver).files

    def run_cupel() -> Timing:
        timing = time_cupel("verify", workload.pipeline)
        assert_equal("the exit code", timing.exit_code, 0)
        return timing

    def run_peer() -> Timing:
        timing = time_peer(
            "run_duckdb_query", query="SELECT count(DISTINCT event_id) AS n FROM silver", tables={"silver": files}
        )
        assert_equal("the count of keys", timing.output, [{"n": suite.history}])
        return timing

    return Result(describe_table(suite, files), suite.measure_medians({"Cupel": run_cupel, "DuckDB": run_peer}))


def measure_mutation(
    suite: Suite, workload: Workload, engines: Engines, check_table: Callable[[], None]
) -> dict[str, Timing]:
    """Measures `engines` that modify silver. Each starts from the baseline, and `check_table` checks its result."""

    def run_engine(engine: Callable[[], Timing]) -> Timing:
        workload.restore_baseline()
        timing = engine()
        check_table()
        # A peer does not call fsync, and the next engine must not wait for its dirty pages.
        os.sync()
        return timing

    return suite.measure_medians({name: partial(run_engine, engine) for name, engine in engines.items()})


def measure_rewrite(suite: Suite, workload: Workload, zorder: list[str]) -> Result:
    before = fixtures.load_snapshot(workload.silver).files
    description = describe_table(suite, before)
    fingerprint = fixtures.compute_fingerprint(before)

    def check_table() -> None:
        after = fixtures.load_snapshot(workload.silver).files
        assert_equal("the count of files that were not rewritten", len(set(before) & set(after)), 0)
        assert_equal("the fingerprint of the rows", fixtures.compute_fingerprint(after), fingerprint)

    flags = ["--zorder", ",".join(zorder)] if zorder else []
    engines: Engines = {
        "Cupel": lambda: time_cupel("maintain", workload.pipeline, *flags),
        "delta-rs": lambda: time_peer("optimize_table", table=workload.silver, zorder=zorder),
    }
    return Result(description, measure_mutation(suite, workload, engines, check_table))


def benchmark_compaction(suite: Suite) -> Result:
    original = get_shared_table(suite)
    with original.copy() as workload:
        shutil.rmtree(workload.silver)
        fixtures.copy_fragmented(original.silver, 12, workload.silver)
        time_cupel("index", workload.pipeline)
        workload.save_baseline()
        return measure_rewrite(suite, workload, [])


def benchmark_compaction_of_runs(suite: Suite) -> Result:
    """Compacts the files of a day's hourly runs, whose row groups are large enough to be copied."""
    with generate_workload(f"--history 0 --batch {suite.history} --files 24 --late-rate 0") as workload:
        inbox = workload.directory / "inbox"
        inbox.mkdir()
        workload.configure(source={"path": "inbox"})
        for file in sorted(workload.source.iterdir()):
            file.rename(inbox / file.name)
            time_cupel("run", workload.pipeline, "--date", DATE)
        workload.save_baseline()
        return measure_rewrite(suite, workload, [])


def benchmark_zorder(suite: Suite) -> Result:
    return measure_rewrite(suite, get_shared_table(suite), ["user_id", "event_ts"])


def benchmark_upsert(suite: Suite) -> Result:
    with get_shared_table(suite).copy() as workload:
        workload.configure(dedup={"mode": "upsert"})
        for file in list(workload.source.iterdir()):
            # One more microsecond makes every re-sent event newer than its stored copy.
            with file.open("rb") as lines, file.with_stem(f"newer-{file.stem}").open("wb") as newer:
                newer.writelines(line.replace(b'Z","amount"', b'001Z","amount"') for line in lines)
            file.unlink()
        workload.expected_counts |= {
            "updated": workload.expected_counts["duplicates_in_history"],
            "duplicates_in_history": 0,
        }
        files = fixtures.load_snapshot(workload.silver).files
        description = f"{workload.expected_counts['read']:,} records against {describe_table(suite, files)}"

        def fingerprint_silver(_: Timing) -> object:
            os.sync()
            return fixtures.compute_fingerprint(fixtures.load_snapshot(workload.silver).files)

        os.sync()
        timings = measure_and_compare(
            suite,
            {"Cupel": workload.time_cupel, "delta-rs": lambda: workload.time_peer("delta-rs")},
            fingerprint_silver,
        )
        return Result(description, timings, [f"{workload.expected_counts['updated']:,} rows updated"])


def benchmark_schema(suite: Suite) -> Result:
    with get_shared_table(suite).copy() as workload:
        workload.configure(columns=[{"name": "campaign", "type": "string"}])
        before = fixtures.load_snapshot(workload.silver)

        def check_table() -> None:
            after = fixtures.load_snapshot(workload.silver)
            assert_equal("the columns added", set(after.columns) - set(before.columns), {"campaign"})
            assert_equal("the data files", after.files, before.files)

        engines: Engines = {
            "Cupel": lambda: time_cupel("schema", "apply", workload.pipeline),
            "delta-rs": lambda: time_peer("add_column", table=workload.silver, name="campaign"),
        }
        return Result(describe_table(suite, before.files), measure_mutation(suite, workload, engines, check_table))


CASES = [
    benchmark_aggregate,
    benchmark_join,
    benchmark_lookup_key,
    benchmark_lookup_value,
    benchmark_verify,
    benchmark_compaction,
    benchmark_compaction_of_runs,
    benchmark_zorder,
    benchmark_upsert,
    benchmark_schema,
]
