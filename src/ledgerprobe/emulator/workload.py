"""What `emulate` asks of an engine. An adapter's script reads it inside the engine's environment."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass

_VARIABLE = "LEDGERPROBE_WORKLOAD"
ANSWER_TOKENS = 12
# These lie on both sides of the engines' largest graphs, and some fit a graph exactly while others are padded.
_LONE_PROMPTS = (1024, 16, 100, 128, 500, 512, 1500, 2048, 4096)
_BATCHES = (2, 3, 4, 8, 16, 24, 32, 48, 64, 100, 128, 192, 256)
_TOKENS_IN_A_BATCH = 2048  # the least that engines prefill in one step by default, so its requests decode together
_FIRST_TOKEN = 3  # those below are often special

ROUNDS = (*((1, prompt) for prompt in _LONE_PROMPTS), *((n, _TOKENS_IN_A_BATCH // n) for n in _BATCHES))


@dataclass(frozen=True)
class EmulatedWorkload:
    model: str  # a folder with a config and no weights
    tensor_parallel: int
    top_p: float | None = None  # None is greedy

    @staticmethod
    def from_environment() -> "EmulatedWorkload":
        return EmulatedWorkload(**json.loads(os.environ[_VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @property
    def sampling(self) -> dict[str, float]:
        return {"temperature": 0} if self.top_p is None else {"temperature": 1, "top_p": self.top_p}

    answer_tokens = ANSWER_TOKENS

    def rounds(self, longest_context: int, vocabulary: int) -> Iterator[list[list[int]]]:
        """Prompts to submit together. Each round is to be answered in full before the next begins."""
        longest_prompt = longest_context - ANSWER_TOKENS - 8  # engines keep a few places for themselves
        if longest_prompt < 1:
            sys.exit(f"error: a context of {longest_context} tokens is too short for the workload")
        begun = 0
        for requests, length in ROUNDS:
            # Each prompt repeats a token of its own, so that none is found in a prefix cache.
            tokens = (_FIRST_TOKEN + (begun + number) % (vocabulary - _FIRST_TOKEN) for number in range(requests))
            yield [[token] * min(length, longest_prompt) for token in tokens]
            begun += requests
