"""What ledgerprobe knows of vLLM outside the engine's process."""

from collections.abc import Mapping
from pathlib import Path

from ledgerprobe.adapter import Batch, EngineProfile, Remedy, ServerProfile, StepMarkPattern, WorkloadScript, places_of
from ledgerprobe_vllm import libraries
from ledgerprobe_vllm.hook_table import LIFE_HOOKS, REQUEST_HOOKS, STEP_HOOKS

Conditions = Mapping[str, str]

_NOT_EAGER = {"enforce_eager": "False", "replays_graphs": "True"}  # a trace has no settings, but shows its graphs
_COMPILE = Remedy("drop --enforce-eager, so that torch.compile fuses it", _NOT_EAGER)
_NONE: Conditions = {}
_ON_A_GPU = {"platform": "cuda|rocm"}
_ON_CUDA = {"platform": "cuda"}
_ON_ROCM = {"platform": "rocm"}
_ON_HOPPER_OR_BLACKWELL = {"gpu": "H20|H100|H200|H800|GH200|B200|B300|GB200"}
_ON_A_CPU = {"platform": "cpu"}
_TRACED = {"engine_version": "unknown"}
# vLLM lowers the mode to PIECEWISE by itself where full graphs cannot work, as for a model that pools.
_WITHOUT_PIECEWISE_GRAPHS = {"cudagraph_mode": "NONE|FULL|FULL_DECODE_ONLY"}
_POOLS = {"runner": "pooling"}
_WITH_AITER = ", with VLLM_ROCM_USE_AITER=1"


def _fusion(
    name: str, hardware: Conditions, remark: str = "", unless: Conditions = _NONE, if_live: Conditions = _NONE
) -> list[Remedy]:
    """A live run lists every pass that its version has. A trace says neither."""
    setting = f"-cc.pass_config.{name}=true{remark}"
    return [
        Remedy(setting, unless, {**hardware, **if_live, f"fusion.{name}": "False"}),
        Remedy(f"{setting}, if your version has it", unless, {**hardware, **_TRACED}),
    ]


def _quant_fusions(hardware: Conditions, if_live: Conditions = _NONE) -> list[Remedy]:
    """No pass reaches a quantisation that lies inside a product's operator."""
    passes = ("fuse_norm_quant", "fuse_act_quant")
    return [each for name in passes for each in _fusion(name, hardware, "", {"products_quantise": "True"}, if_live)]


def _profile_request(prefix: str, most_steps: int) -> dict[str, object]:
    # Shapes give bytes. Python's stacks are never read, and slow the server.
    profiler = {"record_shapes": True, "with_stack": False}
    return {"profile_prefix": prefix, "max_iterations": most_steps, "profiler_kwargs": profiler}


