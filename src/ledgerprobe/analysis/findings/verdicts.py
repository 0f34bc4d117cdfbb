"""Whether each small term is fused, judged by the launches seen, and what it costs above its floor."""

from collections import Counter
from typing import Literal, NamedTuple

from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.term_titles import FUNCTIONS, function_title
from ledgerprobe.ledger.cost import PER_ELEMENT
from ledgerprobe.ledger.entries import activations_of, launches_of, names_of, time_of
from ledgerprobe.ledger.figures import Entry, in_term_order
from ledgerprobe.ledger.rules.operators import matches
from ledgerprobe.store.records.program import COMBO

TITLES = {
    "norm": "RMSNorm",
    "residual": "residual add",
    "activation": "SwiGLU",
    "rope": "RoPE",
    "softmax": "softmax",
    "sampler": "sampler",
    "quant": "quantisation",
    "collective": "all-reduce",
}
_GENERAL_PURPOSE = r"^aten::(?!.*attention)|at::native|elementwise|CatArray|reduce_kernel"
# Of the general-purpose launches that do a job between them, the one that runs once for each job.
_ONCE_A_JOB = {"norm": "mean|norm", "residual": "add", "activation": "silu|gelu|relu|tanh|sigmoid", "quant": "max"}
_PLACES_OF_SOFTMAX = (("attention",), ("activation",), ("other",))
_OTHER_COLLECTIVES = "gather|scatter|all_?to_?all|a2a|dispatch|combine|send|recv|broadcast"
_ONE_JOB_A_PASS = ("rope", "sampler")
_NEEDS_NO_LAUNCH = ("residual", "softmax")  # the norm and attention can do them
_PASSES_AT_THE_FLOOR = {"norm": 2, "residual": 2, "rope": 2, "activation": 3}
_UNFUSED_FROM = 1.25  # launches for each job; a first or last layer may have one more
_FUSED_FROM = 1 / 3  # of the launches; QK-norms are half of all norms, and have no add


class Verdict(NamedTuple):
    """Counts are sums over the phase. None is unknown."""

    term: str
    title: str
    verdict: Literal["unfused", "single_kernel", "fused_with", "unknown"]
    fused_with: tuple[str, ...]
    kernels: Counter[str]
    launches: int
    fused_launches: int
    launches_above_floor: int | None = None
    bytes_above_floor: int | None = None
    time_above_floor_ns: int | None = None  # at the most


def does(entry: Entry, term: str) -> bool:
    # A recording may give a bare softmax the term of its place between two products.
    if entry.terms in _PLACES_OF_SOFTMAX and matches(_GENERAL_PURPOSE, entry.name) and matches("softmax", entry.name):
        return term == "softmax"
    return term in entry.terms and bool(entry.figures.get("kernels"))


def is_all_reduce(entry: Entry) -> bool:
    return "collective" in entry.terms and not matches(_OTHER_COLLECTIVES, entry.name)


def _is_fused(entry: Entry) -> bool:
    return len(entry.terms) > 1 and not entry.name.endswith(COMBO)


def judge_fusion(view: PhaseView) -> list[Verdict]:
    return [_softmax(view) if term == "softmax" else _verdict(view, term) for term in TITLES]


def _softmax(view: PhaseView) -> Verdict:
    own = _verdict(view, "softmax")
    whole = [e for e in view.own_entries if does(e, "attention") and not matches(_GENERAL_PURPOSE, e.name)]
    if own.launches or not whole:
        return own
    launches, time = launches_of(whole), 0 if view.kernel_ns else None
    return Verdict("softmax", own.title, "fused_with", ("attention",), names_of(whole), launches, launches, 0, 0, time)


