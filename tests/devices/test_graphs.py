"""CUDA graphs, with a stand-in for the graph class and the driver."""

import gc
import time
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import BYTE_COLUMNS, checked_json, diff, ledgerprobe, report, select, total
from ledgerprobe import CacheLayer, Probe
from plain_model import HIDDEN, LAYERS, Block, Decoder
from stand_in_cuda import TYPES, StandInGraph, StandInStream, capture, stand_in_graphs

SIZES = (1, 4, 8)
BATCHES = [1, 1, 1, 4, 4, 4, 8, 8, 8, 4, 1, 8]
TOKEN_BYTES = 2 * HIDDEN * 4
CACHES = [
    CacheLayer(f"layers.{n}", TOKEN_BYTES, heads=1, kv_heads=1, key_size=HIDDEN, value_size=HIDDEN) for n in range(3)
]
RUNNING = {}


@torch.library.custom_op("graphs::attention", mutates_args=("out",))
def attention(q: torch.Tensor, out: torch.Tensor, layer: str) -> None:
    cache = RUNNING["model"].get_submodule(layer).kv_cache

    def attend(q=q, out=out):
        out.copy_(F.scaled_dot_product_attention(q[None], cache[0][None], cache[1][None])[0])

    RUNNING["engine"].run_attention(attend)


class CachedBlock(Block):
    def __init__(self, name):
        super().__init__(80)
        self.name, self.kv_cache = name, torch.rand(2, 16, HIDDEN)

    def before(self, x):
        return self.qkv_proj(self.norm1(x))[:, :HIDDEN], torch.empty_like(x)

    def after(self, x, attended):
        x = x + self.o_proj(attended)
        gate, up = self.gate_up_proj(self.norm2(x)).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)

    def forward(self, x):
        q, out = self.before(x)
        RUNNING["engine"].between_pieces(lambda: attention(q, out, self.name))
        return self.after(x, out)


class Engine:
    """Serves from one graph for each size (`full`), or from pieces that end before attention or inside it."""

    def __init__(self, run, mode, kernels_of=None, **options):
        torch.manual_seed(0)
        self.model, self.mode, self.steps, self.graph = Decoder(), mode, {}, None
        self.model.layers = nn.Sequential(*(CachedBlock(f"layers.{n}") for n in range(LAYERS)))
        self.tokens = torch.zeros(64, dtype=torch.long)
        self.stream = StandInStream(*filter(None, [kernels_of]))
        self.probe = Probe(self.model, run, caches=CACHES, **options)
        RUNNING.update(model=self.model, engine=self)

    @torch.inference_mode()
    def capture(self, sizes=SIZES):
        self.probe.starting_up = True
        with self.probe.watch_captures(), self.stream:
            for size in sizes if self.mode != "eager" else ():
                self.pieces = []
                self._begin()
                logits = self.model(self.tokens[:size])
                self._end()
                self.steps[size] = (self.pieces, logits)
        self.probe.starting_up = False
        return self

    def between_pieces(self, call):
        self._break_for(call) if self.graph and self.mode == "piecewise" else call()

    def run_attention(self, call):
        self._break_for(call) if self.graph and self.mode == "breakable" else call()

    def _begin(self):
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()

    def _end(self):
        graph, self.graph = self.graph, None
        graph.capture_end()
        self.pieces.append(graph.replay)

    def _break_for(self, call):
        self._end()
        call()
        self.pieces.append(call)
        self._begin()

    @torch.inference_mode()
    def serve(self, batches=BATCHES):
        outputs = []
        for number, batch in enumerate(batches):
            self.tokens[:batch] = torch.arange(batch) + number
            size = min((size for size in self.steps if size >= batch), default=None)
            self.probe.begin_step("decode", None, [5 + number] * batch)
            self.probe.pad_to(size or batch)
            self.probe.segment("forward")
            pieces, logits = self.steps[size] if size else ((), self.model(self.tokens[:batch]))
            for piece in pieces:
                piece()
            self.probe.end_step()
            outputs.append(logits[:batch].clone())
        return outputs


