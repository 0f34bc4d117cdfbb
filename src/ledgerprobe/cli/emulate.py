"""`ledgerprobe emulate`"""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ledgerprobe.cli.common import PATH, new_directory, tell
from ledgerprobe.errors import InputError

if TYPE_CHECKING:
    from ledgerprobe.launcher.weightless.start import Stage


@click.command()
@click.argument("model")
@click.option("--gpu", required=True, metavar="NAME", help="The GPU to emulate, such as H100 or A100.")
@click.option("--engine", metavar="NAME", help="The engine to start.  [default: the one that is installed]")
@click.option("--python", type=PATH, help="The Python that has the engine.  [default: this one, or one on the path]")
@click.option("--tp", type=click.IntRange(1, 64), default=1, metavar="N", help="Tensor parallelism, on as many GPUs.")
@click.option(
    "--layers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start N layers, or as many more as it takes to have each kind, and scale to the model's depth.",
)
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), metavar="P", help="Sample with this top-p, and not greedily."
)
@click.option("-o", "--output", type=PATH, metavar="RUN", help="A new directory for the run.  [default: runs/TIME]")
@click.argument("engine_args", nargs=-1, metavar="[-- ENGINE_ARGS...]")
def emulate(
    model: str,
    gpu: str,
    engine: str | None,
    python: Path | None,
    tp: int,
    layers: int | None,
    top_p: float | None,
    output: Path | None,
    engine_args: tuple[str, ...],
) -> None:
    """Record an engine's ledger for MODEL, with no GPU and no weights.

    MODEL is a config.json, its folder, or a name on the Hugging Face Hub. The arguments after -- go to the engine.
    """
    from ledgerprobe.emulator.environment import emulation_of
    from ledgerprobe.emulator.profiles import parse_gpus
    from ledgerprobe.launcher.logged_command import stop_on_signals_as_on_ctrl_c
    from ledgerprobe.launcher.weightless.attempt import attempt_in
    from ledgerprobe.launcher.weightless.failure import refused_calls
    from ledgerprobe.launcher.weightless.installed_engine import find_engine
    from ledgerprobe.launcher.weightless.layer_choice import choose_layers
    from ledgerprobe.launcher.weightless.start import ENGINE_LOG, WeightlessStart
    from ledgerprobe.model.first_layers import FirstLayers
    from ledgerprobe.sources.config.reader import model_name, read_config
    from ledgerprobe.sources.ledgers import source_of

    gpus, config = parse_gpus(gpu, "--gpu"), read_config(model)
    if not config.get("model_type"):
        raise InputError(f"{model}: is not a model's config, as it has no model_type")
    installed = find_engine(engine, python)
    emulation = emulation_of(gpus._replace(devices=max(gpus.devices, tp)), [installed.python], tell)
    directory = output or new_directory("")

    stop_on_signals_as_on_ctrl_c()
    with attempt_in(directory):
        tell(f"starting {installed.title} on an emulated {gpus.name}; its output is in {directory / ENGINE_LOG}")
        chosen = choose_layers(config, layers, installed.python) if layers else None
        started = chosen or FirstLayers(config, ())
        if layers:
            tell(_describe_layers(chosen and chosen.stand_ins, layers))
        start = WeightlessStart(installed, engine_args, model_name(model), started, tp, top_p)
        with _progress() as show:
            run = start.record(directory, emulation, show)
        if started.stand_ins and not all(source_of(rank).facts().layers_started for rank in run.ranks):
            raise InputError(
                f"{directory}: is not scaled, as each rank must hold all the started layers; leave out --layers"
            )
    if refused := ", ".join(refused_calls((directory / ENGINE_LOG).read_text(errors="replace"))):
        tell(f"warning: the emulated GPU lacks {refused}; the engine went on, but may do otherwise on a real one")
    steps = max(rank.step_count for rank in run.ranks)
    tell(f"recorded {steps:,} steps; to see them: ledgerprobe report {shlex.quote(str(directory))}")


def _describe_layers(stand_ins: tuple[int, ...] | None, asked: int) -> str:
    if stand_ins is None:
        return "it gets all of the model's layers, as transformers cannot build it to show which are alike"
    if not stand_ins:
        return "it gets all of the model's layers, as none could be left out"
    count = max(stand_ins) + 1
    why = ", the fewest that have each kind in each place" if count > asked else ""
    return f"it gets {count} of the {len(stand_ins)} layers{why}; the ledger is scaled to them all"


@contextmanager
def _progress() -> Iterator[Callable[["Stage"], None]]:
    """A bar on a terminal, and elsewhere a line for each stage."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    console, stages = Console(stderr=True), set[str]()
    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task("", total=None)

        def show(stage: "Stage") -> None:
            bar.update(task, description=": ".join(filter(None, (stage.doing, stage.detail))))
            if stage.share_done is not None:
                bar.update(task, total=1, completed=min(stage.share_done, 0.99))
            if bar.disable and stage.doing not in stages:
                tell(stage.doing)
            stages.add(stage.doing)

        yield show
