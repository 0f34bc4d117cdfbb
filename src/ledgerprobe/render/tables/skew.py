"""The tables that set ranks side by side."""

from ledgerprobe.analysis.results.report import RankPlace, ReportResult, Skew
from ledgerprobe.render.tables.blocks import Table
from ledgerprobe.render.tables.ledger import MARKS, amount
from ledgerprobe.render.text import UNKNOWN, duration, ranges

SKEW_MEANING = "Skew is the highest above the mean. Of several groups of ranks, the widest is shown."
_FIGURE_NAMES = {
    "kernels": "launches",
    "collective_bytes": "bytes in collectives",
    "flops": "FLOPs",
    "work_ns": "GPU time outside collectives",
    "collective_ns": "GPU time in collectives",
    "wall_ns": "time",
    "device_time_ns": "GPU time",
}


def place_table(places: list[RankPlace]) -> Table:
    splits = [name for name in ("replica", "stage", "shard") if any(place.position.get(name) for place in places)]
    table = Table.of(["rank", "host", *splits, "layers", "compile cache"], ["start-up"])
    for place in places:
        position = [str(place.position.get(name, UNKNOWN)) for name in splits]
        cells = [place.host, *position, ranges(place.layers), place.cache_state, duration(place.startup_ns)]
        table.add(str(place.rank), *(cell or UNKNOWN for cell in cells))
    return table


def skew_table(report: ReportResult) -> Table:
    first = report.ranks[0].rank
    names = _FIGURE_NAMES | ({} if first.source or first.device == "cpu" else {"wall_ns": "host time"})
    groups: dict[tuple[str, str], dict[str, Skew]] = {}
    for skew in report.skews:
        widest = groups.setdefault((skew.phase, skew.across), {})
        if skew.figure not in widest or skew.percent > widest[skew.figure].percent:
            widest[skew.figure] = skew
    table = Table.of(["phase", "across", "figure"], ["lowest", "on rank", "highest", "on rank", "skew"])
    for heading, widest in groups.items():
        for index, skew in enumerate(widest.values()):
            label = f"{names.get(skew.figure, skew.figure)} {'a step' if skew.per == 'step' else 'in all'}"
            cells = [label, *_end(skew, min(skew.values)), *_end(skew, max(skew.values)), f"{skew.percent:.1f}%"]
            table.add(*(("", "") if index else heading), *cells, starts_group=index == 0)
    return table


def _end(skew: Skew, value: float) -> tuple[str, str]:
    rank = str(skew.ranks[skew.values.index(value)]) if skew.percent else "all"
    return MARKS.get(skew.basis, "") + amount(skew.figure, value), rank
