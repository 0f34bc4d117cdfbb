"""vLLM on the emulated GPU, read back from real receivers, and the dashboards' queries on a real Prometheus."""

import re
from collections import Counter

import pytest

from ledgerprobe import Probe
from ledgerprobe.store.records.overhead import Overhead
from tests.support import receivers
from tests.support.helpers import BYTE_COLUMNS, ledgerprobe, report, select, total
from tests.support.plain_model import Decoder
from tests.support.plain_runs import COLD, WARM, deep_model, imported_run, serve, started_run
from tests.support.receivers import DASHBOARDS, ON_A_DEVICE, QUERIES
from tests.support.stand_in_collector import http_collector, rebuilt_rows, reported_rows
from tests.support.stand_in_counters import COUNTER_PANELS, counted_run
from tests.support.vllm.engine_runs import EAGER, run_wrapped
from tests.support.vllm.tiny_models import LAYERS

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def sent(models, tmp_path_factory):
    """The run, its report, its traces from MLflow, and the VictoriaMetrics that has its metrics."""
    directory = tmp_path_factory.mktemp("telemetry")
    with (
        receivers.mlflow(directory / "mlflow") as mlflow,
        receivers.victoria_metrics(directory / "victoria") as victoria,
    ):
        experiment = mlflow.new_experiment("wrapped")
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": mlflow.url,
            "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"x-mlflow-experiment-id={experiment}",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": victoria.otlp,
        }
        session = run_wrapped(directory, [{"model": models["gpt2"], **EAGER}], "--span-interval", 0, env=variables)
        if "no answer in time" in session.output:  # MLflow can take longer to store them than an exit may wait
            ledgerprobe("export", session.run, "--span-interval", 0, "--patience", 120, env=variables)
        else:
            assert "not sent" not in session.output
        traces = [[span["ours"] | span for span in spans] for spans in mlflow.traces(experiment)]
        yield session.run, report(session.run), traces, victoria


def test_a_trace_is_a_step_with_its_layers_and_kernels_a_request_or_the_start_up(sent):
    _, _, traces, _ = sent
    roots = Counter(span["name"] for spans in traces for span in spans if not span.get("parent_span_id"))
    assert roots == {"start-up": 1, "step prefill": 1, "step decode": 8, "request": 1}
    for spans in traces:
        kinds = {span["span_id"]: span["span.kind"] for span in spans}
        assert {(kinds.get(span.get("parent_span_id")), span["span.kind"], span["time.basis"]) for span in spans} in (
            {(None, "step", "measured"), ("step", "layer", "not_measured"), ("layer", "kernel", "not_measured")},
            {(None, "startup", "duration"), ("startup", "stage", "duration")},
            {(None, "request", "measured")},
        )
        assert {span["compile_cache.state"] for span in spans if not span.get("parent_span_id")} == {"not-compiled"}


def test_kernel_spans_rebuild_the_reports_rows(sent):
    _, ledger, traces, _ = sent
    spans = [span for spans in traces for span in spans]
    assert rebuilt_rows(spans) == reported_rows(ledger)
    assert {span["observed"] for span in spans if span["span.kind"] == "step"} == {True}  # as the run is short


def test_metrics_equal_the_reports_totals(sent):
    _, ledger, _, victoria = sent

    def read(name, selector=""):
        return sum(value for _, value in victoria.latest(f"ledgerprobe_{name}{{{selector}}}"))

    receivers.eventually(lambda: read("steps_total") == 9)
    for column in ("kernels", "graph_kernels", "host_launches", "flops"):
        assert read(f"{column}_total") == ledger["totals"][column]
    for column in BYTE_COLUMNS:
        operand = column.removesuffix("_bytes")
        assert read("traffic_bytes_total", f'ledgerprobe_operand="{operand}"') == ledger["totals"][column] > 0
    for sums in ledger["phases"]:
        phase = f'ledgerprobe_phase="{sums["phase"]}"'
        assert read("step_tokens_total", phase) == sums["tokens"]
        assert read("step_time_seconds_total", phase) == pytest.approx(sums["wall_ns"] / 1e9)
        assert read("step_duration_seconds_count", phase) == sums["steps"]
        last_layer = select(ledger["rows"], phase=sums["phase"], layer=LAYERS - 1)
        assert read("layer_traffic_bytes_total", f'{phase},ledgerprobe_layer="{LAYERS - 1}"') == total(last_layer)


