"""What `budget` shows."""

from collections.abc import Iterator

from ledgerprobe.analysis.results.budget import Achieved, BudgetResult, BudgetSummary, Cause, Speculation
from ledgerprobe.analysis.results.figures import flops_per_byte
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.render.tables.blocks import Block, Facts, Lines, Section, Table
from ledgerprobe.render.tables.findings import finding_blocks
from ledgerprobe.render.tables.ledger import COLUMNS, LABELS, LEGEND, add_row, add_totals, figure_cell
from ledgerprobe.render.tables.ranks import device_name, engine_name, warning_lines
from ledgerprobe.render.tables.shares import Shares
from ledgerprobe.render.text import UNKNOWN, count, duration, launches, plural, scaled

_COLUMNS = ["kernels", *BYTE_COLUMNS, "flops"]
CAUSES: dict[Cause, str] = {
    "bandwidth": "bandwidth",
    "compute": "arithmetic",
    "launch": "kernels' floors",
    "interconnect": "interconnect",
    "host": "waiting for the host",
}


def budget_sections(result: BudgetResult) -> Iterator[Section]:
    document, budget = result.document, result.document.budget
    if budget.fusion:
        source = f"from its config, at fusion {budget.fusion}"
    else:
        source = f"as {engine_name(document.run)} runs it, rank {document.phases[0].rank}"
        if document.run.emulated:
            source += f", on an {device_name(document.run)}"
    yield Section(f"{result.model} {source}", [Lines(_step_words(budget), "quiet"), _row_table(result)])
    if budget.fusion_levels:
        yield Section(None, [_level_table(budget)])
    yield Section(_describe_gpu(result), [Facts([*_time_facts(result), *_memory_facts(result)])])
    if budget.gpu and (budget.tokens_per_second.ceiling or budget.tokens_per_second.predicted):
        yield Section(None, [_rate_table(budget, budget.gpu.node_gpus)])
    if budget.achieved:
        achieved = Facts([("achieved", _achieved_words(budget.achieved))])
        yield Section(f"measured on the run's own device, {budget.achieved_on}", [achieved])
    if result.advice and result.advice.findings:
        yield Section(f"findings in the run's own {result.advice.bound.phase} steps", finding_blocks(result.advice))
    notes: list[Block] = [Lines([f"Bytes are logical traffic.  {LEGEND}"], "quiet"), warning_lines(document.warnings)]
    yield Section(None, notes)


def _step_words(budget: BudgetSummary) -> list[str]:
    layout = budget.layout
    shared = f", on one of {budget.ranks} ranks" if budget.ranks > 1 else ""
    lines = [f"one {budget.phase} step of batch {budget.batch:,} at context {budget.context:,}{shared}; predicted"]
    if budget.ranks > 1:
        words = f"tp {layout.tp}, ep {layout.ep}, dp {layout.dp}, pp {layout.pp}: "
        words += f"{plural(layout.replicas, 'replica')} of {plural(layout.replica_ranks, 'rank')}"
        batches = layout.replica_ranks // layout.tp
        if batches > 1:
            words += f", and a replica has {batches} such batches in flight"
        stage = "" if layout.stage is None else f", in stage {layout.stage + 1} of {layout.pp}, which moves the most"
        lines.append(f"{words}. The rows, the traffic and the memory are one rank's{stage}.")
    if budget.phase == "decode" and budget.speculation:
        lines.append(speculation_words(budget.speculation))
    return lines


def speculation_words(speculation: Speculation) -> str:
    drafts, gained = plural(speculation.draft_tokens, "draft token"), speculation.tokens_per_step
    return f"with {drafts} at an acceptance of {speculation.acceptance:.0%}, a request gains {gained:.2f} tokens a step"


