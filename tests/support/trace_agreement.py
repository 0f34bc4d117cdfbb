"""Holds an engine's own trace, once imported, against the live ledger of the same workload, launch by launch.

Each kernel, copy and memset of the trace is paired with the live launch that made it. The pairing uses only names and
order, within steps that the device's own log cuts, so nothing that the importer decides can help it.

A pair agrees if its layer and its whole set of terms are equal. `other` and `gemm` are terms like any other, so they do
not agree with a real one. Whatever finds no partner, on either side, disagrees.

One live launch may be an operator whose kernels share its terms out, as one that quantises and then multiplies does.
Those kernels agree if they are in its layer and have just its terms between them.
"""

import gzip
import json
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.figures import in_term_order
from ledgerprobe.ledger.rules.kernels import function_name
from ledgerprobe.sources.ledgers import ledgers_of
from ledgerprobe.sources.trace.recording import PlacedRecording
from ledgerprobe.store.reader import read_run
from ledgerprobe.store.records.program import COMBO
from tests.support.helpers import ledgerprobe

LEAST_AGREEMENT = 0.99
_COPY, _LIBRARY_CALL = "a copy or memset", "a library's call"


class Named(NamedTuple):
    key: str  # what both sides can call it
    place: Place
    name: str
    operator: str | None = None  # of the trace's work outside graphs
    within: tuple[str, ...] = ()  # all the operators around that work
    is_same_call: bool = False  # as the work before it
    entry: int | None = None  # equal for the kernels of one live launch


class Pair(NamedTuple):
    name: str
    live: Place | None
    traced: Place | None


def pairs_by_rank(live_run, imported_run, traced_start):
    """`traced_start` is the directory of the start that was traced, which has the device's count for each step."""
    ledgers, logs = ledgers_of(read_run([live_run])).ranks, read_run([imported_run]).ranks
    device_steps = json.loads((traced_start / "steps.json").read_text())
    ranks = zip(ledgers, logs, device_steps, strict=True)
    return [list(_pairs_of_rank(*rank, traced_start / "traces")) for rank in ranks]


def agreement(pairs):
    return sum(pair.live == pair.traced for pair in pairs) / len(pairs)


def assert_the_trace_gives_the_live_ledger(probed_start, traced_start, run):
    ledgerprobe("import", traced_start / "traces", "-o", run)
    for pairs in pairs_by_rank(probed_start / "run", run, traced_start):
        faults = Counter(pair for pair in pairs if pair.live != pair.traced)
        listed = "\n".join(f"{count} x {pair}" for pair, count in faults.most_common(20))
        print(f"{agreement(pairs):.2%} of {len(pairs)} launches agree")  # `pytest -rP` shows it.
        assert agreement(pairs) >= LEAST_AGREEMENT, listed


def _in_order_of_capture(log, traces):
    """Each activity with its place. A graph's branches run side by side, and the probe lists one after the other."""
    recording = PlacedRecording(log)
    imported = [
        (activity, place)
        for step in log.traced_steps
        for activity, place in zip(recording.activities(step), recording.places(step), strict=True)
        if activity.kind != "call"
    ]
    events = json.loads(gzip.decompress((traces / log.worker.source).read_bytes()))["traceEvents"]
    events = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    events.sort(key=lambda event: (event["args"]["correlation"], event["ts"]))
    assert [event["name"] for event in events] == [activity.name for activity, _ in imported]
    nodes = [(event["args"]["correlation"], event["args"].get("graph node id", 0)) for event in events]
    return [imported[at] for at in sorted(range(len(nodes)), key=nodes.__getitem__)]


def _pairs_of_rank(ledger, log, device_steps, traces):
    traced = _in_order_of_capture(log, traces)
    lengths = [sum(step.values()) for step in device_steps]
    assert len(traced) == sum(lengths)
    known = {name for activity, _ in traced for name in (function_name(activity.name), *activity.operators)}
    rest = iter(traced)
    for step, length in zip(ledger.timeline.held_steps(), lengths, strict=True):
        entries = ledger.timeline.one_step(step.stored)[1]
        live = [each for number, entry in enumerate(entries) for each in _live_launches(entry, number, known)]
        operators = {each.name.removesuffix(COMBO) for each in live}
        yield from _paired(live, [_traced_launch(*each, operators) for each in islice(rest, length)])


