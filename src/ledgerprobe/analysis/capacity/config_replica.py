"""A replica worked out from a model's config, at any parallelism."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache

from ledgerprobe.analysis.capacity.demands import TO_NEXT_STAGE, demand_of, traits_of_model
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.memory import WorkingSizes, memory_fit
from ledgerprobe.analysis.capacity.replica import Replica, Speculation
from ledgerprobe.analysis.capacity.step_time import StageWork
from ledgerprobe.analysis.results.budget import Memory as MemoryFit
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.ledger import Memory
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.model.parallelism import Parallelism, check_blocks, spread
from ledgerprobe.model.parts import FeedForward, Mixer
from ledgerprobe.sources.config.batches import equal_requests
from ledgerprobe.sources.config.reference_ledger import (
    FusionLevel,
    cache_bytes_per_request,
    reference_ledger,
    reference_step,
    weight_bytes_by_layer,
)
from ledgerprobe.sources.config.work import movement
from ledgerprobe.store.records.trace import Batch

_USUAL_TP, _USUAL_PP = (1, 2, 4, 8), (1, 2, 4, 8, 16)
_USUAL_EP, _USUAL_EP_BESIDE_TP = (2, 4, 8, 16, 32, 64), (8, 16)
# Replicas that differ only in their stages share these. Nothing changes the entries that they return.
_step_of, _weights_of = lru_cache(1024)(reference_step), lru_cache(64)(weight_bytes_by_layer)


class ConfigReplica(Replica):
    """Each kind of layer is worked out once, since a search puts many replicas through many sizes."""

    def __init__(
        self, model: Architecture, parallelism: Parallelism, speculation: Speculation, fusion: FusionLevel = "typical"
    ) -> None:
        self.model, self.speculation, self.fusion = model, speculation, fusion
        self.traits, self.longest_context = traits_of_model(model, parallelism), model.longest_context
        # The first layer stands alone, as its norm has no add to fuse with.
        kinds: dict[tuple[Mixer, FeedForward], int] = {}
        self._kind_of = [0, *(kinds.setdefault(layer, 1 + len(kinds)) for layer in model.layers[1:])]
        self._short = replace(model, layers=(model.layers[0], *kinds))
        self._stages = parallelism.stages(len(model.layers))
        self._kinds_in = [Counter(self._kind_of[layer] for layer in stage) for stage in self._stages]
        self._draft_layers = speculation.draft_layers if speculation.draft_tokens else 0
        self.work, self._memories = cache(self._work_at), cache(self._memories_at)

    @property
    def warnings(self) -> list[str]:
        encoders = "only the language model is counted, and the encoders take memory too"
        return [*self.model.warnings, encoders] if self.model.has_encoders else [*self.model.warnings]

    def entries(self, shape: Shape) -> list[Entry]:
        return self.stage_entries(shape, self.busiest_stage(shape))

    def busiest_stage(self, shape: Shape) -> int:
        return max(range(len(self._stages)), key=lambda stage: total(self.stage_entries(shape, stage)).bytes or 0)

    def stage_entries(self, shape: Shape, stage: int) -> list[Entry]:
        step = self._step(shape)
        before, after = self._around_layers(step, shape, stage)
        own = [e._replace(layer=at) for at in self._stages[stage] for e in step if e.layer == self._kind_of[at]]
        return [*before, *own, *after]

    def fit(self, batch: int, context: int, machine: Machine) -> MemoryFit:
        """That of the fullest stage, with the largest batch that fits in all of them."""
        parallelism, sizes = self.traits.parallelism, self.working_sizes
        fits = [memory_fit(held, batch, machine, parallelism, sizes, None) for held in self._memories(context)]
        fullest = max(fits, key=lambda fit: fit.needed_bytes or 0)
        fullest.largest_batch = min((fit.largest_batch for fit in fits if fit.largest_batch is not None), default=None)
        return fullest

    def _step(self, shape: Shape) -> list[Entry]:
        if shape.phase != "decode" or not self.speculation.draft_tokens:
            return _step_of(self._short, equal_requests(*shape), self.fusion)
        tokens, context = self.speculation.tokens_in(shape), max(shape.context, 1 + self.speculation.draft_tokens)
        checking = Batch("decode", tokens, tokens, shape.batch, shape.batch * context, tokens * context)
        return _step_of(self._short, checking, self.fusion)

    def _around_layers(self, step: list[Entry], shape: Shape, stage: int) -> tuple[list[Entry], list[Entry]]:
        first = next(index for index, entry in enumerate(step) if entry.layer is not None)
        before = step[:first] if stage == 0 else []
        if stage < len(self._stages) - 1:
            return before, [self._sending(shape)]
        return before, [*(entry for entry in step[first:] if entry.layer is None), *self._drafting(shape)]

    def _sending(self, shape: Shape) -> Entry:
        """The hidden states and the residual, of which each rank sends its part."""
        model = self.model
        sent = 2 * self.speculation.tokens_in(shape) * model.hidden * model.activation_bytes / model.ranks
        figures = movement(TO_NEXT_STAGE, None, "collective", 2 * sent).figures
        figures.values |= {"kernels": 1, "graph_kernels": 0, "host_launches": 1, "copies": 0}
        figures.basis["kernels"] = "config"
        return Entry(shape.phase, "forward", None, ("collective",), TO_NEXT_STAGE, 0, figures)

    def _drafting(self, shape: Shape) -> Iterator[Entry]:
        """A pass through the drafter's layers and the model's head for each draft token."""
        if self._draft_layers and shape.phase == "decode":
            drafter = replace(self.model, layers=self.model.layers[-1:] * self._draft_layers)
            for entry in reference_ledger(drafter, *shape, self.fusion):
                figures = entry.figures.times(self.speculation.draft_tokens)
                yield entry._replace(segment="draft", layer=None, terms=("draft", *entry.terms), figures=figures)

    def _work_at(self, shape: Shape) -> list[StageWork]:
        step, tokens = self._step(shape), self.speculation.tokens_in(shape)
        layers = [(entry, demand_of(entry, self.traits, tokens)) for entry in step if entry.layer is not None]
        stages: list[StageWork] = []
        for stage, kinds in enumerate(self._kinds_in):
            if 1 < stage < len(self._stages) - 1 and kinds == self._kinds_in[stage - 1]:
                stages.append(stages[-1])
                continue
            before, after = self._around_layers(step, shape, stage)
            demands = StageWork.of([*before, *after], self.traits, tokens, 0).demands
            for entry, demand in layers:
                demands[entry.terms, demand] += kinds[entry.layer or 0]
            # In decode, a graph holds the forward pass, and another each pass of the drafter.
            graphs = 1 + sum(entry.segment in ("head", "sampler") for entry in after) + self.speculation.draft_tokens
            stages.append(StageWork(+demands, graphs if shape.phase == "decode" else demands.total()))
        return stages

    @cached_property
    def working_sizes(self) -> WorkingSizes:
        sizes = WorkingSizes.of(_step_of(self._short, equal_requests("decode", 1, 1), "typical"), 1, 1, 1)
        return sizes._replace(vocabulary=self.model.vocabulary * self.model.ranks)

    def _memories_at(self, context: int) -> list[Memory]:
        model, of_kind, memories = self.model, _weights_of(self._short), []
        alone = [replace(model, layers=(layer,)) for layer in self._short.layers]
        caches = [cache_bytes_per_request(layer, context, self.speculation.draft_tokens) for layer in alone]
        for stage, kinds in enumerate(self._kinds_in):
            is_last = stage == len(self._stages) - 1
            held = kinds + Counter({self._kind_of[-1]: self._draft_layers * is_last})
            rows = model.learned_positions + (0 if model.tied and is_last else model.vocabulary) if stage == 0 else 0
            weights = round(rows * model.hidden * model.activation_bytes) + of_kind[None] * is_last
            weights += sum(of_kind[kind] * count for kind, count in held.items())
            memories.append(Memory(weights, sum(caches[kind] * count for kind, count in held.items())))
        return memories


def replicas_to_try(
    shard_of: Callable[[int], Architecture],
    speculation: Speculation,
    tps: Sequence[int],
    eps: Sequence[int],
    pps: Sequence[int],
) -> list[list[ConfigReplica]]:
    """For each way to split a layer, its replicas from the fewest stages up. An empty choice means the usual sizes.

    Raises ValueError, with the first cause, if no way is possible.
    """
    families: dict[tuple[int, int, int], list[ConfigReplica]] = defaultdict(list)
    causes = []
    for tp in tps or _USUAL_TP:
        # Experts are split as the other products are, dealt out within the group, or dealt out among several groups.
        wide = (ranks for ranks in _USUAL_EP if ranks > tp and (tp == 1 or ranks in _USUAL_EP_BESIDE_TP))
        for ep in eps or (sorted({1, tp, *wide}) if shard_of(1).experts else [1]):
            for pp in sorted(pps) or (_USUAL_PP if ep <= tp else [1]):
                try:
                    parallelism = Parallelism.of(tp, ep, pp)
                    model = spread(shard_of, parallelism)
                    check_blocks(model, parallelism, of_experts=not eps)
                    families[tp, ep, pp if pps else 0].append(ConfigReplica(model, parallelism, speculation))
                except ValueError as error:
                    causes.append(error)
    if not families:
        raise causes[0]
    return list(families.values())