def _row_table(result: BudgetResult) -> Table:
    budget, rows = result.document.budget, result.rows
    shares = Shares((row.terms, row.figures) for row in rows)
    headings = [*(COLUMNS[column].short for column in _COLUMNS), "FLOPs\na byte", f"share of\n{shares.measure}"]
    if budget.prediction:
        headings.append("predicted\ntime")
    table = Table.of(LABELS[result.by], headings)

    def cells(figures: Figures, per: float, share: str) -> list[str]:
        texts = [figure_cell(figures, column, per).text for column in _COLUMNS]
        if budget.fusion:
            # Every figure is from the config, so that mark would say nothing.
            texts = [text.removeprefix("*") for text in texts]
        texts += [count(flops_per_byte(figures)), share]
        if budget.prediction:
            texts.append(figure_cell(figures, "device_ns", per).text)
        return texts

    for previous, row in zip([None, *rows], rows, strict=False):
        share = shares.cell(row.figures) if budget.bytes_per_token else UNKNOWN
        add_row(table, row, previous, result.by, cells(row.figures, len(row.layers), share))
    whole = result.document.totals.as_figures()
    add_totals(table, result.by, {"per step": cells(whole, 1, ""), "per token": cells(whole, result.gained_tokens, "")})
    return table


def _level_table(budget: BudgetSummary) -> Table:
    table = Table.of(["fusion"], ["launches", "weights and KV", "activations", "saved", "share of\nbytes saved"])
    unfused = budget.fusion_levels["none"].as_figures().bytes or 0
    for level, figures in budget.fusion_levels.items():
        moved = figures.as_figures().bytes or 0
        sizes = [moved - figures.activation_bytes, figures.activation_bytes, unfused - moved]
        cells = [count(figures.kernels), *(scaled(size, "B") for size in sizes), f"{(unfused - moved) / unfused:.2%}"]
        table.add(level, *cells, is_strong=level == budget.fusion)
    return table


def _rate_table(budget: BudgetSummary, node_gpus: int) -> Table:
    layout = budget.layout
    scopes = {"request": "a request"}
    if layout.replica_ranks > 1:
        scopes["rank"] = "a rank"
    scopes["replica"] = f"a replica\nof {plural(layout.replica_ranks, 'GPU')}"
    scopes["node"] = f"a node\nof {plural(node_gpus, 'GPU')}"
    if layout.replicas > 1:
        scopes["all_replicas"] = f"all {layout.replicas}\nreplicas"
    table = Table.of(["tokens/s for"], scopes.values())
    for label in ("ceiling", "predicted"):
        rates = getattr(budget.tokens_per_second, label)
        table.add(label, *(count(getattr(rates, scope, None)) for scope in scopes))
    return table


def _binary(size: float) -> str:
    for unit, each in (("GiB", 2**30), ("MiB", 2**20)):
        if size >= each:
            return f"{size / each:,.1f} {unit}"
    return f"{size / 2**10:,.1f} KiB"


def _describe_gpu(result: BudgetResult) -> str:
    gpu = result.document.budget.gpu
    if gpu is None:
        return "on no GPU: give --gpu, or --bandwidth and --memory, for the ceiling and the fit"
    peaks = []
    if gpu.bytes_per_second:
        peaks.append(scaled(gpu.bytes_per_second, "B/s"))
    if gpu.memory_bytes:
        peaks.append(_binary(gpu.memory_bytes))
    for bits, peak in {16: gpu.flops_per_second, **result.narrow_peaks}.items():
        if peak:
            peaks.append(f"{scaled(peak, 'FLOP/s')} at {bits} bits")
    if result.document.budget.layout.replica_ranks > 1 and gpu.link_bytes_per_second:
        peaks.append(f"{scaled(gpu.link_bytes_per_second, 'B/s')} to its node")
    return f"on {gpu.name}: {', '.join(peaks)}"


