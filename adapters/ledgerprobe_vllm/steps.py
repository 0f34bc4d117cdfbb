"""Marks vLLM's steps, and the model's passes in them. A full graph needs no mark, as it identifies itself."""

from itertools import compress
from typing import Any

from ledgerprobe.adapter import Gaps, Phase, Probe, phase_of

_TOKENS, _REQUESTS, _IS_DUMMY = 0, 5, 6  # rows of the table that data-parallel replicas agree on


class Steps:
    """Every step passes through these, so each does as little as it can."""

    def __init__(self, probe: Probe, gaps: Gaps, replica: int = 0) -> None:
        self._replica = replica
        self._probe = probe
        self._gaps = gaps
        self._phase: Phase | None = None  # during a step
        self._tokens = self._requests = 0
        self._is_drafting = self._verifies_drafts = self._head_is_open = self._has_encoded = False
        self._is_sampling = self._samples_after_head = False  # the second, once `sample_tokens` has run a head

    def begin(self, scheduled: Any, *_args: Any, **_kwargs: Any) -> None:
        if not scheduled.total_num_scheduled_tokens:  # the worker only lets requests go, or moves caches
            self._probe.between_steps()
            if getattr(scheduled, "finished_req_ids", None):  # `vllm serve` stops its engine by killing it.
                self._probe.write_soon()
            return
        self._phase, tokens, cached = sizes_of(scheduled)
        self._tokens, self._requests, self._is_drafting = scheduled.total_num_scheduled_tokens, len(cached), False
        self._verifies_drafts = bool(scheduled.scheduled_spec_decode_tokens)
        self._probe.begin_step(self._phase, tokens, cached, len(scheduled.scheduled_new_reqs))
        self._probe.segment("input_prep")

    def begin_idle(self, *_args: Any, **_kwargs: Any) -> None:
        """An idle data-parallel replica runs a one-token batch to keep in step with the others."""
        self._phase, self._tokens, self._requests, self._is_drafting = "unknown", 1, 1, False
        self._probe.begin_idle_step()
        self._probe.segment("input_prep")

    def after_agreement(self, table: Any, *_args: Any, **_kwargs: Any) -> None:
        """Replicas that share experts first tell each other the sizes of their batches."""
        if self._phase and not self._is_drafting:
            own = None if self._phase == "unknown" else (self._tokens, self._requests)
            if shared := self._gaps.read("the other replicas' tokens", lambda: shared_batch(table, self._replica, own)):
                self._probe.share_experts(*shared)

    def before_encoder(self, *_args: Any, **inputs: Any) -> None:
        if self._phase:
            self._has_encoded = True
            self._probe.segment("encoder", tuple(inputs), encoder_size(inputs))

    def after_encoder(self, *_args: Any, **_kwargs: Any) -> None:
        self._probe.segment("input_prep")

    def before_pass(self, context: Any) -> None:
        batch = context and context.batch_descriptor  # KV connectors and encoders open a context with none
        if not (self._phase and batch):
            return
        mode = self._gaps.attribute("the kind of each step's graphs", context, "cudagraph_runtime_mode")
        variant: tuple[str, ...] = (self._phase, "" if mode is None or mode._name_ == "NONE" else mode._name_)
        if self._is_drafting:
            self._probe.segment("draft", variant, (batch.num_tokens, self._requests, self._tokens))
            return
        self._probe.pad_to(batch.num_tokens)
        if self._has_encoded:  # A model may mix the pictures into its layers too.
            variant, self._has_encoded = (*variant, "encoded"), False
        adapters = getattr(batch, "num_active_loras", 0)
        self._probe.segment("forward", (*variant, f"loras={adapters}") if adapters else variant)

    def after_pass(self, _result: None, context: Any) -> None:
        if context and context.batch_descriptor:
            self.after_head()

    def before_head(self, hidden_states: Any, *_args: Any, **_kwargs: Any) -> None:
        if self._head_is_open:
            return
        rows = hidden_states.shape[0]
        if self._is_drafting:
            self._probe.segment("draft", "head", (rows,))
        elif rows == self._requests:
            self._samples_after_head |= self._is_sampling
            self._probe.segment("head")
        elif self._verifies_drafts:
            self._probe.segment("head", "drafts", (rows, self._requests))
        else:  # a prompt is scored
            self._probe.segment("head", "rows", (rows,))

    def after_head(self, *_args: Any, **_kwargs: Any) -> None:
        self._head_is_open = False
        self._probe.segment("draft" if self._is_drafting else "sampler", None)

    def after_execution(self, output: Any, *_args: Any, **_kwargs: Any) -> None:
        if output is None:  # `sample_tokens` follows
            self._probe.pause()
        else:
            self.end()

    def before_sampling(self, *_args: Any, **_kwargs: Any) -> None:
        """The head begins with gathering each request's last row. With drafts, only its input tells how many."""
        self._is_sampling, self._head_is_open = True, self._samples_after_head and not self._verifies_drafts
        self._probe.segment("head" if self._head_is_open else "sampler")

    def before_drafts(self, *_args: Any, **_kwargs: Any) -> None:
        self._is_drafting = True
        self._probe.segment("draft", None)

    def before_later_drafts(self, *_args: Any, **_kwargs: Any) -> None:
        """The drafter has caught up with the step's tokens, and goes on with one for each request."""
        self._probe.draft_from(self._requests)

    def end(self, *_args: Any, **_kwargs: Any) -> None:
        self._phase, self._is_sampling = None, False
        self._probe.end_step()

    def drop(self, _error: BaseException) -> None:
        self._phase, self._is_sampling, self._head_is_open = None, False, False
        self._probe.drop_step()


