"""PyTorch's own CUDA graphs, with their nodes listed through the real cuda-bindings."""

import ctypes
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from cuda.bindings import driver
from torch import nn

from ledgerprobe import CacheLayer, Probe
from ledgerprobe.probe.observe import self_test
from ledgerprobe.store.reader import read_run
from tests.support.helpers import BYTE_COLUMNS, checked_json, diff, ledgerprobe, report, select, total
from tests.support.plain_model import HIDDEN, LAYERS, Block, Decoder

SIZES = (1, 4, 8)
BATCHES = [1, 1, 1, 4, 4, 4, 8, 8, 8, 4, 1, 8]
TOKEN_BYTES = 2 * HIDDEN * 4
HEAD = {"heads": 1, "kv_heads": 1, "key_size": HIDDEN, "value_size": HIDDEN}
# This engine reads its caches and never writes them.
CACHES = [CacheLayer(f"layers.{n}", TOKEN_BYTES, **HEAD, is_borrowed=True) for n in range(3)]
RUNNING = {}


def launch_unseen(name):
    """Straight through the driver, as a kernel library does."""
    _, function = driver.cuModuleGetFunction(0, name.encode())
    driver.cuLaunchKernel(function, 1, 1, 1, 128, 1, 1, 0, torch.cuda.current_stream().cuda_stream, 0, 0)


@torch.library.custom_op("_graphs::split_product", mutates_args=("out",))
def split_product(out: torch.Tensor) -> None:
    """One operator that is two kernels at the largest size, as cuBLAS's products may be."""
    for name in ("gemm", "split_k_reduce")[: 1 + (RUNNING["engine"].splits and len(out) == 8)]:
        launch_unseen(name)


@torch.library.custom_op("_graphs::paged_attention", mutates_args=())
def paged_attention(q: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    launch_unseen("paged_attention_kernel")
    return torch.empty_like(q)


@torch.library.custom_op("graphs::attention", mutates_args=("out",))
def attention(q: torch.Tensor, out: torch.Tensor, layer: str) -> None:
    cache = RUNNING["model"].get_submodule(layer).kv_cache

    def attend(q=q, out=out):
        rows = RUNNING["engine"].attended_rows
        out[:rows].copy_(paged_attention(q[:rows], cache))

    RUNNING["engine"].run_attention(attend)


class CachedBlock(Block):
    def __init__(self, name):
        super().__init__(80)
        self.name, self.kv_cache = name, torch.rand(2, 16, HIDDEN)

    def before(self, x):
        return self.qkv_proj(self.norm1(x))[:, :HIDDEN], torch.empty_like(x)

    def after(self, x, attended):
        x = x + self.o_proj(attended)
        split_product(x)
        gate, up = self.gate_up_proj(self.norm2(x)).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)

    def forward(self, x):
        q, out = self.before(x)
        RUNNING["engine"].between_pieces(lambda: attention(q, out, self.name))
        return self.after(x, out)


class Engine:
    """Serves from one graph for each size (`full`), or from pieces that end before attention or inside it."""

    def __init__(self, run, mode, splits=False, **options):
        torch.manual_seed(0)
        self.model, self.mode, self.steps, self.graph = Decoder(), mode, {}, None
        self.model.layers = nn.Sequential(*(CachedBlock(f"layers.{n}") for n in range(LAYERS)))
        self.tokens = torch.zeros(64, dtype=torch.long)
        self.splits, self.attended_rows = splits, None
        self.probe = Probe(self.model, run, caches=CACHES, **options)
        RUNNING.update(model=self.model, engine=self)

    @torch.inference_mode()
    def capture(self, sizes=SIZES):
        self.probe.begin_startup()
        self.probe.begin_capture()
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in sizes if self.mode != "eager" else ():
                self.pieces = []
                self._begin()
                logits = self.model(self.tokens[:size])
                self._end()
                self.steps[size] = (self.pieces, logits)
        self.probe.end_capture()
        self.probe.end_startup()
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
        for number, batch in enumerate(batches):
            self.tokens[:batch] = torch.arange(batch) + number
            size = min((size for size in self.steps if size >= batch), default=None)
            self.probe.begin_step("decode", (), [5 + number] * batch)
            self.probe.pad_to(size or batch)
            self.probe.segment("forward")
            pieces, _ = self.steps[size] if size else ((), self.model(self.tokens[:batch]))
            for piece in pieces:
                piece()
            self.probe.end_step()


