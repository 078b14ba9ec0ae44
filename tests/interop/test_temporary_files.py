"""Temporary files are private, and don't outlive their process."""

import contextlib
import os
import pty
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from servers import Cupel, retry_until_success

SELECT_ALL = "SELECT * FROM silver"
SPILLING_SORT = "SELECT md5(CAST(value AS VARCHAR)) AS hash FROM range(20000000) ORDER BY hash"
EXIT_TIMEOUT_SECONDS = 12


@pytest.fixture
def temporary_directory(cupel: Cupel) -> Path:
    cupel.generate_workload(str(cupel.directory / "workload"), "--history", "20K", "--batch", 0)
    directory = cupel.directory / "tmp"
    directory.mkdir()
    cupel.env["TMPDIR"] = str(directory)
    return directory


@contextlib.contextmanager
def start_query(
    cupel: Cupel, query: str, wrapper: tuple[str, ...] = (), stdout: int = subprocess.PIPE
) -> Iterator[subprocess.Popen[bytes]]:
    command = [*wrapper, os.environ["CUPEL"], "sql", "pipeline.yaml", query, "--format", "csv", "--memory", "128MiB"]
    with subprocess.Popen(
        command, cwd=cupel.directory, env=cupel.env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stdout, umask=0
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def start_blocked_query(cupel: Cupel, wrapper: tuple[str, ...] = ()) -> Iterator[subprocess.Popen[bytes]]:
    """The result is larger than the pipe, so the process blocks in a write."""
    with start_query(cupel, SELECT_ALL, ("env", "--default-signal=HUP", *wrapper)) as process:
        assert process.stdout
        assert process.stdout.read(100)
        yield process


def assert_private(directory: Path) -> None:
    assert [path.stat().st_mode & 0o777 for path in directory.iterdir()] == [0o700]


@pytest.mark.parametrize("signal_names", ["SIGHUP", "SIGQUIT", "SIGTERM", "SIGINT", "SIGINT SIGINT"])
def test_signal_removes_files_while_output_is_blocked(
    cupel: Cupel, temporary_directory: Path, signal_names: str
) -> None:
    with start_blocked_query(cupel) as process:
        assert_private(temporary_directory)
        for name in signal_names.split():
            process.send_signal(signal.Signals[name])
            time.sleep(0.1)
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 1
    assert list(temporary_directory.iterdir()) == []


def test_second_interrupt_removes_spill_files(cupel: Cupel, temporary_directory: Path) -> None:
    with start_query(cupel, SPILLING_SORT) as process:
        retry_until_success(lambda: next(temporary_directory.glob("**/datafusion-*/*")))
        assert_private(temporary_directory)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.01)
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 1
    assert list(temporary_directory.iterdir()) == []


def test_closed_pipe_removes_files(cupel: Cupel, temporary_directory: Path) -> None:
    with start_blocked_query(cupel) as process:
        assert process.stdout
        process.stdout.close()
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 0
    assert list(temporary_directory.iterdir()) == []


def test_closed_terminal_removes_files(cupel: Cupel, temporary_directory: Path) -> None:
    cupel.env["CUPEL_LOG"] = "cupel=debug"
    controller, terminal = pty.openpty()
    with start_query(cupel, SELECT_ALL, stdout=terminal) as process:
        os.close(terminal)
        byte_count = 0
        while byte_count < 50_000:
            byte_count += len(os.read(controller, 4096))
        os.close(controller)
        process.send_signal(signal.SIGHUP)
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 1
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.usefixtures("temporary_directory")
def test_nohup_ignores_sighup(cupel: Cupel) -> None:
    with start_blocked_query(cupel, ("nohup",)) as process:
        process.send_signal(signal.SIGHUP)
        assert process.stdout
        assert process.stdout.read().count(b"\n") > 19_990
        assert process.wait(EXIT_TIMEOUT_SECONDS) == 0


def test_next_process_removes_only_files_of_killed_processes(cupel: Cupel, temporary_directory: Path) -> None:
    with start_blocked_query(cupel):
        running_directories = list(temporary_directory.iterdir())
        with start_blocked_query(cupel) as killed_process:
            killed_process.kill()
        assert len(list(temporary_directory.iterdir())) == 2
        cupel("json-schema")
        assert list(temporary_directory.iterdir()) == running_directories
