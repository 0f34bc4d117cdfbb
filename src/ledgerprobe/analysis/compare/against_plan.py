"""What a plan cannot be held to in a recording: copies, cuBLAS's own choices, and bytes that were never observed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry
from ledgerprobe.ledger.ledger import KernelUse, Ledger
from ledgerprobe.ledger.rules.kernels import KernelRules


def is_predicted(ledger: Ledger) -> bool:
    return all(entry.figures.basis.get("kernels") == "config" for entry in ledger.entries)


def recording_beside_a_plan(sides: Sequence[Ledger]) -> Ledger | None:
    """The side that is a recording with no shapes, if the other is a plan. The bytes of both come from a config."""
    for plan, other in (sides, sides[::-1]):
        if is_predicted(plan) and other.timeline and other.worker.source and not any(map(_has_shapes, other.entries)):
            return other
    return None


def _has_shapes(entry: Entry) -> bool:
    return bool(entry.figures.get("kernels")) and "operands" in map(entry.figures.basis.get, BYTE_COLUMNS)


def without_split_sums(kernels: Counter[KernelUse]) -> Counter[KernelUse]:
    """cuBLAS may split a GEMM along K, and sum the parts in a second kernel. That undoes no fusion."""
    rules, kept = KernelRules(), Counter[KernelUse]()
    for kernel, count in kernels.items():
        family = rules.family(kernel.name)
        if not (family.shape == "g" and "gemm" in family.terms):
            kept[kernel] = count
    return kept


def gaps_beside_a_plan(sides: Sequence[Ledger]) -> Iterator[str]:
    if recording_beside_a_plan(sides):
        yield "bytes by row, and copies: the recording has no shapes, so its bytes are predicted too"
    if is_predicted(sides[0]) != is_predicted(sides[1]):
        for name, side in zip("AB", sides, strict=True):
            if sums := side.kernels.total() - without_split_sums(side.kernels).total():
                yield f"cuBLAS's split-K sums, which no plan predicts: they are {sums:,} of {name}'s launches in a pass"
