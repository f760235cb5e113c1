"""Draws each work's memory and speed as bars."""

from pathlib import Path

from matplotlib.figure import Figure
from standby import Figures
from works import Setup

MEASURES = {"peak_gib": ("Peak GiB", "{:.1f}"), "tokens_per_second": ("tokens/s a GPU", "{:,.0f}")}


def draw(results: dict[str, dict[Setup, Figures | str]], caption: str, file: Path) -> None:
    """Draws `results`, which hold by work and setup the figures, or why there are none."""
    heights = [len(setups) + 1 for setups in results.values()]
    figure = Figure((10, 1 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(results), 2, sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for (work, setups), pair in zip(results.items(), panels, strict=True):
        colours = ["tab:blue" if setup.is_ours else "tab:gray" for setup in setups]
        names = [f"hf_autotp, {setup.name}" if setup.is_ours else setup.name for setup in setups]
        for (key, (title, style)), panel in zip(MEASURES.items(), pair, strict=True):
            values = [0 if isinstance(result, str) else result[key] for result in setups.values()]
            labels = [result if isinstance(result, str) else style.format(result[key]) for result in setups.values()]
            panel.bar_label(panel.barh(names, values, color=colours), labels, padding=3)
            panel.set_title(f"{work}: {title}", loc="left")
            panel.margins(x=0.2)
        pair[0].invert_yaxis()
    figure.supxlabel(caption, fontsize="small")
    figure.savefig(file)
