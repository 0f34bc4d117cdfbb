"""Holds each term's operand bytes against the DRAM bytes that Nsight Compute measures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from gpu_check import BATCHES, TASKS
from ledgerprobe.doctor.accuracy import DRAM_OVER_OPERANDS, MOVES_NO_BYTES, recorded
from ledgerprobe.doctor.dram_counters import NoCounters, measure_dram
from ledgerprobe.doctor.trials import Check, Python, TaskFailed, check
from ledgerprobe.ledger.entries import launches_of
from ledgerprobe.ledger.figures import Entry, group
from ledgerprobe.render.text import scaled
from ledgerprobe.sources.trace.nsight.ncu import Measurement

_FEWEST_BYTES_JUDGED = 10**6  # Below that, a kernel's own code and constants are much of what it reads.


def check_term_bytes(python: Python, directory: Path, is_emulated: bool) -> Iterator[Check]:
    python.run_task("term-ledgers", directory / "ledgers", module=TASKS)
    steps = {batch: launches_in_order(directory / f"ledgers/batch-{batch}") for batch in BATCHES}
    if is_emulated:
        yield Check("bytes by term", "skipped", f"the ledgers were recorded, but {MOVES_NO_BYTES}")
        return
    try:
        kernels = measure_dram(lambda own, ncu: python.run_task("term-counters", own, (), ncu, TASKS), directory)
    except NoCounters as error:
        yield Check("bytes by term", "skipped", str(error))
        return
    yield from against_ncu(steps, kernels)


def launches_in_order(run: Path) -> list[Entry]:
    """Those of one timed step."""
    timeline = recorded(run, only_timed=True).ranks[0].timeline
    if not (timeline and timeline.held_steps()):
        raise TaskFailed("no step was timed, so kernels cannot be given their terms")
    return timeline.one_step(timeline.held_steps()[0].stored)[1]


def against_ncu(steps: dict[int, list[Entry]], kernels: Sequence[Measurement]) -> Iterator[Check]:
    """Both have the same kernels in the same order, batch after batch."""
    expected = sum(map(launches_of, steps.values()))
    if expected != len(kernels):
        yield Check("bytes by term", "failed", f"the ledgers have {expected} kernels, and ncu saw {len(kernels)}")
        return
    in_order = iter(kernels)
    for batch, entries in steps.items():
        measured: Counter[tuple[str, ...]] = Counter()
        of_kernels = [entry for entry in entries if entry.figures.get("kernels")]  # ncu does not see copies.
        for entry in of_kernels:
            own = islice(in_order, entry.figures.get("kernels"))
            measured[entry.terms] += sum(kernel.dram_bytes or 0 for kernel in own)
        for terms, figures in group(of_kernels, lambda entry: entry.terms).items():
            stored = (figures.get("weight_bytes") or 0) + (figures.get("kv_bytes") or 0)
            yield _check_term(f"batch {batch}", "+".join(terms), figures.bytes or 0, stored, measured[terms])


def _check_term(name: str, terms: str, operands: int, stored: int, measured: int) -> Check:
    """Weights and caches must come from DRAM, while activations may stay in the GPU's cache."""
    detail = f"{terms}: {scaled(operands, 'B')} from operands, {scaled(measured, 'B')} measured by ncu"
    figures = {"terms": terms, "operand_bytes": operands, "weight_and_kv_bytes": stored, "dram_bytes": measured}
    # What a kernel writes to the KV cache may stay in the GPU's cache too.
    if stored < max(operands / 2, _FEWEST_BYTES_JUDGED) or "kv_write" in terms:
        return Check(name, "measured", detail, figures)
    low, high = DRAM_OVER_OPERANDS
    return check(name, low * stored <= measured <= high * operands, detail, figures)
