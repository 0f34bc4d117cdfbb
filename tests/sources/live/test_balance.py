"""Each check of a ledger, on a small model with a cache and a planted fault."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ledgerprobe import Probe
from ledgerprobe.adapter import CacheLayer, ExpertLayer
from ledgerprobe.sources.running import RunningLedger
from ledgerprobe.store import step_files
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.step import DeviceSpan
from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.metrics import readings
from tests.support.helpers import ledgerprobe, report, select, total

WIDTH, INNER, LAYERS, CONTEXT, SLOTS = 16, 48, 2, 10, 60_000
CACHES = [
    CacheLayer(f"layers.{n}", 2 * WIDTH * 4, heads=1, kv_heads=1, key_size=WIDTH, value_size=WIDTH) for n in (0, 1)
]
MLP_BYTES = 2 * 4 * WIDTH * INNER


class Layer(nn.Module):
    def __init__(self, mlp_name="mlp"):
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.kv_cache, self.mlp_name = torch.zeros(2, 1, 1, SLOTS, WIDTH), mlp_name
        widths = ((WIDTH, INNER), (INNER, WIDTH))
        up, down = (nn.Linear(*each, bias=False) for each in widths)
        self.add_module(mlp_name, nn.Sequential(up, nn.ReLU(), down))

    def attend(self, x, writes=True):
        q, k, v = self.qkv_proj(x)[None, None].chunk(3, -1)
        if writes:
            self.kv_cache[:, :, :, CONTEXT : CONTEXT + len(x)] = torch.stack([k, v])
        keys, values = self.kv_cache[:, :, :, : CONTEXT + 1]
        return x + self.o_proj(F.scaled_dot_product_attention(q, keys, values)[0, 0])

    def feed(self, x):
        return x + getattr(self, self.mlp_name)(x)

    def forward(self, x):
        return self.feed(self.attend(x))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer(**options))
        self.lm_head = nn.Linear(WIDTH, 50, bias=False)


def whole(model, x):
    return model.layers(x)


def record(run, forward=whole, after=lambda *_: None, model=None, caches=CACHES, tokens=2, experts=()):
    """Three decode steps of two requests. `after` runs once the sampler has begun."""
    model = model or Model()
    with Probe(model, run, caches=caches) as probe, torch.inference_mode():
        probe.map_model(model, experts)
        for _ in range(3):
            probe.begin_step("decode", (), [CONTEXT] * tokens)
            x = torch.ones(2, WIDTH)
            if forward:
                probe.segment("forward")
                x = forward(model, x)
            probe.segment("head")
            logits = model.lm_head(x)
            probe.segment("sampler")
            logits.argmax(-1)
            after(probe, model, x)
            probe.end_step()
    return run


def failures(document):
    return {check["name"]: check["detail"] for check in document["checks"] if not check["holds"]}


def test_a_sound_ledger_says_in_one_line_that_it_balances(tmp_path):
    document = report(record(tmp_path))
    assert [(check["name"], check["holds"], check["rank"], check["phase"]) for check in document["checks"]] == [
        (name, True, 0, "decode") for name in ("weights", "flops", "layers", "cache", "passes")
    ]
    assert "the ledger balances: weights, flops, layers, cache, passes\n" in ledgerprobe("report", tmp_path).stdout
    assert document["totals"]["partial"] == []


def feeds_twice(model, x):
    return model.layers[1].feed(model.layers(x))


def test_weights_that_are_read_twice_become_unknown(tmp_path):
    document = report(record(tmp_path, feeds_twice))
    assert failures(document) == {
        "weights": "in layer 1, a matrix was read 2 times in one pass, for 2 times its tokens"
    }
    assert [row["weight_bytes"] for row in select(document["rows"], "mlp_proj")] == [3 * MLP_BYTES, None]
    assert {"weight_bytes", "flops"} <= set(document["totals"]["partial"])


def test_weights_may_be_read_again_for_the_other_half_of_a_batch(tmp_path):
    def in_halves(model, x):
        x = model.layers[1].attend(model.layers[0](x))
        return torch.cat([model.layers[1].feed(half) for half in x.chunk(2)])

    document = report(record(tmp_path, in_halves))
    assert failures(document) == {}
    assert total(select(document["rows"], "mlp_proj", layer=1), "weight_bytes") == 2 * 3 * MLP_BYTES


def test_weights_that_were_not_seen_make_their_layer_partial(tmp_path):
    document = report(record(tmp_path, lambda model, x: model.layers[1].attend(model.layers[0](x))))
    assert failures(document) == {"weights": "in layer 1, 60.0% of the weights were not seen being read"}
    assert ["weight_bytes" in row["partial"] for row in select(document["rows"], "attn_proj")] == [False, True]


def test_a_pass_that_leaves_a_layer_out(tmp_path):
    document = report(record(tmp_path, lambda model, x: model.layers[0](x)))
    assert failures(document) == {"weights": "a pass left out layer 1"}


@pytest.mark.parametrize(("tokens", "words"), [(1, "the FLOPs of 2 times the"), (8, "the FLOPs of 25% of the")])
def test_flops_that_are_not_those_of_the_steps_tokens_become_unknown(tmp_path, tokens, words):
    document = report(record(tmp_path, tokens=tokens))
    assert words in failures(document)["flops"]
    assert {row["flops"] for row in select(document["rows"], "mlp_proj")} == {None}


@pytest.fixture(scope="module")
def experts_library():
    """Stand-ins for an exchange between replicas and for an experts' kernel."""
    library = torch.library.Library("_planted", "DEF")
    library.define("all_gather(Tensor x) -> Tensor")
    library.define("fused_moe(Tensor x, Tensor w13, Tensor w2, Tensor choices) -> Tensor")
    library.impl("all_gather", lambda x: x.repeat(2, 1), "CPU")
    library.impl("fused_moe", lambda x, *_: x.clone(), "CPU")
    yield torch.ops._planted
    library._destroy()


