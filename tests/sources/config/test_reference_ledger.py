"""The reference ledger and the budget, against sums done by hand."""

import json

import pytest

from ledgerprobe.hardware.gpus import GPU_NAMES, find_gpu
from tests.support.helpers import checked_json, ledgerprobe, select, total

D, I, LAYERS, VOCAB = 4096, 14336, 32, 128256  # noqa: E741
LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": D,
    "intermediate_size": I,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
SHORT = {**LLAMA_3_8B, "num_hidden_layers": 4}
KV = 2 * 8 * 128 * 2  # for each token and layer
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
KINDS = {
    "dense": SHORT,
    "windowed": {**SHORT, "model_type": "gemma2", "head_dim": 128, "sliding_window": 100},
    "latent": {**SHORT, "model_type": "deepseek_v3", **LATENT},
    "experts": {**SHORT, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "hybrid": {**SHORT, "model_type": "qwen3_next", **DELTA},
    "fp8": {**SHORT, "quantization_config": {"quant_method": "fp8"}},
    "awq": {**SHORT, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}},
}


@pytest.fixture
def budget(tmp_path):
    def of(config, *options, batch=1, context=1000):
        (tmp_path / "config.json").write_text(json.dumps(config))
        sizes = ("--batch", batch, "--context", context)
        return checked_json(ledgerprobe("budget", tmp_path, *sizes, *options, "--format", "json").stdout, "budget")

    return of


def in_layer(document, term, column, layer=1):
    return total(select(document["rows"], term, layer=layer), column)


@pytest.mark.parametrize(("fusion", "launches", "moved"), [("none", 2, 143_360), ("typical", 1, 86_016)])
def test_llamas_mlp(budget, fusion, launches, moved):
    document = budget(LLAMA_3_8B, "--fusion", fusion)
    assert in_layer(document, "mlp_proj", "weight_bytes") == 352_321_536
    assert round(total(select(document["rows"], "mlp_proj"), "weight_bytes") / 1e6) == 11_274
    assert in_layer(document, "activation", "kernels") == launches
    assert in_layer(document, "activation", "activation_bytes") == moved
    assert select(document["rows"], "activation")[0]["flops_per_byte"] == 5 * I / moved


def test_a_layer_at_each_level(budget):
    layers = {f: select(budget(SHORT, "--fusion", f)["rows"], layer=1) for f in ("none", "typical", "ideal")}
    assert {fusion: total(rows, "kernels") for fusion, rows in layers.items()} == {
        "none": 38,
        "typical": 10,
        "ideal": 5,
    }
    assert total(select(layers["typical"], terms=["norm", "residual"]), "activation_bytes") == 2 * 4 * D * 2
    assert total(select(layers["none"], "softmax"), "activation_bytes") == 2 * 32 * 1000 * 2
    # In and out of each of the five: QKV, attention, output, gate and up, down.
    assert total(layers["ideal"], "activation_bytes") == 2 * (2 * D + 2 * D + 3 * D + (D + I) + (I + 2 * D))


@pytest.mark.parametrize("phase", ["decode", "prefill"])
@pytest.mark.parametrize("kind", KINDS)
def test_fusion_saves_launches_and_activations_and_nothing_else(budget, kind, phase):
    document = budget(KINDS[kind], "--phase", phase, "--tp", 2, batch=3, context=300)
    none, typical, ideal = document["budget"]["fusion_levels"].values()
    for column in ("weight_bytes", "kv_bytes", "flops"):
        assert none[column] == typical[column] == ideal[column] == total(document["rows"], column) > 0
    for column in ("kernels", "activation_bytes"):
        assert none[column] > typical[column] == total(document["rows"], column) > ideal[column] > 0
    assert not document["totals"]["partial"]


def test_attention_follows_the_context_and_the_window(budget):
    decode, prefill = budget(KINDS["windowed"], batch=3), budget(KINDS["windowed"], "--phase", "prefill", batch=3)
    assert [in_layer(decode, "attention", "kv_bytes", layer) for layer in (0, 1)] == [3 * 100 * KV, 3 * 1000 * KV]
    pairs = [sum(min(position, window) for position in range(1, 1001)) for window in (100, 1000)]
    assert [in_layer(prefill, "attention", "flops", layer) for layer in (0, 1)] == [3 * n * 4 * D for n in pairs]
    assert in_layer(prefill, "kv_write", "kv_bytes") == 3 * 1000 * KV
    assert in_layer(prefill, "lm_head", "flops", None) == 3 * 2 * D * VOCAB
    assert decode["budget"]["memory"]["cache_bytes_per_request"] == 2 * (100 + 1000) * KV