def served(run, mode, batches=BATCHES, **options):
    engine = Engine(run, mode, **options).capture()
    with engine.probe:
        engine.serve(batches)
    return report(run)


def figures(document, *columns):
    return {(row["layer"], *row["terms"]): [row[column] for column in columns] for row in document["rows"]}


@pytest.mark.parametrize(("mode", "replays"), [("full", 1), ("piecewise", LAYERS + 1), ("breakable", LAYERS + 1)])
def test_the_ledger_equals_the_ungraphed_one_with_one_host_launch_a_replay(tmp_path, mode, replays):
    graphed, eager = served(tmp_path / "a", mode), served(tmp_path / "b", "eager")
    columns = ("kernels", *BYTE_COLUMNS, "flops")
    assert figures(graphed, *columns) == figures(eager, *columns)
    totals = graphed["totals"]
    assert totals["kernels"] - totals["graph_kernels"] == (0 if mode == "full" else LAYERS * len(BATCHES))
    assert totals["copies"] == LAYERS * len(BATCHES)
    assert totals["host_launches"] == replays * len(BATCHES) + totals["kernels"] - totals["graph_kernels"]
    assert totals["kv_bytes"] == LAYERS * TOKEN_BYTES * sum((6 + n) * batch for n, batch in enumerate(BATCHES))
    assert "estimated" not in totals["basis"].values()
    assert graphed["warnings"] == []
    assert graphed["ranks"][0]["graphs_captured"] == replays * len(SIZES)
    # What runs between graphs gets a second look: once for a single token, and once for all other sizes.
    assert graphed["phases"][0]["observed_steps"] == len(SIZES) + (0 if mode == "full" else 2)


@pytest.mark.parametrize("mode", ["piecewise", "breakable"])
def test_what_runs_between_graphs_is_fitted_over_all_their_sizes(tmp_path, mode):
    sizes = range(8, 64, 4)
    batches = [size - gap for gap in (0, 1, 3, 2) for size in sizes]

    def ledger(observe):
        engine = Engine(tmp_path / observe, mode, observe=observe).capture(sizes)
        with engine.probe:
            for batch in batches:
                engine.attended_rows = batch  # as real attention leaves out the padding
                engine.serve([batch])
        return report(tmp_path / observe)

    counted, audited = ledger("when-new"), ledger("every-step")
    assert counted["rows"] == audited["rows"]
    assert "estimated" not in counted["totals"]["basis"].values()
    assert counted["phases"][0]["observed_steps"] <= len(sizes) + 3


def test_padding_moves_bytes_but_is_not_the_models_work(tmp_path):
    padded, whole = served(tmp_path / "a", "full", [5, 6, 7]), served(tmp_path / "b", "full", [8, 8, 8])
    exact = served(tmp_path / "c", "eager", [5, 6, 7])
    assert padded["totals"]["activation_bytes"] == whole["totals"]["activation_bytes"]
    assert figures(padded, "flops", "kv_bytes") == figures(exact, "flops", "kv_bytes")
    assert padded["launches"][0]["padding_tokens"] == 6
    assert "25.0% of rows are padding" in ledgerprobe("report", tmp_path / "a").stdout


def test_the_report_says_what_ran_outside_graphs_and_why(tmp_path):
    (term,) = served(tmp_path, "piecewise", [4, 4, 4, 9, 20])["launches"]
    assert (term["steps"], term["graph_steps"], term["eager_steps"]) == (5, 3, {"no graph fits the batch": 2})
    assert term["eager_kernels"]["attention"] == 5 * LAYERS
    assert sum(term["eager_kernels"].values()) == term["kernels"] - term["graph_kernels"]
    table = " ".join(ledgerprobe("report", tmp_path).stdout.split())
    assert "kernels and operators; in graphs: 60% of steps" in table


