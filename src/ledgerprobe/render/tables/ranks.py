"""What a rank is and how it started, in words."""

import re
from collections.abc import Iterable, Iterator

from ledgerprobe.analysis.results.ranks import Rank, Run, Worker
from ledgerprobe.analysis.results.report import Check, RankResult
from ledgerprobe.render.tables.blocks import Lines
from ledgerprobe.render.text import UNKNOWN, duration, plural, ranges, ranks_named
from ledgerprobe.store.records.plan import DEFAULT_ATTENTION

_HOW_TO_REPORT = (
    "What is in doubt is unknown or partial. To report it, attach this run to an issue on ledgerprobe's tracker"
)


def engine_name(run: Run) -> str:
    return f"{run.engine} {run.engine_version}" if run.engine_version else run.engine


def device_name(run: Run) -> str:
    return f"emulated {run.device}" if run.emulated else run.device


def describe_worker(worker: Worker, ranks: list[int]) -> str:
    """It ends with the given ranks, if there are any."""
    model = worker.source if worker.source and worker.model == "unknown" else worker.model
    if engine_name(worker) != "unknown":
        model += f" on {engine_name(worker)}"
    parts = [part for part in (model, device_name(worker)) if part != "unknown"]
    if ranks:
        parts.append(ranks_named(ranks))
    return ", ".join(parts)


def alike_words(ranks: list[int]) -> str:
    return (
        f"These {len(ranks)} ranks did the same work. The facts, times and findings are rank {ranks[0]}'s, "
        "and the figures are one rank's."
    )


def once_for_all_ranks(warnings: Iterable[str]) -> list[str]:
    """A warning that several ranks have is given once, with their numbers."""
    holders: dict[tuple[str, str], list[int]] = {}
    for warning in warnings:
        found = re.fullmatch(r"((?:[AB][:,] )?)rank (\d+): (.*)", warning, re.DOTALL)
        if found:
            holders.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            holders["", warning] = []
    return [f"{side}{ranks_named(ranks)}: {words}" if ranks else words for (side, words), ranks in holders.items()]


def warning_lines(warnings: Iterable[str]) -> Lines:
    return Lines([f"warning: {warning}" for warning in once_for_all_ranks(warnings)], "warning")


def rank_facts(result: RankResult) -> list[tuple[str, str]]:
    rank = result.rank
    facts = [("not real", rank.not_real)] if rank.not_real else []
    facts += _start_facts(rank)
    if rank.settings:
        facts.append(("settings", _describe_settings(rank.settings)))
    facts += _probe_facts(rank, result.steps_run)
    facts.append(("fingerprint", rank.fingerprint or UNKNOWN))
    if rank.layers and not rank.weights_seen:
        facts.append(("layers found", str(rank.layers)))
    if rank.attributed:
        words = f"{rank.attributed.share:.1%} of kernel time has a term"
        if rank.attributed.gemm_share >= 0.0005:
            words += f", and {rank.attributed.gemm_share:.1%} is products of unknown role"
        facts.append(("attributed", words))
    by_share: dict[str, list[int]] = {}
    for layer in rank.weights_seen:
        share = "100%" if layer.share == 1 else f"{min(layer.share, 0.999):.1%}"
        by_share.setdefault(share, []).append(layer.layer)
    if by_share:
        facts.append(("weights seen", "; ".join(f"{share} in layers {ranges(at)}" for share, at in by_share.items())))
    if result.checks:
        facts.append(("checks", _describe_checks(result.checks)))
    return facts


def _describe_checks(checks: list[Check]) -> str:
    failed = [check for check in checks if not check.holds]
    if not failed:
        return f"the ledger balances: {', '.join(dict.fromkeys(check.name for check in checks))}"
    phases: dict[tuple[str, str], list[str]] = {}
    for check in failed:
        phases.setdefault((check.name, check.detail), []).append(check.phase)
    found = (f"`{name}` fails in {' and '.join(where)}: {detail}" for (name, detail), where in phases.items())
    return f"the ledger does not balance. {'. '.join(found)}. {_HOW_TO_REPORT}"


def _start_facts(rank: Rank) -> Iterator[tuple[str, str]]:
    cache = rank.compile_cache
    if cache.state:
        yield "compile cache", f"{cache.state}: {cache.reason}"
    if cache.why_cold:
        yield "why", cache.why_cold
    if rank.startup_ns is not None:
        stages = {"weights": rank.weights_load_ns, "torch.compile": cache.compile_ns}
        if cache.evidence and cache.evidence.artifacts_loaded:
            stages["cache load"] = cache.load_ns
        parts = [f"{name} {duration(time)}" for name, time in stages.items() if time]
        yield "start-up", ", ".join([f"{duration(rank.startup_ns)} measured", *parts])
    if rank.kv_cache_tokens is not None:
        yield "KV capacity", plural(rank.kv_cache_tokens, "token")


def _probe_facts(rank: Rank, steps: int) -> Iterator[tuple[str, str]]:
    if rank.graphs_captured:
        took = f" in {duration(rank.capture_ns)}" if rank.capture_ns else ""
        yield "CUDA graphs", f"{rank.graphs_captured:,} captured{took}"
    if rank.overlapped_scheduling is not None:
        yield "scheduling", f"{'overlaps' if rank.overlapped_scheduling else 'does not overlap'} the device's work"
    if rank.timed_steps and not rank.emulated:
        yield "kernel timing", f"from {plural(rank.timed_steps, 'step')}; --timed shows those alone, as measured"
    if rank.overhead and steps:
        each = duration((rank.overhead.counting_ns + rank.overhead.writing_ns) / steps)
        observing = duration(rank.overhead.observing_ns + rank.overhead.kernel_timing_ns)
        yield "probe's cost", f"{each} a step to count, and at most {observing} in all to observe, measured"


def _describe_settings(settings: dict[str, str]) -> str:
    """Names the settings that fix an engine's kernels."""
    asked = [name.removeprefix("fusion.") for name, on in settings.items() if "fusion." in name and on == "True"]
    fusions = ", ".join(asked) or "none"
    graphs = f"CUDA graphs: {settings.get('cudagraph_mode', 'unknown').lower()}"
    match settings.get("backend"):
        case "tensorrt":
            return f"quantisation: {settings.get('quantization', 'None').lower()}; fusions asked for: {fusions}"
        case "pytorch":
            switches = {
                "overlap scheduler": settings.get("disable_overlap_scheduler") != "True",
                "torch.compile": settings.get("torch_compile") == "True",
                "autotuner": settings.get("enable_autotuner") != "False",
            }
            states = [f"{name}: {'on' if on else 'off'}" for name, on in switches.items()]
            return "; ".join([graphs, *states, f"attention: {settings.get('attn_backend', DEFAULT_ATTENTION)}"])
    return f"{graphs}; fusion passes: {fusions}"