def _live_launches(entry, number, known):
    """A graph's nodes are listed. An operator outside graphs is taken once, whatever it launches."""
    operator, _, listed = entry.name.removesuffix(COMBO).partition(" > ")
    kernels, copies = (entry.figures.get(column) or 0 for column in ("kernels", "copies"))
    if in_graph := entry.figures.get("graph_kernels"):
        names = [_own_name(name) for name in (listed or operator).split(", ")]
    else:
        names = [operator if operator in known else _LIBRARY_CALL]
    keys = [_COPY] * copies + (names + names[-1:] * kernels)[:kernels]
    if not in_graph and (operator in known or entry.segment in ("input_prep", "sampler")):
        keys = keys[-1:]
    return [Named(key, Place(entry.layer, entry.terms), entry.name, entry=number) for key in keys]


def _traced_launch(activity, place, live_operators):
    name, operator = function_name(activity.name), None
    if not activity.in_graph:
        operator = next((each for each in (*activity.operators, name) if each in live_operators), _LIBRARY_CALL)
    key = (operator or _own_name(name)) if activity.kind == "kernel" else _COPY
    within = tuple(each for each in activity.operators if "::" in each)  # An engine's own ranges are no operators.
    return Named(key, place, name, operator, within, activity.same_operator and bool(within))


def _own_name(function):
    """The driver and the profiler spell an anonymous namespace differently."""
    return function.rpartition("::")[2]


def _paired(live, traced):
    partners = _partners(live, traced)
    by_entry = defaultdict(list)
    for at, partner in partners.items():
        by_entry[live[partner].entry].append(traced[at].place)
    for at, each in enumerate(traced):
        if at not in partners:
            yield Pair(each.name, None, each.place)
            continue
        partner = live[partners[at]]
        place = Place(each.place.layer, in_term_order({t for other in by_entry[partner.entry] for t in other.terms}))
        yield Pair(f"{partner.name} | {each.name}", partner.place, place)
    yield from (Pair(each.name, each.place, None) for each in live if each.entry not in by_entry)


def _partners(live, traced):
    """A live step lists its launches by segment, so the longest stretches with the same names are paired first."""
    calls = _by_call(traced)
    live_keys = [each.key for each in live]
    traced_keys = [next((traced[at].key for at in call if traced[at].key != _COPY), _COPY) for call in calls]
    partners = {}
    while (match := SequenceMatcher(None, live_keys, traced_keys, autojunk=False).find_longest_match()).size:
        for offset in range(match.size):
            partners |= dict.fromkeys(calls[match.b + offset], match.a + offset)
            live_keys[match.a + offset], traced_keys[match.b + offset] = "taken live", "taken traced"
    # A launch's further work lies beside the kernel that was paired.
    forwards, backwards = range(1, len(traced)), range(len(traced) - 2, -1, -1)
    for at, beside in [*((at, at - 1) for at in forwards), *((at, at + 1) for at in backwards)]:
        if (
            at not in partners
            and beside in partners
            and _is_part_of(traced[at], traced[beside], live[partners[beside]])
        ):
            partners[at] = partners[beside]
    return partners


def _by_call(traced):
    """The indices of each call of an operator, whose work may come from several operators inside it."""
    calls = []
    for at, work in enumerate(traced):
        is_same_operator = (
            at and work.operator not in (None, _LIBRARY_CALL) and work.operator == traced[at - 1].operator
        )
        if is_same_operator and (work.is_same_call or work.within != traced[at - 1].within):
            calls[-1].append(at)
        else:
            calls.append([at])
    return calls


def _is_part_of(work, beside, launch):
    if work.operator is None:  # A live launch names each kind of its graph's kernels once.
        return work.key in map(_own_name, launch.name.removesuffix(COMBO).partition(" > ")[2].split(", "))
    is_nested = beside.within and work.within[: len(beside.within)] == beside.within
    return is_nested or work.operator == beside.operator
