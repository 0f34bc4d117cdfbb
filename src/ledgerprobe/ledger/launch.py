"""What one launch does, in the form that every source gives. `cost.py` turns it into bytes and FLOPs."""

from typing import NamedTuple

from ledgerprobe.ledger.detail import OperandRole as OperandRole
from ledgerprobe.ledger.rules.table import Touch
from ledgerprobe.store.records.program import Access
from ledgerprobe.store.records.step import NO_WINDOW

INDEX_DTYPES = ("int32", "int64")
_ONLY: dict[Touch, Access] = {"read": "read", "written": "write", "scattered": "write", "filled_rows": "write"}


class SizedOperand(NamedTuple):
    shape: tuple[int, ...]
    elements: float  # This leaves out broadcasts. A config gives a fraction for what happens only on average.
    dtype: str
    item_bytes: float
    access: Access = "read"
    role: OperandRole = "activation"
    touch: Touch = "all"
    is_table: bool = False  # An index picks a row of a table, and an element of any other tensor.

    @property
    def real_access(self) -> Access:
        """A schema may say that an operand changes in place, where it is known to be only read or only written."""
        return _ONLY.get(self.touch, self.access)

    @property
    def is_index(self) -> bool:
        return self.dtype in INDEX_DTYPES and self.access == "read" and not self.is_table


class StepRates(NamedTuple):
    """Work that follows from the step's context, requests and tokens. The bytes are the cache's."""

    window: int = NO_WINDOW
    bytes_per_context_token: float = 0
    bytes_per_token: float = 0
    bytes_per_request: float = 0
    flops_per_pair: float = 0
    flops_per_token: float = 0

    @property
    def covers_cache(self) -> bool:
        return bool(self.bytes_per_context_token or self.bytes_per_token or self.bytes_per_request)


class Experts(NamedTuple):
    """A stack of weights of which each token takes a few: a mixture's experts, or LoRA's adapters."""

    total: int
    held: int  # on this rank
    per_token: int | None  # If this is unknown, every one is charged.
    bytes_each: float
    flops_each: int | None = None  # for one token in one expert
    shared: int = 0  # of them, those that every token takes
    groups: int = 1  # the copies of attention whose tokens they serve


class Launch(NamedTuple):
    operands: tuple[SizedOperand, ...] = ()  # A cache and a stack of experts are not among them.
    flops: int | None = 0  # that follow from its operands
    rates: StepRates = StepRates()
    experts: Experts | None = None
    is_padded: bool = False  # Its operands have the step's padding, whose FLOPs are not the model's.
    unsized: tuple[OperandRole, ...] = ()  # the roles in which it has an operand of unknown size