@pytest.fixture(autouse=True)
def graphs():
    with stand_in_graphs():
        yield


def served(run, mode, batches=BATCHES, **options):
    engine = Engine(run, mode, **options).capture()
    with engine.probe:
        outputs = engine.serve(batches)
    return report(run), outputs


def figures(document, *columns):
    return {(row["layer"], *row["terms"]): [row[column] for column in columns] for row in document["rows"]}


@pytest.mark.parametrize(("mode", "replays"), [("full", 1), ("piecewise", LAYERS + 1), ("breakable", LAYERS + 1)])
def test_the_ledger_equals_the_ungraphed_one_with_one_host_launch_a_replay(tmp_path, mode, replays):
    (graphed, outputs), (eager, expected) = served(tmp_path / "a", mode), served(tmp_path / "b", "eager")
    assert all(map(torch.equal, outputs, expected))
    columns = ("kernels", *BYTE_COLUMNS, "flops")
    assert figures(graphed, *columns) == figures(eager, *columns)
    totals = graphed["totals"]
    assert totals["kernels"] - totals["graph_kernels"] == (0 if mode == "full" else 2 * LAYERS * len(BATCHES))
    assert totals["host_launches"] == replays * len(BATCHES) + totals["kernels"] - totals["graph_kernels"]
    assert totals["kv_bytes"] == LAYERS * TOKEN_BYTES * sum((6 + n) * batch for n, batch in enumerate(BATCHES))
    assert "estimated" not in totals["basis"].values()
    assert graphed["warnings"] == []
    assert graphed["ranks"][0]["graphs_captured"] == replays * len(SIZES)
    assert graphed["phases"][0]["observed_steps"] == len(SIZES) * (1 if mode == "full" else 2)


def test_padding_moves_bytes_but_is_not_the_models_work(tmp_path):
    padded, whole = served(tmp_path / "a", "full", [5, 6, 7])[0], served(tmp_path / "b", "full", [8, 8, 8])[0]
    exact = served(tmp_path / "c", "eager", [5, 6, 7])[0]
    assert padded["totals"]["activation_bytes"] == whole["totals"]["activation_bytes"]
    assert figures(padded, "flops", "kv_bytes") == figures(exact, "flops", "kv_bytes")
    assert padded["launches"][0]["padding_tokens"] == 6
    assert "25.0% of rows are padding" in ledgerprobe("report", tmp_path / "a").stdout


def test_the_report_says_what_ran_outside_graphs_and_why(tmp_path):
    (term,) = served(tmp_path, "piecewise", [4, 4, 4, 9, 20])[0]["launches"]
    assert (term["steps"], term["graph_steps"], term["eager_steps"]) == (5, 3, {"no graph fits the batch": 2})
    assert term["eager_kernels"]["attention"] == 5 * 2 * LAYERS
    assert sum(term["eager_kernels"].values()) == term["kernels"] - term["graph_kernels"]
    table = " ".join(ledgerprobe("report", tmp_path).stdout.split())
    assert "kernels and operators; in graphs: 60% of steps" in table


def split_products(name, args):
    return ["gemm", "split_k_reduce"] if name == "linear" and len(args[0]) == 8 else [f"{name}_kernel"]


def test_an_operator_counts_the_kernels_that_it_has_at_each_size(tmp_path):
    split = served(tmp_path / "a", "full", [4, 4, 8], kernels_of=split_products)[0]
    plain = served(tmp_path / "b", "full", [4, 4, 8])[0]
    assert split["totals"]["kernels"] - plain["totals"]["kernels"] == 4 * LAYERS + 1
    assert split["totals"]["basis"]["kernels"] == "kernels"
    names = {row["name"] for row in report(tmp_path / "a", "--by", "kernel")["rows"]}
    assert {"aten::linear > gemm, split_k_reduce", "aten::linear > linear_kernel"} <= names


