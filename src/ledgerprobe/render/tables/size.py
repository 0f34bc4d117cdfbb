"""What `size` shows."""

from collections.abc import Iterator, Sequence

from ledgerprobe.analysis.results.size import Layout, Pool, Size, SizeResult
from ledgerprobe.render.tables.blocks import Block, Lines, Section, Table
from ledgerprobe.render.tables.budget import CAUSES, speculation_words
from ledgerprobe.render.tables.ranks import warning_lines
from ledgerprobe.render.text import UNKNOWN, count, duration, plural

_LIMITS = {
    "memory": "memory",
    "ttft": "TTFT",
    "tpot": "TPOT",
    "max_requests": "max requests",
    "max_tokens": "max tokens",
}
KEY = (
    "The batch is one rank's, and req/s the whole fleet's. Tokens are those of answers. "
    "The limit keeps the load from growing, and the bound takes most of a step's time."
)


def best_layouts(layouts: Sequence[Layout], top: int) -> list[int]:
    """Their places. The best of each GPU and each mode go before the rest, so that one GPU does not fill the list."""
    of_gpus: dict[str, int] = {}
    of_modes: dict[tuple[str, str], int] = {}
    for at, layout in enumerate(layouts):
        of_gpus.setdefault(layout.gpu, at)
        of_modes.setdefault((layout.gpu, layout.mode), at)
    chosen = list(dict.fromkeys([*of_gpus.values(), *of_modes.values(), *range(len(layouts))]))
    return sorted(chosen[:top])


def size_sections(result: SizeResult) -> Iterator[Section]:
    size = result.document
    yield Section(f"{size.model} {result.source}", [Lines(question_lines(size), "quiet")])
    blocks: list[Block] = []
    if size.layouts:
        yield Section(None, [layout_table(size)])
        blocks.append(Lines([KEY], "quiet"))
    else:
        blocks.append(Lines(["No layout meets the targets."], "strong"))
    if result.left_out:
        blocks.append(
            Lines([f"At least {plural(result.left_out, 'more layout')} would serve too; see --top."], "quiet")
        )
    yield Section(None, [*blocks, Lines(miss_lines(size)), warning_lines(size_warnings(size))])


def question_lines(size: Size) -> list[str]:
    workload = size.workload

    def whose(name: str) -> str:
        return " (the run's)" if name in workload.from_run else ""

    if workload.concurrency:
        arrivals = f"{plural(workload.concurrency, 'client')} that start together"
    else:
        arrivals = f"{count(workload.requests_per_second)} requests/s{whose('requests_per_second')} at random"
    lengths = f"prompts of {plural(workload.prompt, 'token')}{whose('prompt')} and answers of {workload.answer:,}"
    spread = "spread as in the run" if workload.spread is None else f"each ±{workload.spread:.0%}"
    lines = [f"{arrivals}, with {lengths}{whose('answer')}, {spread}"]
    if workload.prefix_hit_rate:
        lines.append(f"{workload.prefix_hit_rate:.0%} of the prompts' tokens are cached{whose('prefix_hit_rate')}")
    latencies = {"TTFT": workload.ttft_ms, "TPOT": workload.tpot_ms}
    targets = " and ".join(f"{name} within {ms:,g} ms" for name, ms in latencies.items() if ms)
    targets = f"{targets} for {workload.percentile:g}% of requests" if targets else "no latency target"
    lines.append(f"{targets}, at up to {workload.max_load:.0%} of capacity" if workload.max_load < 1 else targets)
    if size.speculation:
        lines.append(speculation_words(size.speculation))
    calibrated = dict.fromkeys(layout.gpu for layout in size.layouts if layout.calibrated)
    by_run = "".join(f", with kernels' times calibrated by the run on {gpu}" for gpu in calibrated)
    errors = size.expected_errors
    expected = f"±{errors.ttft:.0%} in TTFT, ±{errors.tpot:.0%} in TPOT and ±{errors.throughput:.0%} in throughput"
    return [*lines, f"predicted by simulation{by_run}; expect {expected}"]


