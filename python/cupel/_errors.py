"""One exception class for each failing exit code of the `cupel` command."""

from typing import Any


class CupelError(Exception):
    """The message is the command's standard error."""


class FailedError(CupelError):
    """Exit code 1, or a signal. The command is safe to run again."""


class InvalidError(CupelError):
    """Exit code 2. The command, the pipeline file or a table's schema is invalid, and nothing was written."""


class SummaryError(CupelError):
    """The command has printed its result, which is in `summary`."""

    def __init__(self, message: str, summary: Any = None) -> None:
        super().__init__(message)
        self.summary = summary


class CriticalAlertError(SummaryError):
    """Exit code 3. The command has finished, with a critical alert."""


class AbortedError(SummaryError):
    """Exit code 4. An abort condition has stopped the run, and nothing was written."""
