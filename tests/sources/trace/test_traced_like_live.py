"""Made-up traces with the kinds of launch that order alone would place otherwise than a live ledger does."""

from collections import Counter

import pytest

from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.sources.trace.recording import PlacedRecording
from ledgerprobe.sources.trace.timeline.copy_kernels import with_copy_kernels_as_copies
from ledgerprobe.sources.trace.timeline.events import DeviceEvent
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.trace import Activity
from tests.support.helpers import ledgerprobe, report, select
from tests.support.made_up_traces import ARGMAX, GEMM, LAYERS, Trace

EMBED, FIRST_NORM, NORM = "indexSelectSmallIndex", "RMSNormKernel", "FusedAddRMSNormKernel"
ROPE, WRITE, FLASH = "rotary_embedding_kernel", "reshape_and_cache_flash_kernel", "flash_fwd_kernel"
FILL = "at::native::vectorized_elementwise_kernel<8, at::native::FillFunctor<int>>()"
CAST = "at::native::unrolled_elementwise_kernel<at::native::direct_copy_kernel_cuda()::{lambda(float)#1}>()"
COPY = "Memcpy DtoD (Device -> Device)"
MLP = [NORM, GEMM, "silu_and_mul_kernel", GEMM, NORM]


def layer(*mixer):
    return [GEMM, *(mixer or (ROPE, WRITE, FLASH)), GEMM, *MLP]


def model(first=None, others=None, head=(GEMM, ARGMAX)):
    first = first or layer()
    return [EMBED, FIRST_NORM, *first, *(others or first) * (LAYERS - 1), *head]


def launch(trace, names):
    """A name may be a pair, with the operator that launches it."""
    pairs = [(name, None) if isinstance(name, str) else name for name in names]
    trace.eager([(name, operator, []) for name, operator in pairs])
    for copy in select(trace.events, name=COPY):
        copy["cat"] = "gpu_memcpy"
    return trace


@pytest.fixture
def placed(tmp_path):
    """For each step, each launch's name, layer and terms."""

    def placed(trace):
        run = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        ledgerprobe("import", trace.write(tmp_path / "trace"), "-o", run)
        recording = PlacedRecording(read_run([run]).ranks[0])
        return [
            [(activity.name, place.layer, "+".join(place.terms)) for activity, place in pairs]
            for step in recording.log.traced_steps
            for pairs in [zip(recording.activities(step), recording.places(step), strict=True)]
        ]

    return placed


@pytest.fixture
def one_step(placed):
    return lambda names: placed(launch(Trace().decode(2), names))[0]


def places_of(step, name):
    return [(layer, terms) for own, layer, terms in step if own == name]


def in_each_layer(terms):
    return [(number, terms) for number in range(LAYERS)]


@pytest.mark.parametrize(
    ("name", "expected_layer"),
    [
        ("triton_poi_fused__to_copy_cat_mul_unsqueeze_1", None),
        ("triton_poi_fused_add_cat_mul_neg_1", 0),
        ("triton_poi_fused_1", 0),
    ],
    ids=["angles", "a rotation", "a name that does not tell"],
)
def test_the_angles_that_every_layer_uses_are_in_no_layer(one_step, name, expected_layer):
    step = one_step(model(layer(name, "triton_poi_fused_2", WRITE, FLASH), layer("triton_poi_fused_3", WRITE, FLASH)))
    assert places_of(step, name) == [(expected_layer, "rope")]


def test_angles_that_each_layer_prepares_are_its_own(one_step):
    angles = "triton_poi_fused_cat_mul_1"
    step = one_step(model(layer(angles, "triton_poi_fused_2", WRITE, FLASH)))
    assert places_of(step, angles) == in_each_layer("rope")


