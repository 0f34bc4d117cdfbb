"""The bytes that one launch reads and writes, given the sizes of its operands."""

import math
from collections.abc import Sequence

from ledgerprobe.attribution.rules import operators as rules
from ledgerprobe.ledger.program import Extent, Launch, Observation, Operand


def is_index(operand: Operand) -> bool:
    return operand.dtype in ("int32", "int64") and operand.tensor is None


def operand_bytes(launch: Launch, extents: Sequence[Extent], observation: Observation) -> list[int]:
    return [
        operand.item_bytes * _touched_elements(launch, extents, position, observation)
        for position, operand in enumerate(launch.operands)
    ]


def _touched_elements(launch: Launch, extents: Sequence[Extent], position: int, observation: Observation) -> int:
    operand, extent = launch.operands[position], extents[position]
    others = [pair for at, pair in enumerate(zip(launch.operands, extents, strict=True)) if at != position]
    indices = [size.elements for other, size in others if is_index(other) and other.access == "read"]
    passes = 2 if operand.access == "mutate" else 1
    match rules.touch(launch, operand) if extent.elements else "none":
        case "all":
            return passes * extent.elements
        case "none":
            return 0
        case "read" | "written":
            return extent.elements
        case "output":
            is_first = not any(o.argument in ("result", "out") for o in launch.operands[:position])
            return extent.elements * is_first
        case "gathered":
            return sum(size.elements for other, size in others if other.access == "write")
        case "filled_rows":
            return max(indices, default=0) * math.prod(extent.shape[1:])
        case "rows":
            # A model's table is indexed by row, and any other tensor by element.
            row = math.prod(extent.shape[1:]) if operand.tensor else 1
            return passes * (max(indices) * row if indices else extent.elements)
        case "scattered":
            return max((size.elements for _, size in others), default=0)
        case "tokens":
            return observation.tokens
        case "requests":
            return observation.requests
