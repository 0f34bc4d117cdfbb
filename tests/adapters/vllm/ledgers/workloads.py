"""The traffic that serve.py can send. Each workload returns pairs of the tokens that were asked for and given."""

import asyncio
import random

from PIL import Image
from vllm import SamplingParams

GREEDY = {"temperature": 0}
# Prompt lengths, new tokens and sampling. The first prompt fits a graph, and the longest is cut in two.
WORKLOAD = [
    ([10], 9, GREEDY),
    ([100], 9, GREEDY),
    ([30, 40, 50], 24, GREEDY),
    ([20, 3000], 12, GREEDY),
    ([700, 5], 6, {"temperature": 0.8, "top_p": 0.9, "logprobs": 2}),
]
MIXED_SAMPLING = [
    *[GREEDY] * 20,
    *[{"temperature": 0.7, "top_p": 0.9}] * 3,
    {"temperature": 1, "top_k": 40},
    {"temperature": 0.7, "frequency_penalty": 0.5},
    {"temperature": 0, "logprobs": 2},
]


def _answer(tokens, **sampling):
    return SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **(sampling or GREEDY))


def _prompt(length):
    return {"prompt_token_ids": [3 + (7 * at + length) % 900 for at in range(length)]}


def mixed(llm, lora):
    answers = []
    for lengths, new_tokens, sampling in WORKLOAD:
        prompts = list(map(_prompt, lengths))
        results = llm.generate(prompts, _answer(new_tokens, **sampling), use_tqdm=False, lora_request=lora)
        answers += [(new_tokens, len(result.outputs[0].token_ids)) for result in results]
    return answers


def one_at_a_time(llm, _lora):
    results = [llm.generate(_prompt(length), _answer(20), use_tqdm=False)[0] for length in (10, 100)]
    return [(20, len(result.outputs[0].token_ids)) for result in results]


def twice(llm, _lora):
    """A KV connector stores these prompts the first time, and loads them the second."""
    prompts = [{"prompt_token_ids": [3 + number] * 600} for number in range(12)]
    results = [result for _ in range(2) for result in llm.generate(prompts, _answer(4), use_tqdm=False)]
    return [(4, len(result.outputs[0].token_ids)) for result in results]


def images(llm, _lora):
    """Each request's pictures have a colour of their own, or the encoder's cache would have them."""
    answers = []
    for colour, sizes in enumerate(([(512, 512)], [], [(512, 512)], [(256, 256), (512, 256)])):
        pictures = [Image.new("RGB", size, (colour, 0, 0)) for size in sizes]
        text = "5 6 7 " + "<|vision_start|><|image_pad|><|vision_end|>" * len(pictures) + " 8 9"
        prompt = {"prompt": text, "multi_modal_data": {"image": pictures} if pictures else None}
        answers.append((8, len(llm.generate(prompt, _answer(8), use_tqdm=False)[0].outputs[0].token_ids)))
    return answers


def embeddings(llm, _lora):
    for lengths in ([100], [100], [10, 20, 70]):
        llm.embed(list(map(_prompt, lengths)), use_tqdm=False)
    return []


async def uneven_replicas(engine):
    """The first replica serves alone, then both do, and then the second alone."""

    async def ask(number, replica, length, tokens):
        async for result in engine.generate(_prompt(length), _answer(tokens), str(number), data_parallel_rank=replica):
            given = len(result.outputs[0].token_ids)
        return tokens, given

    rounds = ([(0, 10, 12)], [(0, 100, 12), (0, 30, 12), (0, 40, 12)], [(0, 300, 9), (1, 20, 20)], [(1, 50, 5)])
    answers = []
    for requests in rounds:
        answers += await asyncio.gather(*(ask(len(answers) + at, *each) for at, each in enumerate(requests)))
    return answers


def busy(engine, lora, steps):
    """Requests come and go. Some share a prefix, some are cut into chunks, and some use the adapter."""
    choose, prefix, arrivals = random.Random(0), list(range(3, 203)), 0
    for step in range(steps):
        load = (32, 32, 12, 3)[step // 100 % 4]
        for _ in range(load - engine.get_num_unfinished_requests()):
            length = choose.randrange(600, 1500) if choose.random() < 0.02 else choose.randrange(5, 80)
            prompt = prefix * (choose.random() < 0.3) + choose.choices(range(3, 900), k=length)
            sampling, new_tokens = choose.choice(MIXED_SAMPLING), choose.randrange(5, 80)
            params = _answer(new_tokens, **sampling)
            arrivals += 1
            own_lora = lora if choose.random() < 0.3 else None
            engine.add_request(str(arrivals), {"prompt_token_ids": prompt}, params, lora_request=own_lora)
        engine.step()
    while engine.has_unfinished_requests():
        engine.step()
    return []
