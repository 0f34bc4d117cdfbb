"""What ledgerprobe knows of SGLang outside the engine's process."""

from pathlib import Path

from ledgerprobe.adapter import Batch, EngineProfile, Remedy, StepMarkPattern

PROFILE = EngineProfile(
    name="sglang",
    title="SGLang",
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
    operator_namespaces=["sglang", "sgl_kernel"],
    rules=Path(__file__).with_name("rules.toml"),
    remedies={
        "no_graphs": [Remedy("drop --disable-cuda-graph; --cuda-graph-max-bs must hold the batch")],
        "host": [Remedy("drop --disable-overlap-schedule, if it is set")],
        "qk_norm": [Remedy("--enable-fused-qk-norm-rope, where the model and the GPU support it")],
        "sorting_sampler": [Remedy("--sampling-backend flashinfer")],
        "separate_all_reduce": [Remedy("--enable-flashinfer-allreduce-fusion")],
        "padding": [Remedy("--cuda-graph-bs, with the batch sizes that you serve")],
    },
)
