"""A row's share of its table, where some of the amounts may be unknown."""

from collections.abc import Callable, Iterable

from ledgerprobe.attribution.entries import PRODUCTS
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.outputs.terminal.text import UNKNOWN


def has_all_bytes(figures: Figures) -> bool:
    return all(column in figures.values and column not in figures.partial for column in BYTE_COLUMNS)


def known_bytes(figures: Figures) -> int | None:
    """Columns of 0 beside an unknown one say nothing of their sum."""
    return figures.bytes or (0 if has_all_bytes(figures) else None)


def _has_all_time(figures: Figures) -> bool:
    return "device_ns" in figures.values and "device_ns" not in figures.partial


def known_time(figures: Figures) -> int | None:
    time = (figures.get("device_ns") or 0) + (figures.get("copy_ns") or 0)
    return time or (0 if _has_all_time(figures) else None)


class Shares:
    """Of the time or the bytes of rows, each given with its terms."""

    def __init__(self, rows: Iterable[tuple[tuple[str, ...], Figures]], of_time: bool = False) -> None:
        whole, products = Figures(), dict[str, Figures]()
        for terms, figures in rows:
            whole.add(figures)
            for term in PRODUCTS.intersection(terms) - {"gemm"}:
                products.setdefault(term, Figures()).add(figures)
        self._amount: Callable[[Figures], int | None] = known_time if of_time else known_bytes
        self._is_whole: Callable[[Figures], bool] = _has_all_time if of_time else has_all_bytes
        # The layers' weights are most of a step's bytes, so a share of the rest would say nothing.
        lacks_weights = not of_time and any(own.get("weight_bytes") is None for own in products.values())
        self._total = None if lacks_weights else self._amount(whole)
        self.is_partial = bool(self._total) and not self._is_whole(whole)
        self.measure = "known " * self.is_partial + ("time" if of_time else "bytes")

    def of(self, figures: Figures) -> float | None:
        amount = self._amount(figures)
        return amount / self._total if amount is not None and self._total else None

    def cell(self, figures: Figures) -> str:
        share = self.of(figures)
        return UNKNOWN if share is None else f"{share:.1%}{'+' * (not self._is_whole(figures))}"
