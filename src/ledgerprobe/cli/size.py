"""`ledgerprobe size`"""

import gc
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ledgerprobe.cli import capacity_options as shared_options
from ledgerprobe.cli.capacity_options import RANKS, Amount, Options
from ledgerprobe.cli.common import BATCH, CONTEXT, formats, tell
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.capacity.machine import Machine
    from ledgerprobe.analysis.capacity.replica import Replica
    from ledgerprobe.analysis.capacity.run_replica import RunReplica
    from ledgerprobe.analysis.capacity.sizing import Fleet
    from ledgerprobe.analysis.capacity.workload import Workload
    from ledgerprobe.analysis.results.size import Layout, Size
    from ledgerprobe.hardware.gpus import Gpu

_USUAL_GPUS = ("L40S", "A100", "H100", "H200", "B200")
_POSITIVE = Amount(1e-6, 1e9)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # A simulation makes many objects and few cycles.


class _Question(NamedTuple):
    model: str
    source: str  # It says in words where the launches come from.
    families: "Sequence[Sequence[Replica]]"
    machines: "list[Machine]"
    workload: "Workload"
    warnings: list[str]
    run: "RunReplica | None" = None
    from_run: Sequence[str] = ()  # The run gave these fields of the workload.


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
    from ledgerprobe.analysis.capacity.size_result import curve_of
    from ledgerprobe.analysis.results.size import SizeResult
    from ledgerprobe.render import terminal
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.records import size_records
    from ledgerprobe.render.tables.size import best_layouts, miss_lines, size_sections

    if options["concurrency"] and options["requests_per_second"]:
        raise InputError("give --requests-per-second or --concurrency, since a client's rate follows from the fleet")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    question = (_of_run if shared_options.is_run(Path(source)) else _of_config)(source, options)
    document, fleets = _answer(question, top, options)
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


def _answer(question: _Question, top: int, options: Options) -> "tuple[Size, list[Fleet]]":
    """With the fleet behind each layout."""
    from ledgerprobe.analysis.capacity.size_result import layout_of
    from ledgerprobe.analysis.capacity.sizing import search
    from ledgerprobe.analysis.results import SCHEMA
    from ledgerprobe.analysis.results import size as results

    workload, run, first = question.workload, question.run, question.families[0][0]
    prices, checked = _prices(options, question.machines), 1 + first.speculation.draft_tokens
    if (options["max_tokens"] or checked) < checked:
        raise InputError(f"--max-tokens {options['max_tokens']} is too few for a request and its drafts")
    modes: list[results.Mode] = [options["mode"]] if options["mode"] else ["together", "apart"]
    found: list[tuple[Layout, Fleet]] = []
    misses, share = [], top / len(question.machines)
    wanted = max(int(share), math.ceil(share / len(modes)))  # of each GPU and mode, which is enough to fill the table
    for machine in question.machines:
        fleets, miss = search(question.families, machine, workload, modes, wanted)
        found += [(layout_of(fleet, prices), fleet) for fleet in fleets]
        misses += [miss] if miss else []
    found.sort(key=lambda each: _rank(each[0]))
    warnings = [*first.warnings_at(workload.prompt + workload.answer), *question.warnings]
    limit = run.setting("max_num_seqs") if run else None
    if run and limit and any(own.max_batch > limit and run.own_room(f.main.serving.steps.machine) for own, f in found):
        warnings.append(
            f"the run's engine allows {limit:,} requests in a step, and a higher limit takes memory from the cache; "
            "give --max-requests to count that"
        )
    asked: dict[str, Any] = {name: getattr(workload, name, None) for name in results.Workload.__struct_fields__}
    asked |= {"from_run": list(question.from_run), "spread": None if workload.seen else workload.spread}
    errors = results.ExpectedErrors()
    document = results.Size(
        schema=SCHEMA,
        model=question.model,
        emulated=run.rank.worker.emulated if run else False,
        layers_started=run.rank.layers_started if run else None,
        basis="predicted",
        expected_error=errors.tpot,
        expected_errors=errors,
        workload=results.Workload(**asked),
        speculation=first.speculation.as_result(),
        layouts=[layout for layout, _ in found],
        misses=misses,
        warnings=warnings,
    )
    return document, [fleet for _, fleet in found]


def _rank(layout: "Layout") -> tuple[float, ...]:
    return layout.gpus, layout.cost_per_hour or math.inf, layout.mode == "apart", layout.tpot_ms


def _of_config(source: str, options: Options) -> _Question:
    from ledgerprobe.analysis.capacity.config_replica import replicas_to_try
    from ledgerprobe.sources.config.reader import model_name

    shard_of, speculation = shared_options.shards_of_config(source, options), shared_options.speculation_of(options)
    with blaming(source, ValueError):
        families = replicas_to_try(shard_of, speculation, *(sorted(set(options[name])) for name in ("tp", "ep", "pp")))
    workload, machines = _workload({}, options, "a config has no traffic"), _machines(options, None)
    warnings = [*families[0][0].warnings, *shared_options.dtype_warnings(families[0][0].model, options)]
    return _Question(model_name(source), "from its config", families, machines, workload, warnings)


def _of_run(source: str, options: Options) -> _Question:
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
    return _Question(replica.name, described, [[replica]], machines, workload, warnings, replica, from_run)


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
