"""`ledgerprobe run`"""

import os
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import EMULATE, PATH, WRAPS_A_COMMAND, new_directory, tell
from ledgerprobe.cli.telemetry import LAYER_SERIES, PROMETHEUS, SPAN_INTERVAL, listen_for_scrapes, settings_of
from ledgerprobe.errors import InputError
from ledgerprobe.probe.settings import DEFAULT_MAX_OVERHEAD, MAX_OVERHEAD, OBSERVE_MODES, percentage, times_kernels

if TYPE_CHECKING:
    from ledgerprobe.sources.timing.summing import WindowSumming
    from ledgerprobe.telemetry.exporting import Export


@click.command(context_settings=WRAPS_A_COMMAND)
@click.option("-o", "--output", type=PATH, metavar="RUN", help="A new directory for the run.  [default: runs/TIME]")
@EMULATE
@click.option("--otlp", metavar="URL", help="Send metrics and traces to this collector. OTEL_* variables work too.")
@click.option("--no-otlp", is_flag=True, help="Send nothing, and leave the OTEL_* variables to the engine.")
@PROMETHEUS
@click.option("--observe", type=click.Choice(OBSERVE_MODES), help="every-step is the slow audit mode.")
@click.option(
    "--kernel-timing", is_flag=True, help="Time every launch of a step now and then. On a GPU this uses CUPTI."
)
@click.option(
    "--max-overhead",
    type=percentage,
    envvar=MAX_OVERHEAD,
    metavar="PCT",
    help="The share of serving time that observing may take, after a first allowance. "
    f"Beyond it, fewer steps are sampled.  [default: {DEFAULT_MAX_OVERHEAD}]",
)
@click.option(
    "--no-gpu-counters", is_flag=True, help="Do not read the GPUs' DRAM utilisation and energy, which may disturb DCGM."
)
@SPAN_INTERVAL
@LAYER_SERIES
@click.argument("command", nargs=-1, required=True)
def run(
    output: Path | None,
    emulate: str | None,
    otlp: str | None,
    no_otlp: bool,
    prometheus: str | None,
    observe: str | None,
    kernel_timing: bool,
    max_overhead: float | None,
    no_gpu_counters: bool,
    span_interval: float | None,
    layer_series: int,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND unchanged, and record the ledger of every engine that it starts."""
    from ledgerprobe.emulator.environment import prepare_emulation
    from ledgerprobe.launcher.child import Child, check_command, exit_like
    from ledgerprobe.launcher.environment import probed_environment, unprobed_environment
    from ledgerprobe.launcher.gpu_counters import record_counters
    from ledgerprobe.store.directory import NotWritable, create_run

    check_command(command)
    if no_otlp and otlp is not None:
        raise InputError("--otlp and --no-otlp contradict each other; give one")
    emulation = None if emulate is None else prepare_emulation(emulate, command, tell)
    child = Child()
    start_export = None if no_otlp else _plan_export(otlp, span_interval, layer_series)
    endpoint = listen_for_scrapes(prometheus, layer_series)
    try:
        directory = output or new_directory("")
        create_run(directory)
    except NotWritable as error:  # the engine must serve, whatever becomes of its ledger
        tell(f"warning: the command runs unrecorded; {error}")
        # On the emulated GPU an engine needs its adapter, even with no probe.
        environment = emulation.applied_to(probed_environment(None, None)) if emulation else unprobed_environment()
        child.start(command, environment)
        exit_like(child.wait())
    export = start_export(directory) if start_export else None
    if endpoint:
        endpoint.serve(directory, live=True)
        tell(f"serving metrics at {endpoint.url}")

    environment = probed_environment(directory, observe, kernel_timing, max_overhead)
    child.start(command, emulation.applied_to(environment) if emulation else environment)
    if not (no_gpu_counters or emulation):
        record_counters(directory)
    summing = _sum_windows(directory) if kernel_timing or times_kernels() else None
    code = child.wait()
    try:
        if summing:
            summing.close()
        if export:
            _finish(export, with_url=otlp is not None)
        tell(_summary(directory, export, None if child.was_stopped else code))
    except Exception as error:  # the exit status is the command's, whatever became of the run
        tell(str(error))
    exit_like(code)


def _sum_windows(directory: Path) -> "WindowSumming":
    from ledgerprobe.sources.timing.summing import WindowSumming

    return WindowSumming(directory).start()


def _plan_export(url: str | None, span_interval: float | None, layer_series: int) -> "Callable[[Path], Export] | None":
    if url is None and not any(name.startswith("OTEL_") for name in os.environ):
        return None
    from ledgerprobe.telemetry.destinations import destinations
    from ledgerprobe.telemetry.exporting import Export
    from ledgerprobe.telemetry.progress import Progress

    try:
        if not (collectors := destinations(url)):
            return None
        settings = settings_of(span_interval, layer_series)
    except InputError as error:
        if url is not None:
            raise
        tell(f"{error}; nothing is exported")  # the variables may be meant for the engine, which must still start
        return None
    if url is None:
        addresses = " and ".join(dict.fromkeys(collector.label for collector in collectors.values()))
        tell(f"exporting to {addresses}, as OTEL_* variables ask; if they are only for the engine, give --no-otlp")
    return lambda directory: Export(directory, collectors, settings, Progress(directory), tell, live=True)


def _finish(export: "Export", with_url: bool) -> None:
    export.close()
    for line in (unsent := export.unsent()):
        tell(line)
    if unsent:
        command = f"ledgerprobe export {shlex.quote(str(export.directory))}{' --otlp URL' * with_url}"
        tell(export.final_refusal() or f"to send the rest: {command}")


def _summary(directory: Path, export: "Export | None", own_status: int | None) -> str:
    """`own_status` is None if the user stopped the command."""
    from ledgerprobe.engines import installed_profiles
    from ledgerprobe.render.text import plural
    from ledgerprobe.store.reader import read_run

    to_see_them = f"to see them: ledgerprobe report {shlex.quote(str(directory))}"
    run = export.whole_run if export else read_run([directory], every_life=True)
    if run is None:  # reading it now could take longer than an exit may
        return f"the steps are recorded; {to_see_them}"
    ranks = run.ranks
    by_rank: Counter[int] = Counter()
    for log in run.logs:
        by_rank[log.rank] += log.step_count
    steps = max(by_rank.values(), default=0)
    if run.why_no_steps:
        return f"nothing was recorded, as {run.why_no_steps}"
    if not ranks:
        engines = " or ".join(each.title or each.name for each in installed_profiles() if each.installers)
        no_worker = f"no engine was seen: the command did not get a worker of {engines} as far as its warm-up"
        return f"{no_worker}; if one served, its release is unknown to the probe, and `ledgerprobe doctor` says how"
    if not steps and ranks[0].plan:
        return f"recorded the engine's plan; to see it: ledgerprobe report {shlex.quote(str(directory))}"
    if not steps:
        no_step = f"{ranks[0].worker.engine} started, but no step was seen"
        if own_status is None:
            return f"{no_step}; send it a request before stopping it"
        ending = f"was killed by signal {-own_status}" if own_status < 0 else f"ended with status {own_status}"
        return f"{no_step} before the command {ending}; if the engine failed, its own output above has the cause"
    ranks_seen = plural(len(by_rank), "emulated rank" if ranks[0].worker.emulated else "rank")
    lives = f" in {run.lives} lives" * (run.lives > 1)
    return f"recorded {plural(steps, 'step')} on {ranks_seen}{lives}; {to_see_them}"
