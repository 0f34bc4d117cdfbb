from dataclasses import dataclass, field
from types import SimpleNamespace


class LlmRequest:
    def __init__(self, request_id, prompt, new_tokens, temperature=None, is_dummy=False):
        self.py_request_id, self.is_dummy = request_id, is_dummy
        self.tokens, self.py_prompt_len, self.py_max_new_tokens = list(prompt), len(prompt), new_tokens
        self.context_current_position = self.context_chunk_size = self.steps_scheduled = 0
        self.py_batch_idx = None
        self.py_draft_tokens = []
        self.sampling_config = SimpleNamespace(temperature=temperature and [temperature], top_k=None, top_p=None)

    @property
    def max_beam_num_tokens(self):
        return len(self.tokens)


@dataclass
class ScheduledRequests:
    context_requests: list = field(default_factory=list)
    generation_requests: list = field(default_factory=list)

    def all_requests(self):
        return self.context_requests + self.generation_requests


def dummy_batch(size):
    return [LlmRequest(-1 - n, [1, 1], 1, is_dummy=True) for n in range(size)]
