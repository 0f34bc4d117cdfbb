"""Spans from a wrapped vLLM, read back from a real trace receiver: MLflow's."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from engine_runs import EAGER, run_wrapped
from helpers import BIN, BYTE_COLUMNS, ROOT, clean_environment, free_port, report

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
COLUMNS = ("kernels", *BYTE_COLUMNS, "flops")


def call(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
        return response.read()


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [ROOT / ".tools/receivers/bin/mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    with open(directory / "log", "wb") as log:
        server = subprocess.Popen(
            [*command, "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"],
            cwd=directory,
            env=clean_environment(QUIET),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
        while True:
            try:
                call(f"{url}/health")
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()
                time.sleep(0.5)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def traces_in(receiver, experiment):
    location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": experiment}}
    found = json.loads(call(f"{receiver}/api/3.0/mlflow/traces/search", {"locations": [location]}))
    traces = []
    for summary in found.get("traces", []):
        spans = json.loads(call(f"{receiver}/api/3.0/mlflow/traces/get?trace_id={summary['trace_id']}"))["trace"][
            "spans"
        ]
        for span in spans:
            pairs = ((pair["key"], next(iter(pair["value"].values()), None)) for pair in span["attributes"])
            span["ours"] = {key.removeprefix("ledgerprobe."): value for key, value in pairs}
        traces.append(spans)
    return traces


def send(receiver, models, directory, options, env):
    created = call(f"{receiver}/api/2.0/mlflow/experiments/create", {"name": directory.name})
    experiment = json.loads(created)["experiment_id"]
    session = run_wrapped(
        directory,
        [{"model": models["gpt2"], **EAGER}],
        wrapper=[BIN / "ledgerprobe", "run", *options],
        env={"OTEL_EXPORTER_OTLP_HEADERS": f"x-mlflow-experiment-id={experiment}", **env},
    )
    assert "not sent" not in session.output
    return session.run, traces_in(receiver, experiment)


@pytest.fixture(scope="module")
def every_step(receiver, models, tmp_path_factory):
    return send(
        receiver,
        models,
        tmp_path_factory.mktemp("spans"),
        ["--otlp", receiver, "--span-interval", 0, "--observe", "every-step"],
        {},
    )


def test_a_trace_is_a_step_its_layers_and_their_kernels(every_step):
    _, traces = every_step
    assert len(traces) == 9
    for spans in traces:
        kinds = {span["span_id"]: span["ours"]["span.kind"] for span in spans}
        edges = {(kinds.get(span.get("parent_span_id")), span["ours"]["span.kind"]) for span in spans}
        assert edges == {(None, "step"), ("step", "layer"), ("layer", "kernel")}
        for span in spans:
            is_step = span["ours"]["span.kind"] == "step"
            assert span["ours"]["time.basis"] == ("measured" if is_step else "not_measured")
            assert not is_step or span["ours"]["compile_cache.state"] == "not-compiled"
            assert not is_step or span["ours"]["observed"] is True


def test_kernel_spans_rebuild_the_reports_rows(every_step):
    run, traces = every_step
    rebuilt = Counter()
    for span in (span["ours"] for spans in traces for span in spans if span["ours"]["span.kind"] == "kernel"):
        layer = int(span["layer"]) if "layer" in span else None
        rebuilt.update({(span["phase"], layer, span["terms"], column): int(span[column]) for column in COLUMNS})
    rows = report(run)["rows"]
    assert dict(rebuilt) == {
        (row["phase"], row["layer"], "+".join(row["terms"]), column): row[column] for row in rows for column in COLUMNS
    }


def test_the_standard_variables_alone_send_sampled_steps(receiver, models, tmp_path):
    _, traces = send(receiver, models, tmp_path, [], {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver})
    roots = [span["name"] for spans in traces for span in spans if span["ours"]["span.kind"] == "step"]
    assert sorted(roots) == ["step decode", "step prefill"]
