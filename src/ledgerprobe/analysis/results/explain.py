"""The result of `explain`."""

from typing import Annotated, Literal

from msgspec import Struct

from ledgerprobe.analysis.results import SCHEMA, Terms, about
from ledgerprobe.analysis.results.figures import FigureFields, in_json
from ledgerprobe.analysis.results.ranks import Worker
from ledgerprobe.ledger.detail import Charge, LaunchDetail, OperandDetail, OperandRole
from ledgerprobe.ledger.figures import Figures
from ledgerprobe.store.records.program import Access, Segment
from ledgerprobe.store.records.step import Phase


class LaunchedKernel(Struct):
    kind: Literal["kernel", "memcpy", "memset", "nested"]
    name: Annotated[str, about("As the device gave it, which may be mangled.")]
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None


class LaunchOperand(Struct):
    argument: str | None
    tensor: Annotated[str | None, about("The model's tensor that it lies in.")]
    dtype: str | None
    shape: tuple[int, ...]
    access: Access | None
    role: OperandRole | None
    elements_touched: Annotated[
        float | None,
        about("Read and written. Null if unknown, or if `other_bytes` has the part of it that the launch uses."),
    ]
    element_bytes: float


class OtherBytes(Struct):
    """`count` times `bytes_each`, such as the tokens of context times the cache's bytes for one."""

    role: OperandRole
    what: str
    count: float
    bytes_each: float


class CodeLine(Struct):
    path: Annotated[str, about("Within its package or, if it is generated, within Inductor's cache.")]
    line: int | None
    function: str
    generated: bool


class ExplainedLaunch(Struct):
    """Null is unknown. Its operands' bytes and its other bytes add up to those of its figures."""

    segment: Segment
    layer: int | None
    terms: Terms
    name: str
    in_graph: bool | None
    kernels: list[LaunchedKernel] | None
    modules: list[str] | None
    inside: Annotated[tuple[str, ...] | None, about("The operators around it, outermost first.")]
    call_site: Annotated[list[CodeLine] | None, about("The innermost line first, without PyTorch's own.")]
    fused_operators: Annotated[tuple[str, ...] | None, about("Those that Inductor lists for a compiled kernel.")]
    generated_file: str | None
    operands: list[LaunchOperand] | None
    operands_seen_at_tokens: Annotated[int | None, about("Set if the shapes are those of a step of another size.")]
    other_bytes: list[OtherBytes]
    figures: FigureFields


class ExplainedStep(Struct):
    start_ns: Annotated[int, about("From the run's start.")]
    tokens: int | None
    padded_tokens: int | None
    requests: int | None
    context_tokens: Annotated[int | None, about("Summed over its requests.")]


class Explain(Struct):
    """ledgerprobe explain --format json"""

    schema: Literal[1]
    run: Worker
    phase: Phase
    step: Annotated[ExplainedStep | None, about("Null for a plan or a summary, which hold no step that ran.")]
    launches: Annotated[list[ExplainedLaunch], about("In the order in which they were launched.")]
    notes: list[str]
    warnings: list[str]


class LaunchResult(Struct):
    """A launch that is the same in each of some layers."""

    segment: Segment
    terms: tuple[str, ...]
    name: str
    detail: LaunchDetail
    charges: list[Charge]  # The detail's own, and whatever else its figures hold.
    by_layer: list[Figures]  # They differ only in their times.


class LayersResult(Struct):
    """Launches that follow one another in a layer, or outside the layers."""

    layers: list[int | None]
    launches: list[LaunchResult]

    @property
    def only_layer(self) -> int | None:
        return self.layers[0] if len(self.layers) == 1 else None


class StepLaunchesResult(Struct):
    phase: Phase
    step: ExplainedStep | None
    parts: list[LayersResult]
    notes: list[str]


class RankLaunchesResult(Struct):
    """What a page can open of one rank."""

    by_phase: dict[Phase, list[StepLaunchesResult]]  # The usual step comes first, and then launches that it lacks.
    slowest: list[StepLaunchesResult]  # These are in the order of the table of the slowest steps.


class ExplainResult(Struct):
    worker: Worker
    shown: StepLaunchesResult
    warnings: list[str]

    def document(self) -> Explain:
        shown, launches = self.shown, []
        for part in shown.parts:
            for at, layer in enumerate(part.layers):
                launches += [_in_json(launch, layer, launch.by_layer[at]) for launch in part.launches]
        return Explain(SCHEMA, self.worker, shown.phase, shown.step, launches, shown.notes, self.warnings)


def _in_json(launch: LaunchResult, layer: int | None, figures: Figures) -> ExplainedLaunch:
    detail, site = launch.detail, launch.detail.site
    innermost = site.lines[0] if site and site.lines else None
    return ExplainedLaunch(
        segment=launch.segment,
        layer=layer,
        terms=launch.terms,
        name=launch.name,
        in_graph=detail.in_graph,
        kernels=None if detail.kernels is None else [LaunchedKernel(*node) for node in detail.kernels],
        modules=[module.in_layer(layer) for module in detail.modules] or None,
        inside=detail.scope or None,
        call_site=[CodeLine(*line) for line in site.lines] if site else None,
        fused_operators=site.operators if site and site.operators else None,
        generated_file=innermost.path if innermost and innermost.is_generated else None,
        operands=None if detail.operands is None else [_operand(own, layer) for own in detail.operands],
        operands_seen_at_tokens=detail.seen_at_tokens,
        other_bytes=[OtherBytes(*charge) for charge in launch.charges],
        figures=in_json(figures),
    )


def _operand(own: OperandDetail, layer: int | None) -> LaunchOperand:
    tensor = own.tensor.in_layer(layer) if own.tensor else None
    return LaunchOperand(own.argument, tensor, own.dtype, own.shape, own.access, own.role, own.touched, own.item_bytes)
