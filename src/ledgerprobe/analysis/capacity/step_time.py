"""A step's predicted time: the sum over its launches, unless the host takes longer to launch them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ledgerprobe.analysis.capacity.demands import EngineTraits, demand_of
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.results import Terms
from ledgerprobe.analysis.results.budget import Calibration, Cause
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.hardware.launch_time import ROOFLINE, Demand, launch_ns, launch_parts
from ledgerprobe.ledger.entries import knows_bytes
from ledgerprobe.ledger.figures import Entry

_HOST_BOUND_FROM = 1 / 3  # of a step that the GPU spends idle


class StageWork(NamedTuple):
    """What one rank launches in a step."""

    demands: Counter[tuple[Terms, Demand]]  # with how often each is made
    host_launches: float

    @staticmethod
    def of(entries: Iterable[Entry], traits: EngineTraits, tokens: float, host: float) -> "StageWork":
        return StageWork(Counter((entry.terms, demand_of(entry, traits, tokens)) for entry in entries), host)


class StageTime(NamedTuple):
    device_ns: float
    host_ns: float
    spent: dict[tuple[Terms, Cause], float]  # the device's time, before any calibration

    @property
    def ns(self) -> float:
        """The host launches while the device works."""
        return max(self.device_ns, self.host_ns)

    @property
    def calibrated_by(self) -> float:
        return self.device_ns / sum(self.spent.values())

    @property
    def shares(self) -> dict[Cause, float]:
        """What the step's time goes to, the largest share first."""
        shares: dict[Cause, float] = dict.fromkeys(("bandwidth", "compute", "launch", "interconnect"), 0.0)
        scale = self.calibrated_by / self.ns
        for (_, cause), ns in self.spent.items():
            shares[cause] += scale * ns
        shares["host"] = 1 - self.device_ns / self.ns
        return dict(sorted(shares.items(), key=lambda share: -share[1]))

    @property
    def bound(self) -> Cause:
        return next(iter(self.shares))


def stage_time(work: StageWork, machine: Machine, calibration: Calibration | None = None) -> StageTime:
    gpu, demands = machine.gpu, work.demands.items()
    assert gpu
    spent: dict[tuple[Terms, Cause], float] = defaultdict(float)
    for (terms, demand), count in demands:
        floor, rest, resource = launch_parts(demand, gpu)
        spent[terms, "interconnect" if demand.kind == "collective" else "launch"] += count * floor
        spent[terms, resource] += count * rest
    device = sum(spent.values())
    if calibration is None:
        return StageTime(device, work.host_launches * machine.launch_ns, spent)
    # A run may beat the model at its own size, but no size beats the peaks.
    least = sum(count * launch_ns(demand, gpu, ROOFLINE) for (_, demand), count in demands)
    host = work.host_launches * (calibration.launch_ns or machine.launch_ns)
    return StageTime(max(device * calibration.device_factor, least), host, spent)


def calibration_of(view: PhaseView, traits: EngineTraits, machine: Machine) -> Calibration | None:
    """None unless a real GPU timed whole steps whose bytes are known."""
    sums, worker = view.sums, view.rank.worker
    is_timed = view.device_ns and sums.steps and not worker.emulated and worker.device != "cpu"
    if not (is_timed and knows_bytes(view.entries)) or traits.parallelism.pp > 1:
        return None
    host = view.whole.get("host_launches") or 0
    work = StageWork.of(view.entries, traits, (sums.tokens or 0) / view.steps, host)
    predicted = stage_time(work, machine)
    idle = sums.idle_ns or view.idle_between_steps_ns or 0
    times = view.device_ns / view.steps, predicted.ns / view.steps
    is_host_bound = idle >= _HOST_BOUND_FROM * view.device_ns
    # A profiler slows each launch of an eager or piecewise step, so the GPU's waits say nothing of the host's cost.
    in_layers = sum(entry.figures.get("host_launches") or 0 for entry in view.entries if entry.layer is not None)
    is_slowed = view.rank.timeline and view.rank.timeline.under_profiler and in_layers > view.steps
    if is_slowed and is_host_bound and traits.parallelism.ranks > 1:
        return None  # Its collectives' times are also waits, for the other ranks' hosts.
    if is_slowed or (host and is_host_bound):
        launch = None if is_slowed else view.device_ns / host
        return Calibration(*times, (view.device_ns - idle) / predicted.device_ns, launch)
    launch = view.device_ns / host if predicted.host_ns > view.device_ns else None  # the host was quicker than assumed
    return Calibration(*times, view.device_ns / predicted.device_ns, launch)


def caveats(stages: Sequence[StageWork], gpu: Gpu) -> list[str]:
    """Where the time is less sure than its expected error says."""
    demands = [demand for work in stages for _, demand in work.demands]
    ranks = max((demand.ranks for demand in demands), default=1)
    link = gpu.link_bytes_per_second
    found = {
        "nothing was fitted on AMD's GPUs, where recorded steps took 1.6 to 2.2 times the uncalibrated time": (
            gpu.name.startswith("MI")
        ),
        f"{gpu.name} has no known peak for some of the arithmetic, whose time is left out; see --teraflops": any(
            demand.flops and not gpu.peak_flops(demand.bits) for demand in demands
        ),
        f"{gpu.name} has no known interconnect, so collectives take only their floor": ranks > 1 and not link,
        f"{gpu.name} exchanges over PCIe, whose all-reduces differ severalfold from host to host": (
            ranks > 1 and gpu.has_only_pcie
        ),
        "collectives between nodes are timed on an assumed network, and no measurement has checked them": (
            ranks > gpu.node_gpus
        ),
        f"{gpu.name} has no FP4 arithmetic, so FP4 products count as unpacked to 16 bits": (
            any(demand.bits == 4 for demand in demands) and bool(gpu.flops_per_second) and not gpu.fp4_flops_per_second
        ),
    }
    return [caveat for caveat, holds in found.items() if holds]
