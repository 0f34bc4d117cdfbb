"""Finds a request by the id that its client saw."""

import re
from collections.abc import Callable

from ledgerprobe.engines import installed_profiles
from ledgerprobe.store.records.request import LONGEST_ID


def public_ids(engine: str) -> Callable[[str], str]:
    """From a scheduler's id to the one in the engine's logs and spans."""
    patterns = [each.added_to_request_ids for each in installed_profiles() if each.name == engine]
    if not (patterns and patterns[0]):
        return str
    added = re.compile(patterns[0])
    return lambda engine_id: added.sub("", engine_id) or engine_id


def closeness(given: str) -> Callable[[str, str], int]:
    """Rates a request's public id and its scheduler's. The highest wins, and 0 is no match."""
    given = given[:LONGEST_ID]
    # A server numbers the prompts of one call, and may put a word of its own before an id from a header.
    one_of_its_prompts = re.compile(rf"{re.escape(given)}[-_]\d+")
    from_a_header = re.compile(rf"[a-z]+-{re.escape(given)}(?:[-_]\d+)?")

    def rate(public_id: str, engine_id: str) -> int:
        if given in (public_id, engine_id):
            return 3
        if one_of_its_prompts.fullmatch(public_id):
            return 2
        return 1 if from_a_header.fullmatch(public_id) else 0

    return rate