def test_the_collectors_receiver_accepts_grpc(sent, tmp_path):
    with http_collector() as collector:
        ledgerprobe("export", sent[0], "--otlp", collector.url)
    # The request brings its slowest steps, whichever they are.
    assert Counter(root.name for root in collector.roots) >= Counter(["start-up", "step prefill", "request"])
    with receivers.collectors_receiver(tmp_path) as (screen, url):
        said = ledgerprobe("export", sent[0], "--otlp", url, env={"TZ": "UTC"}).stderr
        assert f"sent {len(collector.roots)} traces and" in said
        assert "start-up" in screen.shows("step decode")
        screen.tmux("send-keys", "Tab")
        screen.shows("ledgerprobe.kernels")


@pytest.fixture(scope="module")
def ask(sent, tmp_path_factory):
    """Runs a panel's query as Grafana would. Prometheus has the vLLM, a cold start, a warm one, and a recording."""
    directory = tmp_path_factory.mktemp("dashboards")
    cold, warm = started_run(directory / "cold", COLD), started_run(directory / "warm", WARM, model=deep_model(4))
    for rank in range(2):
        with Probe(model := Decoder(), directory / "pair", name="pair", rank=rank, world_size=2) as probe:
            probe.record("overhead", Overhead(counting_ns=1000))
            serve(probe, model, 3)
    with receivers.prometheus(directory) as prometheus:
        variables = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": prometheus.otlp}
        ledgerprobe("export", counted_run(directory / "counted"), env=variables)
        ledgerprobe("export", sent[0], cold, warm, directory / "pair", imported_run(directory), env=variables)
        run_query = prometheus.ask_as_grafana
        receivers.eventually(lambda: run_query("sum(ledgerprobe_device_busy_seconds_total) > 0"))  # sent last
        yield run_query


@pytest.mark.parametrize("identity", QUERIES, ids=" / ".join)
def test_every_panel_has_series_with_the_labels_that_it_shows(ask, identity):
    (board, title, letter), target = identity, QUERIES[identity]
    recorded = title in ON_A_DEVICE or (title, letter) == ("Bandwidth", "B")
    chosen = {"model": "Decoder"} if board == "warm-cold" else {} if board == "fleet" else {"model": ".*/gpt2"}
    if title in COUNTER_PANELS:
        chosen = {"model": "counted"}
    elif board == "ledger" and "step_device_" in target["expr"] and identity != receivers.ON_THE_HOST:
        assert not ask(target["expr"], **chosen)  # The emulated GPU has no time.
        chosen = {"model": "Decoder"}
    receivers.check_panel(target, ask(target["expr"], **{"run": "imported.*"} if recorded else chosen))


def panel(ask, board, title, label=None, **chosen):
    series = ask(QUERIES[board, title, "A"]["expr"], **chosen)
    return {labels[f"ledgerprobe_{label}"]: value for labels, value in series} if label else series[0][1]


def test_the_ledgers_panels_show_the_reports_figures(ask, sent):
    run, ledger, _, _ = sent
    vllm, [sums] = {"model": ".*/gpt2"}, [sums for sums in ledger["phases"] if sums["phase"] == "decode"]
    by_term = {"+".join(row["terms"]): row for row in report(run, "--phase", "decode", "--by", "term")["rows"]}
    rows = select(ledger["rows"], phase="decode")
    assert panel(ask, "ledger", "Bytes per token by term", "terms", **vllm) == pytest.approx(
        {terms: total([row]) / sums["tokens"] for terms, row in by_term.items()}
    )
    assert panel(ask, "ledger", "Bytes per token by layer", "layer", **vllm) == pytest.approx(
        {str(layer): total(select(rows, layer=layer)) / sums["tokens"] for layer in range(LAYERS)}
    )
    assert panel(ask, "ledger", "Launches per step", **vllm) == pytest.approx(total(rows, "kernels") / sums["steps"])
    assert panel(ask, "ledger", "Graph share and padding", run="imported.*") == pytest.approx(2 * 41 / (3 * 43))


def test_the_comparing_panels_tell_starts_and_ranks_apart(ask):
    assert panel(ask, "warm-cold", "Start-up time", "compile_cache_state", model="Decoder") == {"cold": 40, "warm": 12}
    more = panel(ask, "warm-cold", "Launches per step, warm less cold", "terms", model="Decoder")
    assert (more["mlp_proj"], more["lm_head"]) == pytest.approx((2, 0))  # the warm model has one more layer
    assert not ask(QUERIES["warm-cold", "Launches per step, warm less cold", "A"]["expr"], run=".*/warm-.*")
    assert set(panel(ask, "fleet", "Step time by rank", "rank", model="pair")) == {"0", "1"}
    assert set(panel(ask, "fleet", "Bytes per token by engine", "engine")) == {"vllm", "pytorch"}


def test_every_variable_has_values(ask):
    variables = [each for board in DASHBOARDS for each in board["templating"]["list"] if each["type"] == "query"]
    assert len(variables) == 15
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert len({labels[label] for labels, _ in ask(f"last_over_time({selector}[1h])")}) > 1