def test_angles_that_plain_operators_work_out_are_not_the_embeddings(one_step):
    cos, sin, times = (
        f"at::native::elementwise_kernel<{each}>()" for each in ("cos_kernel", "sin_kernel", "MulFunctor")
    )
    angles = [CAST, times, "at::native::CatArrayBatchedCopy<float>()", cos, times, sin, times, CAST, CAST]
    step = one_step([EMBED, times, *angles, *model()[1:]])
    assert [terms for _, _, terms in step[:12]] == ["embedding"] * 2 + ["rope"] * len(angles) + ["norm"]


@pytest.mark.parametrize(("dtype", "terms"), [("long", "embedding"), ("int", "input_prep")])
def test_a_cast_of_the_token_ids_is_the_embeddings(one_step, dtype, terms):
    step = one_step([FILL, CAST.replace("float", dtype), *model()])
    assert [terms for _, _, terms in step[:3]] == ["input_prep", terms, "embedding"]


def test_a_fill_after_the_embedding_is_not_taken_for_its_work(one_step):
    assert places_of(one_step([EMBED, FILL, *model()[1:]]), FILL) == [(None, "other")]


@pytest.mark.parametrize("operator", [None, "vllm::unified_mla_attention_with_output"])
def test_latent_attentions_products_are_projections(one_step, operator):
    absorb, expand = ("nvjet_absorb", operator), ("nvjet_expand", operator)
    step = one_step(model(layer(ROPE, "concat_and_cache_mla_kernel", absorb, FLASH, expand)))
    assert places_of(step, absorb[0]) == places_of(step, expand[0]) == in_each_layer("attn_proj")


def test_products_that_are_the_attention_stay_so(one_step):
    scores, softmax, values = ((name, "aten::scaled_dot_product_attention") for name in ("a_gemm", "softmax", "b_gemm"))
    step = one_step(model(layer(ROPE, scores, softmax, values)))
    assert places_of(step, "a_gemm") == places_of(step, "b_gemm") == in_each_layer("attention")


def test_attention_may_make_its_own_schedule(one_step):
    schedule = "flash::prepare_varlen_num_blocks_kernel"
    step = one_step([schedule, *model(layer(ROPE, WRITE, schedule, FLASH))])
    assert places_of(step, schedule) == [(None, "input_prep"), *in_each_layer("attention")]


@pytest.mark.parametrize(("operator", "terms"), [("vllm::unified_attention_with_output", "attention"), (None, "copy")])
def test_a_copy_inside_attentions_operator_is_attentions(one_step, operator, terms):
    step = one_step(model(layer(ROPE, WRITE, FLASH, (COPY, operator))))
    assert places_of(step, COPY) == in_each_layer(terms)


@pytest.mark.parametrize(
    ("mixer", "name", "terms"),
    [
        (("{}", ROPE, WRITE, FLASH), "sglang::fused_qknorm_half_warp<128>()", "norm"),
        (("{}", FLASH), "sglang::fused_rope_store_kernel<true>()", "rope+kv_write"),
        ((ROPE, "{}", WRITE, FLASH), "at::native::elementwise_kernel<ConvertToFloat8E4M3fnOp<bf16>>()", "copy"),
        ((ROPE, WRITE, FLASH, "{}"), "_fused_sigmoid_gate_mul_kernel", "attention"),
    ],
)
def test_the_kernels_around_attention_are_known(one_step, mixer, name, terms):
    step = one_step(model(layer(*(each.format(name) for each in mixer))))
    assert places_of(step, name) == in_each_layer(terms)


def test_a_copy_inside_a_products_operator_is_no_second_product(one_step):
    laid_out = [(CAST, "acme::scaled_gemm"), (GEMM, "acme::scaled_gemm")]
    step = one_step(model([new for name in layer() for new in (laid_out if name == GEMM else [name])]))
    assert places_of(step, CAST) == places_of(step, GEMM)[:-1] == places_of(one_step(model()), GEMM)[:-1]


