"""What `report` shows."""

from collections.abc import Iterator

from ledgerprobe.analysis.report.kernel_names import kernel_names
from ledgerprobe.analysis.results.report import Per, PhaseResult, RankResult, ReportResult
from ledgerprobe.ledger.figures import Figures, summed
from ledgerprobe.render.tables.blocks import Block, Facts, Lines, Section
from ledgerprobe.render.tables.findings import advice_sections
from ledgerprobe.render.tables.gpu_use import GPU_TITLE, gpu_blocks
from ledgerprobe.render.tables.ledger import COLUMNS, LEGEND, ledger_table
from ledgerprobe.render.tables.phases import describe_phase
from ledgerprobe.render.tables.ranks import alike_words, describe_worker, rank_facts, warning_lines
from ledgerprobe.render.tables.skew import SKEW_MEANING, place_table, skew_table
from ledgerprobe.render.tables.steps import window_words
from ledgerprobe.render.text import duration

_ABOVE_PEAK = "! above the GPU's peak: these bytes came from a cache, or are overcounted"
_NAMED_IF_ESTIMATED = ("kernels", "weight_bytes", "activation_bytes", "kv_bytes", "dram_bytes", "device_ns")


def report_sections(report: ReportResult, per: Per, name_width: int) -> Iterator[Section]:
    for rank in report.ranks:
        yield _rank_section(report, rank)
        for phase in rank.phases:
            if phase.rows:
                title = f"{phase.sums.phase}, {next(iter(units_of(phase, per)))}"
                steps = Lines(describe_phase(rank, phase), "quiet")
                yield Section(title, [steps, *ledger_blocks(rank, phase, report.by, per, name_width)])
        if rank.advice:
            yield from advice_sections(rank.advice, name_width)
        if rank.rank.attributed and rank.rank.attributed.largest_unknown:
            unknown = rank.rank.attributed.largest_unknown
            names = kernel_names(kernel.name for kernel in unknown)
            lines = [f"  {duration(kernel.device_ns):>8}  {names[kernel.name]}" for kernel in unknown]
            yield Section("Largest kernels with no term, which `import --rules` can name:", [Lines(lines)])
    if blocks := gpu_blocks(report.gpu_counters):
        yield Section(GPU_TITLE, blocks, is_main=True)
    if report.skews:
        yield Section("Ranks", [place_table(report.places)], is_main=True)
        yield Section("Skew between ranks", [skew_table(report), Lines([SKEW_MEANING], "quiet")], is_main=True)
    yield Section(None, [Lines(_legend(report), "quiet"), warning_lines(report.warnings)])


def _rank_section(report: ReportResult, rank: RankResult) -> Section:
    facts = rank_facts(rank)
    window = window_words(report.time)
    if window:
        facts.append(("window", window))
    blocks: list[Block] = [Facts(facts)]
    if len(rank.stands_for) > 1:
        blocks.insert(0, Lines([f"{alike_words(rank.stands_for)} --rank N shows another."], "quiet", is_prose=True))
    return Section(describe_worker(rank.rank, rank.stands_for), blocks, is_main=True)


def units_of(phase: PhaseResult, per: Per) -> dict[str, int]:
    """Returns each unit in which the phase's totals can be given, with its divisor. The wanted one is first."""
    if phase.sums.divisor(per) is None:
        return {"in all": 1}
    units = {}
    for unit in (per, "step", "token"):
        size = phase.sums.divisor(unit)
        if size:
            units[f"per {unit}"] = size
    return units


def ledger_blocks(rank: RankResult, phase: PhaseResult, by: str, per: Per, name_width: int) -> list[Block]:
    symbols = rank.advice.symbols if rank.advice else {}
    table = ledger_table(phase.rows, by, units_of(phase, per), name_width, symbols)
    if any(row.above_peak for row in phase.rows):
        return [table, Lines([_ABOVE_PEAK], "quiet")]
    return [table]


def _legend(report: ReportResult) -> list[str]:
    whole, bases = Figures(), set()
    for rank in report.ranks:
        figures = [row.figures for phase in rank.phases for row in phase.rows]
        whole.add(summed(figures).times(len(rank.stands_for)))
        bases |= {each.basis.get("kernels") for each in figures}
    if not bases:
        return []
    # The probe estimates from its own observations, which are of operators.
    if bases & {"estimated", "sampled"} and all(rank.counts_operators for rank in report.ranks):
        bases.add("operators")
    if bases == {"config"}:
        counted = "the kernels that a plan predicts"
    elif "operators" not in bases:
        counted = "device kernels"
    elif whole.get("graph_kernels"):
        counted = "kernels in graphs whose nodes were listed, and elsewhere operators and compiled kernels"
    else:
        counted = "operators and compiled kernels"
    lines = [
        f"Launches count {counted}. Unless marked, bytes are derived from operands and times measured.",
        f"Folded layers show one layer.  {LEGEND}",
    ]
    estimates = []
    for column, share in whole.estimated_shares().items():
        if share and column in _NAMED_IF_ESTIMATED:
            estimates.append(f"{'under 0.1%' if share < 0.001 else f'{share:.1%}'} of {COLUMNS[column].noun}")
    if estimates:
        lines.append(f"Estimated, over all rows: {', '.join(estimates)}.")
    return lines
