"""Turns what a user passes to `Probe` into plain values, or refuses it by name."""

import os
from collections.abc import Hashable, Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from ledgerprobe.ledger.model import CacheLayer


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


def cache_layers(caches: Any) -> tuple[CacheLayer, ...]:
    if not isinstance(caches, Iterable):
        raise _wrong("caches", "a list of CacheLayer", caches)
    return tuple(map(_cache_layer, caches))


def request_sizes(tokens: Any, cached: Any) -> tuple[list[int], list[int]]:
    added = _counts("tokens", tokens)
    earlier = [0] * len(added) if cached is None else _counts("cached", cached)
    if len(added) != len(earlier):
        raise ValueError(f"tokens has {len(added)} requests and cached has {len(earlier)}")
    return added, earlier


def variant(value: Any) -> Hashable:
    """A tensor is hashed by its identity, so each step would seem to take a new path."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, list | tuple):
        return tuple(map(variant, plain))
    if not isinstance(plain, Hashable):
        raise _wrong("variant", "hashable", value)
    return plain


def _cache_layer(cache: object) -> CacheLayer:
    if not isinstance(cache, CacheLayer):
        raise _wrong("each of caches", "a CacheLayer", cache)
    given = {name: size for name, size in vars(cache).items() if name != "module" and size is not None}
    sizes = {name: _count(f"CacheLayer.{name}", size) for name, size in given.items()}
    return CacheLayer(text("CacheLayer.module", cache.module), **sizes)


def _counts(name: str, values: Any) -> list[int]:
    plain = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(plain, list | tuple) and (
        not isinstance(plain, Iterable) or isinstance(plain, str | bytes | Mapping | Set)
    ):
        raise _wrong(name, "a sequence, with a count for each request", values)
    return [value if type(value) is int and value >= 0 else _count(f"each of {name}", value) for value in plain]


def _count(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 0:
        raise _wrong(name, "0 or more", value)
    return number


def _wrong(name: str, expected: str, value: object) -> ValueError:
    """Only a plain value is shown, as a tensor or a list may hold a prompt's tokens."""
    shown = repr(value)[:40] if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
    return ValueError(f"{name} must be {expected}, not {shown}")
