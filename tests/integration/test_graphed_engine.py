"""vLLM's real graph wrappers and attention operator, over a stand-in graph class."""

import pytest

from engine_runs import EAGER
from helpers import BYTE_COLUMNS, report, select, total
from tiny_models import LAYERS

DECODE_STEPS = 22


@pytest.fixture(scope="module")
def sessions(models, forks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("graphed")
    engine = {"model": models["qwen3"], "workload": "batch", **EAGER}
    setups = {"eager": None, "full": "graphed:full", "breakable": "graphed:breakable"}
    engines = {name: {**engine, "setup": setup} for name, setup in setups.items()}
    engines["over-the-limit"] = {**engines["full"], "workload": "over_the_limit:batch_twice"}
    return {name: forks.run(directory / name, [each]) for name, each in engines.items()}


@pytest.mark.parametrize(("mode", "replays"), [("full", 1), ("breakable", LAYERS + 1)])
def test_the_ledger_equals_the_ungraphed_one_with_one_host_launch_a_replay(sessions, mode, replays):
    graphed, eager = (report(sessions[name].run, "--phase", "decode") for name in (mode, "eager"))

    def ledger(document):
        columns = ("layer", "terms", "kernels", *BYTE_COLUMNS, "flops")
        return [[row[column] for column in columns] for row in document["rows"]]

    assert ledger(graphed) == ledger(eager)
    totals, (term,) = graphed["totals"], graphed["launches"]
    assert term["graph_steps"] == term["steps"] == DECODE_STEPS
    assert totals["host_launches"] == replays * DECODE_STEPS + totals["kernels"] - totals["graph_kernels"]
    attention = select(graphed["rows"], "attention")
    assert total(attention, "graph_kernels") == (total(attention, "kernels") if mode == "full" else 0)
    assert graphed["ranks"][0]["graphs_captured"] == 3 * replays
    assert graphed["ranks"][0]["capture_ns"] > 0
    assert graphed["warnings"] == []


def test_graphs_that_break_inside_attention_give_the_same_tokens(sessions):
    assert sessions["breakable"].results[0]["output"] == sessions["eager"].results[0]["output"]


def test_a_glance_at_a_step_finds_the_graph_of_its_size(sessions):
    once, twice = (report(sessions[name].run, "--phase", "decode") for name in ("full", "over-the-limit"))
    assert twice["ranks"][0]["overhead"]["estimated_steps"] > DECODE_STEPS / 2
    for column in ("kernels", "graph_kernels", "host_launches", *BYTE_COLUMNS, "flops"):
        in_layers = [total([row for row in each["rows"] if row["layer"] is not None], column) for each in (once, twice)]
        assert in_layers[1] == 2 * in_layers[0]
    assert twice["totals"]["graph_kernels"] == 2 * once["totals"]["graph_kernels"] > 0
