"""What `explain` shows: a list of launches, and all that is known of each."""

from collections.abc import Iterator

from ledgerprobe.analysis.report.kernel_names import ROOMY_NAME, kernel_name, kernel_names, readable_symbol
from ledgerprobe.analysis.results.explain import ExplainResult, LaunchResult, LayersResult, StepLaunchesResult
from ledgerprobe.ledger.detail import Charge, LaunchDetail, OperandDetail
from ledgerprobe.ledger.figures import BYTE_COLUMNS, Figures, summed
from ledgerprobe.render.tables.blocks import Block, Cell, Column, Facts, Lines, Section, Table
from ledgerprobe.render.tables.ledger import COLUMNS, LEGEND, MARKS, figure_cell, marked_bytes
from ledgerprobe.render.tables.ranks import describe_worker, warning_lines
from ledgerprobe.render.tables.shares import known_time
from ledgerprobe.render.text import UNKNOWN, count, duration, plural, ranges, ratio
from ledgerprobe.store.records.program import Node, SourceLine
from ledgerprobe.store.windows import seconds

LAUNCHED_FROM = "launched from"
_LONGEST_SYMBOL = 160
_ACCESSES = {"read": "reads", "write": "writes", "mutate": "reads, writes", None: UNKNOWN}
_ROLES = {"weight": "weights", "activation": "activations", "kv": "KV", None: UNKNOWN}


def explain_sections(result: ExplainResult, in_detail: bool, name_width: int) -> Iterator[Section]:
    shown, worker = result.shown, result.worker
    facts = [("not real", worker.not_real)] if worker.not_real else []
    yield Section(describe_worker(worker, [worker.rank]), [Facts(facts)], is_main=True)
    yield Section(step_title(shown), [_launch_table(shown, name_width)])
    notes = list(shown.notes)
    if in_detail:
        launches = [(part, launch) for part in shown.parts for launch in part.launches]
        for number, (part, launch) in enumerate(launches, 1):
            title = f"{number}. {kernel_name(launch.name)}: {'+'.join(launch.terms)}, {layers_words(part.layers)}"
            yield Section(title, launch_blocks(launch, part.only_layer))
    else:
        notes.append("--layer, --term or --kernel shows each launch's operands, bytes and call site.")
    notes.append(f"Folded layers show one layer, and N stands for its number.  {LEGEND}")
    yield Section(None, [Lines(notes, "quiet"), warning_lines(result.warnings)])


def step_title(shown: StepLaunchesResult) -> str:
    step = shown.step
    if step is None:
        return shown.phase
    sizes = []
    if step.requests:
        sizes.append(plural(step.requests, "request"))
    if step.tokens:
        is_padded = (step.padded_tokens or 0) > step.tokens
        sizes.append(plural(step.tokens, "token") + (f" padded to {step.padded_tokens:,}" if is_padded else ""))
    if step.context_tokens and step.requests:
        sizes.append(f"context {count(ratio(step.context_tokens, step.requests))}")
    title = f"the {'' if shown.phase == 'unknown' else shown.phase + ' '}step at {seconds(step.start_ns)}"
    return f"{title}: {', '.join(sizes)}" if sizes else title


def layers_words(layers: list[int | None]) -> str:
    if layers == [None]:
        return "outside the layers"
    return f"layer {layers[0]}" if len(layers) == 1 else f"layers {ranges(layers)}"


def launch_names(shown: StepLaunchesResult, name_width: int = ROOMY_NAME) -> dict[str, str]:
    launches = [launch for part in shown.parts for launch in part.launches]
    symbols = {}
    for launch in launches:
        symbols[launch.name] = [node.name for node in launch.detail.kernels or () if node.kind == "kernel"]
    return kernel_names(symbols, name_width, symbols)


def figure_cells(figures: Figures, layers: int = 1) -> list[Cell]:
    """Its kernels, bytes and time. With several layers' figures, those of one."""
    return [figure_cell(figures, "kernels", layers), Cell(marked_bytes(figures, layers)), time_cell(figures, layers)]


def time_cell(figures: Figures, layers: int = 1) -> Cell:
    time, mark = known_time(figures), MARKS.get(figures.basis.get("device_ns", ""), "")
    return Cell(mark + duration(time / layers) if time else UNKNOWN)


def launched_from(detail: LaunchDetail) -> str:
    """In a list there is room only for the file and its folder."""
    line = detail.site.telling_line if detail.site else None
    if line is None:
        return UNKNOWN
    if line.is_generated:
        return "compiled code"
    return _place(line._replace(path="/".join(line.path.split("/")[-2:])))


def _launch_table(shown: StepLaunchesResult, name_width: int) -> Table:
    launches = [launch for part in shown.parts for launch in part.launches]
    is_timed = any(known_time(figures) for launch in launches for figures in launch.by_layer)
    has_sites = any(launch.detail.site for launch in launches)
    figures = ["kernels", "bytes", "time"] if is_timed else ["kernels", "bytes"]
    table = Table.of(["", "layer", "launch", "term", *([LAUNCHED_FROM] if has_sites else [])], figures)
    table.spare, names = [LAUNCHED_FROM], launch_names(shown, name_width)
    for part in shown.parts:
        _add_launches(table, part, names, has_sites, len(figures))
    whole = summed(figures for launch in launches for figures in launch.by_layer)
    labels = ["", "", "in all", "", *([""] if has_sites else [])]
    table.add(*labels, *figure_cells(whole)[: len(figures)], is_strong=True, starts_group=True)
    return table


