"""The command line. Verbs import their machinery when they run, which keeps `--help` quick."""

import signal
import sys

import click

from ledgerprobe import __version__
from ledgerprobe.cli.attach import attach
from ledgerprobe.cli.budget import budget
from ledgerprobe.cli.common import tell
from ledgerprobe.cli.diff import diff
from ledgerprobe.cli.doctor import doctor
from ledgerprobe.cli.emulate import emulate
from ledgerprobe.cli.explain import explain
from ledgerprobe.cli.export import export
from ledgerprobe.cli.import_ import import_
from ledgerprobe.cli.report import report
from ledgerprobe.cli.run import run
from ledgerprobe.cli.size import size
from ledgerprobe.cli.streams import guard_standard_streams
from ledgerprobe.cli.top import top
from ledgerprobe.cli.warm_cold import warm_cold
from ledgerprobe.errors import CommandError, InputError

_VERBS = [attach, budget, diff, doctor, emulate, explain, export, import_, report, run, size, top, warm_cold]


@click.group(commands=_VERBS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ledgerprobe")
def cli() -> None:
    """Show what an LLM inference engine really launches and moves, per layer and per term."""


def main() -> None:
    guard_standard_streams()
    try:
        try:
            cli.main(sys.argv[1:] or ["--help"], prog_name="ledgerprobe", standalone_mode=False)
        finally:
            sys.stdout.flush()
    except CommandError as error:
        tell(str(error))
        sys.exit(error.exit_code)
    except click.ClickException as error:
        tell(" ".join(error.format_message().split()))
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        tell(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(InputError.exit_code)
