"""Errors that end a command with one line. The message names the file or option, and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class CommandError(Exception):
    exit_code: int


class CheckFailed(CommandError):
    exit_code = 1


class InputError(CommandError):
    exit_code = 2


@contextmanager
def blaming(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turns a failure of the system's, or an error of these kinds, into an `InputError` about `subject`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or subject}: {error.strerror}") from error
    except kinds as error:
        raise InputError(f"{subject}: {error}") from error
