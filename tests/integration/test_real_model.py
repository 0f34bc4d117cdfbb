"""SmolLM2-135M-Instruct in float32: served and compiled, and eager."""

import socket

import pytest

from engine_runs import EAGER, SMOL
from helpers import diff, ledgerprobe, report, select, total

LAYER_WEIGHT_BYTES = 14_160_384
KV_BYTES_PER_TOKEN = 1_536


@pytest.fixture(scope="module")
def compiled(served):
    return served[0] / "warm-1"


@pytest.fixture(scope="module")
def eager(forks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("smol-eager")
    engine = {"model": SMOL, "dtype": "float32", "load_format": "auto", **EAGER}
    return forks.run(directory, [engine]).run


def decode_rows(run, *options):
    return report(run, "--phase", "decode", "--per", "step", *options)["rows"]


@pytest.mark.parametrize("start", ["cold-1", "warm-1"])
def test_a_compiled_layer_makes_ten_launches_and_reads_its_weights_once(served, start):
    rows = decode_rows(served[0] / start)
    for layer in range(1, 30):
        assert total(select(rows, layer=layer), "kernels") == 10
        assert total(select(rows, layer=layer), "weight_bytes") == LAYER_WEIGHT_BYTES
    swiglu = select(rows, "activation", layer=15)
    assert (total(swiglu, "kernels"), total(swiglu)) == (1, 18_432)


def test_a_layers_launches_are_listed_in_order(compiled):
    rows = decode_rows(compiled, "--layer", 15, "--by", "kernel")
    assert ["+".join(row["terms"]) for row in rows] == [
        *("norm+residual", "attn_proj", "rope", "kv_write", "attention", "attn_proj"),
        *("norm+residual", "mlp_proj", "activation", "mlp_proj"),
    ]


def test_an_eager_layer_reads_the_same_weights_in_far_more_launches(eager):
    rows = select(decode_rows(eager), layer=15)
    assert total(rows, "weight_bytes") == LAYER_WEIGHT_BYTES
    # Two norms of 6, RoPE of 10, four products, two residual adds, SwiGLU's two, attention and the KV write.
    assert total(rows, "kernels") == 32
    swiglu = select(rows, "activation")
    assert (total(swiglu, "kernels"), total(swiglu)) == (2, 30_720)


def test_kv_bytes_follow_the_context(eager):
    rows = report(eager, "--layer", 15)["rows"]
    contexts = range(21, 29)
    assert total(select(rows, "attention", phase="decode"), "kv_bytes") == sum(contexts) * KV_BYTES_PER_TOKEN
    assert total(select(rows, "kv_write", phase="decode"), "kv_bytes") == len(contexts) * KV_BYTES_PER_TOKEN
    assert total(select(rows, "attention", phase="prefill"), "kv_bytes") == 20 * KV_BYTES_PER_TOKEN


def test_warm_up_passes_are_not_steps(compiled):
    phases = {phase["phase"]: phase for phase in report(compiled)["phases"]}
    assert {name: phase["steps"] for name, phase in phases.items()} == {"prefill": 3, "decode": 3 * 23}
    assert phases["decode"]["observed_steps"] <= 4


@pytest.mark.parametrize("mode", ["compiled", "eager"])
def test_every_weight_is_seen_and_little_is_unattributed(mode, request):
    document = report(request.getfixturevalue(mode))
    assert [layer["share"] for layer in document["ranks"][0]["weights_seen"]] == [1] * 30
    assert total(select(document["rows"], "other")) < 0.01 * total(document["rows"])
    assert document["warnings"] == []


def test_the_table_folds_identical_layers(compiled):
    table = ledgerprobe("report", compiled).stdout
    assert all(text in table for text in ("1-29", "per step", "per token", "engine's", "model's", "warm"))


def test_cold_and_warm_launch_the_same_kernels_and_warm_starts_sooner(served):
    directory, verdict, users_cache = served
    cold, warm = (start["ranks"][0] for start in verdict["starts"])
    assert (cold["cache_state"], warm["cache_state"], verdict["outcome"]) == ("cold", "warm", "same")
    assert cold["fingerprint"] == warm["fingerprint"] is not None
    assert warm["startup_ns"] < cold["startup_ns"]
    assert verdict["comparisons"][0]["diff"]["changes"] == []
    assert ledgerprobe("diff", directory / "cold-1", directory / "warm-1").stdout.startswith("No difference")
    assert not any(users_cache.iterdir())


def test_warm_cold_leaves_no_server_and_no_cache_behind(served):
    assert sorted(path.name for path in served[0].iterdir()) == ["cold-1", "cold-1.log", "warm-1", "warm-1.log"]
    log = (served[0] / "warm-1.log").read_text()
    port = int(log.partition("http://127.0.0.1:")[2].split()[0])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_run_holds_no_prompt_or_key_and_only_its_owner_reads_it(compiled):
    for path in compiled.iterdir():
        assert not any(secret in path.read_text() for secret in ("hunter2", "France"))
        assert path.stat().st_mode & 0o077 == 0


def test_eager_against_compiled_shows_what_came_unfused_and_fails_the_gate(compiled, eager):
    document = diff(compiled, eager, "--fail-on", "kernels", status=1)
    fusions = {change["term"]: change["verdict"] for change in document["changes"] if change["kind"] == "fusion"}
    assert {fusions[term] for term in ("norm", "residual", "rope", "activation")} == {"unfused"}
    assert not {"attention", "mlp_proj", "attn_proj"} & fusions.keys()
    assert not document["same_kernels"]
    assert {"kernel_added", "kernel_removed", "row"} <= {change["kind"] for change in document["changes"]}
    (rank,) = document["ranks"]
    assert {"name": "enforce_eager", "before": "False", "after": "True"} in rank["settings"]
    assert all(step["a"]["flops"] == step["b"]["flops"] for step in rank["steps"])
    assert diff(compiled, eager, "--fail-on", "bytes=0.01", status=1)["gate_failures"]
    assert "unfused" in ledgerprobe("diff", compiled, eager).stdout