@pytest.mark.parametrize(("replicas", "shared"), [(1, None), (2, None), (2, (3, 3))])
def test_experts_that_serve_other_replicas_must_be_declared(tmp_path, experts_library, replicas, shared):
    model = Model()
    experts = model.layers[1].experts = nn.Module()
    experts.w13, experts.w2 = nn.Parameter(torch.ones(4, 2 * INNER, WIDTH)), nn.Parameter(torch.ones(4, WIDTH, INNER))

    def forward(model, x):
        gathered = experts_library.all_gather(model.layers(x))
        return experts_library.fused_moe(gathered, experts.w13, experts.w2, torch.zeros(4, 2, dtype=torch.int32))[:2]

    layer = ExpertLayer("layers.1.experts", 8, 4, 2, WIDTH, INNER, replicas=replicas)
    tell = lambda probe, *_: shared and probe.share_experts(*shared)  # noqa: E731
    document = report(record(tmp_path, forward, tell, model, experts=[layer]))
    (row,) = select(document["rows"], "moe")
    if replicas == 1:
        assert failures(document) == {"flops": "in layer 1, the experts were handed 2 times the pass's tokens"}
        assert row["flops"] is None
    else:  # On average one of each token's two experts is here.
        assert failures(document) == {}
        assert row["flops"] == 3 * (shared[0] if shared else 4) * (6 * WIDTH + 5) * INNER
        assert row["basis"].get("flops") == (None if shared else "estimated")


def test_a_layer_that_does_not_write_its_cache_unless_it_borrows_it(tmp_path):
    def forward(model, x):
        return model.layers[1].feed(model.layers[1].attend(model.layers[0](x), writes=False))

    document = report(record(tmp_path / "own", forward))
    assert failures(document) == {"layers": "in layer 1, the cache was not seen being written"}
    assert "kv_bytes" in select(document["rows"], "attention", layer=1)[0]["partial"]
    borrowing = [CACHES[0], replace(CACHES[1], is_borrowed=True)]
    assert failures(report(record(tmp_path / "borrowed", forward, caches=borrowing))) == {}


def test_a_layers_product_is_never_the_head(tmp_path):
    document = report(record(tmp_path, model=Model(mlp_name="lm_head")))
    assert failures(document) == {"layers": "in layer 1, a launch was taken for the head"}
    assert [row["layer"] for row in select(document["rows"], "lm_head")] == [None]
    assert total(select(document["rows"], "gemm"), "weight_bytes") == 3 * MLP_BYTES