@pytest.mark.parametrize(("kernel", "terms"), [("flash::flash_fwd_splitkv_kernel", "attention"), (FLASH, "copy")])
def test_the_copies_around_split_kv_attention_are_its_own(placed, kernel, terms):
    names = model(layer(ROPE, WRITE, CAST, kernel, CAST), layer(ROPE, WRITE, kernel, COPY))
    (step,) = placed(launch(Trace().decode(2).replay([(name, None, None) for name in names]), []))
    assert places_of(step, CAST) + places_of(step, COPY) == [(0, terms), *in_each_layer(terms)]


def test_an_all_reduce_that_norms_opens_the_next_layer(one_step):
    fused = "comm::oneshotAllreduceFusionKernel<(unsigned char)2, bf16, true, (QuantType)0, float4>()"
    halves = [(name, "acme::allreduce_norm") for name in ("comm::twoshotAllreduceKernel<2>()", "comm::rmsNormLamport")]
    body = [GEMM, ROPE, WRITE, FLASH, GEMM, fused, *MLP[1:-1], *halves]
    step = one_step([EMBED, fused, *body * LAYERS, GEMM, ARGMAX])
    assert places_of(step, fused) == [(0, "norm+collective"), *in_each_layer("norm+residual+collective")]
    assert [layer for layer, _ in places_of(step, halves[1][0])] == [*range(1, LAYERS), None]
    assert KernelRules().family(fused.replace("true", "false")).terms == {"collective"}


@pytest.mark.parametrize(("name", "terms"), [("triton_poi_fused_0", "rope"), ("triton_poi_fused_mul_0", "embedding")])
def test_compiled_work_beside_the_embedding_prepares_the_angles(one_step, name, terms):
    assert places_of(one_step([EMBED, name, *model()[1:]]), name) == [(None, terms)]


def test_capping_the_logits_is_the_heads_work(one_step):
    step = one_step(model(head=(GEMM, "softcap_inplace_logits_kernel", FILL, ARGMAX)))
    assert [terms for _, _, terms in step[-4:]] == ["lm_head", "lm_head", "sampler", "sampler"]


@pytest.mark.parametrize(
    ("mark", "is_inside", "terms"),
    [
        ("step[DECODE bs=2]", True, "lm_head"),
        ("step[DECODE bs=2]", False, "sampler"),
        ("execute_context_0(0)_generation_2(2)", True, "sampler"),
    ],
)
def test_a_cast_of_the_logits_is_the_heads_inside_a_mark_of_the_model_alone(placed, mark, is_inside, terms):
    trace = launch(Trace().mark(mark), model(head=(GEMM, CAST)))
    trace.events[0]["dur"] = trace.now + (1 if is_inside else -1)
    (step,) = placed(launch(trace, [ARGMAX]))
    assert places_of(step, CAST) == [(None, terms)]


def test_laying_out_the_gathered_logits_is_the_heads_work(one_step):
    gathering = [(name, "vllm::all_gather") for name in ("ncclDevKernel_AllGather", CAST)]
    step = one_step(model(head=(GEMM, *gathering, ARGMAX)))
    assert [terms for _, _, terms in step[-4:]] == ["lm_head", "collective", "lm_head", "sampler"]


def test_the_clearing_of_an_adapters_output_is_the_adapters(one_step):
    adapted = [FILL, "_lora_shrink_kernel", GEMM, "_lora_expand_kernel"]
    step = one_step(model([new for name in layer() for new in (adapted if name == GEMM else [name])]))
    assert places_of(step, FILL) == sorted(in_each_layer("lora") * 4)
    assert places_of(step, GEMM) == places_of(one_step(model()), GEMM)


def test_a_router_has_the_plain_kernels_among_its_own(one_step):
    gather = "at::native::index_elementwise_kernel<128, at::native::index_kernel_impl<float>()>()"
    routing = [GEMM, "_topk_forward", FILL, "_sum_bitmatrix_rows", "_ragged_tensor_metadata_compute", CAST, gather]
    experts = [FILL, "_matmul_ogs_NNT_bf16", gather]
    step = one_step(model([*layer()[:6], *routing, *experts, NORM]))
    assert [terms for _, _, terms in step[8:18]] == ["routing"] * len(routing) + ["moe"] * len(experts)