def test_an_operator_counts_the_kernels_that_it_has_at_each_size(tmp_path):
    split = served(tmp_path / "a", "full", [4, 4, 8], splits=True)
    plain = served(tmp_path / "b", "full", [4, 4, 8])
    assert split["totals"]["kernels"] - plain["totals"]["kernels"] == LAYERS
    assert split["totals"]["basis"]["kernels"] == "kernels"
    names = {row["name"] for row in report(tmp_path / "a", "--by", "kernel")["rows"]}
    assert {"_graphs::split_product > gemm, split_k_reduce", "_graphs::split_product > gemm"} <= names


def test_the_fingerprint_covers_graphs_that_never_served(tmp_path):
    runs = [("a", [1], False), ("b", [4, 8, 3], False), ("c", [1], True)]
    a, b, c = (served(tmp_path / name, "full", sizes, splits=splits) for name, sizes, splits in runs)
    assert a["ranks"][0]["fingerprint"] == b["ranks"][0]["fingerprint"] != c["ranks"][0]["fingerprint"]


def test_a_batch_is_predicted_from_the_graph_that_would_serve_it(tmp_path):
    served(tmp_path / "a", "full"), served(tmp_path / "b", "full", [7, 7])
    budget = ledgerprobe("budget", tmp_path / "a", "--batch", 7, "--context", 6, "--format", "json").stdout
    one_step = served(tmp_path / "c", "full", [7])
    assert figures(checked_json(budget, "budget"), *BYTE_COLUMNS, "flops") == figures(one_step, *BYTE_COLUMNS, "flops")
    assert diff(tmp_path / "a", tmp_path / "b", "--batch", 7, "--fail-on", "kernels,bytes=0")["changes"] == []


def test_a_recaptured_graph_counts_as_it_now_is(tmp_path):
    engine = Engine(tmp_path / "run", "full").capture()
    with engine.probe:
        engine.serve([8] * 3)
        engine.splits = True
        engine.capture([8]).serve([8] * 5)
    before = served(tmp_path / "plain", "full", [8] * 8)["totals"]["kernels"]
    totals = report(tmp_path / "run")["totals"]
    assert (totals["kernels"], totals["basis"]["kernels"]) == (before + 5 * LAYERS, "kernels")


def test_without_a_driver_graphs_count_operators_and_say_so(tmp_path, monkeypatch):
    def no_driver(*_):
        raise RuntimeError("no driver")

    listed = served(tmp_path / "a", "breakable")
    monkeypatch.setattr(driver, "cuStreamGetCaptureInfo", no_driver)
    unlisted = served(tmp_path / "b", "breakable")
    assert figures(unlisted, "kernels", "host_launches", *BYTE_COLUMNS) == figures(
        listed, "kernels", "host_launches", *BYTE_COLUMNS
    )
    assert {row["basis"]["kernels"] for row in unlisted["rows"]} == {"operators"}
    (warning,) = unlisted["warnings"]
    assert "count operators, not kernels (RuntimeError: no driver)" in warning


def one_graph(run, body, model=None, **options):
    """Captured with no adapter's help, and replayed three times."""
    with Probe(model or nn.Linear(1, 1), run, **options) as probe, torch.inference_mode():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            body()
        assert torch._C._len_torch_dispatch_stack() == 0
        for _ in range(3):
            with probe.step([1], [9]):
                graph.replay()
    return report(run, "--by", "kernel")


def test_nodes_that_nothing_claims_have_unknown_bytes(tmp_path):
    x = torch.ones(4)

    with torch.cuda.graph(child := torch.cuda.CUDAGraph()):
        x.cos()
    runtime, executable = ctypes.CDLL(None), ctypes.c_void_p(child.raw_cuda_graph_exec())

    def body():
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        launch_unseen("_Z15rms_norm_kernelPf")
        x.sin()
        runtime.cudaMemsetAsync(ctypes.c_void_p(x.data_ptr()), 0, ctypes.c_size_t(16), stream)
        runtime.cudaGraphLaunch(executable, stream)

    document = one_graph(tmp_path, body)
    rows = {
        row["name"]: (row["terms"], row["kernels"], row["copies"], row["activation_bytes"]) for row in document["rows"]
    }
    assert rows["rms_norm_kernel"] == (["norm"], 3, 0, None)
    assert rows["aten::sin > at::native::vectorized_elementwise_kernel"][1:] == (3, 0, 3 * 32)
    assert rows["memset"][1:] == (0, 3, None)
    assert {"kernels", "activation_bytes"} <= set(document["totals"]["partial"])
    assert any("conditional graphs" in warning for warning in document["warnings"])


