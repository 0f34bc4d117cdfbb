"""Reads a build from the arguments of TensorRT-LLM's PyTorch backend, and the model's config."""

from typing import Any

from ledgerprobe.model.architecture import Architecture, read_architecture
from ledgerprobe.model.dtypes import DTYPE_BYTES, if_unquantised
from ledgerprobe.model.parts import FeedForward
from ledgerprobe.model.quantisation import BESIDE
from ledgerprobe.model.settings import ConfigJson, text_settings
from ledgerprobe.sources.plan.build import Build, Fusions, Producer, whole_number
from ledgerprobe.store.records.trace import Assumptions

_LARGEST_GRAPH_BY_DEFAULT = 128
_LLAMA_FUSES_ABOVE = 4096
_PLANNED_EXPERT_BACKENDS = ("CUTLASS", "WIDEEP", "TRTLLM")  # WIDEEP runs CUTLASS's kernels
_TRAITS = {"scales_fp8_latent": False}  # that layout is FlashMLA's, and this engine has its own cache
_WITH_WHOLE_EMBEDDING = ("mixtral", "deepseek_v3", "deepseek_v32", "kimi_k2")  # on every rank


def _parallel_sizes(arguments: dict[str, Any], given: Assumptions) -> tuple[int, int]:
    """Tensor and pipeline. The first is often a flag of the server's, and not in its file."""
    tensor = given.tensor_parallel if given.tensor_parallel > 1 else arguments.get("tensor_parallel_size", 1)
    pipeline = arguments.get("pipeline_parallel_size", 1)
    return whole_number(tensor, "tensor_parallel_size", 1025), whole_number(pipeline, "pipeline_parallel_size", 1025)


