"""Terms and layers of made-up traces whose kernels mislead, are unknown, or are not all the decoder's."""

import json
from collections import Counter

import pytest

from ledgerprobe.ledger.rules.kernels import KernelRules
from tests.support.helpers import ledgerprobe, report, select, total
from tests.support.made_up_traces import ARGMAX, CONFIG, GEMM, LAYERS, Trace

EMBED, FIRST_NORM, NORM = "indexSelectSmallIndex", "vllm::rms_norm_kernel", "vllm::fused_add_rms_norm_kernel"
ROPE, WRITE, FLASH = "vllm::rotary_embedding_kernel", "vllm::reshape_and_cache_flash_kernel", "flash_fwd_kernel"
SILU = "vllm::act_and_mul_kernel<bf16, &vllm::silu_kernel<bf16>>()"
LAYER_NORM = "at::native::vectorized_layer_norm_kernel<bf16, float, false>()"
GELU = "at::native::vectorized_elementwise_kernel<8, at::native::GeluCUDAKernelImpl()>()"
UNKNOWN = "acme::mystery<4>()"
CUTLASS = "tensorrt_llm::kernels::cutlass_kernels::"
GROUPED = "cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<int>>>()"
ATTEND, MLP = [NORM, GEMM, ROPE, WRITE, FLASH, GEMM], [NORM, GEMM, SILU, GEMM]
ROUTE, EXPERTS = [NORM, GEMM, "vllm::moe::topkGatingSoftmax<8>()"], [GROUPED, f"{CUTLASS}doActivationKernel", GROUPED]
PLAIN = Counter(
    {"embedding": 1, "norm": 1, "norm+residual": 8, "attn_proj": 8, "mlp_proj": 8, "lm_head": 1, "sampler": 1}
    | dict.fromkeys(("rope", "kv_write", "attention", "activation"), LAYERS)
)


def model(layers=(ATTEND + MLP) * LAYERS, head=GEMM):
    return [EMBED, FIRST_NORM, *layers[1:], NORM, head, ARGMAX]


@pytest.fixture
def read(tmp_path):
    def read(names, steps=2, config=None, marked=True, options=()):
        trace, run = Trace(), tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        for _ in range(steps):
            (trace.decode(2) if marked else trace).replay([(name, None, None) for name in names])
        (tmp_path / "config.json").write_text(json.dumps(config))
        options = [*options, *["--model", tmp_path / "config.json"] * bool(config)]
        ledgerprobe("import", trace.write(tmp_path / "trace"), "-o", run, *options)
        return report(run, "--per", "step")

    return read


def launches(document, **wanted):
    counts = Counter()
    for row in select(document["rows"], **wanted):
        counts["+".join(row["terms"])] += row["kernels"]
    return counts


def by_model(document):
    """The same, with an encoder's and a drafter's launches each under its one term."""
    counts = Counter()
    for terms, count in launches(document).items():
        counts[terms.split("+")[0] if terms.startswith(("encoder", "draft")) else terms] += count
    return counts


