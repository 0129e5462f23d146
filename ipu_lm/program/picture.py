"""A simulated timeline as a picture: a row for each device of a pipeline, or for each phase."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO, Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ipu_lm.program.simulation import Span

_FILLS = {"forward": "#2b6cb0", "recompute": "#b7d3ee", "backward": "#dd7a26"}
_IDLE, _TEXT, _FAINT_TEXT = "#eef0f3", "#1a202c", "#5a6577"
_WIDTH = 11.0  # inches
_NARROWEST_NUMBERED = 0.011  # as a share of the step


def draw_timeline(
    path: str | Path | BinaryIO,
    rows: Sequence[tuple[str, Sequence[Span]]],
    title: str,
    subtitle: str,
    idle_label: str,
) -> None:
    """Each row is a label and its spans. The file's extension chooses the format."""
    row_height = 0.5 if len(rows) <= 8 else 0.24
    figure = Figure(figsize=(_WIDTH, 1.2 + row_height * len(rows)), dpi=150)
    axes = figure.add_subplot()
    duration = max(span.end for _, spans in rows for span in spans)
    for row, (_, spans) in enumerate(rows):
        band = (row - 0.42, 0.84)
        axes.broken_barh([(0, 1)], band, facecolors=_IDLE)
        bars = [(span.start / duration, (span.end - span.start) / duration) for span in spans]
        fills = [_FILLS[span.kind] for span in spans]
        # A white edge would wipe out the thinnest bars.
        edges = ["white" if width > 0.003 else fill for (_, width), fill in zip(bars, fills)]
        axes.broken_barh(bars, band, facecolors=fills, edgecolors=edges, linewidth=0.6)
        for span, (start, width) in zip(spans, bars):
            if span.kind != "recompute" and width >= _NARROWEST_NUMBERED:
                number = str(span.micro_batch + 1)
                axes.text(start + width / 2, row, number, c="w", size=7, ha="center", va="center")

    axes.set(xlim=(-0.002, 1.002), ylim=(len(rows) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.set_yticks(range(len(rows)), [_plain(label) for label, _ in rows], size=8.5, c=_TEXT)
    axes.tick_params(length=0)
    numbered = "   (numbers are micro-batches)" if axes.texts else ""
    axes.set_xlabel(f"estimated time →{numbered}", loc="left", size=9, c=_FAINT_TEXT)
    axes.set_title(_plain(title), loc="left", weight="bold", c=_TEXT, pad=22)
    note = _plain(subtitle)
    axes.annotate(note, (0, 1), (0, 6), "axes fraction", "offset points", size=9, c=_FAINT_TEXT)
    kinds = {span.kind for _, spans in rows for span in spans}
    keys = [Patch(color=fill, label=kind) for kind, fill in _FILLS.items() if kind in kinds]
    keys.append(Patch(color=_IDLE, label=idle_label))
    placing = {"loc": "upper right", "bbox_to_anchor": (1, 0), "borderaxespad": 0}
    axes.legend(handles=keys, ncol=len(keys), frameon=False, fontsize=9, **placing)
    figure.savefig(path, bbox_inches="tight", pad_inches=0.15, facecolor="white")


def _plain(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as a formula."""
    return text.replace("$", r"\$")
