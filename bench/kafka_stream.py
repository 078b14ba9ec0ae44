"""Sends a steady stream into `cupel run --watch`, and measures its latency, its memory and its files over time."""

import bisect
import datetime as dt
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from confluent_kafka import Producer, TopicPartition
from harness import CUPEL, DATE, BenchmarkError, Workload, assert_equal
from iceberg_tables import read_metadata

TICKS_PER_SECOND = 100
REPORT_COUNT = 10
TIMEOUT_SECONDS = 60
# The broker holds the topic in memory, so the messages that were committed this long ago are deleted.
RETENTION_SECONDS = 5
# Of each 100 messages, these indexes repeat the previous tick's message, and this one breaks a rule.
REPEATED_INDEXES = (17, 67)
INVALID_INDEX = 42


@dataclass
class Sample:
    seconds: float
    memory_mib: int
    cpu_seconds: float
    data_file_count: int
    # The producer's work is constant, so its CPU time shows whether the machine has slowed down.
    producer_cpu_seconds: float = field(default_factory=time.thread_time)


class Watcher:
    """A `cupel run --watch` process. A run's rows count as readable when it prints its summary, after all commits."""

    def __init__(self, workload: Workload, interval: str) -> None:
        command = [CUPEL, "run", str(workload.pipeline), "--watch", interval, "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.end_times: list[float] = []
        self.summaries: list[dict[str, Any]] = []
        self.read_count = 0
        self.thread = threading.Thread(target=self.read_summaries, daemon=True)
        self.thread.start()

    def read_summaries(self) -> None:
        for line in self.process.stdout or []:
            if "{" in line:
                self.end_times.append(time.monotonic())
                self.summaries.append(json.loads(line.removeprefix(",")))
                self.read_count += self.summaries[-1]["rows"]["read"]

    def wait_for_messages(self, message_count: int) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self.read_count < message_count:
            if time.monotonic() > deadline or self.process.poll() is not None:
                raise BenchmarkError(f"the watcher read {self.read_count} of {message_count} messages")
            time.sleep(0.02)

    def measure_usage(self) -> tuple[int, float]:
        """Returns the resident memory in MiB, and the CPU seconds so far."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2].split()
        memory_mib = int(fields[21]) * os.sysconf("SC_PAGE_SIZE") >> 20
        return memory_mib, (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait(TIMEOUT_SECONDS)
        self.thread.join()


class DataFileCounter:
    """Counts a table's live data files from its metadata, without the cost of loading a library."""

    def __init__(self, table: Path) -> None:
        self.table = table
        self.next_version = 0
        self.file_count = 0

    def count_files(self) -> int:
        if not (self.table / "_delta_log").exists():
            return int(read_metadata(self.table)["snapshots"][-1]["summary"]["total-data-files"])
        while (commit := self.table / f"_delta_log/{self.next_version:020}.json").exists():
            content = commit.read_bytes()
            self.file_count += content.count(b'{"add":') - content.count(b'{"remove":')
            self.next_version += 1
        return self.file_count


class EventProducer:
    """Sends each tick's messages to the next partition. Only a message's key and time are new, which keeps it cheap."""

    def __init__(self, topic: Any, templates: list[dict[str, Any]], messages_per_tick: int) -> None:
        self.topic = topic
        self.producer = Producer(topic.settings | {"linger.ms": 2})
        self.messages_per_tick = messages_per_tick
        self.send_times: list[float] = []
        self.previous_values: list[bytes] = []
        suffixes = []
        for index, template in enumerate(templates[: len(templates) // 100 * 100]):
            fields = {name: value for name, value in template.items() if name not in ("event_id", "event_ts")}
            fields |= {"amount": -1.5} if index % 100 == INVALID_INDEX else {}
            suffixes.append(json.dumps(fields, separators=(",", ":"))[1:])
        self.suffixes = itertools.cycle(suffixes)

    def send_tick(self, scheduled_time: float) -> None:
        tick = len(self.send_times)
        timestamp = dt.datetime.fromisoformat(DATE) + dt.timedelta(seconds=tick / TICKS_PER_SECOND)
        middle = f'","event_ts":"{timestamp.isoformat(timespec="milliseconds")}Z",'
        digits = os.urandom(18 * self.messages_per_tick).hex()
        values = [
            f'{{"event_id":"{digits[start : start + 36]}{middle}{suffix}'.encode()
            for start, suffix in zip(range(0, len(digits), 36), self.suffixes, strict=False)
        ]
        sent_values = values.copy()
        for index in REPEATED_INDEXES:
            sent_values[index::100] = (self.previous_values or values)[index - 1 :: 100]
        self.previous_values = values
        self.send_times.append(scheduled_time)
        partition = tick % self.topic.partition_count
        for value in sent_values:
            self.producer.produce(self.topic.name, value, None, partition)
        self.producer.poll(0)

    def count_messages(self) -> int:
        return len(self.send_times) * self.messages_per_tick

    def delete_messages(self, read_count: int) -> None:
        tick_count = read_count // self.messages_per_tick - RETENTION_SECONDS * TICKS_PER_SECOND
        offset = max(tick_count, 0) // self.topic.partition_count * self.messages_per_tick
        partitions = range(self.topic.partition_count)
        self.topic.admin.delete_records([TopicPartition(self.topic.name, index, offset) for index in partitions])


def compute_latencies(producer: EventProducer, watcher: Watcher) -> list[float]:
    """Returns the seconds from each tick's scheduled time to the end of the run that read its last message."""
    totals = list(itertools.accumulate(summary["rows"]["read"] for summary in watcher.summaries))
    return [
        watcher.end_times[bisect.bisect_left(totals, tick_count * producer.messages_per_tick)] - send_time
        for tick_count, send_time in enumerate(producer.send_times, 1)
    ]


def format_percentiles(latencies: list[float]) -> str:
    ordered = sorted(latencies)
    percentiles = (f"p{percent} {ordered[len(ordered) * percent // 100]:.3f}" for percent in (50, 90, 99))
    return f"{'  '.join(percentiles)}  max {ordered[-1]:.3f} s"


def print_report(latencies: list[float], samples: list[Sample], run_count: int) -> None:
    for previous, sample in itertools.pairwise(samples):
        window = latencies[round(previous.seconds * TICKS_PER_SECOND) : round(sample.seconds * TICKS_PER_SECOND)]
        duration_seconds = sample.seconds - previous.seconds
        core_count = (sample.cpu_seconds - previous.cpu_seconds) / duration_seconds
        producer_core_count = (sample.producer_cpu_seconds - previous.producer_cpu_seconds) / duration_seconds
        print(
            f"{sample.seconds:5.0f} s  {format_percentiles(window)}  {sample.memory_mib:5} MiB  "
            f"{core_count:.2f} cores  {sample.data_file_count:5} data files  producer {producer_core_count:.3f} cores"
        )
    share = sum(latency < 1 for latency in latencies) / len(latencies)
    print(f"    all  {format_percentiles(latencies)}  {share:.2%} under a second, in {run_count} runs")


def run_stream(workload: Workload, producer: EventProducer, duration_seconds: int, interval: str) -> int:
    """Prints the measurements, checks the counts that the watcher reported, and returns how many rows it must add."""
    watcher = Watcher(workload, interval)
    file_counter = DataFileCounter(workload.silver)
    tick_count = duration_seconds * TICKS_PER_SECOND
    try:
        # The first run opens the connections and creates the DLQ, so it is not measured.
        producer.send_tick(time.monotonic())
        watcher.wait_for_messages(producer.count_messages())
        samples = [Sample(0, *watcher.measure_usage(), file_counter.count_files())]
        start_time = time.monotonic()
        for tick in range(1, tick_count + 1):
            scheduled_time = start_time + tick / TICKS_PER_SECOND
            time.sleep(max(scheduled_time - time.monotonic(), 0))
            producer.send_tick(scheduled_time)
            if tick % (RETENTION_SECONDS * TICKS_PER_SECOND) == 0:
                producer.delete_messages(watcher.read_count)
            if tick % (tick_count // REPORT_COUNT) == 0:
                samples.append(Sample(tick / TICKS_PER_SECOND, *watcher.measure_usage(), file_counter.count_files()))
        watcher.wait_for_messages(producer.count_messages())
    finally:
        watcher.stop()
    print_report(compute_latencies(producer, watcher)[1:], samples, len(watcher.summaries))
    percent = producer.count_messages() // 100
    expected = {"read": 100 * percent, "quarantined": percent, "written": (99 - len(REPEATED_INDEXES)) * percent}
    totals = {name: sum(summary["rows"][name] for summary in watcher.summaries) for name in expected}
    assert_equal("the sum of the row counts", totals, expected)
    return expected["written"]