def test_the_fingerprint_covers_graphs_that_never_served(tmp_path):
    runs = [("a", [1], None), ("b", [4, 8, 3], None), ("c", [1], split_products)]
    a, b, c = (served(tmp_path / name, "full", sizes, kernels_of=kernels)[0] for name, sizes, kernels in runs)
    assert a["ranks"][0]["fingerprint"] == b["ranks"][0]["fingerprint"] != c["ranks"][0]["fingerprint"]


def test_a_batch_is_predicted_from_the_graph_that_would_serve_it(tmp_path):
    served(tmp_path / "a", "full"), served(tmp_path / "b", "full", [7, 7])
    budget = ledgerprobe("budget", tmp_path / "a", "--batch", 7, "--context", 6, "--format", "json").stdout
    one_step = served(tmp_path / "c", "full", [7])[0]
    assert figures(checked_json(budget, "budget"), *BYTE_COLUMNS, "flops") == figures(one_step, *BYTE_COLUMNS, "flops")
    assert diff(tmp_path / "a", tmp_path / "b", "--batch", 7, "--fail-on", "kernels,bytes=0")["changes"] == []


def test_a_recaptured_graph_counts_as_it_now_is(tmp_path):
    engine = Engine(tmp_path / "run", "full").capture()
    with engine.probe:
        engine.serve([8] * 3)
        engine.stream = StandInStream(split_products)
        engine.capture([8]).serve([8] * 5)
    before = served(tmp_path / "plain", "full", [8] * 8)[0]["totals"]["kernels"]
    totals = report(tmp_path / "run")["totals"]
    assert (totals["kernels"], totals["basis"]["kernels"]) == (before + 5 * (4 * LAYERS + 1), "kernels")


def test_without_a_driver_graphs_count_operators_and_say_so(tmp_path):
    listed = served(tmp_path / "a", "breakable")[0]
    with stand_in_graphs(lists_nodes=False):
        unlisted = served(tmp_path / "b", "breakable")[0]
    assert figures(unlisted, "kernels", "host_launches", *BYTE_COLUMNS) == figures(
        listed, "kernels", "host_launches", *BYTE_COLUMNS
    )
    assert {row["basis"]["kernels"] for row in unlisted["rows"]} == {"operators"}
    (warning,) = unlisted["warnings"]
    assert "count operators, not kernels (RuntimeError: no driver)" in warning


def one_graph(run, body, model=None, **options):
    """Captured with no adapter's help, and replayed three times."""
    with Probe(model or nn.Identity(), run, **options) as probe, torch.inference_mode():
        graph = torch.cuda.CUDAGraph()
        with StandInStream(), capture(graph):
            body(graph)
        assert torch._C._len_torch_dispatch_stack() == 0
        for _ in range(3):
            with probe.step([1], [9]):
                graph.replay()
    return report(run, "--by", "kernel")


def test_nodes_that_nothing_claims_have_unknown_bytes(tmp_path):
    x = torch.ones(4)

    def body(graph):
        graph.add_node("_Z15rms_norm_kernelPf")
        x.sin()
        graph.add_node("", TYPES.CU_GRAPH_NODE_TYPE_EVENT_RECORD)
        graph.add_node("", TYPES.CU_GRAPH_NODE_TYPE_MEMSET)
        graph.add_node("", TYPES.CU_GRAPH_NODE_TYPE_CONDITIONAL)

    document = one_graph(tmp_path, body)
    rows = {
        row["name"]: (row["terms"], row["kernels"], row["copies"], row["activation_bytes"]) for row in document["rows"]
    }
    assert rows["rms_norm_kernel"] == (["norm"], 3, 0, None)
    assert rows["aten::sin > sin_kernel"][1:] == (3, 0, 3 * 32)
    assert rows["memset"][1:] == (0, 3, None)
    assert {"kernels", "activation_bytes"} <= set(document["totals"]["partial"])
    assert any("conditional graphs" in warning for warning in document["warnings"])


