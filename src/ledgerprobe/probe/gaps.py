"""Keeps what a release of an engine lacks from costing more than itself."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ledgerprobe.engines import HookPoint
from ledgerprobe.probe.hooks import Hooks
from ledgerprobe.probe.messages import cause_of

_Fact = TypeVar("_Fact")


class Gaps:
    """Each gap gives one line. Lines wait until there is a probe to keep them."""

    def __init__(self, engine_title: str) -> None:
        self._title = engine_title
        self._lines: list[str] = []
        self._causes: set[str] = set()
        self._warn: Callable[[str], None] | None = None

    def report_to(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        for line in self._lines:
            warn(line)

    def read(self, fact: str, reader: Callable[[], _Fact]) -> _Fact | None:
        """What `reader` returns, or None if it fails."""
        try:
            return reader()
        except Exception as error:
            cause = cause_of(error)
            self._note(cause, f"the run lacks {fact}, which this {self._title} does not give ({cause})")
            return None

    def attribute(self, fact: str, owner: Any, name: str) -> Any:
        """The same for one attribute, and quick enough for every step."""
        try:
            return getattr(owner, name)
        except AttributeError:
            return self.read(fact, lambda: getattr(owner, name))

    def add_hooks(self, hooks: Hooks, table: Iterable[HookPoint], callbacks: object, **owners: Any) -> bool:
        """Adds the rows of the owners that are given, and returns whether all were found.

        An owner may be a list of objects. It is None where the engine runs without that part.
        """
        found_all = True
        for point in table:
            given = owners.get(point.owner)
            for owner in given if isinstance(given, list) else [given]:
                if owner is None:
                    continue
                names = (point.before, point.after, point.on_error)
                before, after, on_error = (getattr(callbacks, name) if name else None for name in names)
                only_while = getattr(callbacks, point.only_while) if point.only_while else None
                is_added = hooks.add(owner, point.function, before, after, on_error, point.around_block, only_while)
                if not is_added and point.without_it:
                    found_all = False
                    lacks = f"this {self._title} has no {point.function} for the probe to hook"
                    self._note(lacks, f"{lacks}, so {point.without_it}")
        return found_all

    def _note(self, cause: str, line: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            self._lines.append(line := f"{line}; the engine is unaffected")
            if self._warn:
                self._warn(line)
