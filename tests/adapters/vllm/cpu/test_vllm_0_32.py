"""vLLM 0.32 and its V1 model runner, from the second environment that `make test` installs."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tiny_models as tiny
from engine_runs import EAGER, Forks
from helpers import BYTE_COLUMNS, ROOT, diff, report, select, total
from ledgerprobe_vllm.compile_cache.key import nearest_entry

pytestmark = pytest.mark.engine
ITEM_BYTES = 4
QKV = (tiny.HEADS + 2 * tiny.KV_HEADS) * tiny.HEAD_SIZE
LAYER_WEIGHT_BYTES = tiny.HIDDEN * (QKV + tiny.HIDDEN + 3 * tiny.INTERMEDIATE + 2) * ITEM_BYTES
KV_BYTES = 2 * tiny.KV_HEADS * tiny.HEAD_SIZE * ITEM_BYTES


@pytest.fixture(scope="module")
def old_forks(tmp_path_factory):
    python = ROOT / ".venv-0.32/bin/python"
    assert python.exists(), "run `make .venv-0.32/.installed`"
    with closing(Forks.on_cpu(tmp_path_factory.mktemp("forks-0.32"), python)) as started:
        yield started


@pytest.fixture(scope="module")
def llama(models, tmp_path_factory):
    """An engine's arguments for a model with real weights, and the tokens that Transformers gives for `single`."""
    directory = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(models["llama"], initializer_range=0.1))
    model.save_pretrained(directory)
    tokens = [3 + (7 * i + 20) % 1000 for i in range(20)]
    with torch.no_grad():
        for _ in range(9):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return {"model": directory, "load_format": "auto", "dtype": "float32"}, tokens[20:]


@pytest.fixture(scope="module")
def eager(old_forks, llama, tmp_path_factory):
    """Each engine's run and its tokens."""
    directory, model = tmp_path_factory.mktemp("eager-0.32"), llama[0]
    drafts = {"num_speculative_tokens": 1}
    options = {
        "single": {},
        "batch": {"workload": "batch"},
        "audited": {"workload": "batch"},
        "ngram": {
            "workload": "repetitive",
            "speculative_config": {"method": "ngram", "prompt_lookup_min": 1, **drafts},
        },
        "draft": {"speculative_config": {"method": "draft_model", "model": model["model"], **drafts}},
    }
    engines = [
        {
            **model,
            **EAGER,
            **own,
            "env": {
                "LEDGERPROBE_RUN": str(directory / name),
                "LEDGERPROBE_OBSERVE": "every-step" if name == "audited" else "when-new",
            },
        }
        for name, own in options.items()
    ]
    results = old_forks.run(directory, engines).results
    return {name: (directory / name, result["output"]) for name, result in zip(options, results, strict=True)}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches-0.32")


