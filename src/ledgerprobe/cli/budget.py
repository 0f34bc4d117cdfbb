"""`ledgerprobe budget`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ledgerprobe.cli.shared.common import BATCH, CONTEXT, LIFE, formats, print_json
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.advice.findings import Advice
    from ledgerprobe.analysis.capacity.budget import Budget, Machine
    from ledgerprobe.attribution.gpus import Gpu

_DTYPES = ("weight_dtype", "kv_dtype", "dtype")
_CONFIG_ONLY = ("fusion", "tp", *_DTYPES)


class _Finite(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        amount = super().convert(value, param, ctx)
        return self.fail("nan is not an amount.", param, ctx) if math.isnan(amount) else amount


@click.command()
@click.argument("source", metavar="CONFIG|RUN")
@click.option("--batch", type=BATCH, metavar="N", help="Requests in the step.  [default: a run's own]")
@click.option("--context", type=CONTEXT, metavar="N", help="Tokens in each, the new ones included.")
@click.option("--phase", type=click.Choice(["decode", "prefill"]), default="decode", show_default=True)
@click.option("--fusion", type=click.Choice(["none", "typical", "ideal"]), help="For a config.  [default: typical]")
@click.option("--tp", type=click.IntRange(1, 2**16), metavar="N", help="For a config: the tensor-parallel size.")
@click.option("--dtype", metavar="T", help="For a config: what is not quantised, such as bfloat16.")
@click.option("--weight-dtype", metavar="T", help="For a config: the layers' weights, such as fp8 or nvfp4.")
@click.option("--kv-dtype", metavar="T", help="For a config: the KV cache.")
@click.option("--rank", type=int, metavar="N", help="For a run: the rank to budget.  [default: the first]")
@LIFE
@click.option("--gpu", metavar="NAME", help="Such as H100 or MI300X.  [default: a run's own]")
@click.option("--bandwidth", type=_Finite(1e-3, 1e9), metavar="GB/S", help="In place of the GPU's own.")
@click.option("--memory", type=_Finite(1e-3, 1e9), metavar="GIB", help="In place of the GPU's own.")
@click.option(
    "--memory-share", type=_Finite(0.01, 1), default=0.9, metavar="F", help="For weights and caches.  [default: 0.9]"
)
@click.option("--launch-us", type=_Finite(0, 1e6), metavar="US", help="The host's cost for a launch.  [default: 5]")
@click.option("--by", type=click.Choice(["layer", "term"]), help="[default: term in a table, layer in JSON]")
@formats("json")
def budget(source: str, by: str | None, format_: str, **options: Any) -> None:
    """Predict a step's bytes, its ceiling on tokens a second, and whether it fits.

    CONFIG is a Hugging Face config: a file, a model directory or a Hub name. RUN is a run, a recording or a plan.
    """
    from ledgerprobe.outputs.json import budget as budget_json
    from ledgerprobe.outputs.terminal import budget as budget_table
    from ledgerprobe.outputs.terminal import text

    result, advice = _of_run(Path(source), options) if _is_run(Path(source)) else (_of_config(source, options), None)
    if format_ == "json":
        print_json(budget_json.budget_document(result, by or "layer", advice))
    else:
        budget_table.print_budget(result, by or "term", advice, text.console())


def _is_run(path: Path) -> bool:
    from ledgerprobe.importers.model_config import is_recording_file

    with blaming(path):
        if path.is_dir():
            return not (path / "config.json").exists() or is_recording_file(path / "config.json")
        return is_recording_file(path)


def _of_config(source: str, options: dict[str, Any]) -> "Budget":
    from ledgerprobe.analysis.capacity.budget import budget_of_config
    from ledgerprobe.attribution.ledger import Shape
    from ledgerprobe.importers.model_config import model_name, read_model

    if options["rank"] is not None:
        raise InputError("--rank is for a run; a config's ranks are alike")
    if options["life"]:
        raise InputError("--life is for a run")
    machine = _machine(options, None)
    _, model = read_model(source, options["tp"] or 1, *(options[name] for name in _DTYPES))
    if not (options["batch"] and options["context"]):
        raise InputError("a budget from a config needs --batch and --context")
    shape = Shape(options["phase"], options["batch"], options["context"])
    result = budget_of_config(model, model_name(source), shape, options["fusion"] or "typical", machine)
    if model.activation_bytes == 4 and not options["dtype"]:
        result.warnings.append(
            "these figures are for float32, as the config says, but an engine may serve such a model in 16 bits; "
            "give --dtype bfloat16 to budget that"
        )
    return result


def _of_run(path: Path, options: dict[str, Any]) -> tuple["Budget", "Advice"]:
    from ledgerprobe.analysis.advice.findings import advise
    from ledgerprobe.analysis.advice.phase_view import PhaseView
    from ledgerprobe.analysis.capacity.budget import budget_of_run
    from ledgerprobe.analysis.report.ranks import build_report
    from ledgerprobe.attribution.ledger import Shape
    from ledgerprobe.cli.shared.opening import open_run

    run = open_run([path], options["life"])
    if given := [f"--{name.replace('_', '-')}" for name in _CONFIG_ONLY if options[name]]:
        raise InputError(f"{given[0]} is for a config; a run has the engine's own kernels, shards and dtypes")
    number = run.ranks[0].rank if options["rank"] is None and run.ranks else options["rank"]
    report = build_report(run, number)
    rank, phase = report.ranks[0], options["phase"]
    # A plan can be put through a step of either phase.
    if phase not in rank.phases and rank.ledger.has_steps:
        in_life = f" in life {run.life} of {run.lives} (see --life)" * (run.lives > 1)
        raise InputError(f"{path}: has no {phase} step{in_life}; its phases are: {', '.join(rank.phases) or 'none'}")
    view = PhaseView(rank, phase if phase in rank.phases else next(iter(rank.phases)))
    requests, seen = view.sums.requests, view.sums.context_tokens
    batch = options["batch"] or (requests and max(round(requests / view.steps), 1))
    context = options["context"] or (requests and seen and max(round(seen / requests), 1))
    if not (batch and context):
        raise InputError(
            f"{path}: does not say its steps' size, so give {'--context' if batch else '--batch and --context'}"
        )
    machine = _machine(options, view.gpu)
    # The user's figures describe the run's own device unless they name another.
    is_own = options["gpu"] is None or view.rank.log.worker.device == "unknown"
    result = budget_of_run(view, Shape(phase, batch, context), machine, machine.gpu if is_own else view.gpu)
    result.warnings += report.warnings
    return result, advise(view)


def _machine(options: dict[str, Any], own: "Gpu | None") -> "Machine":
    from ledgerprobe.analysis.advice.bound import DEFAULT_LAUNCH_NS
    from ledgerprobe.analysis.capacity.budget import Machine
    from ledgerprobe.attribution.gpus import GIB, GPU_NAMES, Gpu, find_gpu

    name, bandwidth, memory, launch_us = (options[key] for key in ("gpu", "bandwidth", "memory", "launch_us"))
    gpu = find_gpu(name) if name else own
    if gpu is None and (bandwidth or memory):
        gpu = Gpu(name or "your GPU")
    if gpu is None and name:
        raise InputError(f"--gpu {name}: is not known; give --bandwidth and --memory, or one of {', '.join(GPU_NAMES)}")
    if gpu and bandwidth:
        gpu = gpu._replace(bytes_per_second=bandwidth * 1e9)
    if gpu and memory:
        gpu = gpu._replace(memory_bytes=round(memory * GIB))
    return Machine(gpu, options["memory_share"], DEFAULT_LAUNCH_NS if launch_us is None else launch_us * 1000)
