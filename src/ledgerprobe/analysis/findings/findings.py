"""What to change, ranked by the most that it could save. No launch is in two findings, and no weight is a saving."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ledgerprobe.analysis.findings.bound import Bound, judge_bound
from ledgerprobe.analysis.findings.phase_view import PhaseView
from ledgerprobe.analysis.findings.predicted_step import PredictedStep
from ledgerprobe.analysis.findings.remedies import remedy, run_facts
from ledgerprobe.analysis.findings.slow_kernel_words import slow_detail, slow_title
from ledgerprobe.analysis.findings.slow_kernels import slow_kernels
from ledgerprobe.analysis.findings.term_titles import UNCOMMON
from ledgerprobe.analysis.findings.verdicts import Verdict, does, is_all_reduce, judge_fusion
from ledgerprobe.ledger.entries import PRODUCTS, activations_of, launches_of, names_of, table_movers, time_of
from ledgerprobe.ledger.figures import Entry, in_term_order, total

_SMALLEST_SHARE = 0.01
_IDLE_FROM = 0.05
_CHAIN_FROM = 3  # copies aside; RoPE and the KV write are the usual two
_BEFORE_ATTENTION = {
    "norm": "QK-norm",
    "rope": "RoPE",
    "kv_write": "KV write",
    "quant": "quantisation",
    "copy": "copies",
}
_PACKED_BELOW = 0.75
_PACKED = re.compile(r"marlin|machete|fp[48]|e[45]m[23]|e2m1|int[48]|scaled_mm|gptq|awq", re.IGNORECASE)


class Saving(NamedTuple):
    """Upper bounds, summed over the phase. None is unknown."""

    time_ns: float | None = None
    activation_bytes: float | None = None
    launches: float | None = None


class Finding(NamedTuple):
    kind: str
    title: str
    detail: str
    entries: Sequence[Entry]
    saving: Saving
    setting: str | None

    @property
    def terms(self) -> tuple[str, ...]:
        return in_term_order(term for entry in self.entries for term in entry.terms)

    @property
    def kernels(self) -> list[str]:
        return [name for name, _ in names_of(self.entries).most_common()]


class Advice(NamedTuple):
    view: PhaseView
    bound: Bound
    verdicts: list[Verdict]
    findings: list[Finding]

    def shares(self, saving: Saving) -> Saving:
        """Of the step's time, of all its bytes, and of its launches."""
        view = self.view
        wholes = (view.step_ns, view.bytes, launches_of(view.entries))
        pairs = zip(saving, wholes, strict=True)
        return Saving(*(part / whole if part is not None and whole else None for part, whole in pairs))


def advise(view: PhaseView) -> Advice:
    advice = Advice(view, judge_bound(view), judge_fusion(view), [])
    predicted = PredictedStep(view)

    def worth(finding: Finding) -> tuple[float, float]:
        time, moved, launches = (share or 0 for share in advice.shares(finding.saving))
        return time, moved + launches

    def matters(finding: Finding) -> bool:
        if finding.saving.time_ns is not None:
            # Against the work alone, so that a long wait does not hide what will matter once it is gone.
            return finding.saving.time_ns >= _SMALLEST_SHARE * view.kernel_ns
        if (share := predicted.share_saved(finding.kind, finding.entries, *finding.saving[1:])) is not None:
            return share >= _SMALLEST_SHARE or finding.kind == "unquantised_head"
        return worth(finding)[1] >= _SMALLEST_SHARE or finding.kind == "unquantised_head"

    found = filter(matters, _Search(view, advice.verdicts).findings())
    return advice._replace(findings=sorted(found, key=worth, reverse=True))


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


