"""Why a compile cache did not serve, and what that did to the engine."""

from ledgerprobe.ledger.compile_cache import judge_cache
from ledgerprobe.store.records.startup import CacheEvidence, FactorChange, Startup, is_another_model
from ledgerprobe.store.screening import is_hidden

_COMPILED_STATES = {"cold", "warm", "partial", "load-failed", "disabled"}
_CAUSES_NAMED = 3
_ENGINE_VERSION = "config.version"


def explain_miss(cache: CacheEvidence | None) -> str | None:
    """Why the cache did not serve, from the entries that it held at start-up."""
    if cache is None or cache.load_failures or not (cache.enabled and cache.graphs_compiled and cache.key):
        return None
    if cache.nearest_key is None:
        return "the cache held no other entry"
    if is_another_model(cache.nearest_changes):
        return "the cache held no entry for this model"
    if not cache.nearest_changes:
        return f"entry {cache.nearest_key} differs only in a factor that is not recorded"
    return f"against the nearest entry, {cache.nearest_key}: {name_causes(cache.nearest_changes)}"


def capacity_change(before: Startup | None, after: Startup | None) -> str | None:
    """Compiling can leave less memory for the KV cache, although the kernels are the same."""
    compiled = [side for side in (before, after) if side and not (side.cache and side.cache.has_libraries)]
    sides = [(side.kv_cache_tokens or 0, judge_cache(side).state) for side in compiled]
    if len(sides) < 2 or len({state for _, state in sides} & _COMPILED_STATES) < 2:
        return None
    (fewer, state), (more, other_state) = sorted(sides)
    if fewer in (0, more):
        return None
    return (
        f"The {state} start's KV capacity is {1 - fewer / more:.1%} smaller than the {other_state} one's: "
        f"{fewer:,} tokens against {more:,}."
    )


def name_causes(changes: list[FactorChange]) -> str:
    """A new version comes first, since it brings settings of its own."""
    changes = sorted(
        changes, key=lambda change: (change.name != _ENGINE_VERSION, not change.name.startswith("version."))
    )
    named = "; ".join(map(describe_change, changes[:_CAUSES_NAMED]))
    rest = len(changes) - _CAUSES_NAMED
    return f"{named}; and {rest} more" if rest > 0 else named


def describe_change(change: FactorChange) -> str:
    kind, _, name = change.name.partition(".")
    if kind == "source":
        fate = "is newly traced" if change.before is None else "is not traced" if change.after is None else "changed"
        return f"source file {name} {fate}"
    label = {"env": "variable", "config": "setting", "compiler": "compiler setting"}.get(kind, kind)
    if change.name == _ENGINE_VERSION:
        label = "the engine's"
    if is_hidden(change.before) or is_hidden(change.after):
        fate = "was added" if change.before is None else "was removed" if change.after is None else "changed"
        return f"{label} {name} {fate} (its value is hidden)"
    before, after = ("absent" if value is None else value[:60] for value in (change.before, change.after))
    return f"{label} {name} went from {before} to {after}"
