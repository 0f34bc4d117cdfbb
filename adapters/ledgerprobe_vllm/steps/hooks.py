"""Marks where vLLM's steps and their segments begin."""

from functools import partial
from typing import Any

from vllm import forward_context

from ledgerprobe import Probe
from ledgerprobe.ledger.step import Phase
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.patches import Patches
from ledgerprobe_vllm.steps.batch import HeldRequests
from ledgerprobe_vllm.steps.sampling import variant_of
from ledgerprobe_vllm.steps.sizes import admission_size, draft_tokens, new_blocks, sizes_of
from ledgerprobe_vllm.steps.step_calls import StepCalls


class RunnerHooks:
    """A decode step of the same requests as the last takes the same paths.

    The inner hooks are lifted for it, and for a glance.
    """

    def __init__(self, worker: Any, probe: Probe, patches: Patches) -> None:
        self._probe = probe
        self._runner = runner = worker.model_runner
        self._batch = HeldRequests(probe.windows)
        self._scheduled: Any = None  # the scheduler's output, during a step
        self._phase: Phase = "unknown"
        self._new_requests: list[Any] = []
        self._forwards = self._heads = 0
        self._sampling_started = False
        self._proposals = ""  # how many tokens the drafter is asked for
        config = worker.vllm_config
        # With these, a step's padding, graph or contexts depend on more than its requests.
        replicas = config.parallel_config.data_parallel_size
        self._ever_repeats = not (config.lora_config or config.speculative_config or replicas > 1)
        self._is_repeatable = False  # the step did nothing that the next one of its requests will not
        is_v1 = hasattr(runner, "input_batch")
        # The GPU's runner keeps its tables on the device, and launches kernels to change them.
        self.stages_writes = not is_v1 and runner.device.type != "cpu"
        self._inputs: tuple[tuple[str, ...], tuple[int, ...] | None] = ((), None)  # their variant and size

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
        if is_v1:
            hook(runner, "_prepare_inputs", before=self._before_inputs)
            hook(runner, "_model_forward", after=self._after_v1_forward)
            return
        hook(getattr(runner, "req_states", None), "add_request", before=self._before_admission)
        hook(runner, "update_requests", before=self._before_update)
        hook(runner, "prepare_inputs", before=self._before_inputs)
        if self.stages_writes:
            hook(getattr(runner, "req_states", None), "apply_staged_writes", before=self._before_admitted_writes)
        if config.speculative_config and runner.is_last_pp_rank:
            hook(getattr(runner, "speculator", None), "propose", before=self._before_drafts, after=self._after_drafts)
        if config.lora_config and self.stages_writes:
            adapters = getattr(getattr(runner, "lora_manager", None), "_adapter_manager", None)
            hook(adapters, "_set_adapter_mapping", before=self._before_adapter_mapping)
            hook(runner, "_set_active_loras", after=partial(self._go_on_with_inputs, "metadata"))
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
            sampling = variant_of([self._batch.requests[request.req_id]])
            self._probe.segment("input_prep", ("admit", sampling), admission_size(request))

    def _before_admitted_writes(self) -> None:
        if self._scheduled and (new := self._scheduled.scheduled_new_reqs):
            sampling = variant_of([self._batch.requests[request.req_id] for request in new])
            size = (len(new), *map(sum, zip(*map(admission_size, new), strict=False)))
            self._probe.segment("input_prep", ("write admitted", sampling), size)

    def _before_update(self, scheduled: Any) -> None:
        changes = {
            "zeroed": len(scheduled.new_block_ids_to_zero or ()),
            "copied": len(scheduled.kv_cache_block_copies or ()),
            **(new_blocks(scheduled) if self.stages_writes else {}),
        }
        if any(changes.values()):
            self._is_repeatable = False
            self._probe.segment("input_prep", ("blocks", *filter(changes.get, changes)), tuple(changes.values()))
        elif scheduled.scheduled_new_reqs:
            self._probe.segment("input_prep", "admitted")

    def _before_inputs(
        self, scheduled: Any, _state: Any = None, graph: Any = None, *_args: Any, **_kwargs: Any
    ) -> None:
        tokens, requests = scheduled.total_num_scheduled_tokens, len(scheduled.num_scheduled_tokens)
        # The runner also clears the block-table rows that a larger batch left behind.
        stale_rows = getattr(getattr(self._runner, "block_tables", None), "_num_dirty_rows", 0)
        sizes = {"shrinking": stale_rows} if stale_rows > requests else {}
        variant: tuple[str, ...] = (self._phase,)
        if self.stages_writes and graph is not None:
            variant += (graph.cg_mode.name,) * (graph.cg_mode.name != "NONE")
            sizes |= {"padded": graph.num_tokens} if graph.num_tokens > tokens else {}
            sizes |= {"drafts": drafts} if (drafts := draft_tokens(scheduled)) else {}
        self._inputs = ((*variant, *sizes), (tokens, requests, *sizes.values()) if sizes else None)
        if scheduled.scheduled_encoder_inputs:
            self._probe.segment("input_prep", None)
        else:
            self._probe.segment("input_prep", *self._inputs)

    def _before_adapter_mapping(self, mapping: Any) -> None:
        """The batch's adapters differ from the last step's, so their tables are made again."""
        self._go_on_with_inputs("adapters" if any(mapping.index_mapping) else "adapters none")

    def _go_on_with_inputs(self, part: str) -> None:
        if self._scheduled and not self._forwards:
            variant, size = self._inputs
            self._probe.segment("input_prep", (part, *variant), size)

    def _before_forward(self, context: Any) -> None:
        if context is None:
            return
        self._forwards += 1
        if self._sampling_started and self._scheduled:
            self._probe.segment("draft", (*self._inputs[0], self._proposals, self._forwards))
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
            self._probe.segment("head", *self._with_drafts(""))

    def _with_drafts(self, variant: str) -> tuple[str, tuple[int, int] | None]:
        """Each draft token that is verified has a row of logits too."""
        if not (self.stages_writes and self._scheduled and (drafts := draft_tokens(self._scheduled))):
            return variant, None
        requests = len(self._scheduled.num_scheduled_tokens)
        return f"{variant} drafts".lstrip(), (requests + drafts, requests)

    def _before_drafts(self, *_args: Any, num_speculative_tokens: int | None = None, **_kwargs: Any) -> None:
        if self._scheduled:
            self._proposals = f"proposals={num_speculative_tokens}"
            self._probe.segment("draft", (*self._inputs[0], self._proposals))

    def _after_drafts(self) -> None:
        if self._scheduled:
            self._probe.segment("draft", ("store", self._proposals))

    def _before_logits(self, hidden_states: Any, *_args: Any, **_kwargs: Any) -> None:
        self._heads += 1
        if self._heads > 1:
            self._probe.segment("head", "rows", (len(hidden_states),))

    def _after_logits(self) -> None:
        if not self._sampling_started:
            return
        # Prompt logprobs are cut up by request and chunk, which no cheap key predicts.
        irregular = self._heads > 1 or ("prompt_logprobs" in self._batch.sampling and self._phase != "decode")
        if irregular:
            self._probe.segment("sampler", None)
        else:
            self._probe.segment("sampler", *self._with_drafts(self._batch.sampling))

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
