"""Puts a live run's drafter through a step of any size."""

from collections import defaultdict

from ledgerprobe.ledger.figures import Entry
from ledgerprobe.ledger.steps import Shape
from ledgerprobe.sources.live.counting import LaunchCounter
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.model import Model
from ledgerprobe.store.records.program import LATER_PASS
from ledgerprobe.store.records.step import NO_WINDOW, Context, SegmentRun, Step, measure_context
from ledgerprobe.store.records.totals import Tally

_STEPS_LOOKED_AT = 2000


def contexts_of(model: Model, requests: int, added: int, context: int) -> tuple[Context, ...]:
    windows = {NO_WINDOW} | {cache.window for cache in model.caches if cache.window}
    return tuple(measure_context(window, [added] * requests, [context - added] * requests) for window in windows)


def drafts_at(counter: LaunchCounter, shape: Shape, decoded: int) -> list[Entry]:
    """The passes of a usual step, each grown to this one. `decoded` are the tokens of a request that decodes."""
    log = counter.log
    usual = _usual_step(log, shape)
    if usual is None:
        return []
    added = min(decoded, shape.context) if shape.phase == "decode" else shape.context
    tokens, contexts = added * shape.batch, contexts_of(log.model, shape.batch, added, shape.context)
    step, entries = Step(0, 0, shape.phase, tokens, tokens, shape.batch, contexts, ()), list[Entry]()
    for number, size, _ in _drafts_in(log, usual):
        path, size = log.paths[number], size or (usual.padded_tokens, usual.requests)
        ran = min(size[0], size[2] if len(size) > 2 else usual.tokens)
        takes_every_token = len(size) > 1 and ran == usual.tokens and not path.variant.endswith(LATER_PASS)
        rows = tokens if takes_every_token else max(ran // usual.requests, 1) * shape.batch
        entries += counter.entries_of(shape.phase, path, Tally.of([step], [(rows, shape.batch, rows)[: len(size)]]))
    return entries


def _usual_step(log: RankLog, shape: Shape) -> Step | None:
    """Of those that drafted in the commonest way, the one that is nearest in size."""
    if not (log.history and any(path.segment == "draft" for path in log.paths.values())):
        return None
    ways: dict[tuple[str, ...], list[Step]] = defaultdict(list)
    for step in [step for step in log.history.whole_steps() if step.phase == shape.phase][-_STEPS_LOOKED_AT:]:
        ways[tuple(log.paths[run.path].variant for run in _drafts_in(log, step))].append(step)
    steps = max(ways.values(), key=len, default=[])
    return min(steps, key=lambda step: abs(step.requests - shape.batch), default=None)


def _drafts_in(log: RankLog, step: Step) -> list[SegmentRun]:
    return [run for run in log.runs_of(step) if log.paths[run.path].segment == "draft"]