def test_attentions_products_need_an_attention(tmp_path):
    model = Model(mlp_name="mixer")
    del model.layers[1].qkv_proj, model.layers[1].o_proj, model.layers[1].kv_cache
    forward = lambda model, x: model.layers[1].feed(model.layers[0](x))  # noqa: E731
    document = report(record(tmp_path, forward, model=model, caches=CACHES[:1]))
    assert "in layer 1, products were taken for attention's" in failures(document)["layers"]
    assert not select(document["rows"], "attn_proj", layer=1)


def test_products_whose_names_say_nothing_are_known_by_their_place(tmp_path):
    document = report(record(tmp_path, model=Model(mlp_name="dense")))
    assert total(select(document["rows"], "mlp_proj", layer=1), "weight_bytes") == 3 * MLP_BYTES
    assert not select(document["rows"], "gemm")


def test_a_drafter_appears_only_if_there_is_one(tmp_path):
    def gathers(probe, model, _):
        probe.segment("draft", "", (2,))
        model.layers[0].kv_cache[:, :, :, :4].clone()

    document = report(record(tmp_path, after=gathers))
    assert failures(document) == {"layers": "the layers' cache was used by a drafter, and there is none"}
    assert not select(document["rows"], "draft")


def test_a_launch_that_is_handed_the_whole_cache_does_not_read_it(tmp_path):
    document = report(record(tmp_path, after=lambda _, model, x: model.layers[0].kv_cache.sum()))
    assert failures(document)["cache"].endswith("times what its requests hold")
    (sampler,) = select(document["rows"], "sampler")
    assert (sampler["kv_bytes"], "kv_bytes" in sampler["partial"]) == (None, True)


def test_a_pass_inside_sampled_work_was_not_counted(tmp_path):
    document = report(record(tmp_path, after=lambda _, model, x: model.layers[1].feed(x)))
    assert failures(document) == {"passes": "the layers' products ran in the sampler, in a pass that was not counted"}
    assert [row["flops"] for row in select(document["rows"], "gemm")] == [None]


def test_steps_with_no_pass(tmp_path):
    document = report(record(tmp_path, forward=None))
    assert failures(document) == {"passes": "3 of 3 steps have no forward pass"}
    assert {"kernels", "weight_bytes"} <= set(document["totals"]["partial"])


def on_an_h100(run, step_ns, request_tokens, untimed_steps=0):
    """Its steps are rewritten with a time on the device, and with long contexts."""
    (stream,), steps = run.glob("rank-*"), read_run([run]).ranks[0].history.steps
    stream.write_text(stream.read_text().replace('"device":"cpu"', '"device":"NVIDIA H100 80GB HBM3"'))
    next(run.glob("steps-*")).unlink()
    files, contexts = step_files.StepFiles(stream), ((0, 2 * request_tokens, 2 * request_tokens),)
    spans = [None] * untimed_steps + [DeviceSpan(step_ns)] * (len(steps) - untimed_steps)
    files.write([step._replace(device=span, contexts=contexts) for step, span in zip(steps, spans, strict=True)], [])
    files.close()
    return run


def metrics_of(run):
    ledger = RunningLedger(read_run([run]).ranks[0])
    return {(each.metric, *(value for _, value in each.labels)): each.value for each in readings(ledger, 100, True)}


def test_bytes_that_the_gpu_cannot_move_in_the_time(tmp_path):
    """A request's 10 million tokens take 2.56 GB, for which an H100 needs 0.76 ms."""
    possible, impossible = (on_an_h100(record(tmp_path / str(ns)), ns, 10**7) for ns in (800_000, 100_000))
    assert [check["holds"] for check in select(report(possible)["checks"], name="speed")] == [True]
    document = report(impossible)
    assert failures(document) == {"speed": "weights and cache would move at 25,600 GB/s, and the GPU's peak is 3,350"}
    assert {row["kv_bytes"] for row in select(document["rows"], "attention")} == {None}
    read = (names.TRAFFIC, "decode", "attention", "kv")
    assert (metrics_of(possible)[read], metrics_of(impossible)[read]) == (3 * 2 * 2_560_000_000, None)
    assert metrics_of(impossible)[names.CHECK_HOLDS, "decode", "speed"] == 0


