"""Input over a documented limit is rejected with a reason, within limits on address space and CPU time."""

import gzip
import json
import os
import resource
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

MAX_ADDRESS_SPACE_BYTES = 4 << 30
MAX_CPU_SECONDS = 60
VALID_RECORD = b'{"id":1}\n'


def run_with_limits(directory: Path, *args: str) -> subprocess.CompletedProcess[str]:
    def set_limits() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))

    command = [os.environ["CUPEL"], *args, "--json", "--memory", "256MiB"]
    return subprocess.run(command, cwd=directory, preexec_fn=set_limits, capture_output=True, text=True)


def write_pipeline(directory: Path, source_format: str) -> None:
    (directory / "in").mkdir()
    (directory / "p.yaml").write_text(
        f"name: limits\nsource: {{path: in, format: {source_format}}}\nsilver: {{path: silver}}\n"
        "columns: [{name: id, type: int}]\ndedup: {key: id}\n"
    )


def create_gzip_bomb() -> bytes:
    """Returns one line of 3 GiB and a valid record. Repeating a gzip member avoids compressing all of it."""
    return gzip.compress(b"x" * (64 << 20)) * 48 + gzip.compress(b"\n" + VALID_RECORD)


@pytest.mark.parametrize(
    ("name", "create_content", "expected_reason", "expected_written"),
    [
        ("a.jsonl.gz", create_gzip_bomb, "PARSE_ERROR_TOO_LARGE", 1),
        ("a.jsonl", lambda: b'{"id":2,"a":' + b"[" * 1_000_000 + b"\n" + VALID_RECORD, "PARSE_ERROR_TOO_LARGE", 1),
        ("a.csv", lambda: b'id,note\n2,"open\n' + b"1,text that is never closed\n" * 2_000_000, "MALFORMED_CSV", 1),
        ("a.csv", lambda: b"id" + b",c" * 30_000 + b"\n1\n", "FILE_UNREADABLE", 0),
    ],
    ids=["huge_line", "deep_nesting", "unclosed_quote", "too_many_columns"],
)
def test_record_over_a_limit_gives_one_dlq_record(
    tmp_path: Path, name: str, create_content: Callable[[], bytes], expected_reason: str, expected_written: int
) -> None:
    write_pipeline(tmp_path, name.split(".")[1])
    (tmp_path / "in" / name).write_bytes(create_content())
    process = run_with_limits(tmp_path, "run", "p.yaml")
    assert process.returncode in (0, 3), process.stderr
    assert json.loads(process.stdout)["rows"]["written"] == expected_written
    [dlq_record] = json.loads(run_with_limits(tmp_path, "dlq", "show", "p.yaml").stdout)
    assert dlq_record["error_reasons"][0].endswith(expected_reason)


@pytest.mark.parametrize(
    ("condition", "expected_exit_code"),
    [
        ("id = 1" + " OR id = 2" * 1650, 0),
        ("id" + "::int" * 990 + " = 1", 0),
        ("'a'" + " || id" * 990 + " <> 'b'", 0),
        ("id" + " - id" * 2450 + " < 0", 2),
    ],
    ids=["or", "cast", "concatenation", "too_deep"],
)
def test_long_operator_chain_succeeds_or_is_rejected(tmp_path: Path, condition: str, expected_exit_code: int) -> None:
    write_pipeline(tmp_path, "jsonl")
    (tmp_path / "in/a.jsonl").write_bytes(VALID_RECORD)
    run_with_limits(tmp_path, "run", "p.yaml")
    process = run_with_limits(tmp_path, "sql", "p.yaml", f"SELECT id FROM silver WHERE {condition}")
    assert process.returncode == expected_exit_code, process.stderr[-500:]
    if expected_exit_code:
        assert "levels deep" in process.stderr
    else:
        assert json.loads(process.stdout) == [{"id": 1}]
