"""A budget for the terminal."""

from collections.abc import Iterator

from rich.console import Console

from ledgerprobe.analysis.advice.findings import Advice
from ledgerprobe.analysis.capacity.budget import Achieved, Budget
from ledgerprobe.analysis.report.rows import group_rows
from ledgerprobe.attribution.gpus import GIB, Gpu
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.outputs.json.budget import intensity
from ledgerprobe.outputs.shares import Shares
from ledgerprobe.outputs.terminal import text
from ledgerprobe.outputs.terminal.findings import print_findings
from ledgerprobe.outputs.terminal.report import cells_of, fold_layers
from ledgerprobe.outputs.terminal.text import count, duration, layer_label, say, scaled

_COLUMNS = ["kernels", *BYTE_COLUMNS, "flops"]


def print_budget(budget: Budget, by: str, advice: Advice | None, output: Console) -> None:
    phase, batch, context = budget.shape
    if rank := budget.rank:
        engine = " ".join(filter(None, (rank.log.worker.engine, rank.log.worker.engine_version)))
        source = f"as {engine} runs it, rank {rank.log.rank}"
        source += f", on an {rank.log.worker.device_label}" * rank.log.worker.emulated
    else:
        source = f"from its config, at fusion {budget.fusion}"
    say(output, f"{budget.model} {source}", "bold")
    shared = f", on one of {budget.ranks} ranks" * (budget.ranks > 1)
    say(output, f"one {phase} step of batch {batch:,} at context {context:,}{shared}; predicted", "dim")
    _print_rows(budget, by, output)
    if budget.levels:
        say(output)
        _print_levels(budget, output)
    say(output)
    say(output, _describe(budget.machine.gpu), "bold")
    for label, value in _facts(budget):
        say(output, f"  {label:<15} {value}")
    if advice and advice.findings:
        say(output)
        say(output, f"findings in the run's own {advice.view.phase} steps", "bold")
        print_findings(advice, output)
    say(output)
    say(output, "Bytes are logical traffic.  ~ estimated  * from the config  + partial  - unknown", "dim")
    for warning in budget.warnings:
        say(output, f"warning: {warning}", "yellow")


def _print_rows(budget: Budget, by: str, output: Console) -> None:
    labels = ["layer", "term"] if by == "layer" else ["term"]
    shares = Shares((entry.terms, entry.figures) for entry in budget.entries)
    headings = ["launches", "weights", "activations", "KV", "FLOPs", "FLOPs\na byte", f"share of\n{shares.measure}"]
    table = text.new_table(labels, headings)

    def cells(figures: Figures, per: int) -> list[str]:
        marked = cells_of(figures, _COLUMNS, per)
        plain = [cell if budget.rank else cell.removeprefix("*") for cell in marked]
        share = shares.cell(figures) if budget.bytes_per_token else text.UNKNOWN
        return [*plain, count(intensity(figures)), share]

    for layers, block in fold_layers(list(group_rows(budget.entries, by).items())):
        for index, (at, figures) in enumerate(block):
            first = ["" if index else layer_label(layers)] * (by == "layer")
            text.add_row(table, [*first, "+".join(at.terms), *cells(figures, len(layers))])
        table.add_section()
    for unit, size in (("per step", 1), ("per token", budget.tokens)):
        text.add_row(table, [*[""] * (by == "layer"), unit, *cells(budget.whole, size)[:-1]], "bold")
    output.print(table)


def _print_levels(budget: Budget, output: Console) -> None:
    table = text.new_table(["fusion"], ["launches", "weights and KV", "activations", "saved", "share of\nbytes saved"])
    unfused = budget.levels["none"].bytes or 0
    for level, figures in budget.levels.items():
        moved, saved = figures.values["activation_bytes"], unfused - (figures.bytes or 0)
        sizes = (scaled(size, "B") for size in ((figures.bytes or 0) - moved, moved, saved))
        cells = [level, count(figures.get("kernels")), *sizes, f"{saved / unfused:.2%}"]
        text.add_row(table, cells, "bold" if level == budget.fusion else "")
    output.print(table)


