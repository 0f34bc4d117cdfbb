"""Marks where vLLM's steps and their segments begin."""

from itertools import compress
from typing import Any

from vllm import forward_context

from ledgerprobe.adapter import Phase, Probe
from ledgerprobe_vllm.steps.sampling import HeldRequests, variant_of
from ledgerprobe_vllm.steps.sizes import BLOCK_CHANGES, admission_size, block_changes, sizes_of

_MOST_ROWS_OF_SPLIT_TOP_P = 64  # beyond it, vLLM masks the logits with other kernels


class RunnerHooks:
    """Every step passes through all of these, so each does as little as it can."""

    def __init__(self, worker: Any, probe: Probe) -> None:
        self._probe = probe
        self._runner = runner = worker.model_runner
        is_v1 = hasattr(runner, "input_batch")
        # The GPU's runner keeps its tables on the device, and launches kernels to change them.
        self._stages_writes = not is_v1 and runner.device.type != "cpu"
        self._has_head = getattr(runner, "is_last_pp_rank", True)
        self._held = HeldRequests(launches_per_request=not self._stages_writes)
        self._scheduled: Any = None  # the scheduler's output, during a step
        self._phase: Phase = "unknown"
        self._admitted: list[tuple[int, ...]] = []  # the sizes of the step's new requests, so far
        self._forwards = self._heads = self._drafts = 0
        self._sampling_started = False
        self._inputs: tuple[tuple[str, ...], tuple[int, ...] | None] = ((), None)  # their variant and size
        self._proposals = ""  # how many tokens the drafter is asked for
        self._drafting: tuple[tuple[str, ...], tuple[int, ...] | None] = ((), None)  # its passes' variant and size

        config, hook = worker.vllm_config, probe.hooks.add
        hook(worker, "execute_model", self._begin, self._after_execution, self._drop)
        hook(worker, "sample_tokens", self._before_sampling, self._end, self._drop)
        hook(worker, "execute_dummy_batch", self._begin_dummy, self._end, self._drop)
        hook(forward_context, "override_forward_context", self._before_forward)
        if not runner.is_pooling_model:
            hook(worker.get_model(), "compute_logits", self._before_logits, self._after_logits)
        if is_v1:
            hook(runner, "_prepare_inputs", self._before_inputs)
            hook(runner, "_model_forward", after=self._after_v1_forward)
            return
        hook(getattr(runner, "req_states", None), "add_request", self._before_admission)
        hook(runner, "update_requests", self._before_update)
        hook(runner, "prepare_inputs", self._before_inputs)
        if self._stages_writes:
            hook(getattr(runner, "req_states", None), "apply_staged_writes", self._before_admitted_writes)
        if config.speculative_config and self._has_head:
            drafter = getattr(runner, "speculator", None)
            hook(drafter, "propose", self._before_drafts, self._after_drafts)
            if hasattr(drafter, "_prepare_decode_inputs"):  # only those that draft token by token
                hook(drafter, "_prepare_decode_inputs", self._before_later_drafts)
        if config.lora_config and self._stages_writes:
            adapters = getattr(getattr(runner, "lora_manager", None), "_adapter_manager", None)
            hook(adapters, "_set_adapter_mapping", self._before_adapter_mapping)
            hook(runner, "_set_active_loras", after=self._after_adapters)
        if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            hook(getattr(runner, "cudagraph_manager", None), "run_fullgraph", self._before_full_graph)

    def _begin(self, scheduler_output: Any, *_args: Any, **_kwargs: Any) -> None:
        for request_id in scheduler_output.finished_req_ids:
            self._held.finish(request_id)
        for request in scheduler_output.scheduled_new_reqs:
            self._held.admit(request)
        if not scheduler_output.total_num_scheduled_tokens:
            return
        self._phase, tokens, cached = sizes_of(scheduler_output)
        self._scheduled, self._admitted, self._sampling_started = scheduler_output, [], False
        self._forwards = self._heads = self._drafts = 0
        if self._stages_writes and (drafts := scheduler_output.scheduled_spec_decode_tokens):
            self._drafts = sum(map(len, drafts.values()))
        self._probe.begin_step(self._phase, tokens, cached)
        self._probe.segment("input_prep", "update")

    def _begin_dummy(self, *_args: Any, **_kwargs: Any) -> None:
        """An idle data-parallel replica runs a one-token batch to keep in step with the others."""
        self._phase, self._forwards = "unknown", 0
        self._probe.begin_step("unknown", (), [0])
        self._probe.segment("input_prep", "dummy")

    def _before_admission(self, *_args: Any, **_kwargs: Any) -> None:
        if self._scheduled and len(self._admitted) < len(new := self._scheduled.scheduled_new_reqs):
            request = new[len(self._admitted)]
            self._admitted.append(size := admission_size(request))
            self._probe.segment("input_prep", ("admit", variant_of([self._held.options[request.req_id]])), size)

    def _before_admitted_writes(self) -> None:
        if self._scheduled and (new := self._scheduled.scheduled_new_reqs):
            sampling = variant_of([self._held.options[request.req_id] for request in new])
            size = (len(new), *map(sum, zip(*self._admitted, strict=False)))
            self._probe.segment("input_prep", ("write admitted", sampling), size)

    def _before_update(self, scheduled: Any) -> None:
        if any(size := block_changes(scheduled, self._stages_writes)):
            self._probe.segment("input_prep", ("blocks", *compress(BLOCK_CHANGES, size)), size)
        elif scheduled.scheduled_new_reqs:
            self._probe.segment("input_prep", "admitted")

    def _before_inputs(
        self, scheduled: Any, _state: Any = None, graph: Any = None, *_args: Any, **_kwargs: Any
    ) -> None:
        tokens, requests = scheduled.total_num_scheduled_tokens, len(scheduled.num_scheduled_tokens)
        variant: tuple[str, ...] = (self._phase,)
        size: tuple[int, ...] = (tokens, requests)
        has_graph = self._stages_writes and graph is not None
        if has_graph:
            variant += (_graph_mode(graph.cg_mode),)
        # The runner also clears the block-table rows that a larger batch left behind.
        if (stale_rows := getattr(getattr(self._runner, "block_tables", None), "_num_dirty_rows", 0)) > requests:
            variant, size = (*variant, "shrinking"), (*size, stale_rows)
        if has_graph and graph.num_tokens > tokens:
            variant, size = (*variant, "padded"), (*size, graph.num_tokens)
        if self._drafts:
            variant, size = (*variant, "drafts"), (*size, self._drafts)
        self._inputs = (variant, own_size := size if len(size) > 2 else None)
        if scheduled.scheduled_encoder_inputs:
            self._probe.segment("input_prep", None)
        else:
            self._probe.segment("input_prep", variant, own_size)

    def _before_adapter_mapping(self, mapping: Any) -> None:
        """The batch's adapters differ from the last step's, so their tables are made again."""
        self._go_on_with_inputs("adapters" if any(mapping.index_mapping) else "adapters none")

    def _after_adapters(self, *_args: Any, **_kwargs: Any) -> None:
        self._go_on_with_inputs("metadata")

    def _go_on_with_inputs(self, part: str) -> None:
        if self._scheduled and not self._forwards:
            variant, size = self._inputs
            self._probe.segment("input_prep", (part, *variant), size)

    def _before_forward(self, context: Any) -> None:
        if context is None:
            return
        self._forwards += 1
        if self._sampling_started and self._scheduled:
            variant, size = self._drafting
            self._probe.segment("draft", (*variant, self._forwards), size)
        else:
            self._begin_forward(context.batch_descriptor, _graph_mode(context.cudagraph_runtime_mode))

    def _before_full_graph(self, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        if not self._sampling_started:
            self._begin_forward(batch, "FULL")

    def _begin_forward(self, batch: Any, graph_mode: str) -> None:
        if batch is not None:
            self._probe.pad_to(batch.num_tokens)
        loras = getattr(batch, "num_active_loras", 0)
        self._probe.segment("forward", (self._phase, graph_mode, f"loras={loras}" if loras else ""))

    def _after_v1_forward(self, *_args: Any, **_kwargs: Any) -> None:
        """V1 runs the head before `sample_tokens`."""
        if self._scheduled and not self._runner.is_pooling_model:
            self._probe.segment("head", "drafts" if self._scheduled.scheduled_spec_decode_tokens else "")

    def _after_execution(self, output: Any, *_args: Any, **_kwargs: Any) -> None:
        if output is None:  # `sample_tokens` follows
            self._probe.pause()
        else:
            self._end()

    def _before_sampling(self, *_args: Any, **_kwargs: Any) -> None:
        self._sampling_started, self._drafting = True, (self._inputs[0], None)
        if not self._scheduled:
            return
        if self._heads or not self._has_head:
            self._probe.segment("sampler", self._held.sampler_variant(self._scheduled.num_scheduled_tokens))
        elif self._drafts:
            self._probe.segment("head", "drafts", self._rows_with_drafts())
        else:
            self._probe.segment("head")

    def _before_logits(self, hidden_states: Any, *_args: Any, **_kwargs: Any) -> None:
        self._heads += 1
        if self._heads > 1:
            self._probe.segment("head", "rows", (len(hidden_states),))

    def _after_logits(self, *_args: Any, **_kwargs: Any) -> None:
        if not (self._sampling_started and self._scheduled):
            return
        sampling = self._held.sampler_variant(requests := self._scheduled.num_scheduled_tokens)
        if self._stages_writes and len(requests) + self._drafts > _MOST_ROWS_OF_SPLIT_TOP_P and "top_p" in sampling:
            sampling += " many_rows"
        # Prompt logprobs are cut up by request and chunk, which no cheap variant predicts.
        if self._heads > 1 or (self._phase != "decode" and "prompt_logprobs" in sampling):
            self._probe.segment("sampler", None)
        elif self._drafts:
            self._probe.segment("sampler", f"{sampling} drafts", self._rows_with_drafts())
        else:
            self._probe.segment("sampler", sampling)

    def _rows_with_drafts(self) -> tuple[int, int]:
        """Each draft token that is verified has a row of logits too."""
        requests = len(self._scheduled.num_scheduled_tokens)
        return requests + self._drafts, requests

    def _before_drafts(self, *_args: Any, num_speculative_tokens: int | None = None, **_kwargs: Any) -> None:
        if self._scheduled:
            self._proposals = f"proposals={num_speculative_tokens}"
            # The drafter clears its spare slots, and a full batch leaves none.
            is_full = len(self._scheduled.num_scheduled_tokens) == self._runner.max_num_reqs
            variant = (*(part for part in self._inputs[0] if part != "shrinking"), self._proposals)
            self._drafting = (variant, None)
            self._probe.segment("draft", (*variant, "full" * is_full))

    def _before_later_drafts(
        self, _batch: Any, _rejected: Any, requests: int, _skips: bool, graph: Any, *_args: Any, **_kwargs: Any
    ) -> None:
        """After its first pass the drafter has one token a request, whatever the step had, and graphs to match."""
        if self._scheduled:
            is_full = requests == self._runner.max_num_reqs
            variant = ("later", _graph_mode(graph.cg_mode), self._proposals, "full" * is_full)
            self._drafting = (variant, size := (graph.num_tokens, requests))
            self._probe.segment("draft", variant, size)

    def _after_drafts(self, *_args: Any, **_kwargs: Any) -> None:
        if self._scheduled:
            self._probe.segment("draft", ("store", self._proposals))

    def _end(self, *_args: Any, **_kwargs: Any) -> None:
        self._scheduled = None
        self._probe.end_step()

    def _drop(self, _error: BaseException) -> None:
        self._scheduled = None
        self._probe.drop_step()


def _graph_mode(mode: Any) -> str:
    name: str = mode._name_  # an enum's `name` is a slow property
    return "" if name == "NONE" else name
