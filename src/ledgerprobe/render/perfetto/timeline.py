"""Lays a report's steps, layers and kernels out on Perfetto's tracks. Only a measured time becomes a length."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TextIO

from ledgerprobe.analysis.results.steps import RankTraceResult, Step, TracedStep, TraceResult
from ledgerprobe.ledger.entries import time_of
from ledgerprobe.ledger.figures import COLUMNS, Entry, Figures, total
from ledgerprobe.render.perfetto.tracks import Arguments, Lanes, TraceWriter
from ledgerprobe.render.tables.ranks import describe_worker
from ledgerprobe.render.tables.steps import clock_words, time_notes
from ledgerprobe.render.text import plural

_SIZES = ("tokens", "requests")
_COUNTERS = {"weight_bytes": "weight", "activation_bytes": "activation", "kv_bytes": "KV", "dram_bytes": "DRAM"}
_BASES = {"operands": "derived from operands", "config": "from the config"}
_Layer = tuple[str, list[Entry]]


def write_trace(trace: TraceResult, file: TextIO) -> list[str]:
    """Returns what was left out, which the trace says too."""
    writer, left_out = TraceWriter(file), []
    for rank in trace.ranks:
        _RankTracks(writer, rank, trace.layer).write()
        left_out += [f"rank {rank.worker.rank}: {line}" for line in _left_out(rank)]
    notes = time_notes(trace.time)
    notes += {f"Emulated; not real: {rank.worker.not_real}" for rank in trace.ranks if rank.worker.not_real}
    notes += [*left_out, *(f"warning: {warning}" for warning in trace.warnings)]
    start_ns = min((rank.steps[0].step.start_ns for rank in trace.ranks if rank.steps), default=0)
    track = writer.track("notes", writer.group("notes"))
    for note in notes:
        writer.instant(track, start_ns, "note", note, {})
    writer.close()
    return left_out


def _left_out(rank: RankTraceResult) -> Iterator[str]:
    if rank.summed_steps > 0:
        yield f"the trace lacks {plural(rank.summed_steps, 'step')} that the run keeps only as totals"
    if rank.dropped_steps:
        yield f"to stay small, the trace lacks the oldest {plural(rank.dropped_steps, 'step')}"
    detailed = sum(step.launches is not None for step in rank.steps)
    if detailed < len(rank.steps):
        yield (
            f"to stay small, the trace has launches and bytes for {detailed:,} of its {len(rank.steps):,} steps: "
            "the slowest first, then an even sample; narrow it with --since, --until, --phase, --rank or --layer"
        )


class _RankTracks:
    def __init__(self, writer: TraceWriter, rank: RankTraceResult, layer: int | None) -> None:
        self._writer, self._rank, self._layer = writer, rank, layer
        self._group = group = writer.group(describe_worker(rank.worker, [rank.worker.rank]))
        self._steps = Lanes(writer, f"steps ({clock_words(rank.worker, rank.clock)})", group, 0)
        self._timed = Lanes(writer, "layers and kernels (measured lengths, set end to end)", group, 1)
        self._untimed_layers = Lanes(writer, "layers (order only, not timed)", group, 2)
        self._untimed_kernels = Lanes(writer, "kernels (order only, not timed)", group, 3)

    def write(self) -> None:
        sums: list[tuple[Step, Figures]] = []
        for traced in self._rank.steps:
            if traced.launches is None:
                self._write_step(traced, None)
                continue
            figures = total(traced.launches)
            sums.append((traced.step, figures))
            self._write_step(traced, figures)
            layers = [(name, list(members)) for name, members in groupby(traced.launches, _layer_name)]
            if any(map(_is_timed, traced.launches)):
                self._write_timed(traced.step, layers)
            elif layers:
                self._write_untimed(traced.step, layers)
        for column in _COUNTERS:
            name = self._counter_name(column, [figures for _, figures in sums])
            self._write_counter(name, [(step, figures.get(column)) for step, figures in sums])
        for size in _SIZES:
            self._write_counter(
                f"{size} in the step", [(own.step, getattr(own.step, size)) for own in self._rank.steps]
            )

    def _write_step(self, traced: TracedStep, figures: Figures | None) -> None:
        step, clock = traced.step, self._rank.clock
        start_ns, length_ns = step.extent(clock)
        name = f"{'fragment' if traced.is_fragment else 'step'} {step.phase}"
        arguments = {
            "time_basis": "measured" if length_ns else "not_measured",
            "host_ns": step.wall_ns if clock == "device" and self._rank.worker.source is None else None,
            **{size: getattr(step, size) for size in (*_SIZES, "context_tokens")},
            "in_graphs": step.in_graphs,
            "why_slow": "; ".join(cause.detail for cause in step.causes) or None,
        }
        if figures:
            arguments |= {"of_layer": self._layer, **_arguments(figures)}
        track = self._steps.free_between(start_ns, start_ns + (length_ns or 0))
        if length_ns:
            self._writer.begin(track, start_ns, "step", name, arguments)
            self._writer.end(track, start_ns + length_ns)
        else:
            self._writer.instant(track, start_ns, "step", name, arguments)

    def _write_timed(self, step: Step, layers: Sequence[_Layer]) -> None:
        """A run keeps each kernel's length but not its start, so they stand end to end from the step's start."""
        at_ns, _ = step.extent(self._rank.clock)
        length_ns = time_of(entry for _, entries in layers for entry in entries if _is_timed(entry))
        track = self._timed.free_between(at_ns, at_ns + length_ns)
        for name, entries in layers:
            is_timed = any(map(_is_timed, entries))
            if is_timed:
                basis = "duration" if all(map(_is_timed, entries)) else "partial_duration"
                self._writer.begin(track, at_ns, "layer", name, _of_layer(entries, basis))
            else:
                self._writer.instant(track, at_ns, "layer", name, _of_layer(entries, "not_measured"))
            for entry in entries:
                if _is_timed(entry):
                    self._writer.begin(track, at_ns, "kernel", entry.name, _of_kernel(entry, "duration"))
                    at_ns += time_of([entry])
                    self._writer.end(track, at_ns)
                else:
                    self._writer.instant(track, at_ns, "kernel", entry.name, _of_kernel(entry, "not_measured"))
            if is_timed:
                self._writer.end(track, at_ns)

    def _write_untimed(self, step: Step, layers: Sequence[_Layer]) -> None:
        """The marks have no length, so no sum of lengths counts them. They are spread out to be read in order."""
        start_ns, length_ns = step.extent(self._rank.clock)
        count, done = sum(len(entries) for _, entries in layers), 0
        of_layers = self._untimed_layers.free_between(start_ns, start_ns)
        of_kernels = self._untimed_kernels.free_between(start_ns, start_ns)
        for name, entries in layers:
            times = [start_ns + (length_ns or 0) * (done + at) // count for at in range(len(entries))]
            self._writer.instant(of_layers, times[0], "layer", name, _of_layer(entries, "not_measured"))
            for time_ns, entry in zip(times, entries, strict=True):
                self._writer.instant(of_kernels, time_ns, "kernel", entry.name, _of_kernel(entry, "not_measured"))
            done += len(entries)

    def _counter_name(self, column: str, sums: Sequence[Figures]) -> str:
        bases = sorted({figures.basis[column] for figures in sums if column in figures.basis})
        marks = [_BASES.get(basis, basis) for basis in bases]
        if not all(figures.is_whole(column) for figures in sums):
            marks.append("partial")
        if len(sums) < len(self._rank.steps):
            marks.append("sampled steps")
        name = f"{_COUNTERS[column]} bytes in {'the step' if self._layer is None else f'layer {self._layer}'}"
        return f"{name} ({', '.join(marks)})" if marks else name

    def _write_counter(self, name: str, samples: Sequence[tuple[Step, int | None]]) -> None:
        """A counter keeps its value, so only changes are written."""
        known = ((step.extent(self._rank.clock)[0], value) for step, value in samples if value is not None)
        for _, alike in groupby(known, lambda sample: sample[1]):
            self._writer.counter(self._group, name, *next(alike))


def _is_timed(entry: Entry) -> bool:
    return entry.figures.basis.get("device_ns") == "measured" and entry.figures.get("device_ns") is not None


def _layer_name(entry: Entry) -> str:
    if entry.layer is not None:
        return f"layer {entry.layer}"
    return entry.terms[0] if entry.segment == "forward" else entry.segment


def _of_layer(entries: Sequence[Entry], time_basis: str) -> Arguments:
    return {"time_basis": time_basis, "layer": entries[0].layer, **_arguments(total(entries))}


def _of_kernel(entry: Entry, time_basis: str) -> Arguments:
    return {"time_basis": time_basis, "layer": entry.layer, "terms": "+".join(entry.terms), **_arguments(entry.figures)}


def _arguments(figures: Figures) -> Arguments:
    """Columns are grouped by their basis, as in `basis_estimated: "weight_bytes flops"`."""
    arguments: dict[str, str | int | None] = {column: figures.get(column) for column in COLUMNS}
    for basis in dict.fromkeys(figures.basis.values()):
        arguments[f"basis_{basis}"] = " ".join(column for column, own in figures.basis.items() if own == basis)
    return arguments | {"partial": " ".join(sorted(figures.partial)) or None}
