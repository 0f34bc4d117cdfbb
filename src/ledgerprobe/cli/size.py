"""`ledgerprobe size`"""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ledgerprobe.cli import capacity_options as shared_options
from ledgerprobe.cli.capacity_options import RANKS, Amount, Options
from ledgerprobe.cli.common import BATCH, CONTEXT, formats, tell
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.capacity.machine import Machine
    from ledgerprobe.analysis.capacity.size_result import Question
    from ledgerprobe.analysis.capacity.workload import Workload
    from ledgerprobe.hardware.gpus import Gpu

_USUAL_GPUS = ("L40S", "A100", "H100", "H200", "B200")
_POSITIVE = Amount(1e-6, 1e9)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # A simulation makes many objects and few cycles.


@click.command()
@click.argument("source", metavar="CONFIG|RUN")
@click.option("--prompt", type=CONTEXT, metavar="N", help="Tokens in a mean prompt.  [default: a run's own]")
@click.option("--answer", type=CONTEXT, metavar="N", help="Tokens in a mean answer.  [default: a run's own]")
@click.option(
    "--spread",
    type=Amount(0, 3),
    metavar="F",
    help="The lengths' standard deviation over their mean.  [default: a run's own, or 0.1]",
)
@click.option(
    "--prefix-hit-rate",
    type=Amount(0, 1),
    metavar="F",
    help="The share of a prompt that is cached already.  [default: a run's own, or 0]",
)
@click.option("--requests-per-second", type=_POSITIVE, metavar="N", help="For the whole fleet.  [default: a run's own]")
@click.option("--concurrency", type=BATCH, metavar="N", help="In place of a rate: clients that each await an answer.")
@click.option("--ttft-ms", type=_POSITIVE, metavar="N", help="The longest time to the first token.")
@click.option("--tpot-ms", type=_POSITIVE, metavar="N", help="The longest mean time for an answer's later tokens.")
@click.option(
    "--percentile", type=Amount(50, 99.9), metavar="P", help="Of requests, that must meet each target.  [default: 90]"
)
@click.option(
    "--max-load", type=Amount(0.01, 1), metavar="F", help="Of the fleet's capacity.  [default: 0.9, or 1 for clients]"
)
@click.option(
    "--gpu",
    multiple=True,
    metavar="NAME",
    help=f"Repeat it, or list several with commas.  [default: a run's own, or {', '.join(_USUAL_GPUS)}]",
)
@click.option("--price", multiple=True, metavar="[GPU=]N", help="Of a GPU-hour, such as 2.5 or H100=2.5. Repeat it.")
@click.option("--mode", type=click.Choice(["together", "apart"]), help="Of prefill and decode.  [default: both]")
@click.option("--tp", type=RANKS, multiple=True, metavar="N", help="For a config: try only these sizes.")
@click.option("--ep", type=RANKS, multiple=True, metavar="N", help="For a config: try only these sizes.")
@click.option("--pp", type=RANKS, multiple=True, metavar="N", help="For a config: try only these sizes.")
@shared_options.capacity_options
@click.option(
    "--top", type=click.IntRange(1), default=8, metavar="N", help="Layouts to look for and show.  [default: 8]"
)
@formats("json", "csv", "html")
def size(source: str, top: int, format_: str, **options: Any) -> None:
    """Predict the layouts that serve a workload within its targets, fewest GPUs first.

    CONFIG is a Hugging Face config: a file, a model directory or a Hub name. RUN is a run, a recording or a plan.
    """
    from ledgerprobe.analysis.capacity.size_result import answer_to, curve_of
    from ledgerprobe.analysis.results.size import Mode, SizeResult
    from ledgerprobe.render import terminal
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.records import size_records
    from ledgerprobe.render.tables.size import best_layouts, miss_lines, size_sections

    if options["concurrency"] and options["requests_per_second"]:
        raise InputError("give --requests-per-second or --concurrency, since a client's rate follows from the fleet")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    question = (_of_run if shared_options.is_run(Path(source)) else _of_config)(source, options)
    prices, checked = _prices(options, question.machines), 1 + question.families[0][0].speculation.draft_tokens
    if (options["max_tokens"] or checked) < checked:
        raise InputError(f"--max-tokens {options['max_tokens']} is too few for a request and its drafts")
    modes: list[Mode] = [options["mode"]] if options["mode"] else ["together", "apart"]
    document, fleets = answer_to(question, modes, prices, top)
    shown = range(len(fleets)) if format_ in ("json", "csv") else best_layouts(document.layouts, top)
    document.layouts = [document.layouts[at] for at in shown]
    result = SizeResult(document, question.source, left_out=len(fleets) - len(shown))
    if format_ == "json":
        print(as_json(document))
    elif format_ == "csv":
        write_csv(size_records(document), utf8_output())
        for message in (*miss_lines(document), *document.warnings):
            tell(message)
    elif format_ == "html":
        from ledgerprobe.render.html.size import size_page

        print(size_page(result, [curve_of(fleets[at]) for at in shown]))
    else:
        terminal.show(size_sections(result))


