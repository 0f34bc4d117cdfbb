"""The script that `ledgerprobe emulate` runs. Its arguments are those of `sglang serve`."""

import os
import sys

from ledgerprobe.adapter import EmulatedWorkload

_WATCHDOG_SECONDS = 3600  # a step may wait for nvcc


def main() -> None:
    workload = EmulatedWorkload.from_environment()
    os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # or it looks for its address by connecting outwards
    # Otherwise nvcc would build DeepGEMM's kernels for every size up to 16,384, and not only for those that run.
    os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")

    from sglang import Engine
    from sglang.srt.server_args import prepare_server_args

    ours = ["--model-path", workload.model, "--tp-size", str(workload.tensor_parallel), "--host", "127.0.0.1"]
    ours += ["--load-format", "dummy", "--skip-tokenizer-init", "--watchdog-timeout", str(_WATCHDOG_SECONDS)]
    engine = Engine(server_args=prepare_server_args([*ours, *sys.argv[1:]]))

    sampling = {"max_new_tokens": workload.answer_tokens, "ignore_eos": True, **workload.sampling}
    manager = engine.tokenizer_manager
    for prompts in workload.rounds(manager.max_req_input_len, manager.model_config.vocab_size):
        engine.generate(input_ids=prompts, sampling_params=sampling)
    engine.shutdown()


if __name__ == "__main__":
    main()