def _with_squares(prefilling: int, tokens: int, products: int, decoding: int, decoded: int) -> Batch:
    batch = Batch.of_requests(prefilling, tokens, decoding, decoded)
    is_fresh_prompt = (prefilling, decoding, products) == (1, 0, tokens * tokens)
    return batch._replace(context_tokens=tokens, context_pairs=(products + tokens) // 2) if is_fresh_prompt else batch


PROFILE = EngineProfile(
    name="vllm",
    title="vLLM",
    installers={
        "vllm.v1.worker.worker_base": "ledgerprobe_vllm:hook_workers",
        "vllm.v1.core.sched.scheduler": "ledgerprobe_vllm:hook_schedulers",
    },
    kv_cache_attribute="kv_cache",
    library_calls=libraries.CALLS,
    table_operators=libraries.TABLE_OPERATORS,
    address_copies=libraries.ADDRESS_COPIES,
    distribution="vllm",
    hook_points=places_of((*STEP_HOOKS, *LIFE_HOOKS, *REQUEST_HOOKS)),
    server=ServerProfile(
        command=r"(^| )vllm serve( |$)|api_server( |$)",
        api_key_variable="VLLM_API_KEY",
        owner="vllm",
        how_to_enable_profiling=(
            "start vLLM with --profiler-config.profiler=torch --profiler-config.torch_profiler_dir=DIR"
        ),
        trace_directory_option=r"torch[-_]profiler[-_]dir",
        profile_request=_profile_request,
        frontend_trace="async_llm",
    ),
    compile_caches={"VLLM_CACHE_ROOT": "vllm"},
    emulator_variables={
        "VLLM_NO_USAGE_STATS": "1",  # or else it would report a GPU that is not there
        "VLLM_NCCL_SO_PATH": "{library}",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": None,  # which leaves that cache inside VLLM_CACHE_ROOT
    },
    workload_script=WorkloadScript(
        "ledgerprobe_vllm.workload",
        echoed_errors=r"initialization failed|WorkerProc|^RuntimeError: cancelled|Connection (closed|reset)",
        is_default=True,
        for_a_quick_start=["--max-cudagraph-capture-size", "16"],
    ),
    step_marks=[
        StepMarkPattern(r"execute_context_{n}\({n}_{n}\)_generation_{n}\({n}\)", _with_squares),
        StepMarkPattern(r"execute_context_{n}\({n}\)_generation_{n}\({n}\)", Batch.of_requests),
        StepMarkPattern(r"execute_new_{n}_cached_{n}", lambda new, cached: Batch.of_requests(new, None, cached)),
    ],
    any_step_mark=r"execute_\D*\d",
    added_to_request_ids=r"^\d+_|-[0-9a-f]{8}$",  # the number of a choice, and eight random digits
    operator_namespaces=["vllm"],
    rules=Path(__file__).with_name("rules.toml"),
    operator_kernels=libraries.OPERATOR_KERNELS,
    # docs/atlas.md has what each of these did, and why some have conditions.
    remedies={
        "no_graphs": [
            Remedy("drop --enforce-eager; --max-cudagraph-capture-size must hold the step", _NOT_EAGER | _ON_A_CPU),
            Remedy("-cc.cudagraph_mode=FULL_AND_PIECEWISE", _POOLS | _TRACED | _ON_A_CPU, _WITHOUT_PIECEWISE_GRAPHS),
            Remedy("raise --max-cudagraph-capture-size to hold the step", _ON_A_CPU | {"cudagraph_mode": "NONE"}),
        ],
        "host": [
            Remedy("--async-scheduling", only_if={"async_scheduling": "False"}),
            Remedy("--async-scheduling, if it is not on already", only_if=_TRACED),
        ],
        "norm": [_COMPILE],
        "residual": [_COMPILE],
        "uncommon_function": [_COMPILE],
        "activation": [_COMPILE, Remedy("-cc.custom_ops+=+silu_and_mul")],
        "rope": [_COMPILE, Remedy("-cc.custom_ops+=+rotary_embedding", {"transformers_backend": "True"})],
        "qk_norm": [
            _COMPILE,
            *_fusion("enable_qk_norm_rope_fusion", _ON_A_GPU, unless={"architectures": "Qwen3ForCausalLM"}),
        ],
        "kv_write": _fusion("fuse_rope_kvcache", _ON_ROCM, _WITH_AITER),
        "sorting_sampler": [
            Remedy("VLLM_USE_FLASHINFER_SAMPLER=1, for requests without a seed", only_if=_ON_CUDA | _TRACED),
            Remedy(
                "leave VLLM_USE_FLASHINFER_SAMPLER on; one greedy or seeded request in a batch also rules it out",
                only_if=_ON_CUDA,
            ),
        ],
        "separate_quant": [
            _COMPILE,
            *_quant_fusions(_ON_CUDA, {"custom_ops": "+quant_fp8|all"}),
            *_quant_fusions(_ON_ROCM),
        ],
        "separate_all_reduce": [
            *_fusion("fuse_allreduce_rms", _ON_HOPPER_OR_BLACKWELL, ", without --enforce-eager"),
            *_fusion("fuse_allreduce_rms", _ON_ROCM, _WITH_AITER),
        ],
        "padding": [Remedy("--cudagraph-capture-sizes, with the batch sizes that you serve", _ON_A_CPU)],
        "slow_experts": [
            Remedy("VLLM_ROCM_USE_AITER=1, or another --moe-backend if your version has it", only_if=_ON_ROCM),
            Remedy("another --moe-backend, if your version has it", only_if=_ON_CUDA | _TRACED),
            Remedy("another --moe-backend", only_if=_ON_CUDA),
        ],
        "slow_attention": [
            Remedy("another --attention-backend, if your version has it", only_if=_ON_A_GPU | _TRACED),
            Remedy("another --attention-backend", only_if=_ON_A_GPU),
        ],
    },
)
