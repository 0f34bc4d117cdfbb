"""Exact affine fits: what was seen at a few sizes gives the sum over steps of any size."""

from collections.abc import Sequence
from fractions import Fraction

Vector = Sequence[int | Fraction]


def _dot(left: Vector, right: Vector) -> Fraction:
    return Fraction(sum(a * b for a, b in zip(left, right, strict=True)))


class Span:
    """The sizes at which any affine function is fixed by its values at the sizes added so far."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, list[int]]] = []

    def _remainder(self, size: Sequence[int], count: int) -> list[int]:
        vector = [count, *size]
        for pivot, row in self._rows:
            vector = [v * row[pivot] - r * vector[pivot] for v, r in zip(vector, row, strict=True)]
        return vector

    def covers(self, size: Sequence[int], count: int = 1) -> bool:
        """With a count, `size` is the sum of that many sizes."""
        return not any(self._remainder(size, count))

    def add(self, size: Sequence[int]) -> bool:
        """Returns whether the span grew."""
        remainder = self._remainder(size, 1)
        pivot = next((index for index, value in enumerate(remainder) if value), None)
        if pivot is not None:
            self._rows.append((pivot, remainder))
        return pivot is not None

    @property
    def complete(self) -> bool:
        return bool(self._rows) and len(self._rows) == len(self._rows[0][1])


def sample_weights(sizes: Sequence[Sequence[int]], total_size: Sequence[int], count: int) -> list[Fraction]:
    """Weights w for which sum(w[i] * f(sizes[i])) is the least-squares sum of f over `count` steps.

    The result is exact for an affine f inside the samples' span. A direction in which the samples never
    varied adds nothing.
    """
    weights = [Fraction(0)] * len(sizes)
    basis: list[tuple[list[Fraction], Fraction]] = []
    for values, total in zip([[1] * len(sizes), *zip(*sizes, strict=True)], [count, *total_size], strict=True):
        column, target = [Fraction(value) for value in values], Fraction(total)
        for earlier, earlier_target in basis:
            share = _dot(column, earlier) / _dot(earlier, earlier)
            column = [value - share * other for value, other in zip(column, earlier, strict=True)]
            target -= share * earlier_target
        if norm := _dot(column, column):
            basis.append((column, target))
            weights = [weight + value * target / norm for weight, value in zip(weights, column, strict=True)]
    return weights
