"""Attribution on many shapes of model, against figures worked out from their configs."""

import pytest

import tiny_models as tiny
from engine_runs import EAGER
from helpers import report, select, total

NAMES = list(tiny.CONFIGS)
# Compiled comes last: after it, vLLM compiles parts of later engines in the same process.
MODES = {"eager": EAGER, "custom-ops": {"enforce_eager": True}, "compiled": {}}
ITEM_BYTES = 2  # vLLM runs them all in bfloat16
QKV = (tiny.HEADS + 2 * tiny.KV_HEADS) * tiny.HEAD_SIZE
ATTENTION_WEIGHTS = tiny.HIDDEN * (QKV + tiny.HIDDEN)
MLP_WEIGHTS = 3 * tiny.HIDDEN * tiny.INTERMEDIATE
EXPERT_WEIGHTS = 3 * tiny.HIDDEN * tiny.EXPERT_SIZE
KV_BYTES = 2 * tiny.KV_HEADS * tiny.HEAD_SIZE * ITEM_BYTES


@pytest.fixture(scope="module")
def ledgers(models, forks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("architectures")
    cases = [(name, mode) for mode in MODES for name in NAMES]
    engines = [{"model": models[name], **MODES[mode]} for name, mode in cases]
    run = forks.run(directory, engines).run
    documents = {case: report(run, "--life", life) for life, case in enumerate(cases, 1)}
    return {case: (document["rows"], document["ranks"][0]) for case, document in documents.items()}


def per_decode_step(rows, term, column, layer=2):
    return total(select(rows, term, phase="decode", layer=layer), column) / 8


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
def test_every_layer_has_its_terms_and_its_weights(ledgers, name, mode):
    rows, rank = ledgers[name, mode]
    expected = {"norm", "residual", "attn_proj", "kv_write", "attention"}
    expected |= {"rope"} if name != "gpt2" else set()
    expected |= {"routing", "moe"} if "moe" in name else set()
    expected |= {"mlp_proj", "activation"} if name != "moe" else set()
    for layer in range(1, tiny.LAYERS):
        assert {term for row in select(rows, layer=layer) for term in row["terms"]} - {"copy"} == expected
    assert {"input_prep", "lm_head", "sampler"} <= {term for row in select(rows, layer=None) for term in row["terms"]}
    assert total(select(rows, "other")) < 0.01 * total(rows)

    assert len(rank["weights_seen"]) == tiny.LAYERS
    unseen = {name.rpartition(".")[2] for layer in rank["weights_seen"] for name in layer["unseen"]}
    # Symmetric GPTQ loads zero points that its kernel is never given.
    assert unseen == ({"qzeros"} if name == "gptq" else set())


@pytest.mark.parametrize("name", NAMES)
def test_flops_are_the_models_however_it_is_run(ledgers, name):
    assert len({total(ledgers[name, mode][0], "flops") for mode in MODES}) == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_projections_follow_the_config(ledgers, name, mode):
    rows, _ = ledgers[name, mode]
    assert per_decode_step(rows, "attn_proj", "weight_bytes") == ATTENTION_WEIGHTS * ITEM_BYTES
    assert per_decode_step(rows, "mlp_proj", "weight_bytes") == MLP_WEIGHTS * ITEM_BYTES
    assert per_decode_step(rows, "mlp_proj", "flops") == 2 * MLP_WEIGHTS
    assert per_decode_step(rows, "lm_head", "weight_bytes", layer=None) == tiny.VOCAB * tiny.HIDDEN * ITEM_BYTES


@pytest.mark.parametrize("mode", MODES)
def test_tables_count_the_rows_taken(ledgers, mode):
    rows = select(ledgers["qwen3", mode][0], phase="decode")
    row_and_norm = 2 * tiny.HIDDEN * ITEM_BYTES
    assert 0 < total(select(rows, "embedding"), "weight_bytes") / 8 <= row_and_norm
    rope_table = 512 * tiny.HEAD_SIZE * ITEM_BYTES
    assert 0 < per_decode_step(rows, "rope", "activation_bytes") < rope_table / 4


@pytest.mark.parametrize("mode", MODES)
def test_a_windowed_layer_reads_only_its_window(ledgers, mode):
    rows, _ = ledgers["gemma2", mode]
    assert per_decode_step(rows, "attention", "kv_bytes", layer=2) == tiny.WINDOW * KV_BYTES
    assert per_decode_step(rows, "attention", "kv_bytes", layer=1) == sum(range(21, 29)) / 8 * KV_BYTES


@pytest.mark.parametrize("mode", MODES)
def test_expert_bytes_are_exact_for_one_token_and_a_range_for_more(ledgers, mode):
    rows, _ = ledgers["moe", mode]
    chosen = tiny.EXPERTS_PER_TOKEN * EXPERT_WEIGHTS
    assert per_decode_step(rows, "moe", "weight_bytes") == chosen * ITEM_BYTES
    assert per_decode_step(rows, "moe", "flops") == 2 * chosen + 5 * tiny.EXPERTS_PER_TOKEN * tiny.EXPERT_SIZE
    (prefill,) = select(rows, "moe", phase="prefill", layer=2)
    fewest, most = prefill["weight_bytes_range"]
    assert (fewest, most) == (chosen * ITEM_BYTES, tiny.EXPERTS * EXPERT_WEIGHTS * ITEM_BYTES)
    assert fewest < prefill["weight_bytes"] < most
    assert prefill["basis"]["weight_bytes"] == "estimated"


@pytest.mark.parametrize("mode", MODES)
def test_packed_weights_count_as_stored_and_keep_their_flops(ledgers, mode):
    rows, _ = ledgers["gptq", mode]
    scales = MLP_WEIGHTS // 32 * ITEM_BYTES
    assert per_decode_step(rows, "mlp_proj", "weight_bytes") == MLP_WEIGHTS // 2 + scales
    assert total(rows, "flops") == total(ledgers["qwen3", mode][0], "flops")
