"""What one step of a given size costs on a given GPU, and whether it fits there."""

from typing import Literal

from ledgerprobe.analysis.capacity.demands import demand_of
from ledgerprobe.analysis.capacity.machine import Machine
from ledgerprobe.analysis.capacity.replica import Replica
from ledgerprobe.analysis.findings.bound import floors_ns
from ledgerprobe.analysis.results import budget as results
from ledgerprobe.hardware.launch_time import launch_ns
from ledgerprobe.ledger.entries import knows_bytes, launches_of
from ledgerprobe.ledger.figures import total
from ledgerprobe.ledger.steps import Shape


class Budget:
    def __init__(self, replica: Replica, shape: Shape, machine: Machine, dp: int, is_in_doubt: bool = False) -> None:
        """`dp` counts the copies of attention over all replicas. A ledger is in doubt if it failed a check."""
        self.replica, self.shape, self.machine, self.dp = replica, shape, machine, dp
        gpu, speculation, self.parallelism = machine.gpu, replica.speculation, replica.traits.parallelism
        self.replicas = dp // self.parallelism.groups
        self.ranks = self.replicas * self.parallelism.ranks
        self.tokens = speculation.tokens_in(shape)
        # Drafts that are rejected go through the model, but gain nothing.
        self.gained_tokens = shape.batch * speculation.tokens_per_step if shape.phase == "decode" else self.tokens
        self.entries = [entry._replace(figures=entry.figures.times(1)) for entry in replica.entries(shape)]
        self.knows_bytes = knows_bytes(self.entries) and not is_in_doubt
        self.floors_ns = floors_ns(self.entries, gpu, replica.traits) if self.knows_bytes else {}
        self.time = None
        if gpu and gpu.bytes_per_second and replica.work(shape):
            self.time = replica.step_time(shape, machine)
            for entry in self.entries:
                ns = launch_ns(demand_of(entry, replica.traits, self.tokens), gpu) * self.time.calibrated_by
                entry.figures.values["device_ns"], entry.figures.basis["device_ns"] = round(ns), "predicted"
        self.whole = total(self.entries)

    def summary(self) -> results.BudgetSummary:
        """It lacks what only a config or only a run can say."""
        machine, parallelism, moved = self.machine, self.parallelism, self.whole.bytes
        bandwidth_ns, compute_ns = self.floors_ns.get("bandwidth"), self.floors_ns.get("compute")
        whose: Literal["replica", "rank", "attention group"] = "replica"
        if parallelism.groups > 1:
            whose = "rank" if parallelism.tp == 1 else "attention group"
        return results.BudgetSummary(
            **self.shape._asdict(),
            fusion=None,
            ranks=self.ranks,
            parameters=None,
            gpu=results.GpuPeaks(**machine.gpu._asdict()) if machine.gpu else None,
            bytes_per_token=moved / self.gained_tokens if moved and self.knows_bytes else None,
            bandwidth_ns=round(bandwidth_ns) if bandwidth_ns else None,
            compute_ns=round(compute_ns) if compute_ns else None,
            ceiling_tokens_per_second=1e9 * self.gained_tokens / bandwidth_ns if bandwidth_ns else None,
            ceiling_is_for=whose,
            launch_ns=machine.launch_ns,
            without_graphs=self._launch_cost(self.whole.get("kernels")),
            with_graphs=self._launch_cost(self._launches_with_graphs()),
            memory=self.replica.fit(self.shape.batch, self.shape.context, machine),
            fusion_levels={},
            achieved=None,
            achieved_on=None,
            layout=results.BudgetLayout(
                parallelism.tp, parallelism.ep, self.dp, parallelism.pp, self.replicas, parallelism.ranks, stage=None
            ),
            speculation=self.replica.speculation.as_result(),
            predicted_step_ns=round(parallelism.pp * self.time.ns) if self.time else None,
            prediction=self._prediction(),
            tokens_per_second=results.TokensPerSecond(self.rates(bandwidth_ns), self.rates(self.time and self.time.ns)),
        )

    def rates(self, stage_ns: float | None) -> results.TokenRates | None:
        if not (stage_ns and self.machine.gpu):
            return None
        own, parallelism = 1e9 * self.gained_tokens / stage_ns, self.parallelism
        request, replica = own / (self.shape.batch * parallelism.pp), own * parallelism.groups
        rank = replica / parallelism.ranks
        return results.TokenRates(request, rank, replica, rank * self.machine.gpu.node_gpus, rank * self.ranks)

    def _prediction(self) -> results.Prediction | None:
        if not (time := self.time):
            return None
        plain_ns = round(self.parallelism.pp * self.replica.step_time(self.shape, self.machine, calibrates=False).ns)
        calibration = self.replica.calibration(self.shape.phase, self.machine)
        return results.Prediction("predicted", results.EXPECTED_ERROR, plain_ns, time.bound, time.shares, calibration)

    def _launches_with_graphs(self) -> int:
        """The engine's own graphs if it used any, and otherwise one for the whole forward pass."""
        if self.whole.get("graph_kernels") and (own := self.whole.get("host_launches")):
            return own
        return 1 + launches_of(entry for entry in self.entries if entry.segment != "forward")

    def _launch_cost(self, launches: int | None) -> results.LaunchCost:
        """The host launches while the device works, so it bounds the step only if it takes longer."""
        host_ns = launches and round(launches * self.machine.launch_ns)
        if not self.time:
            return results.LaunchCost(launches, host_ns, "unknown")
        bound = "launch" if (host_ns or 0) > self.time.device_ns else self.time._replace(host_ns=0).bound
        return results.LaunchCost(launches, host_ns, bound)
