"""An ordinary vLLM script that needs only a model's config: `python examples/without_weights.py MODEL`."""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    limits = {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 2048}
    llm = LLM(sys.argv[1], load_format="dummy", skip_tokenizer_init=True, **limits)
    sampling = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True, detokenize=False)
    llm.generate({"prompt_token_ids": list(range(1000))}, sampling, use_tqdm=False)
