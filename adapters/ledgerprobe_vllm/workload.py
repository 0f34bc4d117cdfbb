"""The script that `ledgerprobe emulate` runs. Its arguments are those of `vllm serve`, less the HTTP server's."""

import os
import sys

from ledgerprobe.adapter import EmulatedWorkload


def main() -> None:
    workload = EmulatedWorkload.from_environment()
    # Neither changes a launch of this workload, and each would have nvcc build unused kernels for minutes.
    os.environ.setdefault("VLLM_DEEP_GEMM_WARMUP", "skip")
    if workload.top_p is None:
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    # With the scheduler in this process, a round's requests all arrive before its first step.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    ours = ["--model", workload.model, "--tensor-parallel-size", str(workload.tensor_parallel)]
    ours += ["--load-format", "dummy", "--skip-tokenizer-init", "--language-model-only", "--disable-log-stats"]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm", usage="[engine arguments]"))
    arguments = EngineArgs.from_cli_args(parser.parse_args([*ours, *sys.argv[1:]]))
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)  # for a server's defaults

    sampling = SamplingParams(max_tokens=workload.answer_tokens, ignore_eos=True, detokenize=False, **workload.sampling)
    model = engine.model_config
    for round_, prompts in enumerate(workload.rounds(model.max_model_len, model.get_vocab_size())):
        for number, prompt in enumerate(prompts):
            engine.add_request(f"{round_}-{number}", {"prompt_token_ids": prompt}, sampling)
        while engine.has_unfinished_requests():
            engine.step()
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
