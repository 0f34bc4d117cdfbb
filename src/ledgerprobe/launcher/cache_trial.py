"""One start of a command with compile caches of our own."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from ledgerprobe.emulator.caches import compile_caches, with_caches_in
from ledgerprobe.emulator.environment import Emulation
from ledgerprobe.errors import CheckFailed, InputError
from ledgerprobe.launcher.credentials import Credentials
from ledgerprobe.launcher.environment import probed_environment
from ledgerprobe.launcher.logged_command import logged_command
from ledgerprobe.launcher.server import Server
from ledgerprobe.store.directory import create_run
from ledgerprobe.store.flushing import FLUSH_SECONDS

_TIMED_ROUNDS = 5  # the probe observes the first 256 decode steps, and only later ones can be timed


def check_uses_our_caches(command: Sequence[str]) -> None:
    own_cache = re.compile(rf"""(\.|["'])cache[_-]dir\b|\b({"|".join(compile_caches())})=""")
    if word := next((word for word in command if own_cache.search(word)), None):
        word = Credentials(command, {}).hidden_in(word)
        raise InputError(f"{word}: names a compile cache, which warm-cold would fill; leave it out")


def run_trial(
    command: Sequence[str], run: Path, caches: Path, server: Server | None, timeout: float, emulation: Emulation | None
) -> None:
    """The command's output goes to a log beside the run."""
    if server and server.is_listening():
        raise InputError(f"{server.url}: something already listens there; give the command another --port")
    create_run(run)
    caches.mkdir(mode=0o700, exist_ok=True)
    environment = probed_environment(run, None)
    if emulation:
        environment = emulation.applied_to(environment, caches.resolve())
    else:
        environment = with_caches_in(caches.resolve(), environment)
    log, deadline = run.with_suffix(".log"), time.monotonic() + timeout
    with logged_command(command, environment, log) as process:
        while process.poll() is None and not (server and server.is_ready()):
            if time.monotonic() > deadline:
                hint = "" if server else "; if it is a server, give --url"
                raise CheckFailed(f"{log}: the command was not done after {timeout:g} s{hint}")
            time.sleep(0.25)
        if process.returncode or (server and process.returncode is not None):
            raise CheckFailed(f"{log}: the command ended with status {process.returncode}")
        if server:
            try:
                for _ in range(1 if emulation else _TIMED_ROUNDS):
                    server.send_workload()
            except (OSError, ValueError, LookupError) as error:
                raise CheckFailed(f"{log}: the server refused the workload: {error}") from error
            time.sleep(2 * FLUSH_SECONDS)  # a server that is stopped may kill its workers before they write
