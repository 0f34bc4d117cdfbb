"""Tells which key a pass will have, and afterwards which it had: graphs show only as they are replayed."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, get_args

from ledgerprobe.ledger.program import Segment, SegmentPath
from ledgerprobe.probe.steps.schedule import KeyCoverage

_SEGMENTS = frozenset(get_args(Segment))
_MOST_KEYS = 2048

Path = tuple[Segment, Hashable, bool, bool, int]  # segment, variant, one token, one request, the length of its size


class _Graphed(NamedTuple):
    path: Path
    padded_tokens: int
    graphs: tuple[object, ...]


class Keys:
    def __init__(self, write: Callable[[str, object], None]) -> None:
        self._write = write
        self._keys: list[SegmentPath] = []
        self._eager: dict[Path, KeyCoverage] = {}
        self._graphed: dict[_Graphed, KeyCoverage] = {}
        self._latest: dict[tuple[Path, int], KeyCoverage] = {}  # by padded tokens
        self._eager_from: dict[Path, int] = {}
        self._twins: dict[Hashable, int] = {}

    @property
    def is_full(self) -> bool:
        return len(self._keys) >= _MOST_KEYS

    def forget(self) -> None:
        self._eager.clear()
        self.forget_graphs()

    def forget_graphs(self) -> None:
        for table in (self._graphed, self._latest, self._eager_from):
            table.clear()

    def predict(self, path: Path, padded_tokens: int, has_graphs: bool) -> KeyCoverage | None:
        if has_graphs:
            if coverage := self._latest.get((path, padded_tokens)):
                return coverage
            # Engines capture up to some size, so one below all that ran eagerly may have a graph.
            if path[0] in ("forward", "draft") and padded_tokens < self._eager_from.get(path, padded_tokens + 1):
                return None
        return self._eager.get(path)

    def actual(self, path: Path, padded_tokens: int, graphs: tuple[object, ...]) -> KeyCoverage | None:
        """None once there are too many keys."""
        if not graphs:
            if self._latest:
                self._latest.pop((path, padded_tokens), None)
            if padded_tokens < self._eager_from.get(path, padded_tokens + 1) and not self.is_full:
                self._eager_from[path] = padded_tokens
            if path not in self._eager and not self.is_full:
                self._eager[path] = KeyCoverage(self._add(path))
            return self._eager.get(path)
        identity = _Graphed(path, padded_tokens, graphs)
        if not (coverage := self._graphed.get(identity)):
            if self.is_full:
                return None
            coverage = self._graphed[identity] = KeyCoverage(self._add(path, len(graphs), padded_tokens), True)
        self._latest[path, padded_tokens] = coverage
        return coverage

    def unobserved(self, key: int) -> int:
        """A key like this one that has no observations, so that its passes read as estimated."""
        if key not in self._twins:
            self._twins[key] = len(self._keys)
            self._store(SegmentPath(**{**vars(self._keys[key]), "id": len(self._keys)}))
        return self._twins[key]

    def overflow(self, path: Path) -> int:
        """One unobserved key for all the variants that found no room."""
        rest: Path = (path[0], "other variants", *path[2:])
        if rest not in self._twins:
            self._twins[rest] = self._add(rest)
        return self._twins[rest]

    def _add(self, path: Path, replays: int = 0, padded_tokens: int | None = None) -> int:
        name, variant, one_token, one_request, _ = path
        if name not in _SEGMENTS:
            raise ValueError(f"a segment is one of {', '.join(sorted(_SEGMENTS))}, not {name!r}")
        parts = variant if isinstance(variant, tuple) else (variant,)
        label = "irregular" if variant is None else " ".join(filter(None, map(str, parts)))
        self._store(SegmentPath(len(self._keys), name, label, one_token, one_request, replays, padded_tokens))
        return len(self._keys) - 1

    def _store(self, key: SegmentPath) -> None:
        self._keys.append(key)
        self._write("key", key)