def test_a_latent_cache_is_small_and_is_not_sharded(budget):
    for ranks in (1, 8):
        assert in_layer(budget(KINDS["latent"], "--tp", ranks), "attention", "kv_bytes") == 1000 * (512 + 64) * 2


def test_a_recurrent_state_does_not_grow_with_the_context(budget):
    state = 32 * 128 * 128 * 4 + (2 * 16 + 32) * 128 * 3 * 2
    for context in (10, 5000):
        document = budget(KINDS["hybrid"], batch=2, context=context)
        assert in_layer(document, "linear_attention", "kv_bytes") == 2 * 2 * state
        assert document["budget"]["memory"]["cache_bytes_per_request"] == 3 * state + context * KV


def test_more_tokens_touch_more_experts(budget):
    each = 3 * D * I * 2
    assert in_layer(budget(KINDS["experts"]), "moe", "weight_bytes") == 2 * each
    (row,) = select(budget(KINDS["experts"], batch=3)["rows"], "moe", layer=1)
    assert row["weight_bytes"] == round(8 * (1 - 0.75**3) * each)
    assert (row["weight_bytes_range"], row["basis"]["weight_bytes"]) == ([2 * each, 6 * each], "estimated")


def test_quantised_weights_count_as_stored(budget):
    awq, fp8 = budget(KINDS["awq"]), budget(KINDS["fp8"], "--kv-dtype", "fp8")
    assert in_layer(awq, "mlp_proj", "weight_bytes") == 3 * D * I * (0.5 + 2.5 / 128)
    assert not select(awq["rows"], "quant")
    assert in_layer(fp8, "mlp_proj", "weight_bytes") == 3 * D * I
    assert in_layer(fp8, "quant", "activation_bytes") == (3 * D + I) * (2 + 1)
    assert in_layer(fp8, "attention", "kv_bytes") == 1000 * KV / 2
    assert in_layer(fp8, "lm_head", "weight_bytes", None) == D * VOCAB * 2
    assert budget(SHORT, "--weight-dtype", "fp8", "--kv-dtype", "fp8_e4m3")["rows"] == fp8["rows"]


def test_ranks_share_the_weights_and_repeat_scarce_kv_heads(budget):
    document = budget(SHORT, "--tp", 16)
    assert in_layer(document, "mlp_proj", "weight_bytes") == 352_321_536 / 16
    assert in_layer(document, "attention", "kv_bytes") == 1000 * KV / 8
    assert in_layer(document, "collective", "kernels") == 2
    assert not select(budget(SHORT)["rows"], "collective")


def test_the_ceiling_and_the_launch_term(budget):
    document = budget(LLAMA_3_8B, "--gpu", "h100", "--launch-us", 30, batch=4)
    summary, moved = document["budget"], total(document["rows"])
    assert summary["bytes_per_token"] == moved / 4
    assert summary["ceiling_tokens_per_second"] == pytest.approx(4 * 3.35e12 / moved)
    assert summary["without_graphs"] == {"host_launches": 324, "time_ns": 324 * 30_000, "bound": "launch"}
    assert summary["with_graphs"] == {"host_launches": 3, "time_ns": 90_000, "bound": "bandwidth"}
    assert budget(LLAMA_3_8B, "--gpu", "H100", "--phase", "prefill")["budget"]["with_graphs"]["bound"] == "compute"
    own = budget(LLAMA_3_8B, "--bandwidth", 1000, batch=4)["budget"]
    assert (own["ceiling_tokens_per_second"], own["memory"]["fits"]) == (pytest.approx(4e12 / moved), None)
    assert budget(LLAMA_3_8B)["budget"]["ceiling_tokens_per_second"] is None


