"""Draws each work's memory and speed against its peer's."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

MEASURES = "Peak memory, ours over the peer's (less is better)", "Speed, ours over the peer's (more is better)"


def draw(ratios: Mapping[str, tuple[float, float] | None], caption: str, file: Path) -> None:
    """Draws each work's two ratios as bars, a loss in red. One without ratios is left out."""
    drawn = {name: pair for name, pair in ratios.items() if pair is not None}
    figure = Figure((10, 1.2 + 0.25 * len(drawn)), layout="constrained")
    memory, speed = panels = figure.subplots(1, 2, sharey=True)
    for index, (panel, title) in enumerate(zip(panels, MEASURES, strict=True)):
        values = [round(pair[index], 2) for pair in drawn.values()]  # as the labels show them
        are_losses = [value > 1 if panel is memory else value < 1 for value in values]
        bars = panel.barh(list(drawn), values, color=["tab:red" if is_loss else "tab:blue" for is_loss in are_losses])
        panel.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, loc="left", fontsize="medium")
    speed.invert_yaxis()
    figure.supxlabel(caption, fontsize="small")
    figure.savefig(file)
