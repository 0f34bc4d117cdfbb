"""An ordinary vLLM script, for `ledgerprobe run -- python examples/generate.py MODEL`."""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], dtype="float32", max_model_len=512)
    result = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
    print(result[0].outputs[0].text)
