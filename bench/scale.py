"""Large and worst-case workloads, each checked against its expected counts: `python bench/scale.py CASE...`."""

import datetime as dt
import fileinput
import itertools
import statistics
import sys

from harness import DATE, Workload, assert_equal, generate_workload, get_case_name, start_cluster, time_cupel

MEMORY_LIMIT_ARGS = ("--memory", "512MiB")
MICRO_BATCH_COUNT = 15
MICRO_BATCH_ROWS = 10_000


def time_micro_batches(workload: Workload) -> float:
    """Runs the start of the workload's batch in slices, on a warm cluster. Returns the median seconds of a run."""
    workload.restore_baseline()
    inbox = workload.directory / "inbox"
    inbox.mkdir()
    workload.configure(source={"path": "inbox"})
    timings = []
    with (
        start_cluster(2, "2GiB") as (address, _),
        fileinput.FileInput(sorted(workload.source.iterdir()), mode="rb") as lines,
    ):
        for index in range(MICRO_BATCH_COUNT):
            (inbox / f"{index}.jsonl").write_bytes(b"".join(itertools.islice(lines, MICRO_BATCH_ROWS)))
            timings.append(time_cupel("run", workload.pipeline, "--date", DATE, "--cluster", address))
            assert_equal("the count of records read", timings[-1].output["rows"]["read"], MICRO_BATCH_ROWS)
    return statistics.median(timing.seconds for timing in timings)


def benchmark_billion() -> None:
    """Times a large batch and small ones against a billion keys. Needs 60 GB of disk."""
    with generate_workload("--lean --history 1B --batch 25M") as workload:
        stored_bytes = sum(file.stat().st_size for file in workload.directory.glob("lake/**/*") if file.is_file())
        print("stored GB", stored_bytes / 1e9)
        for ordinal in ("first", "second"):
            with start_cluster(2, "2GiB") as (address, peak_mibs):
                run = workload.time_cupel("--cluster", address)
            print(f"Cupel, {ordinal} run", run, "scheduler and executors MiB", peak_mibs, run.output)
        print("DuckDB", workload.time_peer("duckdb"))
        print(f"10,000 against 1B: {time_micro_batches(workload):.3f} s")
    with generate_workload("--lean --history 10M --batch 250K") as workload:
        print(f"10,000 against 10M: {time_micro_batches(workload):.3f} s")


def benchmark_large_batch() -> None:
    with generate_workload("--history 10M --days 10 --batch 25M") as workload:
        print(workload.time_cupel(*MEMORY_LIMIT_ARGS))


def benchmark_hot_key() -> None:
    with generate_workload(
        "--lean --history 1M --batch 50M --duplicate-rate 1 --skew 1 --resent-rate 0 --bad-rate 0"
    ) as workload:
        print(workload.time_cupel(*MEMORY_LIMIT_ARGS))


def benchmark_many_partitions() -> None:
    with generate_workload("--history 0 --days 10000 --batch 2500K --late-rate 0.9") as workload:
        print(
            workload.time_cupel(*MEMORY_LIMIT_ARGS),
            len(list(workload.directory.glob("lake/clickstream/event_date=*"))),
            "partitions",
        )


def benchmark_many_inputs() -> None:
    with generate_workload("--history 1M --batch 1M --files 100000") as workload:
        print(workload.time_cupel(*MEMORY_LIMIT_ARGS))


def benchmark_many_data_files() -> None:
    with generate_workload("--lean --history 10M --days 100000 --batch 1M --resent-days 1000") as workload:
        print(workload.time_cupel(*MEMORY_LIMIT_ARGS))


def benchmark_growth() -> None:
    for history, batch in (("10M", "1M"), ("10M", "3M"), ("10M", "9M"), ("30M", "1M"), ("90M", "1M")):
        with generate_workload(f"--lean --history {history} --batch {batch} --resent-days 9") as workload:
            print(
                f"{batch} against {history}",
                min((workload.time_cupel() for _ in range(2)), key=lambda run: run.seconds),
            )


def benchmark_executors() -> None:
    with generate_workload("--history 10M --batch 2M") as workload:
        for executor_count in (1, 2) * 3:
            with start_cluster(executor_count, "2GiB") as (address, _):
                print(executor_count, "executors", workload.time_cupel("--cluster", address))


def benchmark_dead_letters() -> None:
    """Times a valid batch, an all-invalid batch and its replay, then 10 million DLQ records from 1,000 runs."""
    with generate_workload("--history 0 --batch 5M --duplicate-rate 0 --bad-rate 0") as workload:
        print("clean run  ", workload.time_cupel(*MEMORY_LIMIT_ARGS))
        workload.restore_baseline()
        rejecting_pipeline = workload.directory / "strict.yaml"
        rejecting_pipeline.write_text(workload.pipeline.read_text() + "  - {name: NOBODY, check: user_id < 0}\n")
        print("all-bad run", time_cupel("run", rejecting_pipeline, "--date", DATE, "--force", *MEMORY_LIMIT_ARGS))
        replay = time_cupel("dlq", "replay", workload.pipeline, *MEMORY_LIMIT_ARGS)
        print("replay     ", replay, replay.output)
    with generate_workload(
        "--lean --history 0 --batch 10001 --batches 1000 --files 1 --bad-rate 1 --duplicate-rate 0 --resent-rate 0"
    ) as workload:
        for day in range(1000):
            time_cupel("run", workload.pipeline, "--date", dt.date.fromisoformat(DATE) + dt.timedelta(day), "--force")
        summary = time_cupel("dlq", "summary", workload.pipeline)
        print("summary    ", summary, summary.output["total"], "dead letters")
        print("report     ", time_cupel("report", workload.pipeline, "--out", workload.directory / "report.html"))


def benchmark_long_life() -> None:
    """Times planning after 10,000 runs, with all of their million files still in one source directory."""
    with (
        generate_workload("--lean --history 0 --batch 1 --files 1") as workload,
        start_cluster(1, "1GiB") as (address, _),
    ):
        [template_file] = workload.directory.glob("bronze/*/*")
        record = template_file.read_text()
        source = workload.directory / "source"
        text = workload.pipeline.read_text()
        for run_index in range(10_000):
            (source / str(run_index)).mkdir(parents=True)
            for file_index in range(100):
                (source / f"{run_index}/{file_index}.jsonl").write_text(record if file_index == 0 else "")
            workload.pipeline.write_text(text.replace("bronze/date={date}", f"source/{run_index}"))
            time_cupel("run", workload.pipeline, "--cluster", address)
        for path in ("source/9999", "source"):
            workload.pipeline.write_text(text.replace("bronze/date={date}", path))
            for _ in range(2):
                timing = time_cupel("run", workload.pipeline)
                print(f"{path:12} {timing.seconds:.2f} s {timing.peak_mib} MiB {timing.output['status']}")


CASES = [
    benchmark_billion,
    benchmark_large_batch,
    benchmark_hot_key,
    benchmark_many_partitions,
    benchmark_many_inputs,
    benchmark_many_data_files,
    benchmark_growth,
    benchmark_executors,
    benchmark_dead_letters,
    benchmark_long_life,
]


if __name__ == "__main__":
    cases_by_name = {get_case_name(case): case for case in CASES}
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(cases_by_name):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(cases_by_name)}.")
    for name in sys.argv[1:]:
        print(f"== {name}", flush=True)
        cases_by_name[name]()
        sys.stdout.flush()
