"""A replica as a run, a recording or a plan shows it: the engine's own launches, at its own parallelism."""

from collections.abc import Sequence
from functools import cache, cached_property

from ledgerprobe.analysis.capacity.config_replica import ConfigReplica
from ledgerprobe.analysis.capacity.demands import number_in, traits_of_ledger
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.memory import WorkingSizes, memory_fit
from ledgerprobe.analysis.capacity.replica import Replica, Speculation
from ledgerprobe.analysis.capacity.step_time import StageWork, calibration_of
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.results.budget import Calibration
from ledgerprobe.analysis.results.budget import Memory as MemoryFit
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.ledger.entries import forget, grow, knows_bytes, launches_of
from ledgerprobe.ledger.figures import MEASURED_COLUMNS, Entry
from ledgerprobe.ledger.ledger import Ledger, Memory
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.store.records.step import Phase

_READ_ONCE = {"attention", "linear_attention"}  # they read a request's cache once, however many tokens it has


class RunReplica(Replica):
    def __init__(self, rank: Ledger, acceptance: float | None = None, calibrates: bool = True) -> None:
        self.rank, self._calibrates = rank, calibrates
        self.traits = traits_of_ledger(rank, rank.entries)
        decodes = rank.phases.get("decode")
        drafts = round(decodes.tokens / decodes.requests) - 1 if decodes and decodes.tokens and decodes.requests else 0
        self.speculation = Speculation(max(drafts, 0), acceptance or 0)
        self.own_gpu, model = find_gpu(rank.worker.device), rank.model
        self.longest_context = self.setting("max_model_len") or (model.longest_context if model else None)
        self._entries, self.work = cache(self._entries_at), cache(self._work_at)
        self._calibration, self._memory = cache(self._calibration_on), cache(self._memory_at)

    @property
    def name(self) -> str:
        worker = self.rank.worker
        return self.rank.model_name if worker.model != "unknown" else worker.source or "unknown"

    @property
    def copies(self) -> int:
        """Of attention, over all of the run's replicas."""
        return max(self.setting("data_parallel_size") or 1, self.traits.parallelism.groups)

    def setting(self, name: str) -> int | None:
        return number_in(self.rank.settings, name)

    def has(self, phase: Phase) -> bool:
        """A plan can be put through a step of either phase."""
        return phase in self.rank.phases or not self.rank.timeline

    def entries(self, shape: Shape) -> list[Entry]:
        return self._entries(shape)

    def fit(self, batch: int, context: int, machine: Machine) -> MemoryFit:
        held, room = self._memory(context), self.own_room(machine)
        return memory_fit(held, batch, machine, self.traits.parallelism, self._working_sizes, room)

    def own_room(self, machine: Machine) -> int | None:
        """The bytes of the engine's own cache, if it would have as many on this machine."""
        startup, longest = self.rank.startup, self.setting("max_model_len") or 1
        each = memory.cache_bytes_per_request if (memory := self._memory(longest)) else None
        limits = {"max_num_seqs": machine.max_requests, "max_num_batched_tokens": machine.max_tokens}
        is_raised = any(limit and limit > (self.setting(name) or 0) for name, limit in limits.items())
        is_alike = self._is_own(machine) and machine.usable_bytes == Machine(self.own_gpu).usable_bytes
        if not (startup and startup.kv_cache_tokens and each and is_alike) or is_raised:
            return None
        return startup.kv_cache_tokens * each // longest

    def calibration(self, phase: Phase, machine: Machine) -> Calibration | None:
        """Only on the GPU that it ran on, since another runs other kernels."""
        applies = self._calibrates and self._is_own(machine) and phase in self.rank.phases
        return self._calibration(phase, machine) if applies else None

    def _is_own(self, machine: Machine) -> bool:
        return bool(machine.gpu and self.own_gpu and machine.gpu.name == self.own_gpu.name)

    def _calibration_on(self, phase: Phase, machine: Machine) -> Calibration | None:
        return calibration_of(PhaseView(self.rank, phase), self.traits, machine)

    def _memory_at(self, context: int) -> Memory | None:
        """A recurrent state is all that a request with no context has, and each draft token needs another."""
        memory, drafts = self.rank.memory(context), self.speculation.draft_tokens
        empty = self.rank.memory(0) if drafts else None
        if not (memory and memory.cache_bytes_per_request and empty and empty.cache_bytes_per_request):
            return memory
        each = memory.cache_bytes_per_request + drafts * empty.cache_bytes_per_request
        return memory._replace(cache_bytes_per_request=each)

    def _entries_at(self, shape: Shape) -> list[Entry]:
        entries = self.rank.at(shape)
        if shape.phase == "decode" and self.speculation.draft_tokens:
            entries = self._with_drafts(entries, shape)
        for entry in entries:  # What was measured holds only at the size that ran.
            forget(entry.figures, *MEASURED_COLUMNS)
            entry.figures.partial -= MEASURED_COLUMNS
        return entries

    def _with_drafts(self, entries: list[Entry], shape: Shape) -> list[Entry]:
        """A ledger gives each request one token. So the forward pass is taken from as many requests as tokens."""
        wider = self.rank.at(shape._replace(batch=self.speculation.tokens_in(shape)))
        reading = [entry for entry in entries if entry.segment == "forward" and _READ_ONCE.intersection(entry.terms)]
        drafts = self.speculation.draft_tokens
        unmasked = 1 - drafts / (2 * max(shape.context, 1 + drafts))  # a token does not see the drafts after it
        for entry in reading:
            grow(entry.figures, "activation_bytes", 1 + drafts)
            grow(entry.figures, "flops", (1 + drafts) * (unmasked if "attention" in entry.terms else 1))
        others = [entry for entry in wider if entry.segment == "forward" and not _READ_ONCE.intersection(entry.terms)]
        return [*(entry for entry in entries if entry.segment != "forward"), *reading, *others]

    def _work_at(self, shape: Shape) -> Sequence[StageWork]:
        """Its one stage stands for all. A phase that a recording lacks comes from the config."""
        if not self.has(shape.phase):
            return self._from_config.work(shape) if self._from_config else []
        if self.rank.failed_check(shape.phase) or not knows_bytes(entries := self.entries(shape)):
            return []
        host = sum(entry.figures.get("host_launches") or 0 for entry in entries) or launches_of(entries)
        work = StageWork.of(entries, self.traits, self.speculation.tokens_in(shape), host)
        return [work] * self.traits.parallelism.pp

    @cached_property
    def _from_config(self) -> ConfigReplica | None:
        model = self.rank.model
        return ConfigReplica(model, self.traits.parallelism, Speculation()) if model else None

    @cached_property
    def _working_sizes(self) -> WorkingSizes:
        tp, tokens = self.traits.parallelism.tp, 1 + self.speculation.draft_tokens
        if self._from_config:
            return self._from_config.working_sizes
        if self.has("decode"):
            return WorkingSizes.of(self.entries(Shape("decode", 1, 1)), tokens, tokens, tp)
        return WorkingSizes.of(self.entries(Shape("prefill", 1, 64)), 1, 64, tp)