def test_a_drafter_with_no_norm_of_its_own_has_all_that_follows_the_sampler(placed):
    draft = [EMBED, GEMM, *layer()[:-1], GEMM, "_argmax_partial", "_argmax_finish", COPY]
    drafting = [COPY, FILL, "_prepare_prefill_inputs_kernel", *draft * LAYERS, FILL, COPY]
    (step,), (alone,) = (placed(launch(Trace().decode(2), names)) for names in (model() + drafting, model()))
    assert step[: len(alone)] == alone
    assert [(name, layer, terms.split("+")[0]) for name, layer, terms in step[len(alone) :]] == [
        (name, None, "draft") for name in drafting
    ]
    one_pass = [terms for _, _, terms in step[len(alone) + 3 :][: len(draft)]]
    assert one_pass[:2] + one_pass[-4:] == ["draft+embedding", "draft+gemm", "draft+lm_head", *["draft"] * 3]


def test_a_drafters_collectives_keep_their_term(one_step):
    step = one_step([*model(), EMBED, FIRST_NORM, *layer(), "ncclDevKernel_AllGather", GEMM, ARGMAX])
    assert [terms for _, _, terms in step[-4:]] == ["draft+norm+residual", "draft+collective", "draft+lm_head", "draft"]


def test_what_a_scheduler_launches_around_the_marked_pass_is_input_preparation(placed):
    trace = Trace()

    def within(name, *parts):
        trace.now += 5
        whole = trace.mark(name).events[-1]
        for part in parts:
            trace.now += 5
            launch(trace, part) if isinstance(part, list) else trace.mark(part)
        trace.now += 5
        whole["dur"] = trace.now - whole["ts"]

    for _ in range(2):
        within("scheduler.get_next_batch_to_run", ["allocate", COPY])
        within("scheduler.run_batch", ["positions"], "step[DECODE bs=2]", [*model(), FILL])
    before, first, second = placed(trace)
    between = [("allocate", None, "input_prep"), (COPY, None, "input_prep")]
    assert (before, first) == (between, second + between)
    assert (second[0], second[-1]) == (("positions", None, "input_prep"), (FILL, None, "sampler"))


@pytest.mark.parametrize("kernels", [["memcpy128"], ["memcpy32_post"], ["memcpy128", "memcpy32_post"]])
def test_a_graphs_copy_that_is_reported_as_kernels_is_one_copy(tmp_path, kernels):
    def totals(names):
        trace = Trace().decode(2).replay([(name, None, None) for name in names])
        document = report(trace.write(tmp_path / "trace"))
        return Counter({key: document["totals"][key] for key in ("kernels", "copies", "device_ns", "copy_ns")})

    with_copies, plain = totals(model(layer(ROPE, WRITE, FLASH, *kernels))), totals(model())
    assert with_copies == plain + Counter(copies=LAYERS, copy_ns=LAYERS * len(kernels) * 2000)


def test_copy_kernels_are_joined_by_their_node_whatever_runs_between():
    def event(name, stream, node):
        return DeviceEvent(0, 10, 1, Activity(name, "kernel"), stream, node)

    one_node = [event("memcpy128", 7, 1), event(GEMM, 8, 2), event("memcpy32_post", 7, 1)]
    two_nodes = [event("memcpy128", 7, 3), event("memcpy32_post", 7, 4)]
    events = with_copy_kernels_as_copies(one_node + two_nodes)
    assert [(each.activity.kind, each.graph_node, each.duration_ns) for each in events] == [
        ("memcpy", 1, 20),
        ("kernel", 2, 10),
        ("memcpy", 3, 10),
        ("memcpy", 4, 10),
    ]
