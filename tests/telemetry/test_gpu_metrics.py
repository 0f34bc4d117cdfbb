"""The GPUs' counters as metrics, and the dashboards' panels of them."""

import pytest
from pytest import approx

from ledgerprobe.sources.running_counters import RunningCounters
from ledgerprobe.store.gpu_counters import counters_file, joined
from ledgerprobe.store.reader import read_run
from tests.support import receivers
from tests.support.helpers import ledgerprobe, report
from tests.support.stand_in_counters import (
    BYTES_A_SECOND,
    SECOND,
    SERVES_FROM,
    WATTS,
    add_counters,
    counted_run,
    serve_on,
    span,
    steady_spans,
)


def test_the_metrics_count_from_the_first_step_to_the_last(tmp_path, collector):
    ledgerprobe("export", counted_run(tmp_path, "ab"), "--otlp", collector.url)
    names = ("energy", "energy.time", "traffic", "traffic.time", "token_share")
    sent = [collector.total(f"gpu.{name}", rank=1, gpu="GPU-b") for name in names]
    assert sent == [20 * WATTS, 20, 20 * BYTES_A_SECOND, 20, 0.5]


def test_a_counter_that_was_not_read_is_not_sent(tmp_path, collector):
    add_counters(serve_on(tmp_path, "a"), [each._replace(dram_bytes=0, dram_ns=0) for each in steady_spans()])
    ledgerprobe("export", tmp_path, "--otlp", collector.url)
    assert collector.points("gpu.energy") and not collector.points("gpu.traffic") + collector.points("gpu.traffic.time")


def test_a_follower_counts_each_second_once_while_the_file_joins_its_spans(tmp_path):
    [log] = read_run([serve_on(tmp_path, "a", until=SERVES_FROM + 1)]).ranks
    file, follower = counters_file(tmp_path, log.worker), RunningCounters(log)
    for second in range(2000):
        file.append([span(second)], joined, most_bytes=20_000)
        sums = follower.until((second + 1) * SECOND, is_last=False)
    assert len(file.read_on()[0]) < 400
    assert (sums.millijoules, sums.energy_ns) == (1990 * 1000 * WATTS, 1990 * SECOND)


@pytest.mark.slow
def test_the_panels_give_the_reports_figures(tmp_path):
    run = counted_run(tmp_path / "run", "aabc", replicas=2)
    counters = report(run)["gpu_counters"]
    with receivers.prometheus(tmp_path) as prometheus:
        ledgerprobe("export", run, env={"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": prometheus.otlp})
        # vmagent passes samples on in its own time. Each rank sends its first, its last step's and its closing one.
        whole = "count_over_time(ledgerprobe_steps_total[1h]) == 3"
        receivers.eventually(lambda: len(prometheus.ask_as_grafana(whole)) == 4)

        def ask(title, letter):
            """Prometheus spreads a counter's rise over the whole of the range, which here is 20 s of an hour."""
            series = prometheus.ask_as_grafana(receivers.QUERIES["ledger", title, letter]["expr"])
            return {labels.get("ledgerprobe_gpu"): value for labels, value in series}

        measured, derived = (ask("DRAM traffic beside the ledger's", letter) for letter in "AB")
        energy = ask("Energy per token", "A")
        [(_, steps_a_second)] = prometheus.ask_as_grafana("max(rate(ledgerprobe_steps_total[1h]))")
    served_share = steps_a_second / 4
    assert measured == approx({gpu["uuid"]: gpu["dram_bytes_per_second"] for gpu in counters["gpus"]})
    assert derived == approx({gpu["uuid"]: gpu["ledger_bytes_per_second"] * served_share for gpu in counters["gpus"]})
    assert energy[None] * served_share == approx(counters["engines"][0]["joules_per_token"])