def layers_of(document):
    return document["ranks"][0]["layers"]


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("void tensorrt_llm::kernels::fp8_blockscale_gemm::scale_1x128_kernel<bf16>()", "quant"),
        ("void deep_gemm::transpose_fp32<512>()", ""),
        ("_ZN9deep_gemm14transpose_fp32ILj512EEEv", ""),
        ("void flashinfer::attention::fill_indptr()", ""),
        ("void acme::rope::copy_rows()", ""),
        ("void deep_gemm::fp8_gemm_kernel_swapAB<6144u>()", "gemm"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<64, (deep_gemm::GemmType)2>()", "moe"),
        ("void marlin_moe_wna16::Marlin<4>()", "moe"),
        ("void deep_ep::intranode::dispatch<8>()", "collective"),
        ("void tensorrt_llm::kernel<tensorrt_llm::KernelDetails<tensorrt_llm::Int4DetailsW>, 1>()", "gemm"),
        ("void tensorrt_llm::kernels::weight_only::kernel<int>()", "gemm"),
        ("renorm_moe_routing_op", "routing"),
        ("void tensorrt_llm::kernels::deepseek_v3_topk_kernel<float>()", "routing"),
        ("void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>()", "collective"),
        ("void tensorrt_llm::kernels::moe_comm::moeA2ACombineKernel<8>()", "collective"),
        (f"void {CUTLASS}finalizeMoeRoutingKernel<bf16>()", "moe"),
        (f"void {CUTLASS}expandInputRowsKernel<bf16>()", "moe"),
        (f"void {CUTLASS}computeStridesTmaWarpSpecializedKernel<bf16>()", "moe"),
        ("flashinfer_apply_rope_with_cos_sin_cache_inplace", "rope"),
        ("triton_red_fused_fused_add_rms_norm_2", "norm residual"),
        ("triton_red_fused_rms_norm_2", "norm"),
        ("ampere_fp16_s16816gemm_fp16_64x64_ldg8_relu_f2f_stages_64x5_tn", "gemm"),
        ("cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_256x128_32x3_tn_align8", "gemm"),
        ("sm70_xmma_gemm_as_conv1x1_f16f16_f16_f16_tn_n_simt_small_batch_bias_relu", "gemm"),
        ("relu_kernel", "activation"),
        ("_fwd_kernel", "attention"),
        ("_layer_norm_fwd_kernel", "norm"),
    ],
)
def test_a_kernel_goes_by_its_own_name(name, terms):
    assert " ".join(sorted(KernelRules().family(name).terms)) == terms


def test_a_plain_model_fits(read):
    document = read(model(), config=CONFIG)
    assert (launches(document), layers_of(document)) == (PLAIN, LAYERS)
    assert not any("fit" in warning for warning in document["warnings"])


def test_cutlass_experts_leave_the_next_projection_and_the_head_alone(read):
    experts = [f"{CUTLASS}expandInputRowsKernel", *EXPERTS, f"{CUTLASS}finalizeMoeRoutingKernel"]
    document = read(model((ATTEND + ROUTE + experts) * LAYERS))
    assert launches(document) == PLAIN - Counter(mlp_proj=8) + Counter(routing=8, moe=16)
    assert document["warnings"] == []


def test_a_shared_expert_between_the_router_and_its_top_k(read):
    counts = launches(read(model((ATTEND + ROUTE[:2] + MLP[1:] + ROUTE[2:] + [GROUPED] * 2) * LAYERS)), layer=1)
    assert (counts["routing"], counts["mlp_proj"], counts["moe"]) == (2, 2, 2)


def test_block_scales_and_an_unnamed_qk_norm(read):
    scaled = ["tensorrt_llm::kernels::fp8_blockscale_gemm::scale_1x128_kernel<bf16>()", GEMM]
    swaps = {GEMM: scaled, ROPE: ["triton_red_fused_3"]}
    document = read(model([new for name in (ATTEND + MLP) * LAYERS for new in swaps.get(name, [name])]))
    assert launches(document) == PLAIN - Counter(rope=4) + Counter(quant=16, norm=4)


def test_attention_and_the_mlp_side_by_side(read):
    document = read(model((ATTEND + MLP[1:]) * LAYERS))
    assert (launches(document), document["warnings"]) == (PLAIN - Counter({"norm+residual": 4}), [])


def test_a_last_mlp_with_no_named_activation_is_no_head(read):
    document = read(model([*ATTEND, NORM, GEMM, "triton_poi_fused_1", GEMM] * LAYERS)[:-2])
    assert (launches(document), document["warnings"]) == (PLAIN - Counter(lm_head=1, sampler=1), [])


