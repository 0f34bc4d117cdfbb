"""Errors that end a command with one line. The message names the file or option, and the cause."""


class CommandError(Exception):
    exit_code: int


class CheckFailed(CommandError):
    exit_code = 1


class InputError(CommandError):
    exit_code = 2