def _time_facts(result: BudgetResult) -> Iterator[tuple[str, str]]:
    budget = result.document.budget
    prediction, stages = budget.prediction, budget.layout.pp
    yield "HBM traffic", f"{scaled(budget.bytes_per_token, 'B')} a token" if budget.bytes_per_token else "unknown"
    if prediction:
        through = f" through all {stages} stages" if stages > 1 else ""
        shares = [f"{share:.0%} {CAUSES[cause]}" for cause, share in prediction.time_shares.items() if share >= 0.005]
        step = f"{duration(budget.predicted_step_ns)} a step{through}"
        yield "predicted", f"{step}, ±{prediction.expected_error:.0%} expected"
        yield "bound", f"{CAUSES[prediction.bound]}; the step is {', '.join(shares)}"
    if prediction and prediction.calibration:
        took = duration(prediction.calibration.measured_step_ns)
        foreseen = duration(prediction.calibration.predicted_step_ns)
        factor = prediction.calibration.device_factor
        words = f"kernels take {factor:.2f} times as long, by the run's steps of {took} where the model gave {foreseen}"
        yield "calibrated", f"{words}; without that, {duration(prediction.uncalibrated_step_ns)}"
    unit = "a stage" if stages > 1 else "a step"
    scope = " for a replica" if budget.ranks > 1 else ""
    if budget.tokens_per_second.ceiling:
        rate = count(budget.tokens_per_second.ceiling.replica)
        yield "ceiling", f"{rate} tokens/s by bandwidth{scope}: {duration(result.floors_ns['bandwidth'])} {unit}"
    if result.arithmetic_ceiling:
        rate = count(result.arithmetic_ceiling)
        yield (
            "arithmetic",
            f"{rate} tokens/s at its dtypes' peaks{scope}: {duration(result.floors_ns['compute'])} {unit}",
        )
    for label, cost in (("without graphs", budget.without_graphs), ("with graphs", budget.with_graphs)):
        each = duration(budget.launch_ns)
        yield label, f"{launches(cost.host_launches)} at an assumed {each}: {duration(cost.time_ns)} a step on the host"


def _memory_facts(result: BudgetResult) -> Iterator[tuple[str, str]]:
    budget, memory = result.document.budget, result.document.budget.memory
    if memory.weight_bytes is None:
        return
    words = f"{_binary(memory.weight_bytes)} of weights"
    if budget.parameters:
        words += f" ({budget.parameters:,} parameters{' on this rank' if budget.ranks > 1 else ''})"
    if memory.cache_bytes_per_request is not None:
        words += f", and {_binary(memory.cache_bytes_per_request)} of cache a request"
    yield "memory", words
    if memory.activation_bytes is not None and memory.graph_bytes and memory.runtime_bytes:
        words = f"an estimated {_binary(memory.activation_bytes)} for activations, {_binary(memory.graph_bytes)}"
        yield "set aside", f"{words} for graphs and {_binary(memory.runtime_bytes)} for the runtime"
    room = memory.cache_room_bytes
    if room is not None:
        whence = ", by the run's own KV capacity" if memory.activation_bytes is None else ""
        yield "for the cache", f"{_binary(room)}{whence}" if room > 0 else f"nothing: {_binary(-room)} is lacking"
    if memory.needed_bytes is not None and memory.usable_bytes is not None:
        share = f" ({memory.share:.0%})" if result.uses_memory_share else ""
        needs = f"it needs {_binary(memory.needed_bytes)} of {_binary(memory.usable_bytes)}{share}"
        yield "fits", f"{'yes' if memory.fits else 'no'}: {needs}; the largest batch is {count(memory.largest_batch)}"


def _achieved_words(achieved: Achieved) -> str:
    rates = []
    if achieved.tokens_per_second:
        rates.append(f"{count(achieved.tokens_per_second)} tokens/s")
    if achieved.bytes_per_second:
        rates.append(scaled(achieved.bytes_per_second, "B/s"))
    rates.append(f"{duration(achieved.step_ns)} a step")
    sizes = {"batch": achieved.requests, "context": achieved.context}
    size = " and ".join(f"{name} {count(size)}" for name, size in sizes.items() if size) or "size"
    measured = f"{', '.join(rates)}, measured at the run's {size}"
    if achieved.share_of_ceiling is None:
        return measured
    return f"{achieved.share_of_ceiling:.0%} of its own device's ceiling: {measured}"