def test_speed_is_not_said_to_hold_where_a_step_has_no_time(tmp_path):
    run = on_an_h100(record(tmp_path), 100_000, 10**7, untimed_steps=1)
    assert select(report(run)["checks"], name="speed") == []
    assert (names.CHECK_HOLDS, "decode", "speed") not in metrics_of(run)


@pytest.mark.parametrize("call", ["cuMemcpy3DAsync_v2", "cuGetExportTable"])
def test_only_a_refused_call_that_carries_work_is_a_fault(tmp_path, call):
    with next(record(tmp_path).glob("steps-*")).open("a") as steps:
        print(json.dumps({"refused": [call]}), file=steps)
    expected = {"device": f"the emulated GPU refused {call}, whose work is missing"} if "Memcpy" in call else {}
    assert failures(report(tmp_path)) == expected


@pytest.fixture
def in_doubt(tmp_path):
    return record(tmp_path / "twice", feeds_twice)


@pytest.mark.parametrize("format_", ["table", "markdown", "html"])
def test_every_format_for_people_says_what_fails_and_how_to_report_it(in_doubt, format_):
    text = " ".join(ledgerprobe("report", in_doubt, "--format", format_).stdout.split())
    assert "the ledger does not balance" in text
    assert "fails in decode: in layer 1, a matrix was read 2 times" in text
    assert "To report it" in text


@pytest.mark.parametrize("format_", ["csv", "folded", "perfetto"])
def test_a_format_for_programs_says_so_beside_itself(in_doubt, format_):
    assert "rank 0: the check `weights` fails in decode" in ledgerprobe("report", in_doubt, "--format", format_).stderr


def test_the_metrics_leave_out_what_is_in_doubt(in_doubt):
    metrics = metrics_of(in_doubt)
    assert [metrics[names.CHECK_HOLDS, "decode", name] for name in ("weights", "flops")] == [0, 1]
    assert metrics[names.TRAFFIC, "decode", "mlp_proj", "weight"] == 3 * MLP_BYTES
    assert metrics[names.BASIS_INFO, "decode", "weight_bytes", "operands", True] == 1


def test_budget_size_and_the_gate_do_not_build_on_it(in_doubt, tmp_path):
    sound = record(tmp_path / "sound")
    budgets = (ledgerprobe("budget", run, "--gpu", "H100", "--format", "json").stdout for run in (sound, in_doubt))
    trusted, doubted = (json.loads(text) for text in budgets)
    assert trusted["budget"]["prediction"] and not doubted["budget"]["prediction"]
    assert any("does not balance: the check `weights` fails in decode" in each for each in doubted["warnings"])
    workload = ("--gpu", "H100", "--prompt", 5, "--answer", 5, "--requests-per-second", 1)
    assert "does not balance" in ledgerprobe("size", in_doubt, *workload, status=2).stderr
    ledgerprobe("diff", sound, sound, "--fail-on", "bytes=1000")
    done = ledgerprobe("diff", in_doubt, in_doubt, "--fail-on", "bytes=1000", status=1)
    assert "in A, the check `weights` fails in decode" in " ".join((done.stdout + done.stderr).split())


def test_an_encoder_inside_the_forward_pass_is_set_apart(tmp_path):
    model = Model()
    model.vision, block = nn.Module(), nn.ModuleDict({"attn": nn.Linear(WIDTH, 3 * WIDTH, bias=False)})
    model.vision.blocks, model.projector = nn.ModuleList([block]), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(model, x):
        seen = F.scaled_dot_product_attention(*block["attn"](torch.ones(1, 1, 30, WIDTH)).chunk(3, -1))
        return model.layers(x + model.projector(seen)[0, 0, :2])

    document = report(record(tmp_path, forward, model=model), "--per", "step")
    assert failures(document) == {}
    assert {row["terms"][1]: row["flops"] for row in select(document["rows"], "encoder") if row["flops"]} == {
        "attn_proj": 2 * 30 * WIDTH * 3 * WIDTH,
        "attention": 4 * 30 * 30 * WIDTH,
        "gemm": 2 * 30 * WIDTH * WIDTH,
    }
