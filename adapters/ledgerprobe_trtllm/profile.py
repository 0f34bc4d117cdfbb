"""What ledgerprobe knows of TensorRT-LLM outside the engine's process."""

from pathlib import Path

from ledgerprobe.adapter import Batch, EngineProfile, Remedy, ServerProfile, StepMarkPattern, places_of
from ledgerprobe_trtllm import libraries
from ledgerprobe_trtllm.hook_table import REQUEST_HOOKS, START_HOOKS, STEP_HOOKS

_MODULES = [place.partition(":")[0] for point in START_HOOKS for place in point.defined_in]
_STEP = r"\[Executor\] _forward_step"
_BUILT = {"backend": "tensorrt"}  # its settings were fixed by trtllm-build

PROFILE = EngineProfile(
    name="trtllm",
    title="TensorRT-LLM",
    installers=dict.fromkeys(_MODULES, "ledgerprobe_trtllm.starts:install"),
    library_calls=libraries.CALLS,
    allocating_operators=libraries.ALLOCATING_OPERATORS,
    distribution="tensorrt_llm",
    hook_points=places_of((*START_HOOKS, *STEP_HOOKS, *REQUEST_HOOKS)),
    server=ServerProfile(
        command=r"trtllm-serve( |$)", owner="tensorrt_llm", how_to_enable_profiling="TensorRT-LLM offers it from 1.3"
    ),
    step_marks=[
        StepMarkPattern(_STEP + r" \d+: {n} ctx reqs, {n} ctx tokens, {n} gen", Batch.of_requests),
        StepMarkPattern(
            _STEP + r" \d+: {n} ctx reqs, {n} gen",
            lambda prefilling, decoding: Batch.of_requests(prefilling, None, decoding),
        ),
    ],
    any_step_mark=_STEP,
    operator_namespaces=["trtllm"],
    rules=Path(__file__).with_name("rules.toml"),
    operator_kernels=libraries.OPERATOR_KERNELS,
    remedies={
        "no_graphs": [Remedy("cuda_graph_config, with batch sizes that hold the step", _BUILT)],
        "host": [Remedy("disable_overlap_scheduler: false", {**_BUILT, "disable_overlap_scheduler": "False"})],
        "padding": [Remedy("cuda_graph_config.batch_sizes, with the batch sizes that you serve", _BUILT)],
        "separate_quant": [
            Remedy("trtllm-build --norm_quant_fusion enable", {"fusion.norm_quant_fusion": "True"}, only_if=_BUILT)
        ],
        "separate_all_reduce": [
            Remedy("trtllm-build --reduce_fusion enable", {"fusion.reduce_fusion": "True"}, only_if=_BUILT)
        ],
    },
)