def test_nodes_on_a_forked_stream_go_to_their_own_operators(tmp_path):
    x = torch.ones(4)

    def body():
        main = torch.cuda.current_stream()
        x.sin()
        side.wait_stream(main)
        x.sum()
        with torch.cuda.stream(side):
            x.cumsum(0)
        main.wait_stream(side)
        x.exp()

    side = torch.cuda.Stream()
    kernels = {row["name"].partition(" > ")[0]: row["kernels"] / 3 for row in one_graph(tmp_path, body)["rows"]}
    assert kernels == {"aten::sin": 1, "aten::sum": 1, "aten::cumsum": 2, "aten::exp": 1}


@torch.library.custom_op("graphs::hidden_attention", mutates_args=("out",))
def hidden_attention(out: torch.Tensor, layer: str) -> None:
    launch_unseen("some_library_kernel")
    out.mul_(2)


def test_an_unclaimed_node_inside_attention_still_reads_the_cache(tmp_path):
    out = torch.ones(4)
    document = one_graph(tmp_path, lambda: hidden_attention(out, "layers.1"), caches=CACHES)
    (row,) = select(document["rows"], name="some_library_kernel")
    assert (row["terms"], row["kv_bytes"], row["activation_bytes"]) == (["attention"], 3 * 10 * TOKEN_BYTES, None)


def test_a_graph_from_before_the_probe_is_unknown_and_named(tmp_path):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(1)
    with Probe(nn.Linear(1, 1), tmp_path) as probe, probe.step([1], [9]):
        graph.replay()
    document = report(tmp_path)
    assert (document["totals"]["kernels"], document["totals"]["host_launches"]) == (None, 1)
    assert "captured before the probe" in document["warnings"][0]


def test_the_probe_adds_no_work_to_a_capture_and_keeps_no_tensor(tmp_path):
    def capture_model():
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
            logits = weakref.ref(model(tokens))
        nodes = driver.cuGraphGetNodes(graph.raw_cuda_graph())[-1]
        return graph, logits, (nodes, torch.cuda.memory_stats()["allocation.all.allocated"] - allocations)

    model, tokens, replay = Decoder(), torch.arange(4), torch.cuda.CUDAGraph.replay
    _first, second = capture_model(), capture_model()  # the first also makes the generator's state for graphs
    bare = second[-1]
    with Probe(model, tmp_path):
        _graph, logits, probed = capture_model()
        assert probed == bare
        assert min(bare) > 0
        gc.collect()
        assert logits() is None
    assert torch.cuda.CUDAGraph.replay is replay


def test_a_capture_during_a_step_leaves_later_steps_exact(tmp_path):
    x, graph = torch.ones(4), torch.cuda.CUDAGraph()
    with Probe(nn.Linear(1, 1), tmp_path) as probe:
        with probe.step([4]), torch.cuda.graph(graph):
            x.sin()
        for _ in range(4):
            with probe.step([1], [9]):
                graph.replay()
    rows = report(tmp_path)["rows"]
    assert [row["kernels"] for row in select(rows, phase="decode")] == [4]
    assert total(select(rows, phase="decode")) == 4 * 32
    assert select(rows, phase="prefill")[0]["basis"]["kernels"] == "estimated"


