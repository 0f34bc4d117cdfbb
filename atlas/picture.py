"""The engines side by side."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from atlas.entries import SET_UPS
from atlas.ledgers import STEPS
from atlas.tables import ENGINES, AtlasEntry

_COLOURS = {"vllm": "#0072b2", "sglang": "#e69f00", "trtllm": "#707070"}
_BAR = 0.27
_PANELS = (
    ("Kernel launches in a decode step of batch 1", STEPS[0], "kernels", 1, "{:,.0f}"),
    ("GB of activations in a decode step of batch 256", STEPS[2], "activation_bytes", 1e9, "{:.1f}"),
)


def draw(entries: Sequence[AtlasEntry], path: Path) -> None:
    entries = [entry for entry in entries if entry.gpu != "A100" and entry.model not in SET_UPS]
    models = list(dict.fromkeys(entry.model_title for entry in entries))
    figure = Figure(figsize=(11, 6.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, step, column, unit, label) in zip(panels, _PANELS, strict=True):
        for offset, engine in enumerate(ENGINES, -1):
            own = [entry for entry in entries if entry.engine == engine]
            is_predicted, colour = own[0].is_predicted, _COLOURS[engine]
            bars = axes.barh(
                [models.index(entry.model_title) + offset * _BAR for entry in own],
                [entry.at(step).of(column) / unit for entry in own],
                height=0.88 * _BAR,
                color="white" if is_predicted else colour,
                edgecolor=colour,
                hatch="////" if is_predicted else None,
                label=own[0].engine_title if is_predicted else f"{ENGINES[engine]} {own[0].facts['engine_version']}",
            )
            axes.bar_label(bars, fmt=label, padding=3, fontsize=8)
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.08, y=0.01)
    panels[0].set_yticks(range(len(models)), models)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(
        "One rank of an emulated H100, from the embedding to the head. "
        "Bytes are derived from operands, and some are estimates. Nothing was timed.",
        fontsize=9,
    )
    figure.savefig(path, dpi=110, metadata={"Software": None})
