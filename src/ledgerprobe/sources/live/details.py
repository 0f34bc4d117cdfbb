"""Describes the launches of one run of a segment: their operands at its size, their kernels and their call sites."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

from ledgerprobe.ledger.cost import charges_of, touched_elements
from ledgerprobe.ledger.detail import Charge, LaunchDetail, OperandDetail
from ledgerprobe.ledger.launch import Launch
from ledgerprobe.sources.live.device_counts import DeviceCounts
from ledgerprobe.sources.live.launch_counts import count_of
from ledgerprobe.sources.live.launch_figures import LaunchTraits, launch_at
from ledgerprobe.sources.live.model_names import modules_of, tensor_names
from ledgerprobe.sources.live.pass_sizes import rows_of, sizes_of
from ledgerprobe.sources.live.placed_program import PlacedProgram
from ledgerprobe.sources.live.prediction import CostFit
from ledgerprobe.store.reader import RankLog
from ledgerprobe.store.records.program import MODEL_PASSES, Extent, Node, Observation, SegmentPath
from ledgerprobe.store.records.totals import Tally

_Extents = tuple[Extent, ...]


class RunDetails:
    """Nothing is worked out until a launch is asked for."""

    def __init__(
        self,
        log: RankLog,
        device: DeviceCounts,
        placed: Callable[[Observation], PlacedProgram],
        samples: Sequence[Observation],
        run: tuple[SegmentPath, Tally],
        is_observed: bool,
    ) -> None:
        """The launches are the first sample's. Unless the run `is_observed`, their sizes are fitted on all of them."""
        self._log, self._device, self._placed, self._samples = log, device, placed, samples
        self._path, self._tally = run
        self._is_observed = is_observed
        self._described: dict[Hashable, LaunchDetail] = {}

    def of(self, index: int) -> LaunchDetail:
        """Identical layers are given the same object."""
        first = self._samples[0]
        nodes = first.launch_nodes[index] if first.launch_nodes else None
        on_device = nodes or self._device.seen(first, index, self._extents[0][index])
        identity = (self._program.form_in_layer(index), on_device, *[each[index] for each in self._extents])
        if identity not in self._described:
            self._described[identity] = self._describe(index)
        return self._described[identity]

    @cached_property
    def _program(self) -> PlacedProgram:
        return self._placed(self._samples[0])

    @cached_property
    def _extents(self) -> list[list[_Extents]]:
        """For each sample, those of each launch."""
        return [list(each.extents_by_launch(self._log.programs[each.program])) for each in self._samples]

    @cached_property
    def _fit(self) -> CostFit:
        return CostFit(self._samples, self._tally)

    @property
    def _has_these_graphs(self) -> bool:
        return self._is_observed or self._log.paths[self._samples[0].key].padded_tokens == self._path.padded_tokens

    def _describe(self, index: int) -> LaunchDetail:
        program, first = self._program, self._samples[0]
        launch, seen = program.launches[index], self._extents[0][index]
        counts = count_of(first, index, seen, self._log, self._device)
        is_fixed = self._is_observed or (counts.in_graph and self._has_these_graphs)
        extents = seen if is_fixed else self._fitted(index)
        operands, charges = self._operands(index, extents or seen, LaunchTraits.of(program, index, counts))
        return LaunchDetail(
            operator=launch.name,
            kernels=self._kernels(first.nodes_of(index), counts.timed_kernels),
            in_graph=counts.in_graph,
            operands=None if launch.kind in ("node", "graph") else operands,
            charges=charges,
            modules=modules_of(launch, program.places[index].layer, program.model),
            scope=launch.scope,
            code=launch.code,
            site=self._log.sites.get(launch.site or ""),
            seen_at_tokens=first.tokens if extents is None else None,
        )

    def _kernels(self, nodes: list[Node] | None, timed: tuple[str, ...] | None) -> tuple[Node, ...] | None:
        if nodes is None:
            return None if timed is None else tuple(Node("kernel", name) for name in timed)
        if self._has_these_graphs:
            return tuple(nodes)
        return tuple(Node(node.kind, node.name) for node in nodes)  # The grids are those of another size.

    def _fitted(self, index: int) -> _Extents | None:
        """None unless the samples fix every dimension at this size."""
        in_samples = [each[index] for each in self._extents]
        if len({tuple(len(extent.shape) for extent in own) for own in in_samples}) > 1:
            return None
        extents = []
        for operand in zip(*in_samples, strict=True):
            numbers = zip(*((extent.elements, *extent.shape) for extent in operand), strict=True)
            (elements, *shape), are_exact = zip(*(self._fit.sum_of(own, False) for own in numbers), strict=True)
            if not all(are_exact):
                return None
            extents.append(Extent(tuple(shape), elements))
        return tuple(extents)

    def _operands(
        self, index: int, extents: _Extents, traits: LaunchTraits
    ) -> tuple[tuple[OperandDetail, ...], tuple[Charge, ...]]:
        program, sizes = self._program, sizes_of(self._path, self._tally)
        launch = program.launches[index]
        sized = tuple(program.sized_operands(launch, extents))
        tokens = rows_of(self._samples[0], program.segment) if self._is_observed else sizes.padded_tokens
        touched = touched_elements(Launch(sized), tokens, self._tally.requests)
        names = tensor_names(launch, program.places[index].layer, program.model)
        operands = []
        for operand, own, elements, name in zip(launch.operands, sized, touched, names, strict=True):
            # An engine hands a launch every expert and the whole cache. The charges have the part that it uses.
            is_stack = traits.experts is not None and own.role == "weight" and len(own.shape) > 1
            is_charged_cache = program.segment in MODEL_PASSES and program.model.cache_of(launch) is not None
            is_charged = is_stack or (own.role == "kv" and (is_charged_cache or traits.hides_cache_use))
            described = (operand.argument, name, own.dtype, own.item_bytes, own.shape, own.real_access, own.role)
            operands.append(OperandDetail(*described, None if is_charged else elements))
        return tuple(operands), tuple(charges_of(*launch_at(traits, sizes)))