def backend_build(arguments: dict[str, Any], given: Assumptions) -> Build:
    """Raises ValueError, with the cause, for what cannot be used."""
    if given.config is None:
        raise ValueError("too little to plan from: the arguments do not describe the model; give --model")
    if arguments.get("context_parallel_size", 1) != 1:
        raise ValueError("context parallelism is not supported")
    ranks, stages = _parallel_sizes(arguments, given)
    replicas = ranks if arguments.get("enable_attention_dp") else 1
    dtype = if_unquantised(given.weight_dtype) or _chosen_dtype(arguments, "dtype")
    kv_dtype = given.kv_dtype or _chosen_dtype(arguments, "kv_cache_config.dtype")
    state_dtype = _chosen_dtype(arguments, "kv_cache_config.mamba_ssm_cache_dtype")
    model, experts = (
        read_architecture(given.config, n, given.weight_dtype, kv_dtype, dtype, _TRAITS, state_dtype)
        for n in (ranks // replicas, ranks)
    )

    settings = text_settings(given.config)
    with_experts = [feed_forward for _, feed_forward in model.layers if feed_forward.experts]
    is_large_llama = settings["model_type"] == "llama" and model.hidden > _LLAMA_FUSES_ABOVE
    is_latent = bool(settings.get("kv_lora_rank"))
    expert_backend = str(arguments.get("moe_config.backend", "CUTLASS")).strip().upper() if with_experts else None
    # TRTLLM's kernels for FP8 weights, which have a scale for each block, cannot apply the activation.
    has_fp8_experts = any(part.expert_products[0].precision.weight_bytes == 1 for part in with_experts)
    prompt = arguments.get("max_input_len")
    return Build(
        model=model,
        experts=experts,
        fusions=Fusions(
            gate_with_up=True,
            add_with_norm=True,
            allreduce_with_norm=bool(with_experts) or is_large_llama,
            experts_gather_rows=expert_backend == "TRTLLM",
            experts_with_activation=expert_backend == "TRTLLM" and not has_fp8_experts,
            qk_norms=not is_latent,
            rope_with_kv_write=str(arguments.get("attn_backend", "TRTLLM")).upper() == "TRTLLM",
            rope_with_decode_attention=False,
            quantising=_quantising(None if given.weight_dtype else _algorithm(settings), model, is_latent),
        ),
        tensor_parallel=ranks // replicas,
        pipeline_parallel=stages,
        expert_parallel=whole_number(arguments.get("moe_expert_parallel_size", 1), "moe_expert_parallel_size"),
        data_parallel=replicas,
        sharded_embedding=replicas == 1 and settings["model_type"] not in _WITH_WHOLE_EMBEDDING,
        runs_in_pytorch=True,
        latent_attention=("keys_and_queries" if settings.get("q_lora_rank") else "keys") if is_latent else None,
        expert_input_bytes=_expert_input_bytes(with_experts, expert_backend),
        longest_prompt=whole_number(prompt, "max_input_len") if prompt else None,
        graph_sizes=_graph_sizes(arguments) if "FULL" in arguments.get("cudagraph_mode", "") else (),
        pads_to_graph=bool(arguments.get("cuda_graph_config.enable_padding")),
        warnings=[*model.warnings, *_warnings(arguments, expert_backend, _has_mxfp4(with_experts))],
    )


def _chosen_dtype(arguments: dict[str, Any], name: str) -> str | None:
    return str(arguments.get(name, "auto")).replace("auto", "") or None


def _algorithm(settings: ConfigJson) -> str | None:
    """ModelOpt's name for the checkpoint's quantisation, which its older layout keeps one level down."""
    outer = [settings.get(name) or {} for name in (BESIDE, "quantization_config")]
    sections = (section.get("quantization") or section for section in outer)
    return next((str(section["quant_algo"]).upper() for section in sections if section.get("quant_algo")), None)


def _quantising(algorithm: str | None, model: Architecture, is_latent: bool) -> frozenset[Producer]:
    """A kernel can quantise its own output only by a scale that the checkpoint fixes. Block scales follow the data."""
    quantising: dict[Producer, bool] = {
        "attention": algorithm in ("FP8", "NVFP4") and model.kv_bytes <= 1 and not is_latent,
        "activation": algorithm == "FP8",
    }
    return frozenset(producer for producer, does in quantising.items() if does)


def _has_mxfp4(with_experts: list[FeedForward]) -> bool:
    return any(part.expert_products[0].precision.weight_bytes == DTYPE_BYTES["mxfp4"] for part in with_experts)


def _expert_input_bytes(with_experts: list[FeedForward], backend: str | None) -> float | None:
    """MXFP4 experts take MXFP8 on Blackwell, which is the only GPU of the TRTLLM backend."""
    if _has_mxfp4(with_experts) and backend == "TRTLLM":
        return DTYPE_BYTES["mxfp8"]
    return with_experts[0].expert_products[0].precision.input_bytes if with_experts else None


def _graph_sizes(arguments: dict[str, Any]) -> tuple[int, ...]:
    listed = arguments.get("cuda_graph_config.batch_sizes")
    largest = arguments.get("cuda_graph_config.max_batch_size") or _LARGEST_GRAPH_BY_DEFAULT
    largest = whole_number(largest, "cuda_graph_config.max_batch_size", 2**20)
    if listed:
        sizes = {whole_number(size, "a size in cuda_graph_config.batch_sizes") for size in listed}
        largest = max(sizes)
    elif arguments.get("cuda_graph_config.enable_padding"):
        sizes = {1, 2, 4, *range(8, 128, 8), *range(128, largest, 64)}
    else:
        sizes = {*range(1, 32), *(2**power for power in range(5, 20))}
    largest = min(largest, whole_number(arguments.get("max_batch_size", largest), "max_batch_size"))
    return tuple(sorted({size for size in sizes if size < largest} | {largest}))


def _warnings(arguments: dict[str, Any], expert_backend: str | None, has_mxfp4: bool) -> list[str]:
    warnings = {
        "speculative decoding is not predicted: the step has no draft tokens": "speculative_config.decoding_type",
        "torch.compile is on, and what it fuses is not predicted": "torch_compile",
        "LoRA is on, and its launches and bytes are not predicted": "enable_lora",
    }
    found = [warning for warning, argument in warnings.items() if arguments.get(argument)]
    if expert_backend not in (None, *_PLANNED_EXPERT_BACKENDS):
        found.append(f"moe_config.backend is {expert_backend!r:.40}, and the experts' launches are those of CUTLASS")
    if has_mxfp4 and expert_backend != "TRTLLM":
        found.append("the experts' input is not quantised, as on Hopper; on Blackwell a layer has one launch more")
    return found
