"""Marks SGLang's steps, and the model's passes in them. A decode graph needs no mark, as it identifies itself."""

from typing import Any

from ledgerprobe.adapter import Gaps, Phase, Probe, phase_of
from ledgerprobe_sglang.requests import Requests


class Steps:
    """A step is one `run_batch`. Every step passes through these, so each does as little as it can."""

    def __init__(self, probe: Probe, gaps: Gaps, speculation: Any = None, replicas: int = 1) -> None:
        """`speculation` is the worker that verifies drafts, and `replicas` are the copies of attention."""
        self.request_notes: Requests | None = None  # on the first rank of each replica
        self._speculation = speculation
        self._replicas = replicas
        self._probe = probe
        self._gaps = gaps
        self._batch: Any = None  # during a step
        self._phase: Phase = "unknown"
        self._tokens = self._requests = 0
        self._has_prompt = self._has_prefix = self._has_graph = False

    def begin(self, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        mode, tokens = batch.forward_mode, list[int]()
        each = self._speculation.speculative_num_draft_tokens if self._speculation else 1
        if mode.is_decode() and self._speculation:  # Only the device knows how many of the last drafts were accepted.
            self._phase, cached = "decode", [request.seqlen - 1 for request in batch.reqs]
            tokens = [each] * len(cached)
        elif mode.is_decode():
            self._phase, cached = "decode", [length - 1 for length in batch.seq_lens_cpu.tolist()]
        elif mode.is_idle():  # a rank with no request keeps in step with the others, under data-parallel attention
            self._phase, cached = "unknown", [0]
        elif mode.is_prebuilt():  # its prompts were run elsewhere
            if self.request_notes:
                self.request_notes.note_prompts(batch)
            return
        else:  # what the radix cache or an earlier chunk holds is the prefix
            tokens, cached = batch.extend_lens, batch.prefix_lens
            decoding = self._gaps.attribute("mixed steps", batch, "decoding_reqs") if mode.is_mixed() else None
            self._phase = phase_of(len(cached) - len(decoding or ()), len(decoding or ()))
        self._batch, self._requests, self._has_graph = batch, len(cached), False
        self._tokens = sum(tokens) + len(cached) - len(tokens)
        self._has_prompt = self._phase in ("prefill", "mixed")
        self._has_prefix = self._has_prompt and any(cached)
        if mode.is_idle():
            self._probe.begin_idle_step()
        else:
            self._probe.begin_step(self._phase, tokens, cached)
        if self._has_prompt and self.request_notes:
            self.request_notes.note_prompts(batch)
        if self._replicas > 1:
            self._share_experts(batch, 1 if batch.is_extend_in_batch else each)
        self._probe.segment("input_prep")

    def _share_experts(self, batch: Any, each: int) -> None:
        """Replicas that send their tokens straight to the experts know only their own number."""
        counts = self._gaps.attribute("the other replicas' tokens", batch, "global_num_tokens") or ()
        if len(counts) == self._replicas:
            self._probe.share_experts(each * sum(counts), sum(counts))

    def before_drafts(self, *_args: Any, **_kwargs: Any) -> None:
        """Each of these passes adds a token to every branch of each request's tree."""
        self._probe.draft_from(self._requests * self._speculation.topk)
        self._probe.segment("draft", None)

    def after_drafts(self, *_args: Any, **_kwargs: Any) -> None:
        self._probe.draft_from(None)
        self._probe.segment("input_prep")

    def before_draft_pass(self, input_ids: Any, *_args: Any, **_kwargs: Any) -> None:
        if self._batch:
            variant = (self._phase, "prefix" if self._has_prefix else "")
            self._probe.segment("draft", variant, (len(input_ids), self._requests, self._tokens))

    def go_on_drafting(self, *_args: Any, **_kwargs: Any) -> None:
        self._probe.segment("draft", None)

    def before_prefill_graph(self, loaded: tuple[Any, Any], *_args: Any, **_kwargs: Any) -> None:
        if self._batch:
            self._has_graph, padded_tokens = True, len(loaded[0].input_ids)
            self._probe.pad_to(padded_tokens)
            self._begin_forward("graph padded" if padded_tokens > self._tokens else "graph")

    def before_model(self, input_ids: Any = None, *_args: Any, **_kwargs: Any) -> None:
        """A prefill graph is replayed from inside the model's own `forward`."""
        if self._batch and not self._has_graph:
            if self._replicas > 1 and input_ids is not None:  # Each may be padded to the largest one's tokens.
                self._probe.pad_to(len(input_ids))
            self._begin_forward("")

    def _begin_forward(self, graph: str) -> None:
        if self._has_prompt and any(self._gaps.attribute("an encoder's work", self._batch, "multimodal_inputs") or ()):
            self._probe.segment("forward", None)  # which has it observed every time
        else:
            self._probe.segment("forward", (self._phase, graph, "prefix" if self._has_prefix else ""))

    def before_head(self, *_args: Any, **_kwargs: Any) -> None:
        """A decode graph holds its head, and does not come here."""
        if self._batch:
            may_score = self._has_prompt and self._gaps.attribute("scored prompts", self._batch, "return_logprob")
            self._probe.segment("head", None if may_score else self._phase)

    def before_sampling(self, *_args: Any, **_kwargs: Any) -> None:
        self._probe.segment("sampler")

    def after_batch(self, result: Any, *_args: Any, **_kwargs: Any) -> None:
        if getattr(result, "delay_sample_func", None):  # in SGLang 0.5, a grammar's mask waits for the last token
            self._probe.segment("input_prep")
        else:
            self.end()

    def end(self, *_args: Any, **_kwargs: Any) -> None:
        """SGLang keeps its tables of requests and of cache slots on the device, and updates them between steps."""
        if self._batch:
            self._batch = None
            self._probe.end_step()
            self._probe.between_steps()

    def drop(self, _error: BaseException) -> None:
        self._batch = None
        self._probe.drop_step()
