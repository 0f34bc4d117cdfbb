"""Marks where vLLM's steps and their segments begin."""

from typing import Any

from vllm import forward_context

from ledgerprobe import Probe
from ledgerprobe.ledger.step import Phase
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.patches import Patches
from ledgerprobe_vllm.batch import Batch
from ledgerprobe_vllm.sampling import variant_of
from ledgerprobe_vllm.sizes import sizes_of
from ledgerprobe_vllm.step_calls import StepCalls


class StepHooks:
    """A decode step of the same requests as the last takes the same paths.

    The inner hooks are lifted for it, and for a glance.
    """

    def __init__(self, worker: Any, probe: Probe, patches: Patches) -> None:
        self._probe = probe
        self._runner = runner = worker.model_runner
        self._batch = Batch(probe.windows)
        self._scheduled: Any = None  # the scheduler's output, during a step
        self._phase: Phase = "unknown"
        self._new_requests: list[Any] = []
        self._forwards = self._heads = 0
        self._sampling_started = False
        config = worker.vllm_config
        # With these, a step's padding, graph or contexts depend on more than its requests.
        replicas = config.parallel_config.data_parallel_size
        self._ever_repeats = not (config.lora_config or config.speculative_config or replicas > 1)
        self._is_repeatable = False  # the step did nothing that the next one of its requests will not

        self.inner = Patches()
        probe.hold_to_limit()
        outer = Hooks(probe, patches)
        calls = StepCalls(probe, self, self._batch.glance, outer.run)
        patches.wrap(worker, "execute_model", calls.wrap_execute)
        patches.wrap(worker, "sample_tokens", calls.wrap_sample)
        outer.add(worker, "execute_dummy_batch", before=self._begin_dummy, after=self.end, on_error=self.drop)
        hook = Hooks(probe, self.inner).add
        hook(runner, "execute_model", after=probe.resume)  # the worker may go on to pool, or to send
        hook(forward_context, "override_forward_context", before=self._before_forward)
        if not runner.is_pooling_model:
            hook(worker.get_model(), "compute_logits", before=self._before_logits, after=self._after_logits)
        if hasattr(runner, "input_batch"):  # the V1 model runner
            hook(runner, "_prepare_inputs", before=self._before_inputs)
            hook(runner, "_model_forward", after=self._after_v1_forward)
            return
        hook(getattr(runner, "req_states", None), "add_request", before=self._before_admission)
        hook(runner, "update_requests", before=self._before_update)
        hook(runner, "prepare_inputs", before=self._before_inputs)
        if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            hook(getattr(runner, "cudagraph_manager", None), "run_fullgraph", before=self._before_full_graph)

    def begin(self, scheduled: Any) -> None:
        self._is_repeatable, self._probe.repeats.until_ns = False, 0
        is_same_batch = self._batch.follow(scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return
        self.inner.restore()
        self._phase, tokens, cached = sizes_of(scheduled)
        self._probe.begin_step(self._phase, tokens, cached)
        if is_same_batch and self._ever_repeats and not (scheduled.finished_req_ids or scheduled.new_block_ids_to_zero):
            self._is_repeatable = tokens is None
            self._probe.repeats.only_ids = self._batch.ids_among_others()
        self._scheduled, self._new_requests = scheduled, scheduled.scheduled_new_reqs[::-1]
        self._forwards = self._heads = 0
        self._sampling_started = False
        self._probe.segment("input_prep", "update")

    def _begin_dummy(self) -> None:
        """An idle data-parallel replica runs a one-token batch to keep in step with the others."""
        self.inner.restore()
        self._phase = "unknown"
        self._forwards = 0
        self._probe.begin_step("unknown", None, [0])
        self._probe.segment("input_prep", "dummy")

    def _before_admission(self, *_args: Any, **_kwargs: Any) -> None:
        if self._scheduled and self._new_requests:
            request = self._new_requests.pop()
            params = request.sampling_params
            size: tuple[int, ...] = (len(request.prefill_token_ids), 0)
            if params:
                biased = len(params.allowed_token_ids or ()) + len(params.logit_bias or ())
                size = (size[0], biased, len(params.all_stop_token_ids))
            sampling = variant_of([self._batch.requests[request.req_id]])
            self._probe.segment("input_prep", ("admit", sampling), size)

    def _before_update(self, scheduled: Any) -> None:
        zeroed = len(scheduled.new_block_ids_to_zero or ())
        copied = len(scheduled.kv_cache_block_copies or ())
        if zeroed or copied:
            self._is_repeatable = False
            self._probe.segment("input_prep", ("blocks", bool(zeroed), bool(copied)), (zeroed, copied))
        elif scheduled.scheduled_new_reqs:
            self._probe.segment("input_prep", "admitted")

    def _before_inputs(self, scheduled: Any, *_args: Any, **_kwargs: Any) -> None:
        requests = len(scheduled.num_scheduled_tokens)
        # The CPU runner also clears the block-table rows that a larger batch left behind.
        stale_rows = getattr(getattr(self._runner, "block_tables", None), "_num_dirty_rows", 0)
        if scheduled.scheduled_encoder_inputs:
            self._probe.segment("input_prep", None)
        elif stale_rows > requests:
            size = (scheduled.total_num_scheduled_tokens, requests, stale_rows)
            self._probe.segment("input_prep", (self._phase, "shrinking"), size)
        else:
            self._probe.segment("input_prep", self._phase)

    def _before_forward(self, context: Any) -> None:
        if context is None:
            return
        self._forwards += 1
        if self._sampling_started and self._scheduled:
            self._probe.segment("draft", (self._phase, self._forwards))
            return
        batch = context.batch_descriptor
        if batch is not None:
            self._probe.pad_to(batch.num_tokens)
        graphs = context.cudagraph_runtime_mode.name
        loras = getattr(batch, "num_active_loras", 0)
        variant = (self._phase, "" if graphs == "NONE" else graphs, f"loras={loras}" if loras else "")
        self._probe.segment("forward", variant)

    def _before_full_graph(self, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        if not self._sampling_started:
            self._probe.pad_to(batch.num_tokens)
            loras = getattr(batch, "num_active_loras", 0)
            self._probe.segment("forward", (self._phase, "FULL", f"loras={loras}" if loras else ""))

    def _after_v1_forward(self) -> None:
        """V1 runs the head before `sample_tokens`."""
        if self._scheduled and not self._runner.is_pooling_model:
            self._probe.segment("head", "drafts" if self._scheduled.scheduled_spec_decode_tokens else "")

    def before_sampling(self) -> None:
        self._sampling_started = True
        if self._heads or not getattr(self._runner, "is_last_pp_rank", True):
            self._probe.segment("sampler", self._batch.sampling)
        else:
            self._probe.segment("head")

    def _before_logits(self, hidden_states: Any, *_args: Any, **_kwargs: Any) -> None:
        self._heads += 1
        if self._heads > 1:
            self._probe.segment("head", "rows", (len(hidden_states),))

    def _after_logits(self) -> None:
        if not self._sampling_started:
            return
        # Prompt logprobs are cut up by request and chunk, which no cheap key predicts.
        irregular = self._heads > 1 or ("prompt_logprobs" in self._batch.sampling and self._phase != "decode")
        self._probe.segment("sampler", None if irregular else self._batch.sampling)

    def end(self) -> None:
        repeats, self._scheduled = self._probe.repeats, None
        if repeats.start_ns is not None:
            repeats.finish()
            return
        self._probe.end_step(self._is_repeatable)
        if repeats.until_ns or repeats.glance_until_ns:
            self.inner.lift()

    def drop(self) -> None:
        self._scheduled, self._is_repeatable = None, False
        self._probe.drop_step()
