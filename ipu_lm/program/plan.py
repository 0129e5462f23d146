"""A program as people read it: what `--plan` prints and draws."""

from __future__ import annotations

import base64
import html
import io
import itertools
import math
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, Iterator, NamedTuple, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.layouts import flag
from ipu_lm.program.memory import KINDS, MemoryModel, Usage, format_bytes
from ipu_lm.program.program import Layout, Program, counted
from ipu_lm.program.replay import Span, idle_share, most_in_flight, nominal_times, simulate
from ipu_lm.program.settings import SPLITS
from ipu_lm.program.step_time import StepTime, estimate_step, format_seconds
from ipu_lm.program.target import Target

_ORDERS = {
    "1f1b": "one forward, one backward",
    "afab": "all forward, then all backward",
    "interleaved": "interleaved",
    "zero_bubble": "zero-bubble",
    "lockstep": "in PopTorch's order",
}
_STORES = {"none": "stay on the device", "ram": "wait in {}", "disk": "wait on disk"}
_FILLS = {"forward": "#2b6cb0", "recompute": "#b7d3ee", "backward": "#dd7a26", "weights": "#2f855a"}
_DARK_FILLS = {**_FILLS, "forward": "#173d66", "recompute": "#8fb4d9", "backward": "#96480c"}
_KEYS = {"weights": "weights' gradients"}
_IDLE, _TEXT, _FAINT_TEXT = "#eef0f3", "#1a202c", "#5a6577"
_WIDTH = 11.0  # inches
_NARROWEST_NUMBERED = 0.011  # as a share of the step


class Candidate(NamedTuple):
    """A layout whose step can be timed, with its target and its graph's costs."""

    layout: Layout
    target: Target
    costs: GraphCosts

    def estimate(self) -> tuple[StepTime, str]:
        """The time of a step, and what it is based on."""
        assert self.target.spec.speeds is not None
        speeds = self.target.spec.speeds(self.costs, self.target, self.layout)
        return estimate_step(self.layout, self.costs, self.target, speeds), speeds.basis


