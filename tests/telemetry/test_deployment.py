"""The dashboards, docker/ and the examples, as far as they can be checked with no Grafana and no container engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, quote, urlsplit

import pytest
import yaml

from tests.support import receivers
from tests.support.helpers import BIN, ROOT, clean_environment, ledgerprobe
from tests.support.plain_runs import COLD, WARM, started_run
from tests.support.receivers import program
from tests.support.scripted_requests import eventful_run
from tests.support.stand_in_collector import attributes_of

pytestmark = pytest.mark.slow
DOCKER = ROOT / "docker"
DASHBOARDS = sorted((DOCKER / "grafana/dashboards").iterdir())
COUNTS_ERRORS = """
const {parser} = require("@grafana/lezer-traceql");
console.log(JSON.stringify(JSON.parse(process.argv[1]).map((query) => {
  let errors = 0;
  parser.parse(query).iterate({enter: (node) => { errors += node.type.isError; }});
  return errors;
})));
"""


def test_the_committed_dashboards_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, DOCKER / "grafana/generate.py", tmp_path], check=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {p.name: p.read_text() for p in DASHBOARDS}


def trace_searches():
    for panel in (panel for path in DASHBOARDS for panel in json.loads(path.read_text())["panels"]):
        yield from (target["query"] for target in panel.get("targets", ()) if target.get("queryType") == "traceql")
        for link in panel.get("fieldConfig", {}).get("defaults", {}).get("links", ()):
            for label in re.findall(r"__field\.labels\.(\w+)", link["url"]):
                assert f"{{{{{label}}}}}" in panel["targets"][0]["legendFormat"]
            [panes] = parse_qs(urlsplit(link["url"]).query)["panes"]
            yield json.loads(panes)["a"]["queries"][0]["query"]


ODD_MODEL = "org/Llama-3.1+lora (v2)&more"


def filled_in(text, values):
    """By Grafana's formats. A link's default is JavaScript's encodeURI."""
    formats = {
        None: lambda value: quote(value, safe=";,/?:@&=+$#"),
        "percentencode": lambda value: quote(value, safe=""),
        "regex": lambda value: re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value),
        "pipe": str,
    }
    return re.sub(r"\$\{([\w.]+)(?::(\w+))?\}", lambda found: formats[found[2]](values.get(found[1], "1")), text)


def panels(board):
    return {panel["title"]: panel for panel in json.loads(board.read_text())["panels"]}


def test_a_link_carries_the_clicked_terms_and_the_model_unchanged():
    by_term = panels(DOCKER / "grafana/dashboards/ledger.json")["Bytes per token by term"]
    (link,) = by_term["fieldConfig"]["defaults"]["links"]
    url = filled_in(link["url"], {"model": ODD_MODEL, "__field.labels.ledgerprobe_terms": "norm+residual"})
    search = json.loads(parse_qs(urlsplit(url).query)["panes"][0])["a"]["queries"][0]["query"]
    assert '.terms = "norm+residual"' in search and f'.model = "{ODD_MODEL}"' in search


def test_prometheus_finds_a_model_of_any_name_with_its_pod_and_each_start(tmp_path):
    for _restart in range(2):
        run = started_run(tmp_path / "a+b", WARM, name=ODD_MODEL)
    with receivers.prometheus(tmp_path) as prometheus:
        variables = {
            "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=p",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": prometheus.otlp,
        }
        ledgerprobe("export", run, env=variables)

        def ask(expression):
            expression = re.sub(r"\$__\w+", "1h", filled_in(expression, {"model": ODD_MODEL}))
            return prometheus.ask("query", query=re.sub(r"\$\w+", ".*", expression))["result"]

        receivers.eventually(lambda: len(ask('ledgerprobe_steps_total{ledgerprobe_pod="p"} == 4')) == 2)
        assert re.fullmatch(r"[\w./-]+", ask("ledgerprobe_steps_total")[0]["metric"]["ledgerprobe_run"])
        found = {
            title: ask(target["expr"])
            for board in DASHBOARDS
            for title, panel in panels(board).items()
            for target in panel.get("targets", ())
            if "expr" in target
        }
    assert found["Bytes per token by term"] and len(found["Starts"]) == 2
    assert [series["value"][1] for series in found["Start-up time"]] == ["12"]


