"""Writes the dashboards: python docker/grafana/generate.py [DIRECTORY]"""

import json
import sys
from pathlib import Path

from gpu_panels import gpu_panels
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from parts import (
    NOW,
    RANGE,
    bars,
    by_layer,
    chosen_spans,
    clicked,
    facts,
    graph,
    grouped,
    label,
    latest,
    legend,
    link_to_traces,
    linked_spans,
    new_dashboard,
    quantile,
    query,
    rate,
    ratio,
    select,
    traceql,
    traces,
)

from ledgerprobe.telemetry import names as n

DERIVED = "Logical reads and writes, derived from operands, on one rank."
ON_A_DEVICE = "Only for recordings and runs with --kernel-timing."
ON_THE_DEVICE = "Measured on the device, so empty for an emulated GPU."
TRAFFIC_DIFFERS = "Batch and context move this too; `ledgerprobe diff` compares like for like."
STEP_COLUMNS = (n.RUN, n.RANK, n.TOKENS, n.figure("kernels"), n.OBSERVED)
EACH_RANK = (n.RUN, n.RANK)


def with_rows(board: Dashboard, rows: dict[str, list]) -> Dashboard:
    for title, panels in rows.items():
        board.with_row(Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def device_step(*by: str) -> str:
    return ratio(n.STEP_DEVICE_TIME, n.DEVICE_STEPS, *by)


def bandwidth(*by: str) -> str:
    """Of the mean step, as some steps may have no time on the device."""
    return f"({ratio(n.TRAFFIC, n.STEPS, *by)}) / ({device_step(*by)} > 0)"


def ledger() -> Dashboard:
    def by_term(part: n.Metric, whole: n.Metric):
        return query(ratio(part, whole, split=n.TERMS), legend(n.TERMS))

    def per_layer(part: n.Metric, whole: n.Metric) -> str:
        return ratio(part, whole, split=n.LAYER, over=RANGE)

    variables = ("engine", "model", "run", "phase")
    steps = linked_spans(*variables)
    its_launches = f"{traceql('step', *steps)} >> {traceql('kernel', clicked(n.TERMS))}"
    peak = grouped("max", (), select(n.PEAK_BANDWIDTH, phased=False))
    bands = "A deep model's neighbouring layers may be summed: see --layer-series."
    rows = {
        "Bytes": [
            graph(
                "Bytes per token by term", DERIVED, "decbytes", by_term(n.TRAFFIC, n.STEP_TOKENS), stacked=True
            ).data_links(link_to_traces(its_launches)),
            by_layer(
                "Bytes per token by layer", f"{DERIVED} {bands}", "decbytes", per_layer(n.LAYER_TRAFFIC, n.STEP_TOKENS)
            ),
            graph(
                "Bytes per token by operand",
                DERIVED,
                "decbytes",
                query(ratio(n.TRAFFIC, n.STEP_TOKENS, split=n.OPERAND), legend(n.OPERAND)),
                stacked=True,
            ),
            graph(
                "Bandwidth",
                f"Derived bytes over step time, on one rank. {ON_THE_DEVICE} The peak is the maker's figure.",
                "Bps",
                query(bandwidth(), "logical"),
                query(peak, "peak"),
            ),
        ],
        "Launches": [
            graph(
                "Launches per step by term",
                "Kernels or operators, as the basis table below says.",
                "short",
                by_term(n.KERNELS, n.STEPS),
                stacked=True,
            ).data_links(link_to_traces(its_launches)),
            by_layer("Launches per step by layer", bands, "short", per_layer(n.LAYER_KERNELS, n.STEPS)),
            graph(
                "Launches per step",
                "A graph replay is one launch from the host.",
                "short",
                query(ratio(n.KERNELS, n.STEPS), "on the device"),
                query(ratio(n.HOST_LAUNCHES, n.STEPS), "from the host"),
            ),
            graph(
                "Graph share and padding",
                "Graphs run at fixed sizes, so they pad the batch.",
                "percentunit",
                query(ratio(n.GRAPH_KERNELS, n.KERNELS), "launches in CUDA graphs"),
                query(f"1 - {ratio(n.STEP_TOKENS, n.STEP_PADDED_TOKENS)}", "tokens that are padding"),
            ),
        ],
        "Time and work": [
            graph(
                "Step time",
                "Measured on the device, but for the host's line. Percentiles are read from buckets. "
                "Each dot opens a sampled step's trace.",
                "s",
                query(device_step(), "mean"),
                query(quantile(0.5), "median").exemplar(True),
                query(quantile(0.99), "99th percentile"),
                query(
                    f"{ratio(n.STEP_TIME, n.STEPS)} unless {device_step()} == {ratio(n.STEP_TIME, n.STEPS)}",
                    "mean on the host",
                ),
            ).data_links(link_to_traces(traceql("step", *steps))),
            graph(
                "Batch and context",
                "Means over steps.",
                "short",
                query(ratio(n.STEP_REQUESTS, n.STEPS), "requests a step"),
                query(ratio(n.STEP_CONTEXT, n.STEP_REQUESTS), "context a request"),
            ),
            graph(
                "FLOPs per token by term",
                "The model's, derived from operands.",
                "short",
                by_term(n.FLOPS, n.STEP_TOKENS),
                stacked=True,
            ),
            graph("Kernel time per step by term", ON_A_DEVICE, "s", by_term(n.KERNEL_TIME, n.STEPS), stacked=True),
            by_layer("Kernel time per step by layer", ON_A_DEVICE, "s", per_layer(n.LAYER_KERNEL_TIME, n.STEPS)),
            graph(
                "Bytes a second by term",
                f"Derived bytes over their launches' time, since the start; the mean of ranks. {ON_A_DEVICE}",
                "Bps",
                query(grouped("avg", (n.TERMS,), select(n.TERM_BANDWIDTH)), legend(n.TERMS)),
            ),
            by_layer(
                "Bytes a second by layer",
                f"Derived bytes over kernel time. {ON_A_DEVICE}",
                "Bps",
                f"({per_layer(n.LAYER_TRAFFIC, n.STEPS)}) / ({per_layer(n.LAYER_KERNEL_TIME, n.STEPS)} > 0)",
            ),
            facts(
                "Basis of the figures",
                "Where each came from. A partial one lacks some launches.",
                n.BASIS_INFO,
                n.FIGURE,
                n.FIGURE_BASIS,
                n.PARTIAL,
                phased=True,
            ),
        ],
        "The whole GPU": gpu_panels(),
        "Traces": [
            traces(
                "Sampled steps",
                "Each holds its step's whole ledger.",
                traceql("step", *chosen_spans(*variables), columns=STEP_COLUMNS),
            ),
            traces(
                "Sampled and slowest requests",
                "Each says where its time went, and links to its steps. The engine's own span has the same id.",
                traceql(
                    "request",
                    *chosen_spans("engine", "model", "run"),
                    columns=(n.REQUEST_ID, n.REQUEST_CAUSE, n.TTFT, n.PREEMPTIONS),
                ),
            ),
        ],
    }
    about = "What one model launches and moves, by term and by layer."
    return with_rows(new_dashboard("ledger", "Ledger", about, one_model=True), rows)


def warm_against_cold() -> Dashboard:
    state = legend(n.CACHE_STATE)

    def by_state(part: n.Metric, whole: n.Metric):
        return query(ratio(part, whole, n.CACHE_STATE), state)

    def warm_less_cold(part: n.Metric, whole: n.Metric) -> str:
        warm, cold = (
            ratio(part, whole, split=n.TERMS, over=RANGE, **{label(n.CACHE_STATE): side}) for side in ("warm", "cold")
        )
        # A term that only one side has, such as a fusion, is the difference that matters most.
        return f"({warm}) - ({cold}) or ({warm}) and on () ({cold}) or -({cold}) and on () ({warm})"

    variables = ("engine", "model", "run")
    starts = linked_spans(*variables)
    its_start = link_to_traces(traceql("startup", *starts, clicked(n.CACHE_STATE)))
    startup = grouped("sum", (*EACH_RANK, n.LIFE, n.CACHE_STATE), latest(n.STARTUP_TIME))
    late = f"increase({select(n.LATE_COMPILE_TIME, phased=False)}[{NOW}])"
    rows = {
        "Start-up": [
            bars(
                "Start-up time", "Measured; the mean of ranks.", "s", grouped("avg", (n.CACHE_STATE,), startup), state
            ).data_links(its_start),
            bars(
                "Start-up time by stage",
                "Measured; the mean of the ranks that ran it.",
                "s",
                grouped("avg", (n.CACHE_STATE, n.STAGE), latest(n.STARTUP_TIME)),
                legend(n.CACHE_STATE, n.STAGE),
            ).data_links(its_start),
            facts(
                "Starts",
                "Equal fingerprints mean the same kernels.",
                n.RANK_INFO,
                n.CACHE_STATE,
                n.FINGERPRINT,
                n.CACHE_KEY,
                n.RUN,
                n.RANK,
                n.LIFE,
            ),
            bars(
                "KV cache capacity",
                "Tokens. Memory that compiling takes can be lost to the cache.",
                "short",
                grouped("avg", (n.CACHE_STATE,), latest(n.KV_CAPACITY)),
                state,
            ),
        ],
        "Serving": [
            graph("Launches per step", "By how the engine started.", "short", by_state(n.KERNELS, n.STEPS)),
            bars(
                "Launches per step, warm less cold",
                "By term. Empty unless both kinds of start are in range.",
                "short",
                warm_less_cold(n.KERNELS, n.STEPS),
                legend(n.TERMS),
            ),
            graph("Bytes per token", f"{DERIVED} {TRAFFIC_DIFFERS}", "decbytes", by_state(n.TRAFFIC, n.STEP_TOKENS)),
            bars(
                "Bytes per token, warm less cold",
                f"By term. {TRAFFIC_DIFFERS}",
                "decbytes",
                warm_less_cold(n.TRAFFIC, n.STEP_TOKENS),
                legend(n.TERMS),
            ),
            graph(
                "Step time", f"{ON_THE_DEVICE} {TRAFFIC_DIFFERS}", "s", by_state(n.STEP_DEVICE_TIME, n.DEVICE_STEPS)
            ).data_links(link_to_traces(traceql("step", *starts, clicked(n.CACHE_STATE)))),
            graph(
                "Compiling while serving",
                "Measured. It stalls the step that meets it.",
                "s",
                query(grouped("sum", (n.CACHE_STATE,), late), state),
            ),
        ],
        "Traces": [
            traces(
                "Start-ups",
                "Loading, compiling and capture.",
                traceql("startup", *chosen_spans(*variables), columns=(n.RUN, n.RANK, n.CACHE_STATE, n.CACHE_WHY_COLD)),
            )
        ],
    }
    about = "Whether engines that loaded a compile cache start sooner, and then run the same."
    return with_rows(new_dashboard("warm-cold", "Warm against cold", about, one_model=True), rows)


def fleet() -> Dashboard:
    def by_engine(part: n.Metric, whole: n.Metric):
        return query(ratio(part, whole, n.ENGINE, n.MODEL), legend(n.ENGINE, n.MODEL))

    def of_ranks(title: str, about: str, unit: str, expression: str):
        its_steps = traceql("step", clicked(n.RUN), clicked(n.RANK), *linked_spans("phase"))
        return graph(title, about, unit, query(expression, legend(*EACH_RANK))).data_links(link_to_traces(its_steps))

    step_time = device_step(*EACH_RANK)
    skew = f"{grouped('max', (n.RUN,), step_time)} / {grouped('min', (n.RUN,), step_time)} - 1"
    idle, busy = ratio(n.DEVICE_IDLE, n.DEVICE_GAPS, *EACH_RANK), ratio(n.DEVICE_BUSY, n.DEVICE_STEPS, *EACH_RANK)
    on_device, on_host = (rate(time, *EACH_RANK, phased=False) for time in (n.STEP_DEVICE_TIME, n.STEP_TIME))
    all_steps = f"({on_device} or {on_host})"
    drops = f"increase({select(n.PROBE_DROPS, phased=False)}[{NOW}])"
    rows = {
        "Engines": [
            graph("Bytes per token by engine", DERIVED, "decbytes", by_engine(n.TRAFFIC, n.STEP_TOKENS)),
            graph("Launches per step by engine", "On one rank.", "short", by_engine(n.KERNELS, n.STEPS)),
            graph("Step time by engine", ON_THE_DEVICE, "s", by_engine(n.STEP_DEVICE_TIME, n.DEVICE_STEPS)),
            graph(
                "Graph share by engine",
                "Launches in CUDA graphs.",
                "percentunit",
                by_engine(n.GRAPH_KERNELS, n.KERNELS),
            ),
        ],
        "Ranks": [
            facts(
                "Ranks",
                "Every rank in the time range.",
                n.RANK_INFO,
                *EACH_RANK,
                n.LIFE,
                n.ENGINE,
                n.MODEL,
                n.CACHE_STATE,
                n.GRAPH_MODE,
                n.FINGERPRINT,
            ).span(24),
            of_ranks(
                "Tokens a second",
                "Ranks that share a model compute the same tokens.",
                "short",
                rate(n.STEP_TOKENS, *EACH_RANK),
            ),
            of_ranks("Step time by rank", ON_THE_DEVICE, "s", step_time),
            of_ranks(
                "Bandwidth by rank",
                f"Derived bytes over step time. {ON_THE_DEVICE}",
                "Bps",
                bandwidth(*EACH_RANK),
            ),
            of_ranks(
                "Launches per step by rank", "Kernels or operators.", "short", ratio(n.KERNELS, n.STEPS, *EACH_RANK)
            ),
            graph(
                "Slowest rank over fastest",
                f"By mean step time, within a run. {ON_THE_DEVICE}",
                "percentunit",
                query(skew, legend(n.RUN)),
            ),
            of_ranks(
                "Device idle",
                "Measured share of time. Only on a GPU.",
                "percentunit",
                f"{idle} / ({idle} + {busy} > 0)",
            ),
        ],
        "The whole GPU": gpu_panels(),
        "The probe": [
            of_ranks(
                "The probe's cost",
                "Its measured time over step time, in all phases: the device's, or where that is unknown the host's.",
                "percentunit",
                f"{rate(n.PROBE_TIME, *EACH_RANK, phased=False)} / ({all_steps} > 0)",
            ).span(8),
            of_ranks(
                "Coverage",
                "Share of bytes since the start that are not estimated.",
                "percentunit",
                grouped("min", EACH_RANK, select(n.PROBE_COVERAGE)),
            ).span(8),
            graph("Drops", "What was let go.", "short", query(grouped("sum", (n.LOST,), drops), legend(n.LOST))).span(
                8
            ),
        ],
    }
    about = "Engines and their ranks side by side, and what the probe costs them."
    return with_rows(new_dashboard("fleet", "Engines and ranks", about, one_model=False), rows)


def main(directory: Path) -> None:
    for name, board in (("ledger", ledger()), ("warm-cold", warm_against_cold()), ("fleet", fleet())):
        document = json.loads(JSONEncoder().encode(board.build()))
        for number, panel in enumerate(document["panels"], 1):
            panel["id"] = number
        (directory / f"{name}.json").write_text(json.dumps(document, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("dashboards"))
