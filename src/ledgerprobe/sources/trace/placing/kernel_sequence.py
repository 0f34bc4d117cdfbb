"""A step's kernels in order, with the terms that their names and operators give them."""

import re
from collections.abc import Sequence, Set

from ledgerprobe.ledger.rules import operators as rules
from ledgerprobe.ledger.rules.kernels import KernelRules
from ledgerprobe.ledger.rules.table import RULES, Terms
from ledgerprobe.sources.plan.layer_names import NVTX_PREFIX
from ledgerprobe.store.records.trace import Activity

MIXING = frozenset({"attention", "kv_write", "linear_attention"})
FEED_FORWARD = frozenset({"activation", "routing", "moe"})
PRODUCTS = frozenset({"gemm", "moe"})
ASTRAY = "o"  # the shape of a kernel whose name cannot be right for its place, and whose place says nothing of it
MODEL_RANGE = "ledgerprobe model"  # among a launch's operators, if the engine marked it as the model's own
_NOTHING: Terms = frozenset()
_LETTERS = {frozenset({"quant"}): "Q", frozenset({"lora"}): "L", frozenset({"routing"}): "U"}  # for idioms


class KernelSequence:
    """Positions count kernels alone; `indices` leads back to the activities, which include copies."""

    def __init__(self, activities: Sequence[Activity], kernel_rules: KernelRules, ordered: bool = True) -> None:
        self.indices = [index for index, activity in enumerate(activities) if activity.kind == "kernel"]
        self.kernels = [activities[index] for index in self.indices]
        families = [kernel_rules.family(kernel.name) for kernel in self.kernels]
        self.shapes = [family.shape for family in families]
        self.named = [family.terms for family in families]  # by their own names alone
        self.terms = [
            _with_operators(family.terms, kernel) if kernel.operators else family.terms
            for family, kernel in zip(families, self.kernels, strict=True)
        ]
        for at, shape in enumerate(self.shapes):
            if shape and not self.named[at] and self.terms[at] == {"gemm"}:  # A product's operator also lays out data.
                self.shapes[at] = "g"
        if ordered:
            self._mark_idioms()
        # Plain attention is two products around a softmax.
        self.has_attention_kernels = any(terms & MIXING for terms in self.terms)

    def __len__(self) -> int:
        return len(self.terms)

    def first(self, wanted: Set[str], start: int, end: int) -> int | None:
        return next((at for at in range(start, end) if self.terms[at] & wanted), None)

    def last(self, wanted: Set[str], start: int, end: int) -> int | None:
        return next((at for at in reversed(range(start, end)) if self.terms[at] & wanted), None)

    def has(self, wanted: Set[str], start: int, end: int) -> bool:
        return self.first(wanted, start, end) is not None

    def products(self, start: int, end: int, wanted: Set[str] = frozenset({"gemm"})) -> list[int]:
        return [at for at in range(start, end) if not self.terms[at].isdisjoint(wanted) and self.shapes[at] != "g"]

    def all_products(self) -> list[int]:
        """Before their places have given them other terms."""
        named = [at for at, shape in enumerate(self.shapes) if shape == "G"]
        return sorted({*self.products(0, len(self), PRODUCTS), *named})

    def in_one_replay(self, at: int) -> bool:
        """Whether a kernel and the one before it are."""
        kernel = self.kernels[at]
        return bool(at and kernel.in_graph and self.kernels[at - 1].in_graph and not kernel.host_launches)

    def is_mixer(self, at: int) -> bool:
        """An indexer serves attention from among its projections, and so does not show where attention is."""
        return not self.terms[at].isdisjoint(MIXING) and self.shapes[at] != "i"

    def is_unknown(self, at: int) -> bool:
        """No rule knows it, so it may be anything, a product included."""
        return not (self.terms[at] or self.shapes[at])

    def start_of_norm(self, at: int, limit: int) -> int:
        """An unfused norm is several kernels, and so may be the operator that sums the ranks' parts for it."""
        if at > limit and self.kernels[at].same_operator and "collective" in self.terms[at] & self.terms[at - 1]:
            return at - 1
        while at > limit and self.shapes[at] in set("pmrsaxc") and self.terms[at - 1] == self.terms[at]:
            at -= 1
        return at

    def _mark_idioms(self) -> None:
        letters = "".join(map(_letter, self.terms, self.shapes))
        for idiom in RULES.idioms:
            for match in re.finditer(idiom.letters, letters):
                self.terms[match.start() : match.end()] = [idiom.terms] * len(match[0])


def _letter(terms: Terms, shape: str) -> str:
    if "gemm" in terms:
        return "G"
    if terms and shape not in ("T", "F"):
        return _LETTERS.get(terms, ".")
    return shape or "."


def _operators(activity: Activity) -> list[str]:
    """TensorRT's layers are named by module path, which the rules for operators would misread."""
    return [name for name in activity.operators if not name.startswith(NVTX_PREFIX)]


def operator_terms(activity: Activity) -> Terms:
    return next(filter(None, map(rules.operator_terms, reversed(_operators(activity)))), _NOTHING)


def _with_operators(terms: Terms, kernel: Activity) -> Terms:
    """A kernel's name is the more exact; its operator speaks for one that could serve anything."""
    if terms - {"gemm", "softmax"} or kernel.name.startswith("triton_"):
        return terms
    if not terms:
        return operator_terms(kernel)
    enclosing = _NOTHING.union(*map(rules.operator_terms, _operators(kernel)))
    return enclosing & MIXING or terms