def test_traceql_parses():
    searches = [re.sub(r"\$\{[^}]+\}", "1", search) for search in trace_searches()]
    command = ["node", "-e", COUNTS_ERRORS, json.dumps(['{ span.a = = "b" }', *searches])]
    errors = json.loads(subprocess.check_output(command, cwd=program("programs/npm/node_modules").parent))
    assert errors[0] and len(searches) > 10 and not any(errors[1:])


def test_traceql_asks_only_for_attributes_that_spans_have(tmp_path, collector):
    runs = started_run(tmp_path / "started", COLD), eventful_run(tmp_path / "requests")
    ledgerprobe("export", *runs, "--otlp", collector.url)
    sent = {}
    for attributes in map(attributes_of, collector.spans):
        sent.setdefault(attributes["span.kind"], set()).update(attributes)
    for part in (part for search in trace_searches() for part in search.split(">>")):
        [kind] = re.findall(r'span\.kind = "(\w+)"', part)
        assert {name.removeprefix("ledgerprobe.") for name in re.findall(r"[ (]span\.([\w.]+)", part)} <= sent[kind]


def test_the_compose_file_is_valid_and_its_parts_fit_together():
    command = [program("programs/conda/bin/docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=DOCKER))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    mounted = {
        (name, volume["target"]): Path(volume["source"])
        for name, service in services.items()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    assert all(source.exists() for source in mounted.values())
    for name in ("collector", "tempo", "prometheus"):
        [configuration] = re.findall(r"config(?:\.file)?=(\S+)", " ".join(services[name]["command"]))
        assert yaml.safe_load(mounted[name, configuration].read_text())
    [provider] = yaml.safe_load((DOCKER / "grafana/provisioning/dashboards/ledgerprobe.yaml").read_text())["providers"]
    assert sorted(mounted["grafana", provider["options"]["path"]].iterdir()) == DASHBOARDS
    settings = (DOCKER / "collector.yaml", DOCKER / "grafana/provisioning/datasources/ledgerprobe.yaml")
    assert {host for path in settings for host in re.findall(r"http://(\w+):", path.read_text())} <= services.keys()


def test_the_kubernetes_example_starts_its_engine_under_the_launcher(tmp_path, collector):
    deployment, service = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    template = deployment["spec"]["template"]
    [container] = template["spec"]["containers"]
    assert (
        service["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    )
    assert {m["name"] for m in container["volumeMounts"]} == {volume["name"] for volume in template["spec"]["volumes"]}
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$LEDGERPROBE_RUN" "$@"\n')  # a stand-in
    (tmp_path / "vllm").chmod(0o755)
    variables = {each["name"]: each.get("value", "") for each in container["env"]}
    variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for _restart in range(2):
        started = ledgerprobe(*container["command"][1:], *container["args"], env=variables, cwd=tmp_path)
        assert started.stdout.startswith(f"{tmp_path}/runs/") and " serve Qwen" in started.stdout


def test_the_ci_gate_fails_a_build_that_moves_more_bytes(tmp_path):
    baseline = started_run(tmp_path / "baseline", None)
    command = [ROOT / "examples/ci_gate.sh", baseline, sys.executable, Path(__file__).with_name("plain_engine.py")]
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": ROOT, "TMPDIR": tmp_path}
    same, wider = (
        subprocess.run(command, input="3", env=clean_environment(variables | change), capture_output=True, text=True)
        for change in ({}, {"WIDTH": 160})
    )
    assert same.returncode == 0, same.stderr
    assert wider.returncode == 1 and "the gate failed" in wider.stderr
