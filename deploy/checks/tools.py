"""Runs external programs for the checks, and polls them."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

DEPLOY = Path(__file__).parent.parent
CHART = DEPLOY / "helm/cupel"
CUPEL = Path(os.environ["CUPEL"])
TOOLS = Path(os.environ["CUPEL_TOOLS"])
TOOL_DIRECTORIES = [TOOLS / "prometheus/usr/bin", TOOLS / "kubernetes/bin", TOOLS / "seaweedfs/bin"]
# Inherits only PATH, so that no program uses the caller's cluster, credentials or proxy.
ENV = {
    "PATH": os.pathsep.join([*map(str, TOOL_DIRECTORIES), os.environ["PATH"]]),
    "HOME": "/nonexistent",
    "AWS_EC2_METADATA_DISABLED": "true",
}

T = TypeVar("T")


def try_run_command(
    *command: object, stdin: str = "", env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    arguments = list(map(str, command))
    return subprocess.run(arguments, input=stdin, env=ENV | (env or {}), capture_output=True, text=True, timeout=180)


def run_command(
    *command: object, stdin: str = "", env: dict[str, str] | None = None, expected_exit_code: int = 0
) -> str:
    result = try_run_command(*command, stdin=stdin, env=env)
    assert result.returncode == expected_exit_code, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


@contextmanager
def start_server(log_path: Path, *command: object, env: dict[str, str] | None = None) -> Iterator[None]:
    with log_path.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), env=ENV | (env or {}), stdout=file, stderr=file)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def find_free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def get_text(url: str) -> str | None:
    """Returns the body of a successful response, or None."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
            return response.read().decode()
    except OSError:
        return None


def get_json(url: str) -> Any:
    body = get_text(url)
    assert body is not None, f"no successful response from {url}"
    return json.loads(body)


def wait_until(
    description: str, condition: Callable[[], T | None], timeout_seconds: float = 60, poll_seconds: float = 0.1
) -> T:
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(poll_seconds)
    return result
