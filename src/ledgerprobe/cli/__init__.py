"""The command line. Verbs import their machinery when they run, which keeps `--help` quick."""

import os
import signal
import sys
from importlib import import_module
from pkgutil import iter_modules

import click

from ledgerprobe import __version__
from ledgerprobe.cli.common import tell
from ledgerprobe.errors import CommandError


def _verbs() -> list[click.Command]:
    """Each is the command of one module in this package."""
    modules = (import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__))
    return [value for module in modules for value in vars(module).values() if isinstance(value, click.Command)]


@click.group(commands=_verbs(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ledgerprobe")
def cli() -> None:
    """Show what an LLM inference engine really launches and moves, per layer and per term."""


def main() -> None:
    try:
        cli.main(sys.argv[1:] or ["--help"], prog_name="ledgerprobe", standalone_mode=False)
        sys.stdout.flush()
    except CommandError as error:
        tell(str(error))
        sys.exit(error.exit_code)
    except click.ClickException as error:
        tell(" ".join(error.format_message().split()))
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as in `ledgerprobe report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
