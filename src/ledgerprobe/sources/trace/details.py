"""Describes the launches of a recorded step. A recording has no modules and no call sites."""

from functools import cached_property

from ledgerprobe.ledger.cost import touched_elements
from ledgerprobe.ledger.detail import LaunchDetail, OperandDetail
from ledgerprobe.ledger.entries import Place
from ledgerprobe.ledger.launch import Launch
from ledgerprobe.sources.trace.step_costs import launches_from_shapes
from ledgerprobe.store.records.program import Node
from ledgerprobe.store.records.trace import Activity


class StepDetails:
    """Nothing is worked out until a launch is asked for."""

    def __init__(self, activities: list[Activity], places: list[Place], times: list[int | None]) -> None:
        self._activities, self._places, self._times = activities, places, times

    @cached_property
    def _launches(self) -> dict[int, Launch]:
        return launches_from_shapes(self._activities, self._places, self._times)

    def of(self, index: int) -> LaunchDetail:
        activity, kernels = self._activities[index], None
        if activity.kind != "call":
            kernels = (Node(activity.kind, activity.name, activity.grid, activity.block),)
        operands = _operands(activity, self._launches.get(index))
        return LaunchDetail(activity.name, kernels, activity.in_graph, operands, scope=activity.operators)


def _operands(activity: Activity, launch: Launch | None) -> tuple[OperandDetail, ...] | None:
    """Arguments that were not costed, or were charged to another kernel of their operator, have only their shapes."""
    operands = []
    if launch and launch.operands:
        for own, touched in zip(launch.operands, touched_elements(launch), strict=True):
            described = (own.dtype or None, own.item_bytes, own.shape, own.real_access, own.role)
            # A recording lists no results. The cost model adds one, of which it knows only the size.
            operands.append(OperandDetail(None if own.dtype else "result, implied", None, *described, touched))
    else:
        for argument in activity.arguments or ():
            described_argument = (argument.dtype, argument.item_bytes, argument.shape)
            operands.append(OperandDetail(None, None, *described_argument, None, None, None))
    return tuple(operands) or None
