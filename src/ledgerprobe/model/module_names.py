"""Matches a checkpoint's modules against the names in a quantisation config."""

import fnmatch
import re
import time
from collections.abc import Iterable, Sequence
from typing import Literal

from ledgerprobe.cpu_limit import OverCpuLimit, cpu_limit

# exact: the whole path. parts: any run of its dotted parts, so a parent or a leaf too. text: anywhere in it.
Matching = Literal["exact", "parts", "text"]

# A list may name what an engine or a checkpoint holds as one module.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# For all of a model's modules together. Real configs need a small part of it.
_MATCHING_SECONDS, _MORE_FOR_EACH_PATTERN = 2.0, 0.02
_ROOT = re.compile(r"(?<![\w.])(?:(?:model|language_model|text_model|llm|thinker|backbone|transformer|decoder)\.)+")


def roots_in(names: Iterable[str]) -> set[str]:
    """The paths under which these names put the language model. Each wrapper, and each release of one, has its own."""
    return {"model.", *_ROOT.findall(" ".join(names).replace("\\", ""))}


class NameList:
    """`re:` starts a regular expression. Unless matching is exact, `*` is a wildcard."""

    def __init__(self, names: Iterable[str], matching: Matching) -> None:
        self._is_exact = matching == "exact"
        self._literals: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for name in names:
            shards = (name.replace(fused, shard) for fused in _FUSED if fused in name for shard in _FUSED[fused])
            for form in (name, *shards):
                self._add(form, matching)
        self._seconds_left = _MATCHING_SECONDS + _MORE_FOR_EACH_PATTERN * len(self._patterns)

    def _add(self, name: str, matching: Matching) -> None:
        if name.startswith("re:"):
            try:
                self._patterns.append(re.compile(name.removeprefix("re:")))
            except (re.error, OverflowError) as error:
                raise ValueError(f"{name!r:.80} is not a regular expression: {error}") from None
        elif "*" in name and matching != "exact":
            self._patterns += (re.compile(fnmatch.translate(form)) for form in (name, f"{name}.*"))
        # Layer 1 is not layer 10, and a router called `gate` is not `gate_proj`.
        elif matching == "text" and not re.search(r"\d|gate$|^$", name):
            self._patterns.append(re.compile(f".*{re.escape(name)}"))
        else:
            self._literals.add(name.removesuffix(".weight").strip("."))

    def has(self, paths: Sequence[str]) -> bool:
        """`paths` are the names that one module goes by."""
        for path in paths if self._literals else ():
            if not self._literals.isdisjoint([path] if self._is_exact else _runs(path.split("."))):
                return True
        return bool(self._patterns) and self._matches(paths)

    def _matches(self, paths: Sequence[str]) -> bool:
        started, pattern = time.thread_time(), self._patterns[0]
        try:
            with cpu_limit(self._seconds_left):
                for pattern in self._patterns:
                    if any(map(pattern.match, paths)):
                        return True
        except OverCpuLimit:
            raise ValueError(f"the quantisation's pattern {pattern.pattern!r:.80} takes too long to match") from None
        finally:
            self._seconds_left -= time.thread_time() - started
        return False


def _runs(parts: list[str]) -> Iterable[str]:
    return (".".join(parts[start:end]) for start in range(len(parts)) for end in range(start + 1, len(parts) + 1))
