"""What the GPUs' own counters showed while the ranks served."""

from typing import Annotated

from msgspec import Struct, field

from ledgerprobe.analysis.results import about, one_of
from ledgerprobe.ledger.figures import BASES

_Bases = Annotated[dict[str, Annotated[str, one_of(*BASES)]], about("For each figure that is known.")]


class GpuUse(Struct):
    """One GPU, from its ranks' first step to their last, idle time included, whatever --phase and --layer say.

    The measured figures are the whole device's, other processes included. Null is unknown.
    """

    uuid: str
    ranks: list[int]
    time_ns: Annotated[int | None, about("The time that the figures are for.")] = None
    dram_bytes_per_second: Annotated[float | None, about("DRAM utilisation times the memory's peak.")] = None
    ledger_bytes_per_second: Annotated[float | None, about("Its ranks' logical bytes over the same time.")] = None
    watts: float | None = None
    basis: _Bases = field(default_factory=dict)
    partial: Annotated[list[str], about("Figures that lack some launches.")] = field(default_factory=list)
    why_unknown: str | None = None


class EngineEnergy(Struct):
    """The energy of one engine's whole GPUs, for each token that its steps computed, prompts' tokens included."""

    ranks: list[int]
    joules_per_token: float | None
    basis: _Bases
    why_unknown: str | None


class GpuCounters(Struct):
    """Both lists are empty unless the ranks ran under the probe on real GPUs, and with --timed."""

    gpus: list[GpuUse] = field(default_factory=list)
    engines: list[EngineEnergy] = field(default_factory=list)
