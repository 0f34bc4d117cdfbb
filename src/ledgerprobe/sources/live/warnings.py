"""What to beware of in a live rank's ledger."""

from collections.abc import Iterator, Sequence

from ledgerprobe.hardware.gpus import GIB, find_gpu
from ledgerprobe.ledger.figures import Entry, total
from ledgerprobe.ledger.ledger import LayerWeights, Memory
from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.store.reader import RankLog

_OTHER_SHARE_TO_WARN = 0.01


def probe_warnings(log: RankLog) -> Iterator[str]:
    if log.overhead and log.overhead.dropped_steps:
        yield f"{log.overhead.dropped_steps:,} steps are missing, as the disk took nothing for a while"
    if log.overhead and log.overhead.skipped_observations:
        skipped = log.overhead.skipped_observations
        yield f"to keep its cost down the probe left {skipped:,} segment runs unobserved, and they are estimated"
    if log.overhead and log.overhead.estimated_steps:
        some = f"{log.overhead.estimated_steps:,} of {log.step_count:,} steps"
        yield f"to stay within --max-overhead the probe took only the sizes of {some}, so figures are estimated"
    if log.startup and log.startup.cache and log.startup.cache.failed_saves:
        yield "the engine failed to save its compiled model, so the next start will compile again"
    if log.startup and (late_graphs := sum(not graph.during_startup for graph in log.graphs)):
        yield f"the engine captured graphs while serving ({late_graphs}); their trial passes are in no step's figures"
    if log.late_compiles:
        names = ", ".join(dict.fromkeys(late.function or "unnamed" for late in log.late_compiles))
        yield f"compiling while serving took {sum(late.wall_ns for late in log.late_compiles) / 1e9:.1f} s: {names}"


def timing_warnings(log: RankLog) -> Iterator[str]:
    timed = log.timed
    yield from timed.warnings
    if timed.lost_windows:
        yield (
            f"{timed.lost_windows:,} timed steps were not kept, as nothing summed them; "
            "start the engine with `ledgerprobe run`, or follow its run with `ledgerprobe export --follow`"
        )
    if timed.damaged_records:
        yield f"damaged sums of timed steps were skipped ({timed.damaged_records})"
    if missed := sum(sum(runs.missed) for runs in timed.totals.runs):
        programs = ((runs, log.programs[log.observations[runs.observation].program]) for runs in timed.totals.runs)
        launches = sum(runs.runs * len(program.launches) for runs, program in programs)
        yield f"{missed:,} of {launches:,} timed launches were not found in their traces, so have no measured time"
    if unclaimed := [work for work in timed.totals.unclaimed if work.kernels]:
        commonest = function_name(max(unclaimed, key=lambda work: work.kernels).name)[:80]
        yield (
            f"the timed steps ran {sum(work.kernels for work in unclaimed):,} kernels that no launch claims, such as "
            f"{commonest}; `--by kernel` lists them under `other`"
        )


def weight_warnings(weights: Sequence[LayerWeights]) -> Iterator[str]:
    hidden = [name for layer in weights for name in layer.unseen]
    if hidden:
        more = f" and {len(hidden) - 1} more" if len(hidden) > 1 else ""
        yield f"some parameters were not seen being read, so are unused or missing here: {hidden[0]}{more}"


def size_warnings(device: str, scaled: Memory | None) -> Iterator[str]:
    """A few layers start on a GPU that the whole model would not fit."""
    gpu = find_gpu(device)
    if gpu and gpu.memory_bytes and scaled and scaled.weight_bytes > gpu.memory_bytes:
        weights = f"{scaled.weight_bytes / GIB:,.0f} GiB"
        yield f"the whole model's weights take {weights} here, which one {gpu.name} cannot hold"


def term_warnings(entries: Sequence[Entry]) -> Iterator[str]:
    other = total(entry for entry in entries if entry.terms == ("other",)).bytes
    share = other / (total(entries).bytes or other) if other else 0
    if share >= _OTHER_SHARE_TO_WARN:
        yield f"{share:.0%} of bytes have no known term; `--by kernel` lists them under `other`"
