"""The sizes at which a pass ran. A drafter's and an encoder's are not their step's, and nor are shared experts'."""

from collections.abc import Mapping
from typing import NamedTuple

from ledgerprobe.store.records.program import LATER_PASS, Observation, Segment, SegmentPath
from ledgerprobe.store.records.totals import Tally

WITH_OWN_ROWS: tuple[Segment, ...] = ("draft", "encoder")  # The first number of their size is their rows.


class PassSizes(NamedTuple):
    """Sums over the runs of one path, as `cost` takes them."""

    tokens: int
    padded_tokens: int
    requests: int
    context_tokens: Mapping[int, int]
    context_pairs: Mapping[int, int]
    by_tokens: Mapping[int, int]
    by_shared_tokens: Mapping[int, int] | None = None  # of all the replicas that share the experts, if each run knew


def rows_of(observation: Observation, segment: Segment) -> int:
    return observation.size[0] if segment in WITH_OWN_ROWS and observation.size else observation.tokens


def sizes_of(path: SegmentPath, tally: Tally) -> PassSizes:
    """An idle replica's made-up token is padding."""
    shared = tally.by_shared_tokens if tally.by_shared_tokens.total() == tally.count else None
    tokens, requests = tally.tokens - tally.idle, tally.requests - tally.idle
    sizes = PassSizes(
        tokens, tally.padded_tokens, requests, tally.context_tokens, tally.context_pairs, tally.by_tokens, shared
    )
    if path.segment not in WITH_OWN_ROWS or not tally.size:
        return sizes
    rows = tally.size[0]
    if path.segment == "encoder" or len(tally.size) == 1:  # Nor is a drafter's head padded.
        return PassSizes(rows, rows, sizes.requests, {}, {}, {round(rows / tally.count): tally.count})
    tokens = min(rows, tally.size[2] if len(tally.size) > 2 else tally.tokens)
    if tokens == tally.tokens and not path.variant.endswith(LATER_PASS):
        return sizes._replace(padded_tokens=rows)
    # Each of a request's few tokens reads all that the request holds.
    each = tokens / tally.requests
    return sizes._replace(
        tokens=round(each * sizes.requests),
        padded_tokens=rows,
        context_pairs={window: round(each * read) for window, read in tally.context_tokens.items()},
        by_tokens={round(rows / tally.count): tally.count},
        by_shared_tokens=shared and _spread(round(each * tally.shared_requests), tally.count),
    )


def with_one_token_each(sizes: PassSizes) -> PassSizes:
    return sizes._replace(
        tokens=sizes.requests,
        padded_tokens=round(sizes.requests * sizes.padded_tokens / max(sizes.tokens, 1)),
        context_pairs=sizes.context_tokens,
        by_tokens=_spread(sizes.requests, sum(sizes.by_tokens.values())),
        by_shared_tokens=None,
    )


def _spread(tokens: int, runs: int) -> dict[int, int]:
    """As evenly as whole numbers allow."""
    each, more = divmod(tokens, runs)
    return {each: runs - more, each + 1: more}
