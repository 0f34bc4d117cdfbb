"""`--prometheus`, scraped by a real Prometheus and by hand."""

import re
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ledgerprobe import Probe
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.overhead import Overhead
from ledgerprobe.telemetry import names
from tests.support import receivers
from tests.support.helpers import BIN, ROOT, clean_environment, ledgerprobe, report, select, total
from tests.support.plain_model import Decoder
from tests.support.plain_runs import COLD, WARM, deep_model, imported_run, serve, started_run, stored_vllm_run
from tests.support.receivers import DASHBOARDS, ON_A_DEVICE, ON_THE_HOST, QUERIES, eventually
from tests.support.stand_in_counters import COUNTER_PANELS, counted_run

pytestmark = pytest.mark.slow
PLAIN_ENGINE = [sys.executable, Path(__file__).with_name("plain_engine.py")]
ANY_PORT = ("--prometheus", "127.0.0.1:0")
ODD_MODEL = 'a "model"\\ with\nµ}'


@contextmanager
def serving(verb, *arguments):
    """Gives the process, and the address that it says it serves at."""
    variables = clean_environment()
    variables["PYTHONPATH"] = f"{ROOT}:{variables.get('PYTHONPATH', '')}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = list(map(str, [BIN / "ledgerprobe", verb, *ANY_PORT, *arguments]))
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
        try:
            said = process.stderr.readline()
            address = re.search(r"serving metrics at http://(\S+)/metrics", said)
            assert address, said
            yield process, address[1]
        finally:
            process.terminate()


def run_steps(engine, steps):
    print(steps, file=engine.stdin, flush=True)
    assert engine.stdout.readline() == "done\n"