def test_a_step_that_replays_another_graph_than_its_like_counts_that_graph(tmp_path):
    graphs, x = [torch.cuda.CUDAGraph() for _ in range(2)], torch.ones(2)
    with Probe(nn.Linear(1, 1), tmp_path) as probe:
        for kernels, graph in zip((1, 10), graphs, strict=True):
            with torch.cuda.graph(graph):
                for _ in range(kernels):
                    x.sin()
        for number in (0, 0, 0, 1, 1, 1, 0, 1, 0):
            with probe.step([1], [9]):
                graphs[number].replay()
    totals = report(tmp_path)["totals"]
    assert (totals["kernels"], totals["basis"]["kernels"]) == (5 * 1 + 4 * 10, "kernels")


def replay_unannounced(engine, batches, where):
    """As an engine does whose hook before the forward pass has gone."""
    for number, batch in enumerate(batches):
        engine.probe.begin_step("decode", (), [5 + number] * batch)
        engine.probe.segment(where)
        engine.tokens.neg()
        engine.steps[min(size for size in engine.steps if size >= batch)][0][0]()
        engine.tokens.abs()
        engine.probe.end_step()


@pytest.mark.parametrize("where", ["input_prep", "sampler"])
def test_a_replay_that_reads_the_layers_weights_is_a_pass_whatever_the_hooks_say(tmp_path, where):
    batches = [1, 3, 4, 7, 8, 2] * 60  # so that most steps are not observed
    announced = served(tmp_path / "announced", "full", batches)
    engine = Engine(tmp_path / "run", "full").capture()
    with engine.probe:
        replay_unannounced(engine, batches, where)
    columns = ("kernels", *BYTE_COLUMNS, "flops")
    found = figures(report(tmp_path / "run"), *columns)
    assert found.pop((None, where))[0] == 2 * len(batches)
    assert found == figures(announced, *columns)


def test_such_a_replay_between_steps_is_a_step_of_its_own(tmp_path):
    engine = Engine(tmp_path, "full").capture()
    with engine.probe:
        engine.serve([4])
        engine.probe.between_steps()
        for _ in range(3):
            engine.steps[4][0][0]()
    document = report(tmp_path)
    assert [(phase["phase"], phase["steps"]) for phase in document["phases"]] == [("decode", 1), ("unknown", 3)]
    decode, unknown = (
        total(select(document["rows"], phase=phase, layer=1), "weight_bytes") for phase in ("decode", "unknown")
    )
    assert unknown == 3 * decode > 0
    assert not select(document["rows"], "input_prep")


def test_a_graph_that_reads_no_weight_stays_in_its_segment(tmp_path):
    engine, graph = Engine(tmp_path, "full"), torch.cuda.CUDAGraph()
    with engine.probe as probe:
        with torch.cuda.graph(graph):
            engine.tokens.neg()
        probe.begin_step("decode", (), [5])
        probe.segment("sampler")
        graph.replay()
        probe.end_step()
    rows = [(row["terms"], row["graph_kernels"]) for row in report(tmp_path)["rows"]]
    assert rows == [(["sampler"], 1), (["other"], None)]  # The step's forward pass is missing, and so unknown.


def test_with_an_observer_that_fails_its_trial_graphs_still_have_their_kernels(tmp_path, monkeypatch):
    seen = served(tmp_path / "seen", "full")
    monkeypatch.setattr(self_test, "_guards_hold_under", lambda _: False)
    engine = Engine(tmp_path / "blind", "full").capture()
    with engine.probe:
        replay_unannounced(engine, BATCHES, "input_prep")
    blind = report(tmp_path / "blind")
    assert blind["totals"]["graph_kernels"] == seen["totals"]["graph_kernels"] > 0
    assert total(blind["phases"], "steps") == len(BATCHES)
    assert [blind["totals"][column] for column in BYTE_COLUMNS] == [None] * 3
    assert "kernels" in blind["totals"]["partial"] and "cannot observe operators" in blind["warnings"][0]


def test_a_graph_that_start_up_captures_before_the_engines_own_is_a_trial(tmp_path):
    engine = Engine(tmp_path, "full")
    with engine.probe:
        engine.probe.begin_startup()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            engine.tokens.neg()
        engine.capture()
    assert [graph.is_trial for graph in read_run([tmp_path]).ranks[0].graphs] == [True, *[False] * len(SIZES)]