@pytest.fixture(scope="module")
def compiled(old_forks, llama, caches, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compiled-0.32")
    return {start: old_forks.run(directory / start, [llama[0]], caches=caches) for start in ("cold", "warm")}


def decode_rows(run, *options):
    return report(run, "--phase", "decode", "--per", "step", *options)["rows"]


def cache_of(run):
    return report(run)["ranks"][0]["compile_cache"]


def test_the_engine_gives_the_tokens_that_transformers_does(llama, eager, compiled):
    assert eager["single"][1] == eager["draft"][1] == compiled["warm"].results[0]["output"] == [llama[1]]


@pytest.mark.parametrize("start", ["eager", "cold", "warm"])
def test_the_ledger_follows_the_config(eager, compiled, start):
    run = eager["single"][0] if start == "eager" else compiled[start].run
    document, rows = report(run), decode_rows(run)
    assert (document["run"]["engine_version"], document["warnings"]) == ("0.32.0", [])
    assert [phase["steps"] for phase in document["phases"]] == [1, 8]
    for layer in range(1, tiny.LAYERS):
        assert total(select(rows, layer=layer), "weight_bytes") == LAYER_WEIGHT_BYTES
        assert total(select(rows, "attention", layer=layer), "kv_bytes") == sum(range(21, 29)) / 8 * KV_BYTES
        assert total(select(rows, "kv_write", layer=layer), "kv_bytes") == KV_BYTES
    assert total(select(rows, layer=2), "kernels") == (39 if start == "eager" else 10)
    swiglu = select(rows, "activation", layer=2)
    passes = 5 if start == "eager" else 3
    assert total(swiglu) == passes * tiny.INTERMEDIATE * ITEM_BYTES
    assert total(select(rows, "lm_head"), "weight_bytes") == tiny.VOCAB * tiny.HIDDEN * ITEM_BYTES
    assert total(select(rows, "sampler"), "kernels") >= 1
    assert not select(rows, "other")
    assert {basis for row in rows for basis in row["basis"].values()} == {"operators", "operands"}


def test_counting_gives_what_observing_every_step_does(eager):
    counted, audited = (report(eager[name][0]) for name in ("batch", "audited"))
    assert sum(phase["observed_steps"] for phase in counted["phases"]) <= 8
    columns = ("phase", "layer", "terms", "kernels", *BYTE_COLUMNS, "flops")
    assert [[row[c] for c in columns] for row in counted["rows"]] == [
        [row[c] for c in columns] for row in audited["rows"]
    ]


def test_a_warm_start_launches_what_the_cold_one_did(compiled):
    cold, warm = (cache_of(compiled[start].run) for start in ("cold", "warm"))
    assert (cold["state"], warm["state"]) == ("cold", "warm")
    assert cold["factors"] == warm["factors"]
    assert cold["factors"]["config.model.max_model_len"] == "256"
    assert {name.partition(".")[0] for name in cold["factors"]} == {"version", "env", "config", "compiler", "source"}
    assert diff(compiled["cold"].run, compiled["warm"].run, "--fail-on", "kernels")["changes"] == []


def test_a_miss_is_explained_from_the_little_that_its_cache_entries_hold(compiled, caches, tmp_path):
    (stored,) = caches.glob("torch_compile_cache/*/rank_0_0/*/cache_key_factors.json")
    for name in ("old", "new"):
        shutil.copytree(stored.parents[1], tmp_path / name / "rank_0_0")
    factors = json.loads(stored.read_text())
    factors["env"]["VLLM_PP_LAYER_PARTITION"], factors["config_hash"] = "1,3", "changed"
    (tmp_path / "new" / stored.relative_to(stored.parents[2])).write_text(json.dumps(factors))
    nearest, changes = nearest_entry(tmp_path / "new")
    assert (nearest, [change.name for change in changes]) == ("old", ["digest.settings", "env.VLLM_PP_LAYER_PARTITION"])


def test_the_stock_cpu_compile_mode_saves_an_artifact_that_it_cannot_load(old_forks, models, tmp_path):
    engine = {"model": models["gpt2"], "hf_overrides": {"n_layer": 1}}
    first, second = (
        old_forks.run(tmp_path / name, [engine], caches=tmp_path / "caches", env={"CPU_PLATFORM_STOCK_COMPILE": "1"})
        for name in ("first", "second")
    )
    assert report(first.run)["ranks"][0]["settings"]["compile_mode"] == "DYNAMO_TRACE_ONCE"
    assert [cache_of(start.run)["state"] for start in (first, second)] == ["cold", "load-failed"]
    assert "finalize_loading" in cache_of(second.run)["reason"]


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_under_speculation_the_model_is_attributed_with_its_draft_tokens(eager, method):
    document = report(eager[method][0], "--phase", "decode")
    (phase,) = document["phases"]
    assert phase["tokens"] > phase["requests"]
    layer = select(document["rows"], layer=2)
    assert total(layer, "weight_bytes") == phase["steps"] * LAYER_WEIGHT_BYTES
    assert total(select(layer, "kv_write"), "kv_bytes") == phase["tokens"] * KV_BYTES
    assert total(select(layer, "rope"), "flops") == phase["tokens"] * 3 * (tiny.HEADS + tiny.KV_HEADS) * tiny.HEAD_SIZE
    assert "under speculative decoding, contexts are upper bounds" in document["warnings"][0]


def test_a_draft_model_is_a_term_of_its_own_with_its_weights_and_the_cache_that_it_reads(eager):
    document = report(eager["draft"][0], "--phase", "decode")
    # The drafter is the model itself, so every draft is accepted and the two read as much.
    assert (document["phases"][0]["steps"], document["phases"][0]["tokens"]) == (4, 8)
    drafter = select(document["rows"], "draft")
    model = [row for row in document["rows"] if row not in drafter]
    assert total(drafter, "weight_bytes") == pytest.approx(total(model, "weight_bytes"), rel=0.001)
    assert total(drafter, "kv_bytes") == total(model, "kv_bytes")
    assert [row["basis"]["kv_bytes"] for row in drafter] == ["estimated"]
