"""Has a running server profile itself, and finds the traces that it wrote."""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit

from ledgerprobe.errors import InputError
from ledgerprobe.launcher.server import Server, server_of

_NEEDED = (
    "start vLLM with --profiler-config.profiler=torch --profiler-config.torch_profiler_dir=DIR; "
    "TensorRT-LLM offers it from 1.3"
)
_DIRECTORY_OPTION = re.compile(r"""torch[-_]profiler[-_]dir["']?\s*[:=\0]\s*["']?([^"'\0]+)""")
_TRACE_SECONDS = 60
_QUIET_SECONDS = 1.5


def check_offers_profiles(server: Server) -> None:
    """A GET starts nothing, and is refused differently by a route that exists."""
    try:
        server.call("/start_profile", timeout=10)
    except HTTPError as error:
        if error.code in (401, 403):
            raise InputError(f"{server.url}: wants an API key; put it in VLLM_API_KEY") from error
        if error.code != 405:
            raise InputError(f"{server.url}: does not offer /start_profile; {_NEEDED}") from error
    except (OSError, HTTPException) as error:
        raise InputError(f"{server.url}: {getattr(error, 'reason', error)}") from error


def takes_a_directory(server: Server) -> bool:
    """TensorRT-LLM is told in the request where to write."""
    with suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
        return bool(json.loads(server.call("/v1/models", timeout=10))["data"][0]["owned_by"] == "tensorrt_llm")
    return False


def directory_from_command(server: Server) -> Path | None:
    """From the arguments of a server on this machine, which no endpoint tells."""
    address = urlsplit(server.url)
    for process in Path("/proc").glob("[0-9]*") if address.hostname in ("localhost", "127.0.0.1", "::1") else ():
        with suppress(OSError, ValueError):
            command = os.fsdecode((process / "cmdline").read_bytes())
            option, own = _DIRECTORY_OPTION.search(command), server_of(command.split("\0"), None)
            if option and own and urlsplit(own.url).port == address.port:
                return (process / "cwd").resolve() / option[1]
    return None


def take_profile(server: Server, directory: Path, most_steps: int, meanwhile: Callable[[], None]) -> list[Path]:
    earlier, prefix = _traces_in(directory), f"ledgerprobe-{os.urandom(4).hex()}"
    request: dict[str, object] = {"output_dir": str(directory.resolve())}
    if not takes_a_directory(server):  # TensorRT-LLM refuses a field that it does not know
        # Shapes give bytes. Python's stacks are never read, and slow the server.
        profiler = {"record_shapes": True, "with_stack": False}
        request |= {"profile_prefix": prefix, "max_iterations": most_steps, "profiler_kwargs": profiler}
    may_have_started = True
    try:
        try:
            server.call("/start_profile", request)
        except HTTPError as error:
            may_have_started = False  # and a profile that is someone else's must go on
            cause = "another is running, and /stop_profile ends it" if error.code == 409 else f"HTTP {error.code}"
            raise InputError(f"{server.url}: refused to start a profile ({cause})") from error
        meanwhile()
    except (OSError, HTTPException) as error:
        raise InputError(f"{server.url}: {getattr(error, 'reason', error)}") from error
    finally:
        if may_have_started:
            _stop(server)
    traces = _new_traces(directory, earlier)
    # Other servers may write to the same directory. One that ignores the prefix cannot be told from them.
    return [path for path in traces if path.name.startswith(prefix)] or traces


def _stop(server: Server) -> None:
    try:
        server.call("/stop_profile", {}, timeout=1800)  # it answers once every rank has written its trace
    except (OSError, HTTPException) as error:
        raise InputError(f"{server.url}: may still be profiling, as /stop_profile failed ({error})") from error


def _traces_in(directory: Path) -> dict[Path, tuple[int, int]]:
    found = {}
    for path in (*directory.rglob("*.json"), *directory.rglob("*.json.gz")):
        with suppress(OSError):
            found[path] = (path.stat().st_size, path.stat().st_mtime_ns)
    return found


def _new_traces(directory: Path, earlier: dict[Path, tuple[int, int]]) -> list[Path]:
    deadline, seen = time.monotonic() + _TRACE_SECONDS, earlier
    while True:
        previous, seen = seen, _traces_in(directory)
        new = sorted(path for path in seen if seen[path] != earlier.get(path))
        if new and seen == previous:
            return new
        if not new and time.monotonic() > deadline:
            raise InputError(
                f"{directory}: the server wrote no trace here; name its profiler's directory with --trace-dir"
            )
        time.sleep(_QUIET_SECONDS)
