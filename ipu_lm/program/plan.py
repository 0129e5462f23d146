"""A program as people read it: what `--plan` prints and draws."""

from __future__ import annotations

import base64
import html
import io
import itertools
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.layout import Layout
from ipu_lm.program.memory import KINDS, MemoryModel, Usage, format_bytes
from ipu_lm.program.program import Program, counted
from ipu_lm.program.request import flag
from ipu_lm.program.settings import SPLITS
from ipu_lm.program.simulation import idle_share, simulate
from ipu_lm.program.target import Target

_ORDERS = {
    "1f1b": "one forward, one backward",
    "afab": "all forward, then all backward",
    "lockstep": "in PopTorch's order",
}
_STORES = {"none": "stay on the device", "ram": "wait in RAM", "disk": "wait on disk"}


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
        layout: Layout,
        problem: str | None,
    ) -> None:
        self.program, self.target, self.problem = program, target, problem
        self._costs, self._layout = costs, layout

    @cached_property
    def memory(self) -> Sequence[Usage]:
        return MemoryModel(self._costs, self.target, self._layout).usages()

    @property
    def idle_share(self) -> float:
        """The estimated share of a step that devices spend waiting for each other."""
        if len(self.program.devices) == 1:
            return 0.0
        return idle_share(simulate(self.program, self._costs, self.program.batch.micro_batches))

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
        from ipu_lm.program.picture import draw_timeline  # Matplotlib is slow to import.

        blocks, every = self.program.blocks, self.program.batch.micro_batches
        shown = min(every, max(12, 2 * len(blocks)) if self._layout.order else 4)
        spans = simulate(self.program, self._costs, shown)
        subtitle = str(self.program.batch)
        if self._layout.order:
            subtitle += f"; {self.idle_share:.1%} of the step is idle"
            rows = [
                (f"{self._device_name(device)}\n{names}", [s for s in spans if s.device == device])
                for device, names in enumerate(map(self._names_on, range(self._layout.devices)))
            ]
        else:
            rows = [(b.name, [s for s in spans if s.block == i]) for i, b in enumerate(blocks)]
        if shown < every:
            subtitle += f". Drawn with {shown} of the {every} micro-batches"
        idle_label = "idle" if self._layout.order else "not running"
        title = f"{self.target.name}: {self._schedule()}"
        try:
            draw_timeline(path, rows, title, subtitle, idle_label)
        except OSError as error:
            raise UserError(f"can't write {path}: {error.strerror}") from None

    def _tables(self) -> list[tuple[str, list[list[str]], int]]:
        """Each table's title, its rows, and how many of its columns hold words."""
        batch = self.program.batch
        calls = f"; {batch.device_iterations} steps a call" if batch.device_iterations > 1 else ""
        summary = [
            ["Target", str(self.target)],
            ["Schedule", self._schedule()],
            ["Split", flag(SPLITS[self._layout.schedule], self._layout.split)],
            ["Batch", f"{batch}{calls}"],
            ["Devices", self._devices()],
        ]
        if self._layout.order:
            summary.append(["Idle", f"{self.idle_share:.1%} of the devices' time (estimate)"])
        apart = "" if self.target.is_ipu else ", apart from Python and its libraries"
        return [
            ("", summary, 2),
            ("", list(self._placement_rows()), 2),
            (f"Peak memory (an estimate{apart})", list(self._memory_rows()), 1),
        ]

    def _verdict(self) -> str:
        return f"Does not fit: {self.problem}" if self.problem else "Fits, by this estimate."

    def _schedule(self) -> str:
        layout = self._layout
        parts = [f"{layout.schedule} {'training' if layout.training else 'inference'}"]
        offloads_to_ipu_store = self.target.is_ipu and layout.offload == "ram"
        if not layout.order:
            store = "wait in Streaming Memory" if offloads_to_ipu_store else _STORES[layout.offload]
            single = len(layout.blocks) == 1
            parts.append("one phase" if single else f"{len(layout.blocks)} phases that {store}")
        elif layout.training:
            parts.append(_ORDERS[layout.order])
            if any(layout.recomputes(block) for block in range(len(layout.blocks))):
                parts.append("recomputing")
            if self.target.is_ipu:
                parts.append(f"optimiser state {'off' if offloads_to_ipu_store else 'on'} chip")
        return ", ".join(parts)

    def _devices(self) -> str:
        each, replicas = self._layout.devices, self.program.batch.replicas
        product = f"{counted(replicas, 'replica')} x {counted(each, 'device')}"
        if self.target.plays_all_devices:
            return f"{product}, in one process"
        return f"{each * replicas} of {self.target.devices} = {product}"

    def _device_name(self, device: int) -> str:
        return f"{'IPU' if self.target.is_ipu else 'device'} {device}"

    def _names_on(self, device: int) -> str:
        return ", ".join(block.name for block in self.program.blocks if block.device == device)

    def _placement_rows(self) -> Iterator[list[str]]:
        layout, costs = self._layout, self._costs
        total = max(1, layout.work(costs, dict(enumerate(layout.blocks))))

        def figures(blocks: dict[int, range]) -> tuple[str, str]:
            parameters = costs.parameters(*blocks.values()).total
            return f"{parameters:,}", f"{layout.work(costs, blocks) / total:.1%}"

        yield ["Placement", "stages", "parameters", "work"]
        if layout.order:
            for device in range(layout.devices):
                blocks = layout.blocks_on(device)
                yield [self._device_name(device), self._names_on(device), *figures(blocks)]
            return
        phases = range(len(layout.blocks))
        for shared, alike in itertools.groupby(phases, lambda i: figures({i: layout.blocks[i]})):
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
    """The first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
