"""`ledgerprobe size`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ledgerprobe.cli import capacity_options as shared_options
from ledgerprobe.cli.capacity_options import RANKS, Amount, Options
from ledgerprobe.cli.common import CONTEXT, formats, tell
from ledgerprobe.cli.streams import utf8_output
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.capacity.machine import Machine
    from ledgerprobe.analysis.capacity.sizing import Mode, Sizing
    from ledgerprobe.analysis.capacity.workload import Workload
    from ledgerprobe.hardware.gpus import Gpu

_USUAL_GPUS = ("L40S", "A100", "H100", "H200", "B200")
_TRAFFIC = ("prompt", "answer", "requests_per_second")
_POSITIVE = Amount(1e-6, 1e9)


@click.command()
@click.argument("source", metavar="CONFIG|RUN")
@click.option("--prompt", type=CONTEXT, metavar="N", help="Tokens in a prompt.  [default: a run's own]")
@click.option("--answer", type=CONTEXT, metavar="N", help="Tokens in an answer.  [default: a run's own]")
@click.option("--requests-per-second", type=_POSITIVE, metavar="N", help="For the whole fleet.  [default: a run's own]")
@click.option("--ttft-ms", type=_POSITIVE, metavar="N", help="The longest time to the first token.")
@click.option("--tpot-ms", type=_POSITIVE, metavar="N", help="The longest mean time for each later token.")
@click.option(
    "--max-load", type=Amount(0.01, 1), default=1.0, metavar="F", help="Of the fleet's capacity.  [default: 1]"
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
    "--top", type=click.IntRange(1), default=8, metavar="N", help="Layouts in a table or a plot.  [default: 8]"
)
@formats("json", "csv", "html")
def size(source: str, top: int, format_: str, **options: Any) -> None:
    """Predict the layouts that serve a workload within its targets, fewest GPUs first.

    CONFIG is a Hugging Face config: a file, a model directory or a Hub name. RUN is a run, a recording or a plan.
    """
    from ledgerprobe.analysis.capacity.size_result import best_fleets, curve_of, size_result
    from ledgerprobe.render import terminal
    from ledgerprobe.render.csv import write_csv
    from ledgerprobe.render.json import as_json
    from ledgerprobe.render.tables.records import size_records
    from ledgerprobe.render.tables.size import miss_lines, size_sections

    modes: list[Mode] = [options["mode"]] if options["mode"] else ["together", "apart"]
    sizing = (_of_run if shared_options.is_run(Path(source)) else _of_config)(source, modes, options)
    fleets = sizing.fleets if format_ in ("json", "csv") else best_fleets(sizing, top)
    result = size_result(sizing, fleets)
    if format_ == "json":
        print(as_json(result.document))
    elif format_ == "csv":
        write_csv(size_records(result.document), utf8_output())
        for message in (*miss_lines(result), *sizing.warnings):
            tell(message)
    elif format_ == "html":
        from ledgerprobe.render.html.size import size_page

        print(size_page(result, [curve_of(sizing, fleet) for fleet in fleets]))
    else:
        terminal.show(size_sections(result))


def _of_config(source: str, modes: "list[Mode]", options: Options) -> "Sizing":
    from ledgerprobe.analysis.capacity.config_replica import replicas_to_try
    from ledgerprobe.analysis.capacity.sizing import Sizing
    from ledgerprobe.sources.config.reader import model_name

    shard_of, speculation = shared_options.shards_of_config(source, options), shared_options.speculation_of(options)
    with blaming(source, ValueError):
        families = replicas_to_try(shard_of, speculation, *(sorted(set(options[name])) for name in ("tp", "ep", "pp")))
    workload, machines = _workload({}, options, "a config has no traffic"), _machines(options, None)
    sizing = Sizing(model_name(source), "from its config", workload, speculation, _prices(options, machines))
    sizing.search(families, machines, modes)
    sizing.warnings += (*families[0][0].warnings, *shared_options.dtype_warnings(families[0][0].model, options))
    return sizing


def _of_run(source: str, modes: "list[Mode]", options: Options) -> "Sizing":
    from ledgerprobe.analysis.capacity.sizing import Sizing
    from ledgerprobe.analysis.capacity.workload import traffic_of
    from ledgerprobe.ledger.steps import Shape

    replica, warnings, in_life = shared_options.replica_of_run(Path(source), options)
    worker, machines = replica.rank.worker, _machines(options, replica.own_gpu)
    workload = _workload(traffic_of(replica), options, f"{source}: does not say its traffic")
    advice = "; import it with --model" if worker.source else ""
    if failed := replica.rank.failed_check("prefill") or replica.rank.failed_check("decode"):
        raise InputError(f"{source}: its ledger does not balance{in_life}, as {failed.in_words}")
    for shape in (Shape("prefill", 1, workload.prompt), Shape("decode", 1, workload.prompt + workload.answer // 2)):
        if not replica.work(shape):
            raise InputError(f"{source}: has no {shape.phase} step of known bytes{in_life}{advice}")
        if not replica.has(shape.phase):
            warnings.append(f"the recording has no {shape.phase} step, so that phase is predicted from the config")
    if replica.fit(1, 1, machines[0]).fits is None:
        raise InputError(f"{source}: does not describe its KV cache, so the batch that fits is unknown{advice}")
    engine = " ".join(filter(None, (worker.engine, worker.engine_version)))
    described = f"as {engine} runs it on an {worker.device_label}" if worker.emulated else f"as {engine} runs it"
    sizing = Sizing(replica.name, described, workload, replica.speculation, _prices(options, machines), worker.emulated)
    sizing.layers_started = replica.rank.layers_started
    sizing.from_run = [name for name in _TRAFFIC if options[name] is None]
    sizing.search([[replica]], machines, modes)
    if "requests_per_second" in sizing.from_run and (worker.emulated or not replica.own_gpu):
        warnings.append(f"the rate is only what the run saw on its {worker.device_label}; give --requests-per-second")
    limit = replica.setting("max_num_seqs")
    pools = (fleet.main for fleet in sizing.fleets if replica.own_room(fleet.main.serving.machine))
    if limit and any(pool.fullest.batch > limit for pool in pools):
        warnings.append(
            f"the run's engine allows {limit:,} requests in a step, and a higher limit takes memory from the cache; "
            "give --max-requests to count that"
        )
    sizing.warnings += warnings
    return sizing


def _workload(traffic: dict[str, float], options: Options, lacking: str) -> "Workload":
    from ledgerprobe.analysis.capacity.workload import Workload

    values = {name: options[name] or traffic.get(name) for name in Workload._fields}
    missing = [f"--{name.replace('_', '-')}" for name in _TRAFFIC if not values[name]]
    if missing:
        raise InputError(f"{lacking}, so give {', '.join(missing)}")
    return Workload._make(values.values())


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