@pytest.mark.parametrize(
    ("unknown", "cause"),
    [
        ([1], "before attention"),
        ([5], "after attention"),
        ([7], "of the MLP"),
        ([9], "of the MLP"),
        ([1, 5, 7, 9], "before attention"),
    ],
)
def test_an_unknown_product_gives_no_other_product_its_role(read, unknown, cause):
    layer = [UNKNOWN if at in unknown else name for at, name in enumerate(ATTEND + MLP)]
    document = read(model(layer * LAYERS), config=CONFIG)
    doubted = Counter(other=4 * len(unknown), gemm=16 - 4 * len(unknown))
    assert launches(document) == PLAIN - Counter(attn_proj=8, mlp_proj=8) + doubted
    assert [total(select(document["rows"], layer=n), "kernels") for n in range(LAYERS)] == [10] * LAYERS
    assert "layers 0-3 do not fit" in document["warnings"][0] and cause in document["warnings"][0]
    assert "unfused" not in {verdict["verdict"] for verdict in document["verdicts"]}


@pytest.mark.parametrize(
    ("names", "config", "warning", "absent"),
    [
        (model(head=UNKNOWN), None, "no product is known for the head", "lm_head"),
        (model([UNKNOWN if n == FLASH else n for n in (ATTEND + MLP) * 4]), None, "no attention kernel", "attention"),
        (model((ATTEND + ROUTE + [UNKNOWN] * 2) * 4), None, "for the experts", "moe"),
        (model([*ATTEND, NORM, "a_gemm", GEMM, SILU, "a_gemm", GEMM] * 4), None, "more products", "mlp_proj"),
        (model((ATTEND + MLP + [NORM, GEMM, UNKNOWN, GEMM] + MLP) * 2), None, "several MLPs", "mlp_proj"),
        (
            model(),
            {**CONFIG, "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
            "only the config has experts",
            "mlp_proj",
        ),
    ],
    ids=["head", "attention", "experts", "a helper named as a product", "a whole mixer", "the config's experts"],
)
def test_what_a_model_must_have_is_missed(read, names, config, warning, absent):
    document = read(names, config=config)
    assert "not fit" in document["warnings"][0] and warning in document["warnings"][0]
    assert absent not in launches(document)


def test_one_odd_layer_costs_the_others_nothing(read):
    document = read(model(ATTEND + MLP + ATTEND + MLP[:3] + [UNKNOWN] + (ATTEND + MLP) * 2))
    assert launches(document) == PLAIN - Counter(attn_proj=2, mlp_proj=2) + Counter(gemm=3, other=1)
    assert "layer 1 does not fit" in document["warnings"][0]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("norm", [LAYER_NORM, FIRST_NORM])
@pytest.mark.parametrize("projector", [[GEMM, GELU, GEMM], [GEMM]])
def test_an_encoder_is_apart_from_the_layers(read, marked, norm, projector):
    encoder = [GEMM, *[norm, GEMM, FLASH, GEMM, norm, GEMM, GELU, GEMM] * 6, norm, *projector]
    document, alone = (read(names, config=CONFIG, marked=marked) for names in (encoder + model(), model()))
    assert (by_model(document), layers_of(document)) == (PLAIN + Counter(encoder=len(encoder)), LAYERS)
    assert launches(document)["encoder+attention"] == 6
    assert document["totals"]["weight_bytes"] == alone["totals"]["weight_bytes"]
    assert any("an encoder runs" in warning for warning in document["warnings"])


def test_an_encoder_before_a_decoder_that_shows_no_cache_write(read):
    encoder = [LAYER_NORM, GEMM, FLASH, GEMM, LAYER_NORM, GEMM, GELU, GEMM] * 3 + [LAYER_NORM, GEMM]
    document = read(encoder + [name for name in model() if name != WRITE])
    assert by_model(document) == PLAIN - Counter(kv_write=4) + Counter(encoder=len(encoder))
    assert [launches(document)[f"encoder+{term}"] for term in ("attn_proj", "mlp_proj", "gemm")] == [6, 6, 1]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("passes", [1, 5])
def test_draft_passes_are_apart_from_the_models_terms(read, marked, passes):
    draft = model(ATTEND + MLP)
    document = read(model() + draft * passes, steps=3, marked=marked)
    assert by_model(document) == PLAIN + Counter(draft=passes * len(draft))
    assert [launches(document)[f"draft+{term}"] for term in ("mlp_proj", "lm_head")] == [2 * passes, passes]
    assert (layers_of(document), document["phases"][0]["steps"]) == (LAYERS, 3)
    assert document["ranks"][0]["attributed"]["largest_unknown"] == []
    assert any("a drafter runs" in warning for warning in document["warnings"])


FIRST_ATTEND = [FIRST_NORM, *ATTEND[1:]]


@pytest.mark.parametrize(
    "layers",
    [
        ATTEND + FIRST_ATTEND + MLP * 2 + (ATTEND * 2 + MLP * 2) * 3,
        ATTEND + FIRST_ATTEND + (MLP + ATTEND) * 6 + MLP * 2,
        ATTEND + MLP + FIRST_ATTEND + MLP + (ATTEND + MLP) * 6,
    ],
    ids=["in pairs", "staggered", "whole layers in turn"],
)
def test_two_half_batches_run_each_layer_twice(read, layers):
    document, once = read(model(layers), config=CONFIG), read(model(), config=CONFIG)
    assert layers_of(document) == LAYERS
    for layer in range(1, LAYERS):
        assert launches(document, layer=layer) == launches(once, layer=layer) + launches(once, layer=layer)
    twice, single = (select(each["rows"], "mlp_proj", layer=1)[0] for each in (document, once))
    assert (twice["weight_bytes"], twice["flops"]) == (2 * single["weight_bytes"], single["flops"])
    assert "unfused" not in {verdict["verdict"] for verdict in document["verdicts"]}
    assert not any("fit" in warning for warning in document["warnings"])


def test_overlap_of_the_expert_layers_alone(read):
    document = read(model(ATTEND + MLP + ((ATTEND + ROUTE) * 2 + EXPERTS * 2) * 3))
    assert layers_of(document) == LAYERS
    assert [launches(document, layer=layer)["attention"] for layer in range(LAYERS)] == [1, 2, 2, 2]
    assert [launches(document, layer=layer)["moe"] for layer in range(LAYERS)] == [0, 4, 4, 4]
    assert launches(document)["gemm"] == 0


def test_a_hybrid_that_leaves_out_mlps_is_no_overlap(read):
    mamba = [NORM, GEMM, "_causal_conv1d_update_kernel", "_selective_scan_update_kernel", GEMM]
    document = read(model((mamba + MLP + mamba + ATTEND + MLP) * 2))
    assert (layers_of(document), document["warnings"]) == (6, [])


@pytest.mark.parametrize(
    ("swaps", "config", "titles"),
    [
        ({}, None, ["RMSNorm", "SwiGLU"]),
        ({NORM: LAYER_NORM, FIRST_NORM: LAYER_NORM, SILU: GELU}, None, ["LayerNorm", "GELU"]),
        ({NORM: LAYER_NORM.replace("false", "true"), SILU: "act_and_mul_kernel"}, None, ["RMSNorm", "activation"]),
        ({SILU: "triton_poi_fused_1"}, {**CONFIG, "hidden_act": "gelu_pytorch_tanh"}, ["RMSNorm", "GELU"]),
    ],
)
def test_verdicts_name_the_models_own_functions(read, swaps, config, titles):
    document = read([swaps.get(name, name) for name in model()], config=config)
    assert [select(document["verdicts"], title=title)[0]["term"] for title in titles] == [
        "norm",
        "activation",
    ]


def test_a_users_rule_that_matches_nothing_gets_a_warning(read, tmp_path):
    rules = "kernels = [{ name = 'acme::', terms = ['rope'] }, { name = 'mystery<4>', terms = ['rope'] }]"
    (tmp_path / "rules").write_text(rules)
    document = read([UNKNOWN if name == ROPE else name for name in model()], options=["--rules", tmp_path / "rules"])
    (warning,) = document["warnings"]
    assert "'mystery<4>' matches no kernel" in warning
    assert launches(document) == PLAIN
