"""What a saving is worth where no launch was timed, by the time model that `budget` uses."""

from collections.abc import Sequence
from functools import cached_property

from ledgerprobe.analysis.capacity.demands import demand_of
from ledgerprobe.analysis.findings.bound import DEFAULT_LAUNCH_NS
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.hardware.launch_time import Demand, launch_ns
from ledgerprobe.ledger.figures import Entry, group, total


class PredictedStep:
    def __init__(self, view: PhaseView) -> None:
        self._view = view

    def share_saved(
        self, kind: str, entries: Sequence[Entry], moved: float | None, launches: float | None
    ) -> float | None:
        """None where the GPU or the step's bytes are unknown."""
        view, gpu = self._view, self._view.gpu
        if not (gpu and gpu.bytes_per_second and view.bytes):
            return None
        host_ns = (view.whole.get("host_launches") or 0) * DEFAULT_LAUNCH_NS
        step_ns = max(self._device_ns, host_ns)  # The host launches while the device works.
        if kind == "no_graphs":  # A graph spares the host its launches, and the device the gaps between its kernels.
            return (launches or 0) * DEFAULT_LAUNCH_NS / step_ns
        device_ns = self._device_ns - launch_ns(Demand(kernels=launches or 0, other_bytes=moved or 0), gpu)
        from_host = min(total(entries).get("host_launches") or 0, launches or 0)
        return 1 - max(device_ns, host_ns - from_host * DEFAULT_LAUNCH_NS) / step_ns

    @cached_property
    def _device_ns(self) -> float:
        view, gpu = self._view, self._view.gpu
        assert gpu
        tokens = (view.sums.tokens or 0) / view.steps
        kinds = group(view.entries, lambda entry: (entry.segment, entry.terms, entry.name))
        entries = (
            Entry(view.phase, segment, None, terms, name, 0, own) for (segment, terms, name), own in kinds.items()
        )
        return sum(launch_ns(demand_of(entry, view.traits, tokens), gpu) for entry in entries)
