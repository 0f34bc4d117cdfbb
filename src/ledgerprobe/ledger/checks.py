"""What must be true of any model's ledger, and what a ledger says of each such check.

A source marks the launches that fail one with a `Doubt`, which makes their figures unknown or partial.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ledgerprobe.ledger.figures import Doubt, Entry, Figures
from ledgerprobe.ledger.steps import PhaseSums
from ledgerprobe.store.records.step import Phase

CHECKS = {
    "weights": "each layer's weights are read once in a pass, or by the routed share",
    "flops": "the products' FLOPs agree with their weights and the tokens",
    "layers": "the layers are the model's own, each uses its cache, and nothing else is in them",
    "cache": "no step reads more cache than its requests hold",
    "passes": "each pass that ran was counted",
    "speed": "no bytes move faster than the GPU's memory allows",
    "device": "the emulated GPU refused no work",
}
_LARGEST_L2_BYTES = 256 << 20  # of any GPU. So much of a step's traffic need not reach its memory.
_ROUNDING = 1.05
_DETAILS_GIVEN = 2


class Check(NamedTuple):
    name: str
    holds: bool
    phase: Phase
    detail: str

    @property
    def in_words(self) -> str:
        return f"the check `{self.name}` fails in {self.phase}: {self.detail}"


def checks_of(entries: Iterable[Entry], phases: Iterable[Phase], names: Sequence[str]) -> list[Check]:
    """`names` are the checks that could have failed."""
    found: dict[tuple[Phase, str], dict[str, set[int | None]]] = defaultdict(lambda: defaultdict(set))
    for entry in entries:
        for doubt in entry.figures.doubts:
            found[entry.phase, doubt.check][doubt.detail].add(None if doubt.is_of_the_step else entry.layer)
    checks = []
    for phase in phases:
        for name in CHECKS:
            if failures := found.get((phase, name)):
                checks.append(Check(name, False, phase, _in_words(failures)))
            elif name in names:
                checks.append(Check(name, True, phase, CHECKS[name]))
    return checks


def too_fast(whole: Figures, sums: PhaseSums, time_ns: float, peak: float, shares_prefixes: bool) -> Doubt | None:
    """Activations may stay in L2, and so may a prefix that requests share, so only the rest must come from memory."""
    steps = sums.steps or 1
    weights = (whole.get("weight_bytes") or 0) - whole.weight_spread[0]
    sharing = (sums.requests or steps) / steps if shares_prefixes else 1
    caches = (whole.get("kv_bytes") or 0) / sharing
    most = _ROUNDING * peak * time_ns / 1e9 + steps * _LARGEST_L2_BYTES
    if weights + caches <= most:
        return None
    rate = f"{(weights + caches) / time_ns:,.0f} GB/s, and the GPU's peak is {peak / 1e9:,.0f}"
    columns = ("weight_bytes", "kv_bytes") if weights > most else ("kv_bytes",)
    return Doubt("speed", f"weights and cache would move at {rate}", columns, is_of_the_step=True)


def doubted(figures: Figures, doubt: Doubt) -> Figures:
    """A copy, as ledgers share their figures. Those that have none of the doubted columns are left alone."""
    if not any(map(figures.get, doubt.columns)):
        return figures
    figures = figures.times(1)
    figures.doubt(doubt)
    return figures


def with_doubt(entries: Iterable[Entry], phase: Phase, doubt: Doubt) -> list[Entry]:
    return [each._replace(figures=doubted(each.figures, doubt)) if each.phase == phase else each for each in entries]


def _in_words(failures: dict[str, set[int | None]]) -> str:
    parts = []
    for detail, layers in sorted(failures.items())[:_DETAILS_GIVEN]:
        numbers = [layer for layer in layers if layer is not None]
        parts.append(detail if None in layers else f"in {layers_named(numbers)}, {detail}")
    more = len(failures) - _DETAILS_GIVEN
    return "; ".join(parts + [f"and {more} more"] * (more > 0))


def layers_named(layers: Iterable[int], most_ranges: int = 4) -> str:
    numbers = sorted(layers)
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    listed = ", ".join(spans[:most_ranges]) + (" and more" if len(spans) > most_ranges else "")
    return f"layers {listed}" if len(numbers) > 1 else f"layer {listed}"
