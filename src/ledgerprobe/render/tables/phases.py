"""A phase's steps, its sample and its use of CUDA graphs, in words."""

from collections.abc import Iterator

from ledgerprobe.analysis.results.report import PhaseResult, RankResult
from ledgerprobe.analysis.results.steps import StepSums
from ledgerprobe.ledger.figures import BYTE_COLUMNS
from ledgerprobe.render.text import UNKNOWN, count, duration, plural

_FEWEST_FOR_PERCENTILES = 5


def describe_phase(rank: RankResult, phase: PhaseResult) -> list[str]:
    lines = [_describe_steps(phase.sums)]
    spread = phase.sums.step_ns
    if spread and spread.steps >= _FEWEST_FOR_PERCENTILES:
        times = [f"{name} {duration(getattr(spread, name))}" for name in ("p50", "p90", "p99", "max")]
        lines.append(f"step time on the {spread.clock}: {', '.join(times)}")
    slowing = describe_slowing(phase.sums)
    if slowing:
        lines += [slowing, *_describe_sample(phase)]
    if phase.launches.graph_steps or rank.rank.device != "cpu":
        lines += _describe_graphs(phase)
    timed = phase.launches.device_time
    if timed:
        idle = f", then idle {duration(timed.idle_ns / timed.gaps)}" if timed.gaps else ""
        lines.append(
            f"device: {duration(timed.device_ns / timed.steps)} a step{idle}; it hid "
            f"{duration(timed.hidden_ns / timed.steps)} of the host's {duration(timed.host_ns / timed.steps)} "
            f"(measured on {plural(timed.steps, 'unobserved step')})"
        )
    return lines


def _describe_steps(sums: StepSums) -> str:
    steps = sums.steps or 1
    sizes = {"tokens": sums.tokens, "requests": sums.requests}
    facts = [f"{name} {count(size / steps)}" for name, size in sizes.items() if size is not None]
    if sums.context_tokens is not None and sums.requests:
        facts.append(f"context {count(sums.context_tokens / sums.requests)}")
    times = {"host time": sums.wall_ns} if sums.busy_ns is None else {"GPU busy": sums.busy_ns, "idle": sums.idle_ns}
    facts += [f"{name} {duration(time / steps)}" for name, time in times.items() if time is not None]
    lead = plural(sums.steps, "step") if sums.steps else "not whole steps"
    if not facts:
        return lead
    return f"{lead}; {'on average ' if sums.steps else ''}{', '.join(facts)}"


def describe_slowing(sums: StepSums) -> str | None:
    if not (sums.steps and sums.observed_steps and sums.observed_ns and sums.wall_ns):
        return None
    unobserved = sums.steps - sums.observed_steps
    if not unobserved:
        return "the probe observed every step, so these times are longer than without it"
    slowed = duration(sums.observed_ns / sums.observed_steps)
    others = duration((sums.wall_ns - sums.observed_ns) / unobserved)
    observed = plural(sums.observed_steps, "step")
    return f"the probe observed {observed}, which slows them: {slowed} on average, against {others}"


def _describe_sample(phase: PhaseResult) -> Iterator[str]:
    whole = phase.whole
    in_launches, in_bytes = whole.error("kernels"), whole.error(*BYTE_COLUMNS)
    if in_launches is not None or in_bytes is not None:
        yield (
            "work outside the model's passes is sampled from those; error at 95%: "
            f"{_error(in_launches, whole.get('kernels'))} of all launches, {_error(in_bytes, whole.bytes)} of all bytes"
        )


def _error(error: float | None, value: int | None) -> str:
    if not value:
        return UNKNOWN
    share = (error or 0) / value
    return "under 0.01%" if 0 < share < 0.0001 else f"±{share:.2%}"


def _describe_graphs(phase: PhaseResult) -> Iterator[str]:
    launches, steps = phase.launches, phase.launches.steps
    if not steps or launches.graph_steps is None:
        return
    counted = " and ".join(basis for basis in ("kernels", "operators") if basis in phase.launch_bases) or "launches"
    parts = []
    if launches.kernels and launches.host_launches is not None:
        from_host = count(launches.host_launches / steps)
        parts.append(f"{from_host} host launches for {count(launches.kernels / steps)} {counted}")
    if launches.graph_steps and launches.kernels and launches.graph_kernels:
        in_graphs = launches.graph_kernels / launches.kernels
        parts.append(f"in graphs: {launches.graph_steps / steps:.0%} of steps, {in_graphs:.0%} of {counted}")
    if launches.padding_tokens and phase.sums.padded_tokens:
        parts.append(f"{launches.padding_tokens / phase.sums.padded_tokens:.1%} of rows are padding")
    if parts:
        yield "; ".join(parts)
    if launches.eager_steps:
        yield "ran eagerly: " + "; ".join(f"{plural(n, 'step')} ({why})" for why, n in launches.eager_steps.items())
    if launches.graph_steps and launches.eager_kernels:
        yield "outside graphs: " + ", ".join(f"{count(n / steps)} in {at}" for at, n in launches.eager_kernels.items())