def test_nodes_on_a_forked_stream_go_to_their_own_operators(tmp_path):
    x = torch.ones(4)

    def body(graph):
        x.sin()
        fork = graph.frontier
        x.cos()
        main, graph.frontier = graph.frontier, fork
        x.tan()
        graph.frontier += main
        x.exp()

    names = Counter({row["name"]: row["kernels"] for row in one_graph(tmp_path, body)["rows"]})
    assert names == {f"aten::{name} > {name}_kernel": 3 for name in ("sin", "cos", "tan", "exp")}


@torch.library.custom_op("graphs::hidden_attention", mutates_args=("out",))
def hidden_attention(out: torch.Tensor, layer: str) -> None:
    StandInGraph.capturing.add_node("some_library_kernel")
    out.mul_(2)


def test_an_unclaimed_node_inside_attention_still_reads_the_cache(tmp_path):
    out = torch.ones(4)
    document = one_graph(tmp_path, lambda _: hidden_attention(out, "layers.1"), caches=CACHES)
    (row,) = select(document["rows"], name="some_library_kernel")
    assert (row["terms"], row["kv_bytes"], row["activation_bytes"]) == (["attention"], 3 * 10 * TOKEN_BYTES, None)


def test_a_graph_from_before_the_probe_is_unknown_and_named(tmp_path):
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        pass
    with Probe(nn.Identity(), tmp_path) as probe, probe.step([1], [9]):
        graph.replay()
    document = report(tmp_path)
    assert (document["totals"]["kernels"], document["totals"]["host_launches"]) == (None, 1)
    assert "captured before the probe" in document["warnings"][0]


def test_the_probe_adds_no_work_to_a_capture_and_keeps_no_tensor(tmp_path):
    def capture_model():
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(), StandInStream(), capture(graph):
            model(tokens)
        return graph

    model, tokens = Decoder(), torch.arange(4)
    bare = capture_model()
    with Probe(model, tmp_path):
        probed = capture_model()
        assert [call[0] for call in probed.calls] == [call[0] for call in bare.calls]
        results = [weakref.ref(tensor) for call in probed.calls for tensor in call[-1]]
        del probed.calls
        gc.collect()
        assert results
        assert not any(reference() is not None for reference in results)
    assert "replay" not in vars(torch.cuda.CUDAGraph)


def test_a_capture_during_a_step_leaves_later_steps_exact(tmp_path):
    x, graph = torch.ones(4), torch.cuda.CUDAGraph()
    with Probe(nn.Identity(), tmp_path) as probe:
        with StandInStream(), probe.step([4]), capture(graph):
            x.sin()
        for _ in range(4):
            with probe.step([1], [9]):
                graph.replay()
    rows = report(tmp_path)["rows"]
    assert [row["kernels"] for row in select(rows, phase="decode")] == [4]
    assert total(select(rows, phase="decode")) == 4 * 32
    assert select(rows, phase="prefill")[0]["basis"]["kernels"] == "estimated"


def test_a_repeated_step_that_replays_other_graphs_is_estimated(tmp_path):
    graphs, bases = [torch.cuda.CUDAGraph() for _ in range(2)], []
    with Probe(nn.Identity(), tmp_path) as probe:
        for graph in graphs:
            with StandInStream(), capture(graph):
                torch.ones(2)
        for _ in range(2):
            probe.begin_step("decode", None, [9])
            probe.segment("forward")
            graphs[0].replay()
            probe.end_step(may_repeat=True)
        for graph in graphs:
            probe.repeats.start_ns = time.perf_counter_ns()
            assert probe.repeats.until_ns > probe.repeats.start_ns
            graph.replay()
            probe.repeats.finish()
            probe._writer.flush()
            bases.append(report(tmp_path)["totals"]["basis"]["kernels"])
        assert (bases, probe.repeats.until_ns) == (["kernels", "estimated"], 0)
