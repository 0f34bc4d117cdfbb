"""Runs a command as if nothing stood between it and its caller."""

import os
import resource
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from ledgerprobe.errors import InputError, blaming

_STOPS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = {*_STOPS, signal.SIGUSR1, signal.SIGUSR2}
_FROM_THE_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_SENT_BY_THE_KERNEL = 0x80  # SI_KERNEL


def check_command(command: Sequence[str]) -> None:
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]}: {'not executable' if os.path.exists(command[0]) else 'command not found'}")


class Child:
    """Build it before any thread starts: threads inherit the mask that keeps signals waiting for `wait`."""

    def __init__(self) -> None:
        self.was_stopped = False  # by a signal that reached us too
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be thrown away
        self._callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        with blaming(command[0]):
            self._pid = os.posix_spawnp(
                command[0], list(command), environment, setsigmask=self._callers_mask, setsigdef=ignored_by_python
            )

    def wait(self) -> int:
        """Pass signals on until the command ends. Returns its exit code, or minus the signal that killed it."""
        while True:
            received = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD})
            self.was_stopped |= received.si_signo in _STOPS
            if received.si_signo == signal.SIGCHLD:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                if pid:
                    return os.waitstatus_to_exitcode(status)
            # The terminal has already sent Ctrl-C to the command too, and a second one would cut its shutdown short.
            elif received.si_signo not in _FROM_THE_KEYBOARD or received.si_code != _SENT_BY_THE_KERNEL:
                os.kill(self._pid, received.si_signo)


def exit_like(code: int) -> NoReturn:
    with suppress(OSError):
        sys.stderr.flush()
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours must not replace the engine's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    # Not sys.exit: an exporter that is stuck on a dead collector could hold up the interpreter's shutdown.
    os._exit(code if code >= 0 else 128 - code)