def _verdict(view: PhaseView, term: str) -> Verdict:
    blocks = [own for block in view.blocks if (own := [entry for entry in block if does(entry, term)])]
    entries = [entry for block in blocks for entry in block]
    launches, fused = launches_of(entries), launches_of(filter(_is_fused, entries))
    partners = in_term_order(other for entry in filter(_is_fused, entries) for other in entry.terms)
    others, names = tuple(partner for partner in partners if partner != term), names_of(entries)
    title = function_title(term, names, view) if term in FUNCTIONS else TITLES[term]
    if term == "collective" and entries and not any(map(is_all_reduce, entries)):
        title = "collective"
    seen = Verdict(term, title, "unknown", others, names, launches, fused)
    jobs = _jobs(view, term, blocks)
    if not launches or jobs is None:
        return seen

    is_unfused = launches >= _UNFUSED_FROM * jobs
    alone = [[entry for entry in block if len(entry.terms) == 1] for block in blocks]
    extra = launches - fused if term in _NEEDS_NO_LAUNCH else launches - jobs
    moved, spare = activations_of(entry for block in alone for entry in block), _bytes_above_floor(view, term, alone)
    # The launches at the floor take no less than their share, by count or by bytes.
    saved_share = max(extra / max(launches - fused, extra, 1), spare / moved if spare and moved else 0)
    time = round(saved_share * sum(map(time_of, alone))) if extra else 0
    return seen._replace(
        verdict="unfused" if is_unfused else "fused_with" if fused >= _FUSED_FROM * launches else "single_kernel",
        launches_above_floor=extra,
        bytes_above_floor=spare if extra else 0,
        time_above_floor_ns=time if view.kernel_ns else None,
    )


def _jobs(view: PhaseView, term: str, blocks: list[list[Entry]]) -> int | None:
    """How many norms, adds and so on the launches did between them. Without layers, only names can say."""
    if not view.has_layers:
        nameless = (matches(f"{_GENERAL_PURPOSE}|^triton_", entry.name) for block in blocks for entry in block)
        return None if term == "sampler" or any(nameless) else sum(map(launches_of, blocks))
    jobs = 0
    for block in blocks:
        if term == "rope" and block[0].layer is None:
            jobs += launches_of(block)  # the angles, looked up once for all layers
            continue
        markers = (
            entry
            for entry in block
            if not matches(_GENERAL_PURPOSE, entry.name) or matches(_ONCE_A_JOB.get(term, ""), entry.name)
        )
        jobs += max(0 if term in _ONE_JOB_A_PASS else launches_of(markers), launches_of(block[:1]))
    return jobs + (sum(map(_second_pass, view.blocks)) if term == "rope" else 0)


def _second_pass(block: list[Entry]) -> int:
    """Where two half-batches overlap, a layer rotates again after it has attended and projected."""
    order = ["rope", "attention", "attn_proj", "rope"]
    for entry in block:
        order = order[1:] if order[0] in entry.terms else order
        if not order:
            return launches_of([entry])
    return 0


def _bytes_above_floor(view: PhaseView, term: str, blocks: list[list[Entry]]) -> int | None:
    entries = [entry for block in blocks for entry in block]
    moved = activations_of(entries)
    # A config's bytes assume one kernel for each job, so they say nothing of the others.
    if moved is None or any(entry.figures.basis.get("activation_bytes") == "config" for entry in entries):
        return None
    floor = _floor_bytes(view, term, blocks)
    return None if floor is None else max(moved - round(floor), 0)


def _floor_bytes(view: PhaseView, term: str, blocks: list[list[Entry]]) -> float | None:
    entries = [entry for block in blocks for entry in block]
    if term == "softmax":
        return 0
    if term == "sampler":
        heads = [block for block in view.blocks if any("lm_head" in entry.terms for entry in block)]
        return sum(max(activations_of([entry]) or 0 for entry in block) for block in heads) or None
    if term not in _PASSES_AT_THE_FLOOR:
        return None
    flops = sum(entry.figures.get("flops") or 0 for entry in entries)
    if flops and view.rank.traits.element_bytes:
        padding = (view.sums.padded_tokens or 0) / view.sums.tokens if view.sums.tokens else 0
        return flops / PER_ELEMENT[term] * max(padding, 1) * _PASSES_AT_THE_FLOOR[term] * view.rank.traits.element_bytes
    # A trace's shapes give no FLOPs for these, but the launch that writes the result shows its size.
    if term == "norm":
        return activations_of(entry for entry in entries if entry.figures.get("weight_bytes")) or None
    if term == "activation":
        return activations_of(block[-1] for block in blocks if block)
    sums = activations_of(entry for entry in entries if matches("add", entry.name))
    return sums * 2 / 3 if sums else None
