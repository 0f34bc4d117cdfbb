"""Puts a step's launches in the form in which they are shown, with like layers folded and each sum closed."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby

from ledgerprobe.analysis.results.explain import LaunchResult, LayersResult
from ledgerprobe.ledger.detail import Charge, LaunchDetail, OperandRole
from ledgerprobe.ledger.entries import detail_of
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Entry, Figures

_ROLES: dict[str, OperandRole] = {"weight_bytes": "weight", "activation_bytes": "activation", "kv_bytes": "kv"}
_FOLDED_ON = ("kernels", "copies", *BYTE_COLUMNS, "flops")
_ROUNDING = 1  # byte, in each column


def in_layers(entries: Iterable[Entry], fold: bool) -> list[LayersResult]:
    """With `fold`, layers that launch the same are given once, where the first of them stands."""
    parts: dict[Hashable, LayersResult] = {}
    for number, (layer, grouped) in enumerate(groupby(entries, lambda entry: entry.layer)):
        own = [(entry, detail_of(entry)) for entry in grouped]
        identity = tuple(_identity(*each) for each in own) if fold and layer is not None else number
        part = parts.get(identity)
        if part is None or layer in part.layers:  # A layer may run twice in a step.
            part = LayersResult([], [_result(*each) for each in own])
            parts[number if identity in parts else identity] = part
        part.layers.append(layer)
        for launch, (entry, _) in zip(part.launches, own, strict=True):
            launch.by_layer.append(entry.figures)
    return list(parts.values())


def _identity(entry: Entry, detail: LaunchDetail) -> Hashable:
    return entry.name, entry.terms, detail, *map(entry.figures.values.get, _FOLDED_ON)


def _result(entry: Entry, detail: LaunchDetail) -> LaunchResult:
    figures = entry.figures
    # What a check has put in doubt is unknown, and must not come back as a part of a sum.
    doubted = {role for column, role in _ROLES.items() if figures.get(column) is None}
    charges = [charge for charge in detail.charges if charge.role not in doubted]
    if detail.operands and doubted:
        operands = [own._replace(touched=None) if own.role in doubted else own for own in detail.operands]
        detail = detail._replace(operands=tuple(operands))
    charges += _remainders(detail, charges, figures)
    return LaunchResult(entry.segment, entry.terms, entry.name, detail, charges, [])


def _remainders(detail: LaunchDetail, charges: list[Charge], figures: Figures) -> list[Charge]:
    """The bytes that the ledger has, and neither the operands nor the charges give."""
    remainders = []
    for column, role in _ROLES.items():
        rest = (figures.get(column) or 0) - sum(_parts(detail, charges, role))
        if abs(rest) > _ROUNDING:
            remainders.append(Charge(role, _source_of_rest(detail, figures.basis.get(column), role), 1, round(rest)))
    return remainders


def _parts(detail: LaunchDetail, charges: list[Charge], role: OperandRole) -> Iterator[float]:
    for operand in detail.operands or ():
        if operand.role == role and operand.touched:
            yield operand.touched * operand.item_bytes
    for charge in charges:
        if charge.role == role:
            yield charge.times * charge.bytes_each


def _source_of_rest(detail: LaunchDetail, basis: str | None, role: OperandRole) -> str:
    if basis == "config":
        return "from the model's config"
    if detail.seen_at_tokens is not None:
        return "for the change to this step's size"
    if role == "kv" and detail.operands:
        return "from the step's context"
    return "not broken down"