def sizes_of(scheduled: Any) -> tuple[Phase, list[int], list[int]]:
    """As `Probe.begin_step` takes them. New requests come first, so running ones that add one token need no count."""
    running, by_request = scheduled.scheduled_cached_reqs, scheduled.num_scheduled_tokens
    ids, outputs, cached = running.req_ids, running.num_output_tokens, running.num_computed_tokens
    tokens = []
    if new := scheduled.scheduled_new_reqs:
        tokens = [by_request[request.req_id] for request in new]
        cached = [request.num_computed_tokens for request in new] + cached
    if scheduled.total_num_scheduled_tokens == sum(tokens) + len(ids) and all(outputs):
        return phase_of(len(new), len(ids)), tokens, cached
    of_running = list(map(by_request.__getitem__, ids))
    if drafts := scheduled.scheduled_spec_decode_tokens:
        decodes = sum(
            given > 0 and count <= 1 + len(drafts.get(request_id, ()))
            for request_id, count, given in zip(ids, of_running, outputs, strict=True)
        )
    else:
        decodes = list(compress(of_running, outputs)).count(1)
    return phase_of(len(cached) - decodes, decodes), tokens + of_running, cached


def shared_batch(table: Any, replica: int, own: tuple[int, int] | None) -> tuple[int, int] | None:
    """The tokens and requests of all replicas, from a table with a column for each. An idle one has `own` as None.

    The table is no interface of vLLM's, so it is trusted only while this replica's column says what we know.
    """
    rows = table.tolist()
    if table.dim() != 2:
        return None
    batches = list(zip(rows[_TOKENS], rows[_REQUESTS], rows[_IS_DUMMY], strict=True))
    is_idle = [bool(is_dummy) and requests == 1 for _, requests, is_dummy in batches]
    if not (is_idle[replica] if own is None else batches[replica][:2] == own):
        raise ValueError("the table that its replicas agree on has other rows")
    is_idle[replica] = own is None
    serving = [batch for batch, idle in zip(batches, is_idle, strict=True) if not idle]
    return sum(batch[0] for batch in serving), sum(batch[1] for batch in serving)


def encoder_size(inputs: dict[str, Any]) -> tuple[int, int, int]:
    """Its rows, its pictures or clips, and the pairs of rows within those. Its work is linear in these."""
    groups = (value if isinstance(value, list | tuple) else [value] for value in inputs.values())
    tensors = [[each for each in group if getattr(each, "ndim", 0)] for group in groups]
    rows = max((sum(each.numel() // each.shape[-1] for each in own) for own in tensors), default=0) or 1
    items = min((len(own) if len(own) > 1 else len(own[0]) for own in tensors if own), default=0) or 1
    return rows, items, rows * rows // items
