"""What the probe sees when it observes a segment of a step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Segment = Literal["input_prep", "forward", "head", "sampler", "draft", "encoder", "kv_transfer"]
MODEL_PASSES: tuple[Segment, ...] = ("forward", "draft", "encoder")  # the segments that engines capture graphs of
SEGMENT_TITLES: dict[Segment, str] = {
    "input_prep": "input preparation",
    "kv_transfer": "KV transfer",
    "encoder": "the encoder",
    "forward": "the forward pass",
    "head": "the head",
    "sampler": "the sampler",
    "draft": "the drafter",
}
Access = Literal["read", "write", "mutate"]
# `compiled` is Inductor's, and `triton` written by hand. A `library` call goes past the dispatcher. A `node` is in a
# graph, but was launched by nothing that we saw. A `graph` is a replay of one whose capture we did not see. A `copy`
# is an operator that the device does as a transfer, with no kernel. A `transfer` is no launch, but the bytes of
# cache that were moved by address or by a network adapter, which no operand shows.
Kind = Literal["operator", "compiled", "triton", "library", "node", "graph", "copy", "transfer"]
LATER_PASS = "later"  # ends the variant of a drafter's pass that has fewer tokens than its step
COMBO = " (combo)"  # ends the name of a kernel that holds independent pieces of work, which is not fusion


class Operand(NamedTuple):
    argument: str
    dtype: str
    item_bytes: int
    access: Access
    buffer: int  # equal for operands that share storage, which gives the data flow
    tensor: str | None = None  # the model's tensor that it lies in
    indirect: bool = False  # compiled code reaches it only through computed indices


class ObservedLaunch(NamedTuple):
    name: str
    kind: Kind
    operands: tuple[Operand, ...]
    scope: tuple[str, ...] = ()  # the wrapper operators around it, outermost first
    module: str | None = None  # the module that one of those wrappers was called for
    code: str | None = None  # a digest of a kernel's source and launch configuration
    graph: int | None = None  # which of its segment's replays runs it
    site: str | None = None  # the id of its `CallSite`


class SourceLine(NamedTuple):
    path: str  # within its package, or within Inductor's cache
    line: int | None
    function: str
    is_generated: bool = False


@dataclass(frozen=True)
class CallSite:
    """Where a launch was made. For one in a graph, that is where it was captured."""

    id: str
    lines: tuple[SourceLine, ...]  # the innermost first, without PyTorch's own
    operators: tuple[str, ...] = ()  # that Inductor made a compiled kernel from

    @property
    def telling_line(self) -> SourceLine | None:
        """For where there is room for one. An inner function is most often a decorator's, and says nothing."""
        telling = [line for line in self.lines if "<locals>" not in line.function] or self.lines
        return telling[0] if telling else None


class Node(NamedTuple):
    """Device work in a CUDA graph, as the driver lists it. A `nested` node holds a graph of its own."""

    kind: Literal["kernel", "memcpy", "memset", "nested"]
    name: str
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None


class GraphKernel(NamedTuple):
    """A launch in a captured graph, which may never be replayed."""

    launch: str
    code: str | None
    nodes: tuple[Node, ...]
    launches: int  # in one graph


@dataclass(frozen=True)
class CapturedGraph:
    launches: int
    kernels: int | None  # None if its nodes could not be listed
    digest: str  # of its launches, and its kernels' names, grids and blocks
    during_startup: bool
    is_trial: bool = False
    new_kernels: tuple[GraphKernel, ...] | None = None  # that no earlier graph held; None in older runs


def serving_graphs(graphs: Iterable[CapturedGraph]) -> list[CapturedGraph]:
    """Of those captured at start-up. An autotuner's trials never serve, and only a cold start has them."""
    captured = [graph for graph in graphs if graph.during_startup]
    return [graph for graph in captured if not graph.is_trial] or captured


class Extent(NamedTuple):
    shape: tuple[int, ...]
    elements: int  # leaves out broadcasts, and elements that another operand of the launch covers


@dataclass(frozen=True)
class Program:
    id: int
    launches: tuple[ObservedLaunch, ...]


@dataclass(frozen=True)
class SegmentPath:
    """A path through a segment, which is expected to run one program."""

    id: int
    segment: Segment
    variant: str
    # PyTorch skips some copies when a dimension is 1, so these are paths of their own.
    one_token: bool
    one_request: bool
    replays: int = 0
    padded_tokens: int | None = None  # fixed by the graphs, so its runs are sized by real tokens and requests


@dataclass(frozen=True)
class Observation:
    """One run of a program, with the size of every operand."""

    id: int
    key: int  # its path's number, under the name that runs store
    program: int
    # What operand sizes are fitted on: padded tokens and requests, unless the adapter says. A sample's has none.
    size: tuple[int, ...]
    tokens: int
    requests: int
    extents: tuple[Extent, ...]
    operands: tuple[int, ...]  # an index into `extents` for each operand of each launch, in order
    during_startup: bool = False
    nodes: tuple[Node, ...] = ()
    launch_nodes: tuple[tuple[int, ...] | None, ...] = ()  # each launch's indices into `nodes`, where those are known

    def nodes_of(self, launch: int) -> list[Node] | None:
        indices = self.launch_nodes[launch] if self.launch_nodes else None
        return None if indices is None else [self.nodes[index] for index in indices]

    def extents_by_launch(self, program: Program) -> Iterator[tuple[Extent, ...]]:
        extents, start = tuple(map(self.extents.__getitem__, self.operands)), 0
        for launch in program.launches:
            end = start + len(launch.operands)
            yield extents[start:end]
            start = end