class Plan:
    """How a graph would run on a target. It prints as tables.

    `problem` says why it is not expected to fit, and what would; it is None if it fits. `memory`
    has an estimate for each device of a replica, and for wherever it offloads.
    """

    def __init__(
        self,
        program: Program,
        target: Target,
        costs: GraphCosts,
        problem: str | None,
        others: Callable[[], Iterable[Candidate]] = tuple,
    ) -> None:
        self.program, self.target, self.problem = program, target, problem
        self._costs, self._others = costs, others

    @cached_property
    def memory(self) -> Sequence[Usage]:
        in_flight = most_in_flight(self.program) if self.program.order else None
        return MemoryModel(self._costs, self.target, self.program, in_flight).usages()

    def spare_memory(self) -> int:
        """What a second program has on each device between this one's steps."""
        if self.target.spec.compiled or self.program.offload != "none":  # It leaves the device.
            return self.target.memory
        state = ("weights", "gradients", "moments")
        kept = max(sum(usage.kinds.get(kind, 0) for kind in state) for usage in self.memory)
        return self.target.memory - kept

    @property
    def idle_share(self) -> float:
        """The estimated share of a step that devices spend waiting for each other."""
        if len(self.program.devices) == 1:
            return 0.0
        return idle_share(simulate(self.program, nominal_times(self.program, self._costs)))

    @property
    def step_seconds(self) -> float | None:
        """The estimated time of a step of full rows, or None if the plan doesn't fit.

        On a CPU or a GPU, the first use times the model's stages, which takes a moment.
        """
        return self._own_time[0].total if self._own_time else None

    @cached_property
    def _own_time(self) -> tuple[StepTime, str] | None:
        own = Candidate(self.program, self.target, self._costs)
        return own.estimate() if self._can_time and not self.problem else None

    @cached_property
    def _other_times(self) -> list[tuple[Candidate, StepTime, str]]:
        return [(other, *other.estimate()) for other in self._others()] if self._can_time else []

    @property
    def _can_time(self) -> bool:
        spec = self.target.spec
        return spec.speeds is not None and (not spec.uses_processes or spec.is_at_hand())

    def __str__(self) -> str:
        tables = (
            f"{title}\n{_table(rows, left)}".lstrip("\n") for title, rows, left in self._tables()
        )
        return "\n\n".join([*tables, self._verdict()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        picture = io.BytesIO()
        self.draw(picture)
        summary, *others = self._tables()
        tables = [_html_table(*summary, heading=False), *(_html_table(*each) for each in others)]
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}'
            f"<p>{html.escape(self._verdict())}</p>"
            f'<img src="{source}" alt="The timeline of a step" style="max-width: 100%"></div>'
        )

    def draw(self, path: str | Path | BinaryIO) -> None:
        """Save the timeline of a step, shortened if it has too many micro-batches to show."""
        blocks, every = self.program.blocks, self.program.batch.micro_batches
        depth = self.program.depth  # Interleaving takes micro-batches in groups of so many.
        room = 6 if self.program.order == "interleaved" else 12
        shown = min(every, depth * max(2, math.ceil(room / depth)) if self.program.order else 4)
        spans = simulate(self.program, nominal_times(self.program, self._costs), shown)
        subtitle = str(self.program.batch)
        if self.program.order:
            rows = [
                (f"{self._device_name(device)}\n{names}", [s for s in spans if s.device == device])
                for device, names in enumerate(map(self._names_on, range(self.program.depth)))
            ]
        else:
            rows = [(b.name, [s for s in spans if s.block == i]) for i, b in enumerate(blocks)]
        idle = f"{idle_share(spans):.1%}"
        if shown < every:
            subtitle += f"\nDrawn with {shown} of the {every} micro-batches"
            if self.program.order:
                subtitle += (
                    f": {idle} is idle as drawn, and {self.idle_share:.1%} of the whole step"
                )
        elif self.program.order:
            subtitle += f"; {idle} of the step is idle"
        idle_label = "idle" if self.program.order else "not running"
        title = f"{self.target.name}: {self._schedule()}"
        try:
            _draw_timeline(path, rows, title, subtitle, idle_label)
        except OSError as error:
            raise UserError(f"can't write {path}: {error.strerror}") from None

    def _tables(self) -> list[tuple[str, list[list[str]], int]]:
        """Each table's title, its rows, and how many of its columns hold words."""
        batch = self.program.batch
        calls = f"; {batch.device_iterations} steps a call" if batch.device_iterations > 1 else ""
        summary = [
            ["Target", str(self.target)],
            ["Schedule", self._schedule()],
            ["Split", _split(self.program)],
            ["Batch", f"{batch}{calls}"],
            ["Devices", self._devices()],
        ]
        if self.program.order:
            summary.append(["Idle", f"{self.idle_share:.1%} of the devices' time (estimate)"])
        if self._own_time:
            total = self._own_time[0].total
            summary.append(["Step", f"{format_seconds(total)} for full rows (estimate)"])
        apart = ", apart from Python and its libraries" if self.target.spec.uses_processes else ""
        return [
            ("", summary, 2),
            ("", list(self._placement_rows()), 2),
            (f"Peak memory (an estimate{apart})", list(self._memory_rows()), 1),
            *self._time_tables(),
        ]

    def _time_tables(self) -> Iterator[tuple[str, list[list[str]], int]]:
        """The schedules that fit, from the fastest on."""
        own = Candidate(self.program, self.target, self._costs)
        found = [*([(own, *self._own_time)] if self._own_time else []), *self._other_times]
        if not found:
            return
        rows = [["", "devices", *StepTime._fields, "total", ""]]
        for candidate, time, _ in sorted(found, key=lambda each: each[1].total):
            layout = candidate.layout
            cells = [format_seconds(part) if part else "-" for part in (*time, time.total)]
            devices = f"{layout.batch.replicas} x {layout.depth}"
            mark = "this plan" if candidate is own else ""
            rows.append([self._flags(candidate), devices, *cells, mark])
        yield f"Time of a step (an estimate {found[0][2]})", rows, 1

    def _flags(self, candidate: Candidate) -> str:
        layout, backend = candidate.layout, candidate.target.backend
        flags = [flag("backend", backend)] if backend != self.target.backend else []
        flags.append(_split(layout))
        if layout.training and layout.order not in (None, "lockstep"):
            flags.append(flag("pipeline_order", layout.order))
        return " ".join(flags)

    def _verdict(self) -> str:
        return f"Does not fit: {self.problem}" if self.problem else "Fits, by this estimate."

    def _schedule(self) -> str:
        program, spec = self.program, self.target.spec
        blocks = range(len(program.blocks))
        parts = [f"{program.schedule} {'training' if program.training else 'inference'}"]
        if not program.order:
            store = _STORES[program.offload].format(spec.memory.store)
            parts.append("one phase" if len(blocks) == 1 else f"{len(blocks)} phases that {store}")
        elif program.training:
            parts.append(_ORDERS[program.order])
            if any(map(program.recomputes, filter(program.runs_backward, blocks))):
                parts.append("recomputing")
            if "ram" in spec.schedules["pipelined"]:
                parts.append(f"optimiser state {'off' if program.offload == 'ram' else 'on'} chip")
        return ", ".join(parts)

    def _devices(self) -> str:
        each, replicas = self.program.depth, self.program.batch.replicas
        product = f"{counted(replicas, 'replica')} x {counted(each, 'device')}"
        if self.target.plays_all_devices:
            return f"{product}, in one process"
        return f"{each * replicas} of {self.target.devices} = {product}"

    def _device_name(self, device: int) -> str:
        spec = self.target.spec
        return f"{'device' if spec.uses_processes else spec.device} {device}"

    def _names_on(self, device: int) -> str:
        return ", ".join(block.name for block in self.program.blocks if block.device == device)

    def _placement_rows(self) -> Iterator[list[str]]:
        layout, costs = self.program, self._costs
        stages = {index: block.stages for index, block in enumerate(layout.blocks)}
        total = max(1, costs.step_work(layout, stages))

        def figures(blocks: dict[int, range]) -> tuple[str, str]:
            parameters = costs.parameters(*blocks.values()).total
            return f"{parameters:,}", f"{costs.step_work(layout, blocks) / total:.1%}"

        yield ["Placement", "stages", "parameters", "work"]
        if layout.order:
            for device in range(layout.depth):
                blocks = layout.stages_on(device)
                yield [self._device_name(device), self._names_on(device), *figures(blocks)]
            return
        for shared, alike in itertools.groupby(stages, lambda i: figures({i: stages[i]})):
            first, *others = alike
            name = self.program.blocks[first].name
            if others:
                last = self.program.blocks[others[-1]].name
                yield [f"phases {first}-{others[-1]}, each", f"{name} to {last}", *shared]
            else:
                yield [f"phase {first}", name, *shared]

    def _memory_rows(self) -> Iterator[list[str]]:
        kinds = [kind for kind in KINDS if any(usage.kinds.get(kind) for usage in self.memory)]
        yield ["", *kinds, "total", "limit", ""]
        for usage in self.memory:
            sizes = [*(usage.kinds.get(kind) for kind in kinds), usage.total, usage.limit]
            cells = [format_bytes(size) if size else "-" for size in sizes]
            yield [usage.place, *cells, "too much" if usage.excess else ""]


