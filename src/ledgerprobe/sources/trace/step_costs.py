"""One launch's bytes and FLOPs for each activity of a step: from shapes, else from the plan or config, else unknown."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ledgerprobe.ledger.cost import cost
from ledgerprobe.ledger.entries import Place, forget, is_another_models, own_terms
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures
from ledgerprobe.ledger.launch import Launch, SizedOperand, StepRates
from ledgerprobe.model.architecture import Architecture
from ledgerprobe.sources.config.batches import sizes_of, windowed
from ledgerprobe.sources.config.walk import Walker
from ledgerprobe.sources.config.work import Work
from ledgerprobe.sources.trace.arguments import cache_bytes_per_token, launch_of
from ledgerprobe.sources.trace.placing.placement import StepLayout
from ledgerprobe.store.records.trace import Activity, Batch

_COSTS = (*BYTE_COLUMNS, "flops")
# Their FLOPs are not the model's, so they have none.
_OVERHEADS = {"input_prep", "embedding", "kv_write", "quant", "collective", "sampler", "copy"}
# Engines differ too much in these for the config to say what their kernels move.
_UNPREDICTABLE = ("all_reduce", "all_gather", "top_k", "finalize", "sampler")
_NEVER_PLANNED = (("input_prep",), ("sampler",))

_Pieces = dict[str, list[Figures]]  # by term, in launch order


def step_costs(
    activities: list[Activity],
    layout: StepLayout,
    times: list[int | None],
    batch: Batch,
    model: Architecture | None,
    stage: range,
    planned: Sequence[Work] = (),
) -> list[Figures]:
    places = layout.places
    costs = _from_shapes(activities, places, times, batch)
    _add_cache_reads(costs, activities, places, times, batch, model)
    if model:
        twice = {places[index].layer for index in layout.run_twice}
        pieces = {layer: _pieces(model, batch, layer, layer in twice) for layer in (None, *stage)}
        members = _by_layer_and_term(activities, places)
        for layer, (kernels, launches) in _where_the_plan_holds(activities, places, planned).items():
            members[layer], pieces[layer] = kernels, launches
        _fill_from_config(costs, members, layout, times, pieces)
    for figures, place, activity in zip(costs, places, activities, strict=True):
        if _OVERHEADS.issuperset(own_terms(place.terms) or place.terms) or activity.kind != "kernel":
            figures.values["flops"] = 0
        elif is_another_models(place.terms) and "attention" in place.terms:  # Its sequences are not the step's.
            forget(figures, "flops", "kv_bytes")
    return costs


def _add_cache_reads(
    costs: list[Figures],
    activities: list[Activity],
    places: list[Place],
    times: list[int | None],
    batch: Batch,
    model: Architecture | None,
) -> None:
    """Attention's arguments lack the cache, but its layer's KV write shows what a token takes there."""
    for layer, members in _by_layer_and_term(activities, places).items():
        reads = [index for index in members.get("attention", ()) if costs[index].values]
        writes = members.get("kv_write", ())
        if not (reads and writes):
            continue
        per_token = next(filter(None, (cache_bytes_per_token(activities[index]) for index in writes)), None)
        window = model.layers[layer][0].window if model and layer is not None and layer < len(model.layers) else None
        main = costs[_longest(reads, times)]
        forget(main, "kv_bytes")
        if per_token is not None:
            # Without the config, the layer may have a window that we do not know of.
            basis = "operands" if model and not window else "estimated"
            reading = Launch(
                rates=StepRates(bytes_per_context_token=per_token), flops=None, unsized=("weight", "activation")
            )
            read = cost(reading, sizes_of(batch, windowed(batch, window)), basis)
            main.values |= read.values
            main.basis |= read.basis


def _longest(indices: Sequence[int], times: list[int | None]) -> int:
    return max(indices, key=lambda index: times[index] or 0)


def _from_shapes(
    activities: list[Activity], places: list[Place], times: list[int | None], batch: Batch
) -> list[Figures]:
    launches, sizes = launches_from_shapes(activities, places, times), sizes_of(batch)
    return [cost(launches[at], sizes, "operands") if at in launches else Figures() for at in range(len(activities))]


def launches_from_shapes(activities: list[Activity], places: list[Place], times: list[int | None]) -> dict[int, Launch]:
    """An operator's arguments are charged once, to the longest of the kernels that it launched."""
    launches: dict[int, Launch] = {}
    calls: list[list[int]] = []
    for index, activity in enumerate(activities):
        if not (activity.same_operator and calls):
            calls.append([])
        if activity.kind == "kernel":
            calls[-1].append(index)
        elif activity.kind != "call" and activity.moved_bytes is not None:
            launches[index] = Launch((SizedOperand((activity.moved_bytes,), activity.moved_bytes, "uint8", 1),), None)
    for call in filter(None, calls):
        main = _longest(call, times)
        if launch := launch_of(activities[main], places[main].terms):
            launches |= dict.fromkeys(call, Launch(flops=None if launch.flops is None else 0))
            launches[main] = launch._replace(is_padded=places[main].layer is not None)
    return launches


