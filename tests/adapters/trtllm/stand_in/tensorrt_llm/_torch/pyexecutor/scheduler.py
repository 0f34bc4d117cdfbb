from typing import NamedTuple


class LlmRequest:
    """The emulated GPU computes no values, so this counts its tokens and holds none."""

    def __init__(self, number, prompt, new_tokens=1, temperature=None, paused_after=None, chunk=0):
        self.py_request_id, self.is_dummy, self.temperature = number, number < 0, temperature
        self.py_orig_prompt_len = self.py_prompt_len = self.max_beam_num_tokens = prompt
        self.context_current_position, self.context_chunk_size = 0, chunk
        self.py_batch_idx, self.py_draft_tokens, self.is_finished = None, [], False
        self.new_tokens, self.sampled, self.paused_after = new_tokens, 0, paused_after

    def pause(self):
        self.py_prompt_len, self.context_current_position, self.paused_after = self.max_beam_num_tokens, 0, None


class ScheduledRequests(NamedTuple):
    context_requests: list
    generation_requests: list


def schedule(requests, room):
    batch = ScheduledRequests([], [])
    for request in requests:
        request.context_chunk_size = min(request.py_prompt_len - request.context_current_position, room)
        room -= request.context_chunk_size
        if request.context_chunk_size:
            batch.context_requests.append(request)
        elif request.context_current_position == request.py_prompt_len:
            batch.generation_requests.append(request)
    return batch
