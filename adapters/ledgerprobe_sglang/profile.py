"""What ledgerprobe knows of SGLang outside the engine's process."""

from pathlib import Path

from ledgerprobe.adapter import Batch, EngineProfile, Remedy, ServerProfile, StepMarkPattern, WorkloadScript, places_of
from ledgerprobe_sglang import ENGINE_MODULE, SCHEDULER_MODULE, libraries
from ledgerprobe_sglang.hook_table import LIFE_HOOKS, REQUEST_HOOKS, STEP_HOOKS

_NO_GRAPHS = {"cudagraph_mode": "NONE"}
_DROP_NO_GRAPHS = "drop --cuda-graph-backend-decode disabled, or --disable-cuda-graph"
_DECODE = {"phase": "decode"}
_ON_CUDA = {"platform": "cuda"}


def _is_on(fusion: str) -> dict[str, str]:
    return {f"fusion.{fusion}": "True"}


def _profile_request(prefix: str, most_steps: int) -> dict[str, object]:
    # Shapes give bytes. Python's stacks are never read, and slow the server.
    return {"profile_prefix": prefix, "num_steps": most_steps, "record_shapes": True, "with_stack": False}


PROFILE = EngineProfile(
    name="sglang",
    title="SGLang",
    installers=dict.fromkeys((SCHEDULER_MODULE, ENGINE_MODULE), "ledgerprobe_sglang:install"),
    library_calls=libraries.CALLS,
    distribution="sglang",
    hook_points=places_of((*STEP_HOOKS, *LIFE_HOOKS, *REQUEST_HOOKS)),
    server=ServerProfile(
        command=r"(^| )(sglang\.launch_server|sglang serve)( |$)",
        port=30000,
        api_key_variable="SGLANG_API_KEY",  # ours alone: the server takes its key from --api-key
        owner="sglang",
        profile_request=_profile_request,
        stops_at_step_limit=True,
    ),
    compile_caches={"SGLANG_CACHE_DIR": "sglang", "SGLANG_JIT_CACHE_DIR": "sglang/jit"},
    emulator_variables={
        "SGLANG_NCCL_SO_PATH": "{library}",
        "SGLANG_DG_CACHE_DIR": None,  # which leaves these two caches inside SGLANG_CACHE_DIR
        "SGLANG_CUTE_AOT_CACHE_DIR": None,
    },
    workload_script=WorkloadScript(
        "ledgerprobe_sglang.workload",
        echoed_errors=r"^EOFError|scheduler died|Initialization failed|Connection (closed|reset)",
        # Triton's attention needs no native wheel.
        for_a_quick_start=[
            "--attention-backend=triton",
            "--cuda-graph-max-bs-decode=8",
            "--cuda-graph-max-bs-prefill=16",
        ],
    ),
    step_marks=[
        StepMarkPattern(r"step\[DECODE bs={n}", lambda requests: Batch.of_requests(0, 0, requests)),
        StepMarkPattern(
            r"step\[EXTEND bs={n} toks={n}", lambda requests, tokens: Batch.of_requests(requests, tokens, 0)
        ),
        StepMarkPattern(
            r"step\[MIXED bs={n} toks={n}", lambda requests, tokens: Batch("mixed", tokens, None, requests)
        ),
        StepMarkPattern(r"step\[MIXED bs={n}", lambda requests: Batch("mixed", requests=requests)),
        StepMarkPattern(r"step\[EXTEND bs={n}", lambda requests: Batch.of_requests(requests, None, 0)),
        StepMarkPattern(r"step\[TARGET_VERIFY bs={n}", lambda requests: Batch(requests=requests), verifies_drafts=True),
        StepMarkPattern(r"step\[DRAFT_EXTEND\w* bs={n}", lambda requests: Batch(requests=requests)),
    ],
    any_step_mark=r"step\[",
    whole_step_ranges=["scheduler.run_batch"],
    input_prep_ranges=[
        "scheduler.process_input_requests",
        "scheduler.get_next_batch_to_run",
        "scheduler.process_batch_result",
    ],
    operator_namespaces=["sglang", "sgl_kernel"],
    rules=Path(__file__).with_name("rules.toml"),
    operator_kernels=libraries.OPERATOR_KERNELS,
    # docs/advice-tried.csv has what each of these did.
    remedies={
        "no_graphs": [
            Remedy(_DROP_NO_GRAPHS, only_if=_NO_GRAPHS),
            Remedy(_DROP_NO_GRAPHS, only_if={**_DECODE, "cudagraph_capture_sizes": "[]"}),
            Remedy("raise --cuda-graph-max-bs-decode to hold the step", only_if=_DECODE),
            Remedy("raise --cuda-graph-max-bs-prefill to hold the step", {"prefill_cudagraph_capture_sizes": "[]"}),
        ],
        "host": [Remedy("drop --disable-overlap-schedule, if it is set", {"overlap_scheduler": "True"})],
        "sorting_sampler": [Remedy("--sampling-backend flashinfer", {"sampling_backend": "flashinfer"}, _ON_CUDA)],
        "separate_all_reduce": [
            Remedy("--flashinfer-allreduce-fusion-backend auto", _is_on("allreduce_norm"), _ON_CUDA)
        ],
        "padding": [Remedy("--cuda-graph-bs-decode or --cuda-graph-bs-prefill, with the sizes that you serve")],
    },
)