def _by_layer_and_term(activities: list[Activity], places: list[Place]) -> dict[int | None, dict[str, list[int]]]:
    members: dict[int | None, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (layer, terms) in enumerate(places):
        if activities[index].kind == "kernel" and not is_another_models(terms):
            for term in terms:
                members[layer][term].append(index)
    return members


def _where_the_plan_holds(
    activities: list[Activity], places: list[Place], planned: Sequence[Work]
) -> dict[int | None, tuple[dict[str, list[int]], _Pieces]]:
    """The layers whose kernels are fused as the plan's launches are. Both are then listed by all their terms."""
    kernels: dict[int | None, dict[str, list[int]]] = defaultdict(dict)
    for index, (layer, terms) in enumerate(places):
        if activities[index].kind == "kernel" and terms not in _NEVER_PLANNED:
            kernels[layer].setdefault(" ".join(terms), []).append(index)
    launches: dict[int | None, _Pieces] = defaultdict(dict)
    for work in planned:
        launches[work.layer].setdefault(" ".join(work.terms), []).append(work.figures)
    return {layer: (kernels[layer], own) for layer, own in launches.items() if own.keys() == kernels[layer].keys()}


def _pieces(model: Architecture, batch: Batch, layer: int | None, runs_twice: bool) -> _Pieces:
    walker = Walker(model, batch, layer)
    if layer is None:
        return _by_term([*walker.before_layers(), walker.residual_add(), *walker.after_layers()])
    if not runs_twice:
        return _by_term(walker.decoder_layer())
    halves = (Batch(batch.phase, *(size and (size + odd) // 2 for size in batch[1:])) for odd in (1, 0))
    first, second = (_by_term(Walker(model, half, layer).decoder_layer()) for half in halves)
    return {term: first[term] + second[term] for term in first}


def _by_term(works: Iterable[Work]) -> _Pieces:
    pieces: _Pieces = {}
    for name, _, (term,), figures, taken, *_ in works:
        if term == "residual" and taken:  # as fused with a norm, which does not read the sum back
            figures.values["activation_bytes"] -= round(taken)
        if term == "activation" and term in pieces:  # one kernel may serve both the shared expert and the others
            pieces[term][0].add(figures)
        elif not name.endswith(_UNPREDICTABLE):
            pieces.setdefault(term, []).append(figures)
    return pieces


def _fill_from_config(
    costs: list[Figures],
    kernels: dict[int | None, dict[str, list[int]]],
    layout: StepLayout,
    times: list[int | None],
    by_layer: dict[int | None, _Pieces],
) -> None:
    """Fill each column of a layer's term for which no kernel of that term has a figure."""
    additions = [Figures() for _ in costs]
    for layer, members in kernels.items():
        pieces = by_layer.get(layer, {})
        for term in members.keys() & pieces.keys():
            indices, parts = members[term], pieces[term]
            targets = _kernels_for(parts, indices, layout.products, times)
            if term == "residual":
                parts, targets = parts[: len(indices)], indices[: len(parts)]
            columns = [c for c in _COSTS if all(c in part.values for part in parts)]
            missing = [c for c in columns if not any(costs[index].get(c) for index in indices)]
            if any(costs[index].get("activation_bytes") for index in indices):
                missing = [c for c in missing if c == "flops" or any(c not in costs[index].values for index in indices)]
            for index, part in [*((index, Figures()) for index in indices), *zip(targets, parts, strict=True)]:
                values = {column: part.values.get(column, 0) for column in missing}
                basis = {column: part.basis.get(column, "config") for column in missing if column != "flops"}
                additions[index].add(Figures(values, basis, set(), part.weight_spread))
    for figures, addition in zip(costs, additions, strict=True):
        for column, value in addition.values.items():
            figures.values[column] = figures.values.get(column, 0) + value
        figures.basis |= addition.basis
        figures.weight_spread = addition.weight_spread


def _kernels_for(
    parts: list[Figures], kernels: list[int], products: Collection[int], times: list[int | None]
) -> list[int]:
    """A term's work is in its products, or else in its longest kernels, and they run in the order of `parts`."""
    ranked = sorted(kernels, key=lambda index: (index not in products, -(times[index] or 0)))
    multiplying = [index for index in kernels if index in products]
    has_matrix = [bool(part.get("weight_bytes") and part.get("flops")) for part in parts]
    others = ranked[len(multiplying) :]
    if multiplying and sum(has_matrix) == len(multiplying) < len(parts):
        # A plan also lists the small launches around its products, whose number may be another in the recording.
        small = len(parts) - len(multiplying)
        in_turn = iter(multiplying), iter(sorted(others[:small]) if len(others) >= small else ranked[:1] * small)
        return [next(in_turn[0] if is_product else in_turn[1]) for is_product in has_matrix]
    return sorted(ranked[: len(parts)]) if len(ranked) >= len(parts) else ranked[:1] * len(parts)
