"""What one run knows of a kernel's form, and how that differs from the other run's."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ledgerprobe.analysis.report.kernel_names import kernel_name, readable_symbol
from ledgerprobe.ledger.detail import LaunchDetail, OperandDetail
from ledgerprobe.ledger.ledger import KernelUse
from ledgerprobe.store.records.program import GraphKernel, Node

Aspect = Literal[
    "kernels", "template_arguments", "parameters", "grid", "block", "operands", "code", "terms", "launches", "bytes"
]
_LONGEST_CODE = 200  # A longer one joins the codes of several forms.


class Difference(NamedTuple):
    """Each side's value is that of one launch which the other side lacks."""

    aspect: Aspect
    before: str | None
    after: str | None


class Forms:
    """The values that each aspect has among some launches of one name. One that any of them lacks is unknown."""

    def __init__(self) -> None:
        self._values: dict[Aspect, dict[str, None]] = defaultdict(dict)  # in the order of their launches
        self._unknown: set[Aspect] = set()
        self.symbols: dict[str, None] = {}

    def add(self, aspect: Aspect, value: str | None) -> None:
        if value is None:
            self._unknown.add(aspect)
        else:
            self._values[aspect][value] = None

    def add_launch(self, detail: LaunchDetail) -> None:
        """At another size a launch may take other kernels and shapes, and only its code says anything."""
        is_of_this_size = detail.seen_at_tokens is None
        self.add("code", detail.code)
        self._add_nodes(detail.kernels, is_of_this_size)
        has_operands = is_of_this_size and detail.operands is not None
        self.add("operands", ", ".join(map(_operand_words, detail.operands or ())) if has_operands else None)

    def add_captured(self, kernel: GraphKernel) -> None:
        self.add("code", kernel.code)
        self._add_nodes(kernel.nodes or None, is_of_this_size=True)
        self.add("launches", f"{kernel.launches:,} in a graph")

    def _add_nodes(self, nodes: Iterable[Node] | None, is_of_this_size: bool) -> None:
        kernels = [node for node in nodes or () if node.kind == "kernel"]
        self.symbols.update((node.name, None) for node in kernels)
        is_known = nodes is not None and is_of_this_size
        values: dict[Aspect, list[str | None]] = {
            "kernels": [kernel_name(node.name) for node in kernels] or ["none"],
            "template_arguments": [readable_symbol(node.name) for node in kernels],
            "parameters": [node.name for node in kernels],
            "grid": [_sizes(node.grid) for node in kernels],
            "block": [_sizes(node.block) for node in kernels],
        }
        for aspect, own in values.items():
            self.add(aspect, ", ".join(filter(None, own)) if is_known and None not in own else None)

    def differences(self, after: "Forms") -> list[Difference]:
        """A launch that is only added or removed brings values of its own, which are no change of the others."""
        found: dict[Aspect, Difference] = {}
        for aspect in list(self._values):
            only_before = [value for value in self._values[aspect] if value not in after._values[aspect]]
            only_after = [value for value in after._values[aspect] if value not in self._values[aspect]]
            if only_before and only_after and aspect not in self._unknown | after._unknown:
                found[aspect] = Difference(aspect, only_before[0], only_after[0])
        # Each of these three implies the next, so the first says it all.
        if "kernels" in found or "template_arguments" in found:
            found.pop("parameters", None)
        if "kernels" in found:
            found.pop("template_arguments", None)
        return list(found.values())


def renaming(before: str, after: str) -> Difference:
    """Of one function under two whole names."""
    if readable_symbol(before) == readable_symbol(after):
        return Difference("parameters", before, after)
    return Difference("template_arguments", readable_symbol(before), readable_symbol(after))


def differences_in_use(before: Counter[KernelUse], after: Counter[KernelUse], code: Aspect) -> Iterator[Difference]:
    """In what the fingerprint has of one kernel. `code` is what its source keeps under that name."""
    if before.total() != after.total():
        yield Difference("launches", f"{before.total():,}", f"{after.total():,}")
    for aspect, old, new in zip((code, "operands", "terms"), _uses(before), _uses(after), strict=True):
        if old - new and new - old:
            values = [min(old - new), min(new - old)]
            yield Difference(aspect, *[value if 0 < len(value) <= _LONGEST_CODE else None for value in values])


def _uses(kernels: Counter[KernelUse]) -> tuple[set[str], set[str], set[str]]:
    codes = {kernel.code or "" for kernel in kernels}
    return codes, {", ".join(kernel.dtypes) for kernel in kernels}, {"+".join(kernel.terms) for kernel in kernels}


def _sizes(sizes: tuple[int, ...] | None) -> str | None:
    return "x".join(map(str, sizes)) if sizes else None


def _operand_words(operand: OperandDetail) -> str:
    """The size of a cache or a workspace follows the free memory, and is no part of the kernel."""
    is_used_whole = operand.touched is not None and operand.touched >= math.prod(operand.shape)
    return f"{operand.dtype or ''}[{'x'.join(map(str, operand.shape)) if is_used_whole else '*'}]"
