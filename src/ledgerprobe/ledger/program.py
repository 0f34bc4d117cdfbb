"""What the probe sees when it observes a segment of a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Segment = Literal["input_prep", "forward", "head", "sampler", "draft"]
Access = Literal["read", "write", "mutate"]


class Operand(NamedTuple):
    argument: str
    dtype: str
    item_bytes: int
    access: Access
    buffer: int  # equal for operands that share storage, which gives the data flow
    tensor: str | None = None  # the model's tensor that it lies in
    indirect: bool = False  # compiled code reaches it only through computed indices


class Launch(NamedTuple):
    name: str
    kind: Literal["operator", "compiled"]
    operands: tuple[Operand, ...]
    scope: tuple[str, ...] = ()  # the wrapper operators around it, outermost first
    module: str | None = None  # the module that one of those wrappers was called for
    code: str | None = None  # a digest of a compiled kernel's source


class Extent(NamedTuple):
    shape: tuple[int, ...]
    elements: int  # leaves out broadcasts, and elements that another operand of the launch covers


@dataclass(frozen=True)
class Program:
    id: int
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Key:
    """A path through a segment, which is expected to run one program."""

    id: int
    segment: Segment
    variant: str
    # PyTorch skips some copies when a dimension is 1, so these are paths of their own.
    one_token: bool
    one_request: bool


@dataclass(frozen=True)
class Observation:
    """One run of a program, with the size of every operand."""

    id: int
    key: int
    program: int
    size: tuple[int, ...]  # what operand sizes are fitted on: padded tokens and requests, unless the adapter says
    tokens: int
    requests: int
    extents: tuple[Extent, ...]
    operands: tuple[int, ...]  # an index into `extents` for each operand of each launch, in order
    during_startup: bool = False

    def extents_by_launch(self, program: Program) -> Iterator[tuple[Extent, ...]]:
        start = 0
        for launch in program.launches:
            end = start + len(launch.operands)
            yield tuple(self.extents[index] for index in self.operands[start:end])
            start = end