class _Search:
    def __init__(self, view: PhaseView, verdicts: list[Verdict]) -> None:
        self._view, self._verdicts = view, verdicts
        self._facts = run_facts(view)
        self._taken: set[int] = set()

    def findings(self) -> Iterator[Finding]:
        """The more telling explanations come first, and take their launches."""
        searches = (
            *(self._idle, self._tables, self._sorting, self._unfused, self._chains, self._separate_quant),
            *(self._separate_all_reduce, self._copies, self._slow, self._head, self._padding),
        )
        for search in searches:
            for finding in search():
                self._taken.update(map(id, finding.entries))
                yield finding

    def _free(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if id(entry) not in self._taken]

    def _finding(
        self, kind: str, title: str, why: str, entries: Sequence[Entry], saving: Saving, cause: str | None = None
    ) -> Finding:
        view = self._view
        setting = remedy(view.rank.worker.engine, cause or kind, self._facts)
        saving = saving if view.step_ns and (view.kernel_ns or not entries) else saving._replace(time_ns=None)
        return Finding(kind, title, f"{self._cost(entries)}{why}", entries, saving, setting)

    def _cost(self, entries: Sequence[Entry]) -> str:
        view, figures = self._view, total(entries)
        counts = {"launch": figures.get("kernels"), "device copy": figures.get("copies")}
        plurals = {"launch": "launches", "device copy": "device copies"}
        each = {noun: max(round(count / view.steps), 1) for noun, count in counts.items() if count}
        shares = [f"{time_of(entries) / view.kernel_ns:.1%} of the kernel time"] if view.kernel_ns else []
        if figures.bytes and view.bytes:
            known = "known " * any(column.endswith("bytes") for column in view.whole.partial - {"dram_bytes"})
            shares.append(f"{figures.bytes / view.bytes:.1%} of the {known}bytes")
        if not each:
            return ""
        what = _listed([f"{count:,} {noun if count == 1 else plurals[noun]}" for noun, count in each.items()])
        return f"{what}{' a step' * bool(view.sums.steps)}{': ' * bool(shares)}{' for '.join(shares)}. "

    def _removed(self, entries: Sequence[Entry]) -> Saving:
        return Saving(time_of(entries), activations_of(entries), launches_of(entries))

    def _idle(self) -> Iterator[Finding]:
        """A recording shows every gap. A live run shows those between steps, which graphs would not close."""
        view, is_steady = self._view, not self._view.unsettling_stall_ns
        idle = view.sums.idle_ns if is_steady else None
        from_host = view.whole.get("host_launches") if view.mostly_in_graphs is False else None
        if from_host and (view.sums.idle_ns is not None or view.gpu):
            outside = launches_of(entry for entry in view.entries if entry.segment != "forward")
            saving = Saving(idle, 0, max(from_host - outside - view.steps, 0))
            why = f"The host makes {from_host / view.steps:,.0f} launches a step, and a graph would replay most as one."
            if idle is None:
                yield self._finding("no_graphs", "The step runs without graphs", why, (), saving)
            else:
                yield from self._waiting("no_graphs", "The GPU waits for launches, without graphs", why, saving)
                return
        saving = Saving(view.idle_between_steps_ns if idle is None else view.host_idle_ns, 0, 0)
        why = "The next work is not ready when the last ends."
        yield from self._waiting("host", "The GPU waits for the host", why, saving)

    def _waiting(self, kind: str, title: str, why: str, saving: Saving) -> Iterator[Finding]:
        view = self._view
        if saving.time_ns and (share := saving.time_ns / view.step_ns) >= _IDLE_FROM:
            slowed = ""
            if view.rank.timeline and view.rank.timeline.under_profiler:
                slowed = " A profiler slows the host, so an unprofiled step idles less."
            yield self._finding(kind, title, f"It is idle for {share:.0%} of the step. {why}{slowed}", (), saving)

    def _tables(self) -> Iterator[Finding]:
        if tables := table_movers(self._view.entries, "copy"):
            why = "Each moves far more than its layer's activations. The table could be cast once, at start-up."
            yield self._finding(
                "table_casts", "A whole table is cast on every step", why, tables, self._removed(tables)
            )

    def _sorting(self) -> Iterator[Finding]:
        sorts = (block for block in self._view.blocks if any("sort" in entry.name.lower() for entry in block))
        entries = [entry for block in sorts for entry in block if entry.terms == ("sampler",)]
        if any("sort" in entry.name.lower() for entry in entries):
            launches = launches_of(entries)
            kept = min(self._view.steps / max(launches, 1), 1) if self._view.sums.steps else 0
            saving = Saving(*(part and part * (1 - kept) for part in self._removed(entries)))
            why = "Top-p and top-k can be sampled by rejection, in one launch and with no sort."
            yield self._finding("sorting_sampler", "The sampler sorts the vocabulary", why, entries, saving)

    def _unfused(self) -> Iterator[Finding]:
        for verdict in self._verdicts:
            term = verdict.term
            everything = [entry for entry in self._view.own_entries if does(entry, term) and len(entry.terms) == 1]
            is_apart = verdict.verdict == "unfused" or term in ("residual", "softmax")
            if not (is_apart and verdict.launches_above_floor and everything and self._free(everything) == everything):
                continue
            name = verdict.title[0].upper() + verdict.title[1:]
            title, why = {
                "residual": (f"{name}s are not fused with the norm", "The norm after each could add as it reads."),
                "softmax": (f"{name} is not fused with attention", "Its scores pass through memory."),
                "sampler": ("The sampler takes many launches", "They include the engine's bookkeeping after sampling."),
            }.get(term, (f"{name} is unfused", "Its intermediate results pass through memory."))
            saving = Saving(verdict.time_above_floor_ns, verdict.bytes_above_floor, verdict.launches_above_floor)
            cause = "uncommon_function" if verdict.title in UNCOMMON else term
            yield self._finding("unfused", title, why, everything, saving, cause)

    def _chains(self) -> Iterator[Finding]:
        chains = [chain for block in self._view.blocks if (chain := self._before_attention(block))]
        if entries := [entry for chain in chains for entry in chain]:
            time, moved, launches = self._removed(entries)
            largest = sum(max(activations_of([entry]) or 0 for entry in chain) for chain in chains)
            kept = launches_of(chain[0] for chain in chains)
            saving = Saving(
                time and time * (1 - kept / (launches or kept)), moved and moved - largest, (launches or 0) - kept
            )
            terms = in_term_order(term for entry in entries for term in entry.terms)
            title = f"{launches_of(entries) / kept:.0f} small launches lie between the QKV product and attention"
            why = f"They do the {_listed([_BEFORE_ATTENTION[term] for term in terms])}, as one kernel could."
            yield self._finding(
                "small_launches", title, why, entries, saving, "qk_norm" if "norm" in terms else "kv_write"
            )

    def _before_attention(self, block: list[Entry]) -> list[Entry]:
        chain: list[Entry] = []
        for entry in self._free(block):
            if "attention" in entry.terms:
                is_long = sum(link.terms != ("copy",) for link in chain) >= _CHAIN_FROM
                return chain if is_long and entry.layer is not None else []
            if PRODUCTS & set(entry.terms):
                chain = []
            elif _BEFORE_ATTENTION.keys() >= set(entry.terms) and launches_of([entry]):
                chain.append(entry)
        return []

    def _neighbours(self) -> Iterator[tuple[Entry, Entry]]:
        kernels = (entry for entry in self._view.own_entries if entry.figures.get("kernels"))
        return pairwise(kernels if self._view.has_layers else ())

    def _separate_quant(self) -> Iterator[Finding]:
        able = {"norm", "activation"}
        entries = self._free(b for a, b in self._neighbours() if b.terms == ("quant",) and able & set(a.terms))
        if entries:
            title, why = (
                "Quantisation has launches of its own",
                "The norm or activation before each could write its result.",
            )
            yield self._finding("separate_quant", title, why, entries, self._removed(entries))

    def _separate_all_reduce(self) -> Iterator[Finding]:
        pairs = ((a, b) for a, b in self._neighbours() if a.terms == ("collective",) and is_all_reduce(a))
        entries = self._free(b for _, b in pairs if "norm" in b.terms)
        if entries:
            title, why = "All-reduce is not fused with the norm", "These are the norms that could end the all-reduce."
            yield self._finding("separate_all_reduce", title, why, entries, self._removed(entries))

    def _copies(self) -> Iterator[Finding]:
        if plain := self._free(entry for entry in self._view.entries if entry.terms == ("copy",)):
            why = "They change a layout or a dtype, which the mathematics does not need."
            yield self._finding("copies", "Copies and casts between kernels", why, plain, self._removed(plain))
        of_collectives = self._free(entry for entry in self._view.entries if entry.terms == ("collective",))
        staged = [entry for entry in of_collectives if entry.figures.get("copies") and not launches_of([entry])]
        if staged:
            title, why = (
                "Collectives copy their operands in and out",
                "Their buffers could be written and read in place.",
            )
            yield self._finding("copies", title, why, staged, self._removed(staged))

    def _slow(self) -> Iterator[Finding]:
        view = self._view
        is_gated = any(verdict.title == "SwiGLU" for verdict in self._verdicts)
        for slow in slow_kernels(view, is_gated):
            entries = slow.job.entries
            if slow.excess_ns >= _SMALLEST_SHARE * view.kernel_ns and len(self._free(entries)) == len(entries):
                cause = "slow_experts" if "moe" in entries[0].terms else "slow_" + entries[0].terms[-1]
                saving = Saving(slow.excess_ns, 0, 0)
                yield self._finding("slow_kernel", slow_title(slow), slow_detail(slow, view), entries, saving, cause)

    def _head(self) -> Iterator[Finding]:
        view = self._view
        head = [entry for entry in view.entries if entry.terms == ("lm_head",)]
        if len(self._free(head)) < len(head):
            return
        products = {e.name for e in view.entries if PRODUCTS & set(e.terms)}
        if model := view.rank.model:
            kept = model.mlp_weight_bytes / model.activation_bytes if model.head.precision.weight_bytes >= 2 else 1
        elif not (kept := self._layers_over_head(head)):
            is_packed = any(map(_PACKED.search, products)) or any("quant" in e.terms and e.layer for e in view.entries)
            kept = 0.25 if is_packed else 1  # four bits in place of sixteen, at best
        if head and kept < 1 and not any(_PACKED.search(entry.name) for entry in head):
            why = (
                "The layers' weights are quantised and the head's are not. No fusion removes this traffic: "
                "only a checkpoint with a quantised head does, which changes the model's outputs."
            )
            saving = Saving(time_of(head) * (1 - kept), 0, 0)
            yield self._finding("unquantised_head", "The head is not quantised", why, head, saving)

    def _layers_over_head(self, head: list[Entry]) -> float:
        """The ratio of their bytes for each weight, which FLOPs count however they are packed. 0 if not lower."""
        sums = self._view.sums
        layers = total(entry for entry in self._view.entries if entry.terms in (("mlp_proj",), ("attn_proj",)))
        sizes = [
            (figures.get("weight_bytes") or 0) * rows / flops
            for figures, rows in ((layers, sums.tokens), (total(head), sums.requests))
            if rows and (flops := figures.get("flops"))
        ]
        return sizes[0] / sizes[1] if len(sizes) == 2 and sizes[0] < _PACKED_BELOW * sizes[1] else 0

    def _padding(self) -> Iterator[Finding]:
        view, tokens, padded = self._view, self._view.sums.tokens, self._view.sums.padded_tokens
        if tokens and padded and padded > tokens and not view.kernel_ns:
            moved = total(self._free(e for e in view.entries if e.segment == "forward")).get("activation_bytes")
            why = f"{1 - tokens / padded:.0%} of the tokens that the device works on only fill a graph's size."
            saving = Saving(None, moved and moved * (1 - tokens / padded), 0)
            yield self._finding("padding", "Steps are padded", why, (), saving)