def _split(layout: Layout) -> str:
    split = flag(SPLITS[layout.schedule], layout.split)
    if layout.vocabulary_slices == 1:
        return split
    # Counts of layers cannot say where each slice goes.
    split = flag("pipeline_stages", layout.depth) if layout.order else split
    return f"{split} {flag('vocabulary_slices', layout.vocabulary_slices)}"


def _html_table(title: str, rows: Sequence[Sequence[str]], left: int, heading: bool = True) -> str:
    lines = [f'<caption style="text-align: left">{html.escape(title)}</caption>'] if title else []
    for number, row in enumerate(rows):
        tag = "th" if heading and number == 0 else "td"
        cells = (
            f'<{tag} style="text-align: {"left" if column < left else "right"}">'
            f"{html.escape(cell)}</{tag}>"
            for column, cell in enumerate(row)
        )
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f'<table style="margin: 0 0 1em">{"".join(lines)}</table>'


def _table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Format rows as text, with the first `left` columns aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def _draw_timeline(
    path: str | Path | BinaryIO,
    rows: Sequence[tuple[str, Sequence[Span]]],
    title: str,
    subtitle: str,
    idle_label: str,
) -> None:
    """Draw rows of a label and its spans, in the format that the file's extension names."""
    from matplotlib.figure import Figure  # Matplotlib is slow to import.
    from matplotlib.patches import Patch

    row_height = 0.5 if len(rows) <= 8 else 0.24
    figure = Figure(figsize=(_WIDTH, 1.2 + row_height * len(rows)), dpi=150)
    axes = figure.add_subplot()
    duration = max(span.end for _, spans in rows for span in spans)
    for row, (_, spans) in enumerate(rows):
        band = (row - 0.42, 0.84)
        axes.broken_barh([(0, 1)], band, facecolors=_IDLE)
        bars = [(span.start / duration, (span.end - span.start) / duration) for span in spans]
        # A device's blocks are told apart by their shades.
        is_dark = dict(zip(sorted({span.block for span in spans}), itertools.cycle([False, True])))
        fills = [(_DARK_FILLS if is_dark[span.block] else _FILLS)[span.kind] for span in spans]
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
    notes = ["numbers are micro-batches"] if axes.texts else []
    if any(len({span.block for span in spans}) > 1 for _, spans in rows):
        notes.append("shades are blocks")
    numbered = f"   ({'; '.join(notes)})" if notes else ""
    axes.set_xlabel(f"estimated time →{numbered}", loc="left", size=9, c=_FAINT_TEXT)
    axes.set_title(
        _plain(title), loc="left", weight="bold", c=_TEXT, pad=22 + 11 * subtitle.count("\n")
    )
    note = _plain(subtitle)
    axes.annotate(note, (0, 1), (0, 6), "axes fraction", "offset points", size=9, c=_FAINT_TEXT)
    kinds = {span.kind for _, spans in rows for span in spans}
    keys = [
        Patch(color=fill, label=_KEYS.get(kind, kind))
        for kind, fill in _FILLS.items()
        if kind in kinds
    ]
    keys.append(Patch(color=_IDLE, label=idle_label))
    placing = {"loc": "upper right", "bbox_to_anchor": (1, 0), "borderaxespad": 0}
    axes.legend(handles=keys, ncol=len(keys), frameon=False, fontsize=9, **placing)
    figure.savefig(path, bbox_inches="tight", pad_inches=0.15, facecolor="white")


def _plain(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would read a formula."""
    return text.replace("$", r"\$")
