"""`ledgerprobe run`"""

import shlex
from pathlib import Path

import click

from ledgerprobe.cli.common import PATH, WRAPS_A_COMMAND, new_directory, tell
from ledgerprobe.probe.settings import OBSERVE_MODES


@click.command(context_settings=WRAPS_A_COMMAND)
@click.option("-o", "--output", type=PATH, metavar="RUN", help="A new directory for the run.  [default: runs/TIME]")
@click.option("--otlp", metavar="URL", help="Send sampled steps to this collector. OTEL_* variables work too.")
@click.option("--observe", type=click.Choice(OBSERVE_MODES), help="every-step is the slow audit mode.")
@click.option(
    "--span-interval",
    type=click.FloatRange(min=0),
    default=10.0,
    show_default=True,
    metavar="SECONDS",
    help="Time between sampled steps of one rank and phase; 0 sends all.",
)
@click.argument("command", nargs=-1, required=True)
def run(
    output: Path | None, otlp: str | None, observe: str | None, span_interval: float, command: tuple[str, ...]
) -> None:
    """Run COMMAND unchanged, and record the ledger of every engine that it starts."""
    from ledgerprobe.launcher.child import Child, check_command, exit_like
    from ledgerprobe.launcher.environment import probed_environment
    from ledgerprobe.outputs.otlp import span_exporter
    from ledgerprobe.store.directory import create_run
    from ledgerprobe.store.reader import Run

    check_command(command)
    child = Child()
    exporter = span_exporter(otlp)
    directory = output or new_directory("")
    create_run(directory)
    follower = None
    if exporter:
        from ledgerprobe.launcher.span_follower import SpanFollower

        follower = SpanFollower(Run([directory]), exporter, span_interval)

    child.start(command, probed_environment(directory, observe))
    code = child.wait()
    try:
        if follower and not follower.finish():
            cause = follower.error or "the collector did not take them"
            tell(f"{follower.sampled - follower.sent} of {follower.sampled} sampled steps were not sent: {cause}")
        tell(_summary(directory))
    except Exception as error:  # the exit status is the command's, whatever became of the run
        tell(str(error))
    exit_like(code)


def _summary(directory: Path) -> str:
    from ledgerprobe.outputs.text import plural
    from ledgerprobe.store.reader import read_run

    ranks = read_run([directory]).ranks
    steps = max((sum(tally.count for tally in log.phases.values()) for log in ranks), default=0)
    if not ranks:
        return "no engine was seen: the command did not get a vLLM or TensorRT-LLM worker as far as loading its model"
    if not steps and ranks[0].plan:
        return f"recorded the engine's plan; to see it: ledgerprobe report {shlex.quote(str(directory))}"
    if not steps:
        return f"{ranks[0].worker.engine} started, but no step was seen; send it a request before stopping it"
    recorded = f"recorded {plural(steps, 'step')} on {plural(len(ranks), 'rank')}"
    return f"{recorded}; to see them: ledgerprobe report {shlex.quote(str(directory))}"
