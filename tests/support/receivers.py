"""Real OTLP receivers and stores, on loopback, and the dashboards' queries. `make receivers` installs them."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.helpers import ROOT, clean_environment, free_port

_MLFLOW_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
# VictoriaMetrics copies resource attributes to every series. Prometheus's own receiver keeps only these two.
_AS_PROMETHEUS_LABELS = """
- {source_labels: [service_name], target_label: job}
- {source_labels: [service_instance_id], target_label: instance}
- {action: labeldrop, regex: "service_.*|host_name|ledgerprobe_(device|engine_version|not_real)"}
"""
DASHBOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "docker/grafana/dashboards").iterdir())]
QUERIES = {
    (board["uid"].removeprefix("ledgerprobe-"), panel["title"], target["refId"]): target
    for board in DASHBOARDS
    for panel in board["panels"]
    for target in panel.get("targets", ())
    if "expr" in target
}
ON_A_DEVICE = {
    *(f"{figure} by {row}" for figure in ("Kernel time per step", "Bytes a second") for row in ("term", "layer")),
    "Device idle",
}
ON_THE_HOST = ("ledger", "Step time", "D")  # It is left out where the host is the device.


def check_panel(target, series):
    """It has series, which its legend tells apart."""
    shown = re.findall(r"{{(\w+)}}", target["legendFormat"])
    assert series and all(value == value and abs(value) != float("inf") for _, value in series)
    if target.get("format") != "table":
        assert len({tuple(labels[name] for name in shown) for labels, _ in series}) == len(series)


def program(path):
    if not (found := ROOT / ".tools" / path).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{found} is not installed; `make receivers` tries to")
    return found


def call(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return response.read()


def eventually(check, seconds=120):
    """The first true result. A failed connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if result := check():
                return result
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)


@contextmanager
def _server(directory, command, health, env=None):
    directory.mkdir(exist_ok=True)
    with open(directory / "log", "wb") as log:
        options = {"cwd": directory, "env": clean_environment(env), "stdout": log, "stderr": log}
        server = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)

    def is_up():
        assert server.poll() is None, (directory / "log").read_text()
        return call(health) is not None

    try:
        eventually(is_up, 300)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class Mlflow:
    def __init__(self, url):
        self.url = url

    def new_experiment(self, name):
        return json.loads(call(f"{self.url}/api/2.0/mlflow/experiments/create", {"name": name}))["experiment_id"]

    def traces(self, experiment):
        """Each span has our attributes under `ours`, without their prefix."""
        location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": experiment}}
        found = json.loads(call(f"{self.url}/api/3.0/mlflow/traces/search", {"locations": [location]}))
        urls = (f"{self.url}/api/3.0/mlflow/traces/get?trace_id={each['trace_id']}" for each in found.get("traces", []))
        traces = [json.loads(call(url))["trace"]["spans"] for url in urls]
        for span in (span for spans in traces for span in spans):
            values = ((pair["key"], *next(iter(pair["value"].items()), ("", None))) for pair in span["attributes"])
            span["ours"] = {
                key.removeprefix("ledgerprobe."): int(value) if kind == "int_value" else value
                for key, kind, value in values
            }
        return traces