def scrape(address, name, timeout=None):
    """With a timeout, it says so as Prometheus does. It waits for the answer all the same."""
    headers = {"X-Prometheus-Scrape-Timeout-Seconds": str(timeout)} if timeout else {}
    with build_opener(ProxyHandler({})).open(Request(f"http://{address}/metrics", headers=headers)) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return [sample for family in families for sample in family.samples if sample.name == f"ledgerprobe_{name}"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """vLLM, a cold start, a warm one, two ranks, ranks with counters, and a recording."""
    directory = tmp_path_factory.mktemp("stored")
    for rank in range(2):
        with Probe(model := Decoder(), directory / "pair", name="pair", rank=rank, world_size=2) as probe:
            probe.record("overhead", Overhead(counting_ns=1000))
            serve(probe, model, 3)
    starts = started_run(directory / "cold", COLD), started_run(directory / "warm", WARM, model=deep_model(4))
    counted = counted_run(directory / "counted")
    return [stored_vllm_run(directory), *starts, directory / "pair", counted, imported_run(directory)]


@pytest.fixture(scope="module")
def scraped(stored, tmp_path_factory):
    """A Prometheus that has scraped the stored runs, and a wrapped engine that ran 12 steps. Also that engine's run."""
    directory = tmp_path_factory.mktemp("scraped")
    with ExitStack() as stack:
        engine, live = stack.enter_context(serving("run", "-o", directory / "wrapped", "--", *PLAIN_ENGINE))
        _, exported = stack.enter_context(serving("export", *stored))
        prometheus = stack.enter_context(receivers.scraping_prometheus(directory, [live, exported]))
        for more, steps in ((5, 5), (7, 12)):
            run_steps(engine, more)
            query = f'ledgerprobe_steps_total{{instance="{live}"}} == {steps}'
            eventually(lambda query=query: prometheus.ask_as_grafana(query))
        eventually(lambda: prometheus.ask_as_grafana("ledgerprobe_device_busy_seconds_total > 0"))
        yield prometheus, directory / "wrapped"


@pytest.mark.parametrize("identity", QUERIES, ids=" / ".join)
def test_every_panel_has_series_with_the_labels_that_it_shows(scraped, identity):
    """The wrapped engine serves every panel that asks nothing of a start-up, a device or a second rank."""
    board, title, letter = identity
    if title in ON_A_DEVICE or (title, letter) == ("Bandwidth", "B"):
        runs = ["imported.*"]
    elif title in COUNTER_PANELS:
        runs = [".*/counted-.*"]
    elif board == "warm-cold":
        runs = [".*/(cold|warm)-.*"]
    elif identity == ON_THE_HOST:
        runs = [".*/vllm-.*"]
        assert not scraped[0].ask_as_grafana(QUERIES[identity]["expr"], run="imported.*")
    elif "step_device_" in QUERIES[identity]["expr"] and title != "The probe's cost":
        runs = [".*/wrapped-.*", "imported.*", ".*"]
        assert not scraped[0].ask_as_grafana(QUERIES[identity]["expr"], run=".*/vllm-.*")  # Its GPU was emulated.
    else:
        runs = [".*/wrapped-.*", ".*/vllm-.*", ".*"]
    for run in runs:
        receivers.check_panel(QUERIES[identity], scraped[0].ask_as_grafana(QUERIES[identity]["expr"], run=run))


def test_every_variable_has_values(scraped):
    for variable in (each for board in DASHBOARDS for each in board["templating"]["list"] if each["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert len({labels[label] for labels, _ in scraped[0].ask_as_grafana(selector)}) > 1


@pytest.mark.parametrize("name", ["wrapped", "vllm"])
def test_the_panels_show_the_reports_figures(scraped, stored, name):
    run = scraped[1] if name == "wrapped" else stored[0]
    ledger = report(run, "--phase", "decode", "--by", "term")
    [sums], rows = ledger["phases"], ledger["rows"]

    def panel(title):
        return scraped[0].ask_as_grafana(QUERIES["ledger", title, "A"]["expr"], run=f".*/{name}-.*")

    assert {labels["ledgerprobe_terms"]: value for labels, value in panel("Bytes per token by term")} == pytest.approx(
        {"+".join(row["terms"]): total([row]) / sums["tokens"] for row in rows}
    )
    assert panel("Launches per step")[0][1] == pytest.approx(total(rows, "kernels") / sums["steps"])
    on_device = [total(rows) / sums["device_time_ns"] * 1e9] if name == "wrapped" else []
    assert [value for _, value in panel("Bandwidth")] == pytest.approx(on_device)


def test_the_series_are_those_that_arrive_over_otlp(scraped, stored, tmp_path):
    def series_in(store):
        found = store.ask_as_grafana('{__name__=~"ledgerprobe_.+", ledgerprobe_run!~".*/wrapped-.*"}')
        for labels, _ in found:
            del labels["job"], labels["instance"]
            if "le" in labels:
                labels["le"] = float(labels["le"])
        return {frozenset(labels.items()): value for labels, value in found}

    served = series_in(scraped[0])
    assert len({dict(labels)["__name__"] for labels in served}) >= len(names.METRICS)
    with receivers.prometheus(tmp_path) as other:
        variables = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": other.otlp}
        ledgerprobe("export", stored[0], "--as-now", env=variables)
        ledgerprobe("export", *stored[1:], env=variables)
        eventually(lambda: other.ask_as_grafana("ledgerprobe_device_busy_seconds_total > 0"))  # sent last
        sent = series_in(other)

    def without_digests(series):
        """The vLLM's run is too old to send but as a copy, which has another."""
        return {
            frozenset((name, value[:-7] if name == "ledgerprobe_run" else value) for name, value in labels): figure
            for labels, figure in series.items()
        }

    assert without_digests(served) == pytest.approx(without_digests(sent))


def test_a_stored_runs_counters_begin_as_long_ago_as_it_lasted_and_curl_sees_the_totals(stored):
    ledger, steps = report(stored[0]), report(stored[0], "--by", "step")["steps"]
    lasted = (steps[-1]["start_ns"] + steps[-1]["wall_ns"] - steps[0]["start_ns"]) / 1e9
    with serving("export", stored[0]) as (process, address):
        by_hand = eventually(lambda: scrape(address, "kernels_total"))
        assert sum(sample.value for sample in by_hand) == ledger["totals"]["kernels"]
        before = time.time()
        zeros = scrape(address, "kernels_total", timeout=60)
        assert len(zeros) == len(by_hand) and {sample.value for sample in zeros} == {0}
        assert all(before - 0.002 <= float(sample.timestamp) + lasted <= time.time() for sample in zeros)
        assert scrape(address, "kernels_total", timeout=60) == by_hand
        assert {sample.labels["ledgerprobe_emulated"] for sample in by_hand} == {"true"}
        assert not scrape(address, "kernel_time_seconds_total")  # unknown, and so not 0
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0 and process.stderr.read() == ""


@pytest.mark.parametrize("loss", ["hangs up", "is answered too late"])
def test_a_scrape_that_times_out_does_not_use_up_the_counters_start(tmp_path, loss):
    with serving("export", started_run(tmp_path, WARM), "--follow") as (process, address):
        eventually(lambda: scrape(address, "steps_total"))
        if loss == "hangs up":
            process.send_signal(signal.SIGSTOP)
            with socket.create_connection(tuple(address.split(":"))) as impatient:
                impatient.sendall(b"GET /metrics HTTP/1.1\r\nX-Prometheus-Scrape-Timeout-Seconds: 60\r\n\r\n")
                impatient.shutdown(socket.SHUT_WR)  # The server sees a hang-up, and the test sees when it has finished.
                time.sleep(0.5)  # A sidecar must outlive a pause that is longer than its wait for signals.
                process.send_signal(signal.SIGCONT)
                assert b"ledgerprobe_steps_total" in impatient.makefile("rb").read()
        else:
            assert scrape(address, "steps_total", timeout=1e-6)
        [zero] = scrape(address, "steps_total", timeout=60)
        started_ns = read_run([tmp_path]).ranks[0].worker.started_ns
        assert (zero.value, float(zero.timestamp)) == (0, pytest.approx(started_ns / 1e9, abs=0.002))
        assert [sample.value for sample in scrape(address, "steps_total", timeout=60)] == [4]


def test_a_sidecar_waits_for_its_run_follows_restarts_and_sends_too(tmp_path, collector):
    run = tmp_path / "run"
    with serving("export", run, "--follow", "--layer-series", 0, "--otlp", collector.url) as (process, address):
        assert scrape(address, "steps_total") == []
        for decodes in (3, 5):
            started_run(run, WARM, decodes, name=ODD_MODEL)
        eventually(lambda: sum(sample.value for sample in scrape(address, "steps_total")) == 8)
        samples = scrape(address, "steps_total")
        assert {sample.labels["ledgerprobe_life"]: sample.value for sample in samples} == {"1": 3, "2": 5}
        assert {sample.labels["gen_ai_request_model"] for sample in samples} == {ODD_MODEL}
        assert not scrape(address, "layer_kernels_total")
        process.terminate()
        assert process.wait() == 0 and collector.spans


def test_clients_that_stall_or_hang_up_and_a_lost_run_leave_the_engine_alone(tmp_path):
    with serving("run", "-o", tmp_path / "run", "--", *PLAIN_ENGINE) as (engine, address):
        host, port = address.split(":")
        with socket.create_connection((host, port)) as stalled:
            stalled.sendall(b"GET /metr")
            with socket.create_connection((host, port)) as rude:
                rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            run_steps(engine, 3)
            eventually(lambda: [sample.value for sample in scrape(address, "steps_total")] == [3])
            (tmp_path / "run").rename(tmp_path / "moved")
            for _ in range(2):
                with pytest.raises(HTTPError, match="503"):
                    scrape(address, "steps_total")
            (tmp_path / "moved").rename(tmp_path / "run")
            run_steps(engine, 1)
            eventually(lambda: [sample.value for sample in scrape(address, "steps_total")] == [4])
            _, said = engine.communicate(timeout=60)
    assert engine.returncode == 0 and "Traceback" not in said and said.count("scrapes fail") == 1
    assert select(report(tmp_path / "run")["phases"], steps=4)


@pytest.mark.parametrize("address", ["9464", ":9464", "localhost", "127.0.0.1:http", "127.0.0.1:65536", "::1:80", ""])
def test_a_bad_address_gets_one_line_before_the_engine_starts(tmp_path, address):
    done = ledgerprobe("run", "--prometheus", address, "--", "touch", "started", cwd=tmp_path, status=2)
    assert done.stderr.count("\n") == 1 and "expected HOST:PORT" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_gets_one_line_before_the_engine_starts(stored, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for verb, *rest in (("run", "--", "touch", "started"), ("export", stored[1])):
            done = ledgerprobe(verb, "--prometheus", address, *rest, cwd=tmp_path, status=2)
            assert done.stderr == f"ledgerprobe: --prometheus {address}: Address already in use\n"
    assert not list(tmp_path.iterdir())


def test_idle_connections_do_not_keep_a_scrape_out(tmp_path):
    with serving("export", started_run(tmp_path, WARM)) as (process, address), ExitStack() as connections:
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (256, 256))
        host, _, port = address.partition(":")
        for _ in range(900):
            connections.enter_context(socket.create_connection((host, int(port)), timeout=5))
        assert sum(sample.value for sample in scrape(address, "steps_total")) == 4
