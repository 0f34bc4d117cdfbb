"""What a run's own steps achieved, against the ceiling of their own size and device."""

from ledgerprobe.analysis.capacity.demands import EngineTraits
from ledgerprobe.analysis.findings.bound import floors_ns
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.rooflines import terms_above_peak
from ledgerprobe.analysis.results.budget import Achieved
from ledgerprobe.hardware.gpus import Gpu
from ledgerprobe.ledger.entries import knows_bytes, time_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, total


def achieved_by(view: PhaseView, gpu: Gpu | None, traits: EngineTraits) -> tuple[Achieved, list[str]] | None:
    """With its warnings. None unless a real device timed the steps."""
    sums, timeline, warnings = view.sums, view.rank.timeline, []
    steps, time, entries = view.steps, view.steps_on_device_ns or view.kernel_ns, view.entries
    tokens, requests, context = sums.tokens, sums.requests, sums.context_tokens
    # Observing slows a step, so the median of the latest others, at the commonest batch size, stands for the phase.
    by_batch = timeline.recent_decodes().values() if timeline and view.phase == "decode" else ()
    usual = max(([step for step in latest if step.device_ns] for latest in by_batch), key=len, default=[])
    if timeline and usual and not view.device_ns:
        step = sorted(usual, key=lambda step: step.device_ns or 0)[len(usual) // 2]
        steps, time, entries = 1, step.device_ns or 0, timeline.one_step(step.stored)[1]
        tokens, requests, context = step.batch.tokens, step.batch.requests, step.batch.context_tokens
    elif sums.observed_ns and sums.device_time_ns and not view.device_ns:
        warnings.append("the achieved time is a mean that takes in observed steps, which are slower")
    if not time or view.rank.worker.emulated:
        return None
    if view.unsettling_stall_ns:
        warnings.append("the run has only a few steps beside a stall, so what it achieved is not a steady state")
    # A term above the GPU's peak was cached or is overcounted, so the bytes' rate is that of the others.
    if above := terms_above_peak(entries, gpu):
        terms = ", ".join(map("+".join, above))
        warnings.append(f"the achieved figures leave out {terms}, whose bytes are above the GPU's peak")
    kept_time = time - time_of(entry for entry in entries if entry.terms in above)
    entries = [entry for entry in entries if entry.terms not in above and 2 * kept_time >= time]
    floor = floors_ns(entries, gpu, traits).get("bandwidth")
    moved = total(entries).bytes if knows_bytes(entries) else None
    if floor and view.whole.partial.intersection(BYTE_COLUMNS):
        warnings.append("some of the run's own bytes are unknown, so its share of the ceiling is a lower bound")
    achieved = Achieved(
        requests=requests and requests / steps,
        context=context / requests if context and requests else None,
        step_ns=round(time / steps),
        tokens_per_second=tokens and 1e9 * tokens / time,
        bytes_per_second=moved and 1e9 * moved / kept_time,
        ceiling_tokens_per_second=1e9 * tokens / time * kept_time / floor if tokens and floor else None,
        share_of_ceiling=floor and floor / kept_time,
    )
    return achieved, warnings
