"""Every setting that a finding can suggest for vLLM or SGLang on an NVIDIA GPU, without it and with it."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from atlas.commands import answer
from atlas.entries import entry
from atlas.ledgers import Row
from atlas.starts import Start

_FIGURES = ("kernels", "host_launches", "activation_bytes")


class Trial(NamedTuple):
    setting: str  # as it stands in the advice
    where: str  # what else sets the two starts apart from the engine's defaults
    without: Start
    with_: Start


def _adding(setting: str, start: Start, where: str = "") -> Trial:
    return Trial(setting, where, start, start.having(setting))


def _undoing(setting: str, opposite: str, start: Start, where: str = "") -> Trial:
    return Trial(setting, where or f"from {opposite}", start.having(opposite), start)


def _turning_on(fusion: str, start: Start, where: str = "") -> Trial:
    """For a pass that is on by default."""
    return Trial(f"{_PASS}.{fusion}=true", where, start.having(f"{_PASS}.{fusion}=false"), start)


def _graph_sizes(option: str, start: Start, few: str, served: str) -> Trial:
    return Trial(option, f"from {few} to those served", *(start.having(f"{option} {sizes}") for sizes in (few, served)))


def _sampling(start: Start) -> Start:
    return replace(start, options=f"{start.options} --top-p 0.9")


_PASS = "-cc.pass_config"
_BATCHES = "1 2 3 4 8 16 24 32 48 64 100 128 192 256"
_VLLM, _SGLANG, _GPT_OSS = entry("llama-3-8b", "vllm"), entry("llama-3-8b", "sglang"), entry("gpt-oss-20b", "vllm")
_FP8, _BLOCK_FP8, _FP8_70B = (entry(model, "vllm") for model in ("llama-3-8b-fp8", "qwen3-8b-fp8", "llama-3-70b-fp8"))
_UNCOMPILED = _VLLM.having("-cc.mode=0 -cc.custom_ops+=none")
_DEEP_GEMM = _BLOCK_FP8.having("--cudagraph-capture-sizes 32 256 512", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=0")
_CUSTOM_OPERATORS = [f"-cc.custom_ops+=+{name}" for name in ("rms_norm", "silu_and_mul", "rotary_embedding")]
_QUANT_FUSIONS = ("fuse_norm_quant", "fuse_act_quant")
# vLLM 0.35 chooses the kernels of its norms and of RoPE by priority, and no longer by custom_ops alone.
_NATIVE = [f"--ir-op-priority.{name}+=native" for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")]

EAGER = _VLLM.having("--enforce-eager")
NO_CUSTOM_OPERATORS = EAGER.having(" ".join(("-cc.custom_ops+=none", *_NATIVE)))

TRIALS = (
    Trial("drop --enforce-eager", "", EAGER, _VLLM),
    Trial("drop --enforce-eager", "from no custom operators", NO_CUSTOM_OPERATORS, _VLLM),
    _undoing("-cc.cudagraph_mode=FULL_AND_PIECEWISE", "-cc.cudagraph_mode=NONE", _VLLM, "from NONE"),
    _undoing("raise --max-cudagraph-capture-size", "--max-cudagraph-capture-size 4", _VLLM, "from 4"),
    _graph_sizes("--cudagraph-capture-sizes", _VLLM, "256 512", f"{_BATCHES} 512"),
    _undoing("--async-scheduling", "--no-async-scheduling", _VLLM),
    *(
        _adding(setting, start, where)
        for setting in _CUSTOM_OPERATORS
        for start, where in ((_VLLM, ""), (_UNCOMPILED, "not compiled"))
    ),
    *(_adding(_CUSTOM_OPERATORS[-1], entry("gpt-oss-20b", "vllm", gpu)) for gpu in ("H100", "A100")),
    *(
        _adding(f"{_PASS}.enable_qk_norm_rope_fusion=true", entry(model, "vllm"))
        for model in ("qwen3-8b", "qwen3-30b-a3b")
    ),
    *(_adding(f"{_PASS}.{fusion}=true", _FP8) for fusion in _QUANT_FUSIONS),
    _adding(f"{_PASS}.fuse_norm_quant=true", _FP8_70B),
    *(_turning_on(fusion, _BLOCK_FP8) for fusion in _QUANT_FUSIONS),
    *(_turning_on(fusion, _DEEP_GEMM, "without FlashInfer's products") for fusion in _QUANT_FUSIONS),
    *(_turning_on("fuse_allreduce_rms", start) for start in (replace(_VLLM, tp=2), _FP8_70B)),
    Trial(
        "VLLM_USE_FLASHINFER_SAMPLER",
        "from 0, with top-p",
        _sampling(_VLLM).having(variables="VLLM_USE_FLASHINFER_SAMPLER=0"),
        _sampling(_VLLM),
    ),
    Trial("another --moe-backend", "marlin", _GPT_OSS, _GPT_OSS.having("--moe-backend marlin")),
    Trial("another --attention-backend", "TRITON_ATTN", _VLLM, _VLLM.having("--attention-backend TRITON_ATTN")),
    Trial(
        "drop --cuda-graph-backend-decode disabled", "", _SGLANG.having("--cuda-graph-backend-decode disabled"), _SGLANG
    ),
    _undoing("--disable-cuda-graph", "--disable-cuda-graph", _SGLANG, "dropped"),
    _undoing("raise --cuda-graph-max-bs-decode", "--cuda-graph-max-bs-decode 4", _SGLANG, "from 4"),
    _undoing("raise --cuda-graph-max-bs-prefill", "--cuda-graph-max-bs-prefill 128", _SGLANG, "from 128"),
    _graph_sizes("--cuda-graph-bs-decode", _SGLANG, "256", _BATCHES),
    _graph_sizes("--cuda-graph-bs-prefill", _SGLANG, "4096", "16 128 512 1024 1536 2048 4096"),
    Trial("drop --disable-overlap-schedule", "", _SGLANG.having("--disable-overlap-schedule"), _SGLANG),
    *(_adding("--enable-fused-qk-norm-rope", entry(model, "sglang")) for model in ("qwen3-8b", "qwen3-30b-a3b")),
    _undoing("--sampling-backend flashinfer", "--sampling-backend pytorch", _sampling(_SGLANG), "with top-p"),
    # With its default share of memory SGLang finds no room for the fusion's workspace, and does without.
    _adding("--flashinfer-allreduce-fusion-backend auto", replace(_SGLANG, tp=2).having("--mem-fraction-static 0.5")),
)


@cache
def _report(start: Start) -> Any:
    return answer("report", start.run, "--rank", 0, "--by", "term")


def trial_row(trial: Trial) -> Row:
    """Sums over the whole workload, on the first rank."""
    start, sides = trial.without, {"without": trial.without, "with": trial.with_}
    reports = {side: _report(each) for side, each in sides.items()}
    return {
        "engine": start.engine,
        "engine_version": reports["without"]["ranks"][0]["engine_version"],
        "setting": trial.setting,
        "model": start.model,
        "gpu": start.gpu,
        "tp": start.tp,
        "where": trial.where,
        "suggested": any(trial.setting in (each["setting"] or "") for each in reports["without"]["findings"]),
        **{f"{name}_{side}": reports[side]["totals"][name] for name in _FIGURES for side in sides},
        "partial": " ".join(name for name in _FIGURES if any(name in r["totals"]["partial"] for r in reports.values())),
        **{f"command_{side}": each.command for side, each in sides.items()},
    }
