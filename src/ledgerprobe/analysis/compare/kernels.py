"""Sets two ranks' kernels side by side: which were added, removed or changed, how, and with what effect.

There are three kinds of evidence. The compared steps have each launch's whole form and its figures. The forward passes
of the start-up have the other sizes' launches, and the captured graphs those that no step replayed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ledgerprobe.analysis.compare.coverage import figures_differ
from ledgerprobe.analysis.compare.kernel_forms import Aspect, Difference, Forms, differences_in_use, renaming
from ledgerprobe.analysis.compare.like_for_like import SameStep
from ledgerprobe.analysis.report.kernel_names import kernel_name
from ledgerprobe.ledger.entries import detail_of, launches_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures, in_term_order, total
from ledgerprobe.ledger.ledger import KernelUse, Ledger
from ledgerprobe.store.records.program import SEGMENT_TITLES, Segment, serving_graphs
from ledgerprobe.store.records.step import Phase

Status = Literal["added", "removed", "changed", "same", "not_compared"]
_Key = tuple[Segment | None, str]
_COUNTS = ("kernels", "copies")


class KernelInStep(NamedTuple):
    phase: Phase
    before: Figures
    after: Figures


class KernelComparison(NamedTuple):
    name: str
    segment: Segment | None  # None for one that only a captured graph shows
    status: Status
    terms: tuple[str, ...]
    launches: tuple[int, int]  # in a forward pass, in the whole of a summary, or else in one step
    symbols: tuple[tuple[str, ...], tuple[str, ...]]  # the whole names of its kernels
    callers: tuple[str | None, str | None]
    differences: tuple[Difference, ...]
    steps: list[KernelInStep]


@dataclass
class _Kernel:
    """What one run has under one name."""

    name: str
    uses: Counter[KernelUse] = field(default_factory=Counter)
    entries: dict[Phase, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    forms: dict[Phase, Forms] = field(default_factory=lambda: defaultdict(Forms))
    captured: Forms | None = None
    callers: Counter[str] = field(default_factory=Counter)

    @property
    def is_there(self) -> bool:
        return bool(self.uses or self.captured or any(self.entries.values()))

    @property
    def terms(self) -> set[str]:
        in_steps = {term for entries in self.entries.values() for entry in entries for term in entry.terms}
        return in_steps.union(*(use.terms for use in self.uses))

    @property
    def symbols(self) -> tuple[str, ...]:
        in_steps = [symbol for forms in self.forms.values() for symbol in forms.symbols]
        return tuple(dict.fromkeys(in_steps or (self.captured.symbols if self.captured else ())))


class KernelEvidence:
    def __init__(
        self, ledgers: Sequence[Ledger], uses: Sequence[Counter[KernelUse]], steps: Sequence[SameStep]
    ) -> None:
        self._steps = steps
        self._same_fingerprint = ledgers[0].fingerprint == ledgers[1].fingerprint
        self._are_summaries = any(ledger.summary for ledger in ledgers)
        self._code: Aspect = "block" if ledgers[0].launch_unit == "device kernels" else "code"
        self._sides: list[dict[_Key, _Kernel]] = [{}, {}]
        graphs = [serving_graphs(ledger.graphs or ()) for ledger in ledgers]
        # Graphs of other sizes have other grids, and more of them may be the only difference.
        sizes = [{name: own for name, own in side.settings.items() if "capture_size" in name} for side in ledgers]
        self._same_graph_sizes = sizes[0] == sizes[1]
        lists_kernels = all(own and own[0].new_kernels is not None for own in graphs)
        for side in (0, 1):
            for step in steps:
                self._add_step(side, step)
            for use, count in uses[side].items():
                self._kernel(side, "forward", use.name).uses[use] = count
        for side in (0, 1) if lists_kernels and not self._same_fingerprint else ():
            for captured in [kernel for graph in graphs[side] for kernel in graph.new_kernels or ()]:
                kernel = self._kernel(side, self._segment_of(captured.launch), captured.launch)
                kernel.captured = kernel.captured or Forms()
                kernel.captured.add_captured(captured)

    def comparisons(self) -> list[KernelComparison]:
        """Those that differ come first, in the order of a step."""
        before, after = self._sides
        renamed = self._renamed()
        compared = []
        for key in before | after:
            if key not in renamed.values():
                old, new = before.get(key, _Kernel(key[1])), after.get(renamed.get(key, key), _Kernel(key[1]))
                compared.append(self._compare(key[0], old, new))
        order = [*SEGMENT_TITLES, None]
        return sorted(compared, key=lambda own: (own.status == "same", order.index(own.segment)))

    def _kernel(self, side: int, segment: Segment | None, name: str) -> _Kernel:
        if (segment, name) not in self._sides[side]:
            self._sides[side][segment, name] = _Kernel(name)
        return self._sides[side][segment, name]

    def _segment_of(self, name: str) -> Segment | None:
        segments = [segment for side in self._sides for segment, own in side if own == name]
        return "forward" if "forward" in segments else next(iter(segments), None)

    def _add_step(self, side: int, step: SameStep) -> None:
        phase, described = step.shape.phase, set[int]()
        entries = step.launches[side]
        details = list(map(detail_of, entries))  # The list keeps their ids from being used again.
        for entry, detail in zip(entries, details, strict=True):
            kernel = self._kernel(side, entry.segment, detail.operator)
            kernel.entries[phase].append(entry)
            if id(detail) not in described:
                described.add(id(detail))
                kernel.forms[phase].add_launch(detail)
            line = detail.site.telling_line if detail.site else None
            if line and not line.is_generated:
                kernel.callers[f"{line.function} in {line.path}"] += 1

    def _renamed(self) -> dict[_Key, _Key]:
        """A kernel that goes by its whole name has a new one when its template arguments change."""
        lone: list[dict[_Key, list[_Key]]] = []
        for own, other in (self._sides, self._sides[::-1]):
            lone.append(defaultdict(list))
            for segment, name in own.keys() - other.keys():
                if "<" in name or name.startswith("_Z"):
                    lone[-1][segment, kernel_name(name)].append((segment, name))
        renamed = {}
        for function, old in lone[0].items():
            if len(old) == len(lone[1][function]) == 1:
                renamed[old[0]] = lone[1][function][0]
        return renamed

    def _compare(self, segment: Segment | None, old: _Kernel, new: _Kernel) -> KernelComparison:
        steps = []
        for step in self._steps:
            if segment in step.segments:
                steps.append(_in_step(step.shape.phase, old, new))
        differences: dict[Aspect, Difference] = {}
        for difference in self._differences(segment, old, new, steps):
            differences.setdefault(difference.aspect, difference)
        if len(differences) > 1:
            differences.pop("bytes", None)  # The others say why.

        status: Status = "changed" if differences else "same"
        if old.is_there != new.is_there and (differences or old.captured or new.captured):
            status, differences = "added" if new.is_there else "removed", {}
        launches = old.uses.total(), new.uses.total()
        if not any(launches):
            launches = _most_launches(old.entries.values()), _most_launches(new.entries.values())
        return KernelComparison(
            name=old.name,
            segment=segment,
            status=status,
            terms=in_term_order(old.terms | new.terms),
            launches=launches,
            symbols=(old.symbols, new.symbols),
            callers=(_caller(old, new), _caller(new, old)),
            differences=tuple(differences.values()),
            steps=steps,
        )

    def _differences(
        self, segment: Segment | None, old: _Kernel, new: _Kernel, steps: list[KernelInStep]
    ) -> list[Difference]:
        found = [renaming(old.name, new.name)] if old.name != new.name else []
        exact = {step.shape.phase for step in self._steps if segment not in step.estimated}
        for phase, before, after in [step for step in steps if step.phase in exact]:
            effects = list(_effects(before, after))
            forms = old.forms[phase].differences(new.forms[phase])
            # Where the figures and the fingerprint agree, only new code is a change. A grid may follow the data.
            found += [each for each in forms if effects or not self._same_fingerprint or each.aspect == "code"]
            found += effects
        in_use = list(differences_in_use(old.uses, new.uses, self._code))
        if self._are_summaries and old.uses and new.uses:  # How often a kernel ran follows the traffic.
            in_use = []
        elif not in_use and old.name == new.name and old.uses != new.uses:
            in_use = [Difference(self._code, None, None)]  # It has the same forms, in other numbers.
        found += in_use
        if old.captured and new.captured:
            captured = old.captured.differences(new.captured)
            found += [each for each in captured if self._same_graph_sizes or each.aspect == "code"]
        return found


def _in_step(phase: Phase, old: _Kernel, new: _Kernel) -> KernelInStep:
    """A run that lacks the kernel has none of whatever the other one knows of it."""
    before, after = (total(kernel.entries[phase]) for kernel in (old, new))
    nothing = Figures(dict.fromkeys((*before.values, *after.values) or (*_COUNTS, *BYTE_COLUMNS), 0))
    return KernelInStep(phase, before if old.entries[phase] else nothing, after if new.entries[phase] else nothing)


def _effects(before: Figures, after: Figures) -> Iterable[Difference]:
    if any(figures_differ(before, after, column) for column in _COUNTS):
        counts = [sum(side.get(column) or 0 for column in _COUNTS) for side in (before, after)]
        yield Difference("launches", f"{counts[0]:,}", f"{counts[1]:,}")
    elif any(figures_differ(before, after, column) for column in BYTE_COLUMNS):
        yield Difference("bytes", f"{before.bytes or 0:,}", f"{after.bytes or 0:,}")


def _most_launches(steps: Iterable[list[Entry]]) -> int:
    return max(map(launches_of, steps), default=0)


def _caller(own: _Kernel, other: _Kernel) -> str | None:
    """The function that launches it more often than in the other run, or else the only one. Lines move, so none is."""
    callers = (own.callers - other.callers if other.callers else None) or own.callers
    return next(iter(callers)) if len(callers) == 1 else None
