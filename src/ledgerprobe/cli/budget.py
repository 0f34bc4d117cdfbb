"""`ledgerprobe budget`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ledgerprobe.cli import capacity_options as shared_options
from ledgerprobe.cli.capacity_options import RANKS, Options
from ledgerprobe.cli.common import BATCH, CONTEXT, formats, tell
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.results.budget import BudgetResult


@click.command()
@click.argument("source", metavar="CONFIG|RUN")
@click.option("--batch", type=BATCH, metavar="N", help="Requests in one rank's step.  [default: a run's own]")
@click.option("--context", type=CONTEXT, metavar="N", help="Tokens in each, the new ones included.")
@click.option("--phase", type=click.Choice(["decode", "prefill"]), default="decode", show_default=True)
@click.option("--gpu", metavar="NAME", help="Such as H100 or MI300X.  [default: a run's own]")
@click.option("--fusion", type=click.Choice(["none", "typical", "ideal"]), help="For a config.  [default: typical]")
@click.option("--tp", type=RANKS, metavar="N", help="For a config: the ranks that share attention and the MLP.")
@click.option("--ep", type=RANKS, metavar="N", help="For a config: the ranks among which experts are dealt out.")
@click.option("--dp", type=RANKS, metavar="N", help="For a config: the copies of attention, each with a batch.")
@click.option("--pp", type=RANKS, metavar="N", help="For a config: the stages of a pipeline.")
@shared_options.capacity_options
@click.option("--by", type=click.Choice(["layer", "term"]), help="[default: term in a table, else layer]")
@formats("json", "csv")
def budget(source: str, by: str | None, format_: str, **options: Any) -> None:
    """Predict a step's bytes and time, its ceiling on tokens a second, and whether it fits.

    CONFIG is a Hugging Face config: a file, a model directory or a Hub name. RUN is a run, a recording or a plan.
    """
    from ledgerprobe.render import terminal
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.budget import budget_sections
    from ledgerprobe.render.tables.records import budget_records

    path, by = Path(source), by or ("term" if format_ == "table" else "layer")
    result = _of_run(path, by, options) if shared_options.is_run(path) else _of_config(source, by, options)
    if format_ == "json":
        print(as_json(result.document))
    elif format_ == "csv":
        write_csv(budget_records(result.document), utf8_output())
        for warning in result.document.warnings:
            tell(warning)
    else:
        terminal.show(budget_sections(result))


def _of_config(source: str, by: str, options: Options) -> "BudgetResult":
    from ledgerprobe.analysis.capacity.budget_result import budget_of_config
    from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
    from ledgerprobe.ledger.steps import Shape
    from ledgerprobe.model.parallelism import Parallelism, spread
    from ledgerprobe.sources.config.reader import model_name

    machine = shared_options.machine_of(options["gpu"], options)
    shard_of = shared_options.shards_of_config(source, options)
    with blaming(source, ValueError):
        parallelism = Parallelism.of(*(options[name] or 1 for name in ("tp", "ep", "pp")))
        model = spread(shard_of, parallelism)
    dp = options["dp"] or parallelism.groups
    if dp % parallelism.groups:
        spanned = f"--ep {parallelism.ep} spans {parallelism.groups} copies of attention at --tp {parallelism.tp}"
        raise InputError(f"{spanned}, so --dp must be a multiple of {parallelism.groups}")
    if not (options["batch"] and options["context"]):
        raise InputError("a budget from a config needs --batch and --context")
    replica = ConfigReplica(model, parallelism, shared_options.speculation_of(options), options["fusion"] or "typical")
    shape = Shape(options["phase"], options["batch"], options["context"])
    result = budget_of_config(replica, model_name(source), shape, machine, dp, by)
    result.document.warnings += shared_options.dtype_warnings(model, options)
    return result


def _of_run(path: Path, by: str, options: Options) -> "BudgetResult":
    from ledgerprobe.analysis.capacity.budget_result import budget_of_run
    from ledgerprobe.analysis.findings.phase_view import PhaseView
    from ledgerprobe.ledger.steps import Shape

    replica, warnings, in_life = shared_options.replica_of_run(path, options)
    rank, phase = replica.rank, options["phase"]
    if not replica.has(phase):
        raise InputError(f"{path}: has no {phase} step{in_life}; its phases are: {', '.join(rank.phases) or 'none'}")
    view = PhaseView(rank, phase if phase in rank.phases else next(iter(rank.phases)))
    requests, seen = view.sums.requests, view.sums.context_tokens
    batch = options["batch"] or (requests and max(round(requests / view.steps), 1))
    context = options["context"] or (requests and seen and max(round(seen / requests), 1))
    if not (batch and context):
        raise InputError(
            f"{path}: does not say its steps' size, so give {'--context' if batch else '--batch and --context'}"
        )
    machine = shared_options.machine_of(options["gpu"], options, view.gpu)
    # The user's figures describe the run's own device unless they name another.
    is_own = options["gpu"] is None or view.rank.worker.device == "unknown"
    own_gpu = machine.gpu if is_own else view.gpu
    result = budget_of_run(replica, view, Shape(phase, batch, context), machine, own_gpu, by)
    result.document.warnings += warnings
    return result
