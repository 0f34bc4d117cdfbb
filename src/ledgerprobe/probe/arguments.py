"""Turns what a user passes to `Probe` into plain values, or refuses it by name."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from ledgerprobe.store.records.model import CacheLayer, ExpertLayer
from ledgerprobe.store.records.program import Segment
from ledgerprobe.store.records.startup import CacheEvidence, Startup
from ledgerprobe.store.records.step import PHASES

_SEGMENTS = get_args(Segment)
_PLAIN_SEQUENCES = (list, tuple)
_MOST_TOKENS = 2**40  # a step's query-key pairs must stay within what a run's reader takes
_Layer = TypeVar("_Layer", CacheLayer, ExpertLayer)


class BadArgument(ValueError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def refusal(error: BadArgument) -> str:
    return f"{error}; such calls are left out of the run, and the rest is recorded"


def check_model(model: object) -> None:
    if not all(hasattr(model, method) for method in ("parameters", "named_modules")):
        raise _wrong("model", "a torch.nn.Module", model)


def integer(name: str, value: Any) -> int:
    """Also from a tensor, from NumPy, and from text such as an environment variable."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if (isinstance(value, str) or int(value) == value) and abs(int(value)) < 2**63:
            return int(value)
    raise _wrong(name, "a whole number", value)


def seconds(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if (number := float(value)) == number:
            return number
    raise _wrong(name, "a number of seconds", value)


def path(name: str, value: Any) -> Path:
    with suppress(TypeError):
        return Path(os.fsdecode(value))
    raise _wrong(name, "a path", value)


def text(name: str, value: Any) -> str:
    """A file's name may hold bytes that are not UTF-8, which no record can."""
    with suppress(TypeError):
        return os.fsdecode(value).encode(errors="replace").decode()
    raise _wrong(name, "text or a path", value)


def version(value: object) -> str | None:
    return None if value is None else text("engine_version", str(value))


def layers(name: str, given: Any, kind: type[_Layer]) -> tuple[_Layer, ...]:
    if not isinstance(given, Iterable):
        raise _wrong(name, f"a list of {kind.__name__}", given)
    return tuple(_layer(name, each, kind) for each in given)


def request_sizes(tokens: Any, cached: Any) -> tuple[list[int], list[int]]:
    added = counts("tokens", tokens)
    earlier = [0] * len(added) if cached is None else counts("cached", cached)
    if len(added) != len(earlier):
        raise _unequal(added, earlier)
    return added, earlier


def step_sizes(phase: Any, tokens: Any, cached: Any) -> tuple[Sequence[int], Sequence[int]]:
    """Every step passes through this, so plain lists of whole numbers are checked without a loop."""
    if type(phase) is not str or phase not in PHASES:
        raise _wrong("phase", f"one of {', '.join(PHASES)}", phase)
    try:
        is_plain = type(tokens) in _PLAIN_SEQUENCES and type(cached) in _PLAIN_SEQUENCES
        is_plain = is_plain and type(whole := sum(tokens) + sum(cached)) is int and whole < _MOST_TOKENS
        is_plain = is_plain and min(cached) >= 0 and (not tokens or min(tokens) > 0)
    except (TypeError, ValueError):
        is_plain = False
    if not is_plain:
        tokens, cached = counts("tokens", tokens), counts("cached", cached)
    if len(tokens) > len(cached):
        raise _unequal(tokens, cached)
    return tokens, cached


def segment(name: Any) -> Segment:
    if type(name) is not str or name not in _SEGMENTS:
        raise _wrong("a segment's name", f"one of {', '.join(_SEGMENTS)}", name)
    found: Segment = _SEGMENTS[_SEGMENTS.index(name)]
    return found


def size(given: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        if type(given) is tuple and type(sum(given)) is int:
            return given
    return tuple(counts("size", given))


def startup(given: Any) -> Startup:
    if not isinstance(given, Startup):
        raise _wrong("startup", "a Startup", given)
    if not isinstance(given.cache, CacheEvidence | None):
        raise _wrong("Startup.cache", "a CacheEvidence", given.cache)
    if not isinstance(given.settings, dict) or not all(
        type(text) is str for pair in given.settings.items() for text in pair
    ):
        raise _wrong("Startup.settings", "text by name, as `flatten` gives it", given.settings)
    numbers = {name: getattr(given, name) for name in ("wall_ns", "weights_ns", "kv_cache_tokens")}
    known: dict[str, Any] = {
        name: integer(f"Startup.{name}", round(value) if isinstance(value, float) else value)
        for name, value in numbers.items()
        if value is not None or name == "wall_ns"
    }
    return replace(given, **known)


def variant(value: Any) -> Hashable:
    """A tensor is hashed by its identity, so each step would seem to take a new path."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list | tuple):
        return tuple(map(variant, plain))
    if not isinstance(plain, Hashable):
        raise _wrong("variant", "hashable", value)
    return plain


def _layer(name: str, layer: object, kind: type[_Layer]) -> _Layer:
    if not isinstance(layer, kind):
        raise _wrong(f"each of {name}", f"a {kind.__name__}", layer)
    fields: dict[str, Any] = {"module": text(f"{kind.__name__}.module", layer.module)}
    for field, value in vars(layer).items():
        if field in ("gated", "is_causal", "is_borrowed"):
            fields[field] = bool(value)
        elif field == "path":
            fields[field] = value and text("CacheLayer.path", value)
        elif field != "module" and (value is not None or kind is ExpertLayer):
            fields[field] = count(f"{kind.__name__}.{field}", value)
    return kind(**fields)


def counts(name: str, values: Any) -> list[int]:
    plain = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(plain, list | tuple) and (
        not isinstance(plain, Iterable) or isinstance(plain, str | bytes | Mapping | Set)
    ):
        raise _wrong(name, "a sequence, with a count for each request", values)
    each = f"each of {name}"
    return [value if type(value) is int and 0 <= value < _MOST_TOKENS else count(each, value) for value in plain]


def count(name: str, value: Any) -> int:
    number = integer(name, value)
    if not 0 <= number < _MOST_TOKENS:
        raise _wrong(name, "0 or more" if number < 0 else f"below {_MOST_TOKENS:,}", value)
    return number


def _unequal(tokens: Sequence[int], cached: Sequence[int]) -> BadArgument:
    return BadArgument("cached", f"tokens has {len(tokens)} requests and cached has {len(cached)}")


def _wrong(name: str, expected: str, value: object) -> BadArgument:
    """Only a plain value is shown, as a tensor or a list may hold a prompt's tokens."""
    shown = repr(value)[:40] if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
    return BadArgument(name, f"{name} must be {expected}, not {shown}")