def _of_config(source: str, options: Options) -> "Question":
    from ledgerprobe.analysis.capacity.config_replica import replicas_to_try
    from ledgerprobe.analysis.capacity.size_result import Question
    from ledgerprobe.sources.config.reader import model_name

    shard_of, speculation = shared_options.shards_of_config(source, options), shared_options.speculation_of(options)
    with blaming(source, ValueError):
        families = replicas_to_try(shard_of, speculation, *(sorted(set(options[name])) for name in ("tp", "ep", "pp")))
    workload, machines = _workload({}, options, "a config has no traffic"), _machines(options, None)
    warnings = [*families[0][0].warnings, *shared_options.dtype_warnings(families[0][0].model, options)]
    return Question(model_name(source), "from its config", families, machines, workload, warnings)


def _of_run(source: str, options: Options) -> "Question":
    from ledgerprobe.analysis.capacity.size_result import Question
    from ledgerprobe.analysis.capacity.workload import traffic_of
    from ledgerprobe.ledger.steps import Shape

    replica, warnings, in_life = shared_options.replica_of_run(Path(source), options)
    worker, machines, traffic = replica.rank.worker, _machines(options, replica.own_gpu), traffic_of(replica)
    if options["concurrency"]:
        traffic.pop("requests_per_second", None)
    if options["prompt"] or options["answer"] or options["spread"] is not None:
        traffic.pop("seen", None)  # The run's requests say nothing of how other traffic is spread.
    if options["prompt"]:
        traffic.pop("prefix_hit_rate", None)
    workload = _workload(traffic, options, f"{source}: does not say its traffic")
    advice = "; import it with --model" if worker.source else ""
    if failed := replica.rank.failed_check("prefill") or replica.rank.failed_check("decode"):
        raise InputError(f"{source}: its ledger does not balance{in_life}, as {failed.in_words}")
    for shape in (Shape("prefill", 1, workload.prompt), Shape("decode", 1, workload.context)):
        if not replica.work(shape):
            raise InputError(f"{source}: has no {shape.phase} step of known bytes{in_life}{advice}")
        if not replica.has(shape.phase):
            warnings.append(f"the recording has no {shape.phase} step, so that phase is predicted from the config")
    if replica.fit(1, 1, machines[0]).fits is None:
        raise InputError(f"{source}: does not describe its KV cache, so the batch that fits is unknown{advice}")
    engine = " ".join(filter(None, (worker.engine, worker.engine_version)))
    described = f"as {engine} runs it on an {worker.device_label}" if worker.emulated else f"as {engine} runs it"
    from_run = [name for name in traffic if name in options and options[name] is None]
    if "requests_per_second" in from_run and (worker.emulated or not replica.own_gpu):
        warnings.append(f"the rate is only what the run saw on its {worker.device_label}; give --requests-per-second")
    return Question(replica.name, described, [[replica]], machines, workload, warnings, replica, from_run)


def _workload(traffic: dict[str, Any], options: Options, lacking: str) -> "Workload":
    from dataclasses import fields

    from ledgerprobe.analysis.capacity.workload import Workload

    values = traffic | {
        each.name: options[each.name] for each in fields(Workload) if options.get(each.name) is not None
    }
    needed = ("prompt", "answer") if options["concurrency"] else ("prompt", "answer", "requests_per_second")
    missing = [f"--{name.replace('_', '-')}" for name in needed if name not in values]
    if missing:
        raise InputError(f"{lacking}, so give {', '.join(missing)}")
    if options["concurrency"]:  # A fixed number of clients cannot overload a fleet, so it needs no room for bursts.
        values.setdefault("max_load", 1)
    return Workload(**values)


def _machines(options: Options, own: "Gpu | None") -> "list[Machine]":
    from ledgerprobe.hardware.gpus import GPU_NAMES

    described = [options[name] for name in ("bandwidth", "memory", "teraflops")]
    listed = [name.strip() for given in options["gpu"] for name in given.split(",") if name.strip()]
    names: Sequence[str | None] = listed or ([None] if own or any(described) else _USUAL_GPUS)
    if any(described) and len(names) > 1:
        raise InputError("--bandwidth, --memory and --teraflops describe one GPU, so give one --gpu")
    machines = list(dict.fromkeys(shared_options.machine_of(name, options, own) for name in names))
    if not all(gpu and (gpu.name in GPU_NAMES or all(described)) for gpu, *_ in machines):
        raise InputError("a GPU that is not known needs --bandwidth, --memory and --teraflops")
    return machines


def _prices(options: Options, machines: "list[Machine]") -> dict[str, float]:
    """A price with no name is that of every GPU that has none of its own."""
    from ledgerprobe.hardware.gpus import find_gpu

    names = [machine.gpu.name for machine in machines if machine.gpu]
    prices: dict[str, float] = {}
    for given in sorted(options["price"], key=lambda price: "=" in price):
        name, _, amount = (part.strip() for part in given.rpartition("="))
        try:
            price = _POSITIVE.convert(amount.strip("$€£ "), None, None)
        except click.BadParameter:
            raise InputError(f"--price {given}: is not a price above 0, such as 2.5 or H100=2.5") from None
        known = find_gpu(name) if name else None
        name = known.name if known else name
        if name and name not in names:
            raise InputError(f"--price {given}: the GPUs that are tried are {', '.join(names)}; see --gpu")
        prices |= dict.fromkeys([name] if name else names, price)
    return prices