def _add_launches(table: Table, part: LayersResult, names: dict[str, str], has_sites: bool, figures: int) -> None:
    for at, launch in enumerate(part.launches):
        labels = [f"{len(table.lines) + 1}.", "" if at else ranges(part.layers), names[launch.name]]
        labels.append("+".join(launch.terms))
        if has_sites:
            labels.append(launched_from(launch.detail))
        cells = figure_cells(summed(launch.by_layer), len(part.layers))
        table.add(*labels, *cells[:figures], starts_group=at == 0)


def launch_blocks(launch: LaunchResult, layer: int | None) -> list[Block]:
    """Without a layer, the names of its tensors and modules have N for the number."""
    detail, figures = launch.detail, launch.by_layer[0]
    blocks: list[Block] = [Facts(list(_facts(detail, figures, layer)))]
    if detail.operands or launch.charges:
        blocks.append(_bytes_table(launch, layer))
    notes = [f"In doubt: {doubt.detail}" for doubt in sorted(figures.doubts)]
    if detail.operands is None:
        notes.append("Its operands are unknown.")
    elif detail.seen_at_tokens is not None:
        notes.append(f"The shapes are those seen in a step of {plural(detail.seen_at_tokens, 'token')}.")
    return [*blocks, Lines(notes, "quiet")]


def _facts(detail: LaunchDetail, figures: Figures, layer: int | None) -> Iterator[tuple[str, str]]:
    if detail.kernels is None:
        yield "kernels", "not seen on the device"
    for node in detail.kernels or ():
        yield "kernel" if node.kind == "kernel" else "besides", _kernel_words(node)
    if detail.in_graph is not None:
        yield "launched", "in a CUDA graph" if detail.in_graph else "from the host"
    if detail.modules:
        yield "module", ", ".join(module.in_layer(layer) for module in detail.modules)
    if detail.scope:
        yield "inside", " > ".join(detail.scope)
    if detail.site and detail.site.operators:
        yield "fused from", ", ".join(detail.site.operators)
    for at, line in enumerate(detail.site.lines if detail.site else ()):
        if line.is_generated:
            yield "generated file", _place(line)
        else:
            yield "called from" if at else "call site", f"{_place(line)} in {line.function.replace('.<locals>', '')}"
    if figures.get("flops"):
        yield "FLOPs", figure_cell(figures, "flops").text


def _place(line: SourceLine) -> str:
    return f"{line.path}:{line.line}" if line.line else line.path


def _kernel_words(node: Node) -> str:
    words = readable_symbol(node.name) or node.kind
    if len(words) > _LONGEST_SYMBOL:
        words = words[: _LONGEST_SYMBOL - 1] + "…"
    for label, sizes in (("grid", node.grid), ("block", node.block)):
        if sizes:
            words += f", {label} {'x'.join(map(str, sizes))}"
    return words


def _bytes_table(launch: LaunchResult, layer: int | None) -> Table:
    """Each line is a product, and the last is their sum."""
    table = Table.of(["operand", "dtype and shape", "access", "counts as"])
    table.columns += [Column("count", True), Column("x bytes each", True), Column("= bytes", True)]
    for operand in launch.detail.operands or ():
        table.add(*_operand_cells(operand, layer))
    for charge in launch.charges:
        table.add(*_charge_cells(charge))
    figures = launch.by_layer[0]
    kinds = [f"{COLUMNS[own].short} {figure_cell(figures, own).text}" for own in BYTE_COLUMNS if figures.get(own)]
    whole = UNKNOWN
    if figures.bytes is not None:
        mark = marked_bytes(figures)[0] if marked_bytes(figures)[0] in MARKS.values() else ""
        whole = f"{mark}{figures.bytes:,}{'' if figures.is_whole(*BYTE_COLUMNS) else '+'}"
    table.add(" + ".join(kinds) or "in all", "", "", "", "", "", whole, is_strong=True)
    return table


def _operand_cells(operand: OperandDetail, layer: int | None) -> list[str]:
    names = [operand.argument, operand.tensor.in_layer(layer) if operand.tensor else None]
    cells = [
        ": ".join(filter(None, names)) or UNKNOWN,
        f"{operand.dtype or ''}[{', '.join(map(str, operand.shape))}]",
        _ACCESSES[operand.access],
        _ROLES[operand.role],
    ]
    if operand.touched is None:
        return cells
    return [*cells, count(operand.touched), count(operand.item_bytes), count(operand.touched * operand.item_bytes)]


def _charge_cells(charge: Charge) -> list[str]:
    times = count(charge.times) if charge.times == round(charge.times) else f"{charge.times:,.2f}"
    product = [times, count(charge.bytes_each), count(round(charge.times * charge.bytes_each))]
    return [charge.what, "", "", _ROLES[charge.role], *product]