def layout_table(size: Size) -> Table:
    """Each pool has a line, and the first of a layout has the whole fleet's figures."""
    has_prices = any(layout.cost_per_hour is not None for layout in size.layouts)
    tail = f"p{size.workload.percentile:g}"
    latencies = ["TTFT\nmean", f"TTFT\n{tail}", "TPOT\nmean", f"TPOT\n{tail}"]
    of_fleet = ["req/s" if size.workload.concurrency else "most\nreq/s", "tokens/s\na GPU"]
    if has_prices:
        of_fleet.append("cost of\n1M tokens")
    table = Table.of(["", "GPUs", "role", "replicas"], ["batch", *latencies, *of_fleet, "limit", "bound"])

    def add(names: list[str], role: str, pool: Pool, figures: list[str], is_best: bool) -> None:
        cells = [*names, role, _pool_words(pool), count(pool.batch), *figures]
        table.add(*cells, _LIMITS[pool.limit], CAUSES[pool.bound], is_strong=is_best)

    for number, layout in enumerate(size.layouts, 1):
        names = [str(number), f"{layout.gpus:,} {layout.gpu}"]
        ttft = [_latency(layout.ttft_ms), _latency(layout.ttft_percentile_ms)]
        tpot = [_latency(layout.tpot_ms), _latency(layout.tpot_percentile_ms)]
        rate = layout.requests_per_second if size.workload.concurrency else layout.max_requests_per_second
        fleet = [count(rate), count(layout.tokens_per_second_per_gpu)]
        if has_prices:
            fleet.append(_price(layout.cost_per_million_tokens))
        if layout.prefill:
            add(names, "prefill", layout.prefill, [*ttft, "", "", *fleet], number == 1)
            add(["", ""], "decode", layout, ["", "", *tpot, *[""] * len(fleet)], number == 1)
        else:
            add(names, "both", layout, [*ttft, *tpot, *fleet], number == 1)
    return table


def _latency(milliseconds: float) -> str:
    return duration(1e6 * milliseconds)


def _price(cost: float | None) -> str:
    if cost is None:
        return UNKNOWN
    return f"{cost:,.2f}" if cost >= 0.1 else f"{cost:.2g}"


def layout_words(layout: Layout) -> str:
    pools = [layout.prefill, layout] if layout.prefill else [layout]
    return f"{layout.gpus:,} {layout.gpu}: {' + '.join(map(_pool_words, pools))}"


def _pool_words(pool: Pool) -> str:
    """Returns the replicas and the options that give one of them, as in "3 x tp2 ep8 dp4"."""
    sizes = {"ep": pool.ep, "dp": pool.dp // pool.replicas, "pp": pool.pp}
    others = "".join(f" {name}{size}" for name, size in sizes.items() if size > 1)
    return f"{pool.replicas:,} x tp{pool.tp}{others}"


def miss_lines(size: Size) -> list[str]:
    lines = []
    for miss in size.misses:
        gpus = plural(miss.gpus, "GPU")
        if miss.best_ms is None:
            lines.append(f"{miss.gpu}: no layout has room for the weights and one request, on up to {gpus}")
        else:
            best = f"{duration(1e6 * miss.best_ms)} for one request on {gpus}"
            lines.append(f"{miss.gpu}: no layout meets the target for {_LIMITS[miss.limit]}; the nearest takes {best}")
    return lines


def size_warnings(size: Size) -> list[str]:
    holders: dict[str, list[str]] = {}
    for number, layout in enumerate(size.layouts, 1):
        for warning in layout.warnings:
            holders.setdefault(warning, []).append(str(number))
    lines = []
    for warning, numbers in holders.items():
        lines.append(f"in {'layout' if len(numbers) == 1 else 'layouts'} {', '.join(numbers)}, {warning}")
    return lines + size.warnings