def _gibibytes(size: float) -> str:
    unit, each = next(((u, each) for u, each in (("GiB", GIB), ("MiB", 2**20)) if size >= each), ("KiB", 2**10))
    return f"{size / each:,.1f} {unit}"


def _describe(gpu: Gpu | None) -> str:
    if gpu is None:
        return "on no GPU: give --gpu, or --bandwidth and --memory, for the ceiling and the fit"
    peaks = [
        gpu.bytes_per_second and scaled(gpu.bytes_per_second, "B/s"),
        gpu.memory_bytes and _gibibytes(gpu.memory_bytes),
        gpu.flops_per_second and f"{scaled(gpu.flops_per_second, 'FLOP/s')} at 16 bits",
    ]
    return f"on {gpu.name}: {', '.join(peak for peak in peaks if isinstance(peak, str))}"


def _facts(budget: Budget) -> Iterator[tuple[str, str]]:
    floors = budget.floors_ns
    yield "HBM traffic", f"{scaled(budget.bytes_per_token, 'B')} a token" if budget.bytes_per_token else "unknown"
    if ceiling := budget.ceiling("bandwidth"):
        each = f", {count(ceiling / budget.shape.batch)} a request" * (budget.shape.batch > 1)
        yield "ceiling", f"{count(ceiling)} tokens/s by bandwidth{each}: {duration(floors['bandwidth'])} a step"
    if "compute" in floors:
        yield (
            "arithmetic",
            f"{count(budget.ceiling('compute'))} tokens/s at the 16-bit peak: {duration(floors['compute'])} a step",
        )
    for label, cost in (("without graphs", budget.without_graphs), ("with graphs", budget.with_graphs)):
        bound = f"; the step is {budget.bound(cost)}-bound" * bool(floors)
        each = duration(budget.machine.launch_ns)
        launches = f"{count(cost.host_launches)} launch{'es' * (cost.host_launches != 1)}"
        yield label, f"{launches} at an assumed {each}: {duration(cost.time_ns)} a step{bound}"
    yield from _memory_facts(budget)
    if budget.achieved:
        yield "achieved", _achieved_words(budget.achieved)


def _memory_facts(budget: Budget) -> Iterator[tuple[str, str]]:
    fit = budget.fit
    if fit.weight_bytes is None:
        return
    parameters = (
        f" ({budget.parameters:,} parameters{' on this rank' * (budget.ranks > 1)})" if budget.parameters else ""
    )
    each = fit.cache_bytes_per_request
    caches = "" if each is None else f", and {_gibibytes(each)} of cache a request"
    yield "memory", f"{_gibibytes(fit.weight_bytes)} of weights{parameters}{caches}"
    if fit.needed_bytes is not None and fit.usable_bytes is not None:
        room = f"{_gibibytes(fit.needed_bytes)} of {_gibibytes(fit.usable_bytes)} ({budget.machine.memory_share:.0%})"
        yield "fits", f"{'yes' if fit.fits else 'no'}: it needs {room}; the largest batch is {count(fit.largest_batch)}"


def _achieved_words(achieved: Achieved) -> str:
    rates = [
        achieved.tokens_per_second and f"{count(achieved.tokens_per_second)} tokens/s",
        achieved.bytes_per_second and scaled(achieved.bytes_per_second, "B/s"),
        f"{duration(achieved.step_ns)} a step",
    ]
    sizes = {"batch": achieved.requests, "context": achieved.context}
    size = " and ".join(f"{name} {count(size)}" for name, size in sizes.items() if size) or "size"
    measured = f"{', '.join(rate for rate in rates if isinstance(rate, str))}, measured at the run's {size}"
    if achieved.share_of_ceiling is None:
        return measured
    return f"{achieved.share_of_ceiling:.0%} of its own device's ceiling: {measured}"
