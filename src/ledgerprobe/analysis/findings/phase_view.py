"""One phase of one rank, as the verdicts and findings look at it."""

from functools import cached_property

from ledgerprobe.analysis.capacity.demands import EngineTraits, traits_of_ledger
from ledgerprobe.hardware.gpus import find_gpu
from ledgerprobe.ledger.entries import is_another_models, knows_bytes, launches_of, time_of
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.ledger import Ledger
from ledgerprobe.ledger.steps import NEGLIGIBLE_LOSS
from ledgerprobe.store.records.step import Phase

_STEADY_FROM = 5  # steps


class PhaseView:
    def __init__(self, rank: Ledger, phase: Phase) -> None:
        self.rank, self.phase = rank, phase
        self.sums = rank.phases[phase]
        self.steps = self.sums.steps or 1  # without whole steps, figures are for the whole recording
        self.entries = [entry for entry in rank.entries if entry.phase == phase]
        self.whole = total(self.entries)
        self.bytes = self.whole.bytes if knows_bytes(self.entries) else None
        self.gpu = find_gpu(rank.worker.device)
        self.settings = rank.settings
        self.details = rank.details[phase]
        self.missing_share = self.details.missing_share
        self._sampled = self.details.device_times
        self.has_layers = any(entry.layer is not None for entry in self.entries)

    @cached_property
    def kernel_ns(self) -> int:
        """0 where that is unknown, so that nothing is given as a share of only some kernels."""
        return 0 if self.missing_share > NEGLIGIBLE_LOSS else time_of(self.entries)

    @property
    def idle_between_steps_ns(self) -> float | None:
        """In a live run, from the steps that CUDA events timed."""
        return self.steps * self._sampled.idle_ns / self._sampled.gaps if self._sampled and self._sampled.gaps else None

    @property
    def host_idle_ns(self) -> int | None:
        """Of a recording's idle time, that in which the host had yet to launch the next work."""
        return None if self.sums.idle_ns is None else self.sums.idle_ns - self.details.queued_idle_ns

    @property
    def device_ns(self) -> float:
        """The steps' time on the device, idle time included; 0 where that was not measured."""
        if self._sampled:
            return self.steps * self._sampled.device_ns / self._sampled.steps + (self.idle_between_steps_ns or 0)
        return (self.sums.busy_ns and self.sums.wall_ns) or 0

    @property
    def steps_on_device_ns(self) -> float:
        """The same, or failing that with the observed steps', which are slower. On a CPU it is the host's time."""
        sums = self.sums
        return self.device_ns or (sums.device_time_ns or 0) * self.steps / (sums.device_steps or self.steps)

    @property
    def step_ns(self) -> float:
        """The whole of which a saving is a share; 0 where no launch and no gap was timed."""
        return max(self.device_ns or (self.kernel_ns and self.steps_on_device_ns), self.kernel_ns)

    @property
    def mostly_in_graphs(self) -> bool | None:
        replayed = self.whole.get("graph_kernels")
        return None if replayed is None else 2 * replayed >= launches_of(self.entries)

    @property
    def unsettling_stall_ns(self) -> int:
        """The stalls beside a few steps. The host has then lost its lead, so the gaps are not a steady state's."""
        if self.steps >= _STEADY_FROM:
            return 0
        phases = list(self.rank.phases.values())
        is_brief = sum(sums.steps or 0 for sums in phases) < _STEADY_FROM
        return sum(sums.stall_ns or 0 for sums in (phases if is_brief else [self.sums]))

    @cached_property
    def traits(self) -> EngineTraits:
        return traits_of_ledger(self.rank, self.entries)

    @cached_property
    def own_entries(self) -> list[Entry]:
        """Less a drafter's and an encoder's, which have no layers by which to judge their fusion."""
        return [entry for entry in self.entries if not is_another_models(entry.terms)]

    @cached_property
    def blocks(self) -> list[list[Entry]]:
        """The launches of one layer in one program, in order. They all ran equally often."""
        blocks: list[list[Entry]] = []
        latest: dict[tuple[str, int | None], list[Entry]] = {}
        for entry in self.own_entries:
            block = latest.get((entry.segment, entry.layer))
            if block is None or entry.position <= block[-1].position:
                block = latest[entry.segment, entry.layer] = []
                blocks.append(block)
            block.append(entry)
        return blocks
