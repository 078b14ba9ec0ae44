"""Builds command lines, and parses their output."""

import datetime
import json
import logging
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from cupel._errors import AbortedError, CriticalAlertError, FailedError, InvalidError

if TYPE_CHECKING:
    import pyarrow

PathArgument = str | os.PathLike[str]
INVALID_EXIT_CODE = 2
SUMMARY_ERRORS_BY_EXIT_CODE = {3: CriticalAlertError, 4: AbortedError}

logger = logging.getLogger("cupel")


class RunSummary(TypedDict):
    """The main keys of `cupel run --json`. docs/commands.md lists all of them."""

    pipeline: str
    run_id: str
    processing_date: str
    status: Literal["committed", "nothing_new", "aborted", "dry_run"]
    alert: Literal["ok", "warning", "critical"]
    rows: dict[str, int]
    quarantine_rate: float
    quarantine_by_reason: dict[str, int]
    silver_version: int | None


def find_binary() -> str:
    """Returns CUPEL_BINARY, or else the command that was installed with this package, or else the one on the PATH."""
    return os.environ.get("CUPEL_BINARY") or shutil.which("cupel", path=sysconfig.get_path("scripts")) or "cupel"


def format_options(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list | tuple) else [value]:
            if item is True:
                yield flag
            elif item is not None and item is not False:
                yield f"{flag}={item}"


def execute_command(command: str, arguments: tuple[PathArgument, ...], options: Mapping[str, object]) -> bytes:
    """Returns the command's standard output."""
    command_line = [find_binary(), *command.split(), *format_options(options), "--", *arguments]
    process = subprocess.run(command_line, capture_output=True, stdin=subprocess.DEVNULL)
    stderr = process.stderr.decode(errors="replace").strip()
    if process.returncode == 0:
        if stderr:
            logger.warning("%s", stderr)
        return process.stdout
    message = stderr or f"cupel {command} ended with exit code {process.returncode}"
    if error_class := SUMMARY_ERRORS_BY_EXIT_CODE.get(process.returncode):
        raise error_class(message, json.loads(process.stdout or "null"))
    raise (InvalidError if process.returncode == INVALID_EXIT_CODE else FailedError)(message)


def call(command: str, /, *arguments: PathArgument, **options: object) -> Any:
    """Runs `command`, such as "dlq replay", and returns its JSON result.

    `dry_run=True` stands for `--dry-run`, and a list repeats its option. None and False omit an option.
    """
    return json.loads(execute_command(command, arguments, {**options, "json": True}))


def run(path: PathArgument, *, date: datetime.date | str | None = None, **options: object) -> RunSummary:
    """Runs the pipeline file at `path`. `options` are those of `cupel run`, as in `call`."""
    return call("run", path, date=date, **options)


def sql(path: PathArgument, query: str, **options: object) -> "pyarrow.Table":
    """Returns the result of `query` over the tables of the pipeline file at `path`."""
    # It takes longer to import than a small run takes to finish.
    import pyarrow

    return pyarrow.ipc.open_stream(execute_command("sql", (path, query), {**options, "format": "arrow"})).read_all()
