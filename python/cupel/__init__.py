"""Runs the `cupel` command, and returns its results as Python objects. See docs/python.md."""

from cupel._commands import RunSummary, call, run, sql
from cupel._errors import AbortedError, CriticalAlertError, CupelError, FailedError, InvalidError, SummaryError

__all__ = [
    "AbortedError",
    "CriticalAlertError",
    "CupelError",
    "FailedError",
    "InvalidError",
    "RunSummary",
    "SummaryError",
    "call",
    "run",
    "sql",
]