def test_the_largest_batch_fits_and_one_more_does_not(budget):
    set_aside = 15.4 * VOCAB * 256 + (0.4 + 0.25) * 2**30
    largest = int((0.9 * 0.925 * 24 * 2**30 - 2 * 8_030_261_248 - set_aside) // (LAYERS * 1000 * KV))
    for batch, fits in ((largest, True), (largest + 1, False)):
        memory = budget(LLAMA_3_8B, "--gpu", "L4", batch=batch)["budget"]["memory"]
        assert (memory["fits"], memory["largest_batch"]) == (fits, largest)
    memory = budget(LLAMA_3_8B, "--gpu", "L4", "--memory", 20, "--memory-share", 0.5)["budget"]["memory"]
    assert (memory["usable_bytes"], memory["fits"], memory["largest_batch"]) == (10 * 2**30, False, 0)


def test_the_table_says_what_the_json_does(budget, tmp_path):
    budget(LLAMA_3_8B)
    for by in ("term", "layer"):
        table = ledgerprobe("budget", tmp_path, "--batch", 1, "--context", 9000, "--gpu", "H100", "--by", by).stdout
        assert "207 tokens/s by bandwidth" in table
        assert "the largest batch is 48" in table
        assert "beyond the limit of 8,192" in table
    assert "1-31" in table


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100-pcie", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("NVIDIA GB200", "GB200"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIe 40GB"),
        ("NVIDIA A800-SXM4-80GB", "A800"),
        ("NVIDIA H20-3e", "H20-3e"),
        ("h100_sxm", "H100"),
        ("H100 80 GB", "H100"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144G"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("Tesla T4", "T4"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX A6000", "RTX A6000"),
        ("RTX PRO 6000 Blackwell", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
        ("AMD Instinct MI325_OAM", "MI325X"),
        ("AMD_Instinct_MI355_OAM", "MI355X"),
        ("AMD Instinct MI300X VF", "MI300X"),
        *((name, None) for name in ("h100,h200", "H100 94GB", "NVIDIA H100-20C", "NVIDIA GeForce RTX 5090 D v2")),
        *((name, None) for name in ("NVIDIA L40S-24Q", "RTX 4090 D", "Quadro RTX 6000", "A800 40GB Active", "")),
        *((name, name) for name in GPU_NAMES),
    ],
)
def test_a_gpu_is_found_by_its_drivers_name(device, name):
    assert getattr(find_gpu(device), "name", None) == name


def test_parts_that_share_a_name_have_their_own_memory_and_links():
    assert find_gpu("GB10").visible_bytes == pytest.approx(119.6 * 2**30)
    assert find_gpu("NVIDIA H20-3e").visible_bytes == pytest.approx(143_771 * 2**20, rel=0.01)
    assert find_gpu("NVIDIA A100-PCIE-40GB").link_bytes_per_second == 32e9


def test_a_config_saved_in_other_ways_gives_the_same(budget, tmp_path):
    expected, text = budget(SHORT)["rows"], json.dumps(SHORT, indent=2)
    nested = {"model_type": "llava", "torch_dtype": "float16", "text_config": SHORT}
    forms = [text.encode("utf-8-sig"), text.encode("utf-16"), text.replace("\n", "\r\n").encode()]
    for content in (*forms, json.dumps(nested).encode(), text.replace("4096", "4096.0").encode()):
        (tmp_path / "saved").write_bytes(content)
        done = ledgerprobe("budget", tmp_path / "saved", "--batch", 1, "--context", 1000, "--format", "json")
        assert json.loads(done.stdout)["rows"] == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ({**SHORT, "model_type": "mamba2"}, (), "'mamba2' is not supported"),
        ({**SHORT, "hidden_size": None}, (), "lacks 'hidden_size'"),
        ({**SHORT, "hidden_size": "4096"}, (), "hidden_size is '4096'"),
        ({**SHORT, "num_hidden_layers": 0}, (), "num_hidden_layers is 0"),
        ({**SHORT, "quantization_config": {"quant_method": "hqq"}}, (), "'hqq' is not supported"),
        ("{", (), "is not valid JSON"),
        (SHORT, ("--tp", 3), "32 heads do not divide among 3"),
        (SHORT, ("--kv-dtype", "fp3"), "unknown dtype 'fp3'"),
        (SHORT, ("--gpu", "Z9"), "Z9: is not known"),
        (SHORT, ("--bandwidth", "nan"), "--bandwidth"),
        (SHORT, ("--rank", 0), "--rank is for a run"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, content, options, cause):
    (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
    error = ledgerprobe("budget", tmp_path / "config.json", "--batch", 1, "--context", 1, *options, status=2).stderr
    assert cause in error
    assert error.count("\n") == 1