@contextmanager
def mlflow(directory):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [program("receivers/bin/mlflow"), "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    with _server(directory, [*command, "--backend-store-uri", "sqlite:///mlflow.db"], f"{url}/health", _MLFLOW_QUIET):
        yield Mlflow(url)


class MetricStore:
    def __init__(self, url, otlp=None):
        self.url, self.otlp = url, otlp

    def ask(self, path, **parameters):
        answer = json.loads(call(f"{self.url}/api/v1/{path}?{urlencode(parameters)}"))
        assert answer["status"] == "success" and not answer.get("warnings"), answer
        return answer["data"]

    def ask_as_grafana(self, expression, **chosen):
        values = {"engine": ".*", "model": ".*", "run": ".*", "rank": ".*", "phase": "decode", **chosen}
        values |= {"__rate_interval": "1h", "__range": "1h"}
        text = re.sub(r"\$\{?(\w+)(?::regex\})?", lambda match: values[match[1]], expression)
        series = self.ask("query", query=text, time=time.time())["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def latest(self, selector):
        """VictoriaMetrics' last raw sample of each series, with its labels."""
        call(f"{self.url}/internal/force_flush")
        lines = call(f"{self.url}/api/v1/export?{urlencode({'match[]': selector})}").splitlines()
        return [(series["metric"], series["values"][-1]) for series in map(json.loads, lines)]


@contextmanager
def victoria_metrics(directory):
    address = f"127.0.0.1:{free_port()}"
    command = [program("programs/debian/usr/bin/victoria-metrics"), f"-httpListenAddr={address}"]
    with _server(
        directory, [*command, "-storageDataPath=data", "-opentelemetry.usePrometheusNaming"], f"http://{address}/health"
    ):
        yield MetricStore(f"http://{address}", f"http://{address}/opentelemetry/v1/metrics")


@contextmanager
def prometheus(directory):
    """With the shipped configuration. Debian builds it without its OTLP receiver, so vmagent translates."""
    store, agent = (f"127.0.0.1:{free_port()}" for _ in range(2))
    (directory / "labels.yaml").write_text(_AS_PROMETHEUS_LABELS)
    stores = [
        *(program("programs/debian/usr/bin/prometheus"), f"--config.file={ROOT / 'docker/prometheus.yaml'}"),
        *("--storage.tsdb.path=data", f"--web.listen-address={store}", "--web.enable-remote-write-receiver"),
    ]
    translates = [
        *(program("programs/debian/usr/bin/vmagent"), f"-httpListenAddr={agent}", "-opentelemetry.usePrometheusNaming"),
        *(f"-remoteWrite.url=http://{store}/api/v1/write", "-remoteWrite.forcePromProto", "-remoteWrite.queues=1"),
        *(f"-remoteWrite.relabelConfig={directory / 'labels.yaml'}", "-remoteWrite.tmpDataPath=data"),
    ]
    with (
        _server(directory / "prometheus", stores, f"http://{store}/-/ready"),
        _server(directory / "vmagent", translates, f"http://{agent}/health"),
    ):
        yield MetricStore(f"http://{store}", f"http://{agent}/opentelemetry/v1/metrics")


@contextmanager
def scraping_prometheus(directory, targets):
    """With none of our settings: all that it is told is where to scrape, and how often."""
    address = f"127.0.0.1:{free_port()}"
    job = {"job_name": "ledgerprobe", "scrape_interval": "2s", "static_configs": [{"targets": targets}]}
    (directory / "scraping.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [program("programs/debian/usr/bin/prometheus"), f"--config.file={directory / 'scraping.yaml'}"]
    command += ["--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with _server(directory / "scraping", command, f"http://{address}/-/ready"):
        yield MetricStore(f"http://{address}")


class Terminal:
    """A command in tmux."""

    def __init__(self, directory):
        self._command = [program("programs/conda/bin/tmux"), "-u", "-f", os.devnull, "-S", directory / "tmux"]

    def tmux(self, *arguments):
        command = list(map(str, [*self._command, *arguments]))
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True, check=True).stdout

    def shows(self, text):
        try:
            return eventually(lambda: text in (screen := self.tmux("capture-pane", "-p")) and screen, 30)
        except AssertionError:
            pytest.fail(f"{text!r} did not come:\n{self.tmux('capture-pane', '-p')}")


@contextmanager
def terminal(directory, command, columns=200, lines=60):
    screen = Terminal(directory)
    pid = int(screen.tmux("new", "-d", "-P", "-F", "#{pane_pid}", "-x", columns, "-y", lines, *command))
    try:
        yield screen
    finally:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


@contextmanager
def collectors_receiver(directory):
    """otel-tui, which embeds the OpenTelemetry Collector's receiver. Gives its screen and its gRPC address."""
    grpc, http = free_port(), free_port()
    command = [program("programs/conda/bin/otel-tui"), "--host", "127.0.0.1", "--grpc", grpc, "--http", http]
    with terminal(directory, [*command, "--disable-internal-metrics"]) as screen:
        eventually(lambda: socket.create_connection(("127.0.0.1", grpc)).close() is None)
        yield screen, f"grpc://127.0.0.1:{grpc}"
