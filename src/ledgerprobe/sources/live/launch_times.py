"""Gives launches their time, from the steps that `--kernel-timing` timed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures
from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import Observation
from ledgerprobe.store.records.step import Phase
from ledgerprobe.store.records.timed_sums import LaunchTime, TimedRuns, TimedTotals
from ledgerprobe.store.records.totals import Tally

UNCLAIMED = "unclaimed > "  # and a kernel's name
_Rate = tuple[LaunchTime, int, float, float]  # with the runs, bytes and FLOPs that it sums


class PassTimes:
    """The times of the model's passes, in some timed steps."""

    def __init__(
        self,
        log: RankLog,
        timed: TimedTotals,
        sequence_of: Callable[[Observation], Hashable],
        figures_of: Callable[[TimedRuns], Sequence[Figures]],
    ) -> None:
        """`sequence_of` is equal for passes that launch the same, and `figures_of` has an item for each launch."""
        self._sequence_of, self._figures_of = sequence_of, figures_of
        self._alike: dict[Hashable, dict[int | None, list[TimedRuns]]] = defaultdict(lambda: defaultdict(list))
        self._rates: dict[Hashable, list[_Rate]] = {}
        for runs in timed.runs if has_times(log) else ():
            if (observation := log.observations[runs.observation]).size:
                self._alike[runs.tally.phase, sequence_of(observation)][runs.tally.key].append(runs)

    def has(self, phase: Phase, example: Observation) -> bool:
        return bool(self._alike) and (phase, self._sequence_of(example)) in self._alike

    def added_to(
        self, launches: list[Figures], part: tuple[Phase, int, int | None], tally: Tally, example: Observation
    ) -> list[Figures]:
        """Measured if all the part's runs were timed, and else at the rate of its path's, or of the nearest path's."""
        phase, path, observation = part
        by_path = self._alike[phase, self._sequence_of(example)]
        own = [runs for runs in by_path.get(path, ()) if runs.tally.observation == observation]
        is_all_timed = sum(runs.runs for runs in own) == tally.count
        tokens = tally.padded_tokens / tally.count
        nearest = by_path.get(path) or min(by_path.values(), key=lambda pool: abs(_mean_tokens(pool) - tokens))
        if id(nearest) not in self._rates:
            self._rates[id(nearest)] = self._rates_of(nearest)
        by_tokens = tokens / _mean_tokens(nearest)
        timed = []
        for index, (figures, (time, runs, moved, flops)) in enumerate(
            zip(launches, self._rates[id(nearest)], strict=True)
        ):
            measured, count = sum_of(each.time_of(index) for each in own) if is_all_timed else (time, 0)
            if count == tally.count:
                figures = with_time(figures, measured, "measured")
            elif runs:
                # A decode step waits for its bytes, and a prompt for its arithmetic.
                work, timed_work = (figures.bytes, moved) if phase == "decode" else (figures.get("flops"), flops)
                scale = work / timed_work if work and timed_work else by_tokens * tally.count / runs
                figures = with_time(figures, time, "estimated", scale)
            timed.append(figures)
        return timed

    def _rates_of(self, pool: list[TimedRuns]) -> list[_Rate]:
        rates = []
        for index, launches in enumerate(zip(*map(self._figures_of, pool), strict=True)):
            times, moved, flops = [runs.time_of(index) for runs in pool], 0.0, 0.0
            for figures, runs, (_, known) in zip(launches, pool, times, strict=True):
                moved += (figures.bytes or 0) * known / runs.runs
                flops += (figures.get("flops") or 0) * known / runs.runs
            rates.append((*sum_of(times), moved, flops))
        return rates


def has_times(log: RankLog) -> bool:
    return not log.worker.emulated


def sum_of(times: Iterable[tuple[LaunchTime, int]]) -> tuple[LaunchTime, int]:
    """Each comes with the number of runs that it sums."""
    kernel_ns = copy_ns = waiting_ns = 0.0
    runs = 0
    for (kernel, copy, waiting), count in times:
        kernel_ns, copy_ns, waiting_ns, runs = kernel_ns + kernel, copy_ns + copy, waiting_ns + waiting, runs + count
    return LaunchTime(kernel_ns, copy_ns, waiting_ns), runs


def with_time(figures: Figures, time: LaunchTime, basis: str, scale: float = 1) -> Figures:
    timed = figures.times(1)
    timed.values["device_ns"], timed.values["copy_ns"], timed.values["waiting_ns"] = (round(ns * scale) for ns in time)
    timed.basis["device_ns"] = basis
    return timed


def unclaimed_entries(log: RankLog, timed: TimedTotals, phase: Phase, steps: int) -> Iterator[Entry]:
    """In so many steps, of which the timed ones are a sample. Nothing tells of their bytes."""
    for position, work in enumerate(work for work in timed.unclaimed if work.phase == phase):
        scale = steps / timed.steps.phases[phase].count
        figures = Figures(
            {"kernels": round(work.kernels * scale), "copies": round(work.copies * scale)},
            {"kernels": "kernels" if scale == 1 else "estimated"},
            {*BYTE_COLUMNS, "flops"},
        )
        if has_times(log):
            time = LaunchTime(work.kernel_ns, work.copy_ns)
            figures = with_time(figures, time, "measured" if scale == 1 else "estimated", scale)
        yield Entry(phase, "input_prep", None, ("other",), UNCLAIMED + function_name(work.name), position, figures)


def _mean_tokens(pool: list[TimedRuns]) -> float:
    return sum(runs.tally.sums[2] for runs in pool) / sum(runs.runs for runs in pool)
