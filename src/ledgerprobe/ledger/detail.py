"""All that is known of one launch besides its figures. A source works it out only when it is asked."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ledgerprobe.store.records.program import Access, CallSite, Node

OperandRole = Literal["weight", "activation", "kv"]


class ModelName(NamedTuple):
    """A module's or a tensor's name. Its layer is counted from the launch's, so that like layers have equal names."""

    start: str
    layers_on: int | None = None  # None if `start` is the whole name
    end: str = ""

    def in_layer(self, layer: int | None) -> str:
        """With no layer, N stands for its number."""
        if self.layers_on is None:
            return self.start
        if layer is not None:
            return f"{self.start}{layer + self.layers_on}{self.end}"
        number = f"N{self.layers_on:+}" if self.layers_on else "N"
        return f"{self.start}{number}{self.end}"


class OperandDetail(NamedTuple):
    argument: str | None
    tensor: ModelName | None
    dtype: str | None
    item_bytes: float
    shape: tuple[int, ...]
    access: Access | None
    role: OperandRole | None
    # The elements that it reads and writes. None if that is unknown, or if a `Charge` has the part that it uses.
    touched: float | None


class Charge(NamedTuple):
    """Bytes that follow from the step and not from an operand's size, as those of the cache and the experts do."""

    role: OperandRole
    what: str  # is counted, such as "tokens of context"
    times: float
    bytes_each: float


class LaunchDetail(NamedTuple):
    """None is unknown."""

    operator: str  # its name without its kernels
    kernels: tuple[Node, ...] | None = None  # and its copies
    in_graph: bool | None = None
    operands: tuple[OperandDetail, ...] | None = None
    charges: tuple[Charge, ...] = ()
    modules: tuple[ModelName, ...] = ()
    scope: tuple[str, ...] = ()  # the operators around it, outermost first
    code: str | None = None  # a digest of its source and launch configuration
    site: CallSite | None = None
    # Where its shapes are not this step's, the tokens of the step that they were seen in.
    seen_at_tokens: int | None = None


Describe = Callable[[], LaunchDetail]
